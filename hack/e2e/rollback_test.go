//go:build e2e

package e2e

import (
	"errors"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpugraft/gpugraft/hack/compat"
	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/internal/audit"
)

// loadRelease builds the released image, gives it to the node with the tag released, and returns that release's chart.
func (s scenario) loadRelease() (chart string) {
	ctx, source := s.t.Context(), s.t.TempDir()
	if err := checkout.Run(exec.CommandContext(ctx, "git", "cat-file", "-e", compat.Release)); err != nil {
		s.t.Skipf("it needs a clone whose history has the commit %s", compat.Release)
	}
	require.NoError(s.t, checkout.Run(exec.CommandContext(ctx, "bash", "-euo", "pipefail", "-c",
		`unset MAKEFLAGS GPUGRAFT_CHECKOUT; git -C ../.. archive "$0" | tar -x -C "$1"; cd "$1"; make "$2" IMAGE=localhost/gpugraft:released; mv "$2" released.tar`,
		compat.Release, source, "dist/gpugraft-"+runtime.GOARCH+".tar")))
	require.NoError(s.t, node.AddArchive(ctx, filepath.Join(source, "released.tar")))
	return filepath.Join(source, "deploy/helm/gpugraft")
}

func TestUpgradeFromTheReleaseAndRollbackDisturbNoContainer(t *testing.T) {
	need(t, soundShares, "shares of several GPUs")
	s := begin(t)
	chart := s.loadRelease()
	s.undo(reinstall)
	kernel := s.useGPUs("H100:6,A100+MIG:1")
	if !node.VM {
		s.withIOMMU(kernel)
	}
	s.helm("uninstall", "gpugraft", "--wait", "--cascade=foreground")
	s.helm("install", "gpugraft", chart, "--wait", "--set=image.tag=released,shares=memory")
	s.shared(kernel.GPUs[0], "memory")

	pods := map[string]*corev1.Pod{}
	for name, claim := range map[string]resourceapi.DeviceClaim{
		"whole": oneGPU(), "share": shareOf("10Gi"), "sliced": withConfig(oneGPU(), slicedAt("Long")), "mps": withConfig(oneGPU(), mpsFor("GpuConfig", "")),
		"part": devices(partition("gpu", "2g.10gb")),
	} {
		s.template(name, claim)
		pods[name] = s.start(pod(name, container("main", stay, name)))
	}
	for name, p := range pods {
		require.Len(t, s.gpus(p, "main"), 1, name)
		s.record(p, audit.Start)
	}
	s.prints(pods["mps"], "main", "cuda-check", nodesCUDA)
	daemon := s.daemons(1, 1)[0]

	var capped, vm *corev1.Pod
	for i, step := range [][]string{{"upgrade", "gpugraft", lab.Chart, "--reset-values", "--set=shares=memory", powerAllowed, rebindAllowed, resetAllowed}, {"rollback", "gpugraft"}} {
		old := s.driver()
		s.helm(step...)
		s.driver(old)
		s.eventually(soleDriverIsReady)
		for name, p := range pods {
			assert.Len(t, s.reports(p, "main", 1), i+1, "the %s has restarted %s", step[0], name)
			s.crash(p, "main")
		}
		for name, p := range pods {
			assert.Equal(t, s.gpus(p, "main"), s.reports(p, "main", i+2)[i+1].GPUs, "%s, after the %s", name, step[0])
			s.running(p, "main")
		}
		s.prints(pods["mps"], "main", "cuda-check", nodesCUDA)
		assert.Equal(t, daemon.PID, s.daemons(1, i+2)[0].PID, step[0])
		assert.Equal(t, longSlice, s.state(s.indexOf(s.gpus(pods["sliced"], "main")[0])).TimeSlice, step[0])
		if capped == nil {
			s.template("capped", withConfig(oneGPU(), powerConfig(300, 1200)))
			capped, _ = s.run("capped", "capped")
		}
		if vm == nil && !node.VM && node.since(sharesUseCounters) {
			s.template("vm", forVM(1))
			vm, _ = s.run("vm", "vm")
		}
	}
	// The release knows nothing of power, and leaves it as it is.
	s.crash(capped, "main")
	gpus := s.gpus(capped, "main")
	assert.Equal(t, gpus, s.reports(capped, "main", 2)[1].GPUs)
	assert.Equal(t, 300_000, s.state(s.indexOf(gpus[0])).PowerLimit)
	if vm != nil {
		s.crash(vm, "main")
		s.event("vm", "is no longer available on this node")
		assert.Len(t, s.reports(vm, "main", 1), 1, "the release gives it nothing in place of its card")
	}
	require.NoError(t, errors.Join(s.clear(t.Context()), reinstall(t.Context())))
	s.eventually(untouched)
	assert.Zero(t, s.state(s.indexOf(gpus[0])).PowerLimit, "the next upgrade undoes it")
}
