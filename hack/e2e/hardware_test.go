//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"os/exec"
	"path/filepath"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
)

// The node stands for the machine with the GPUs. The runtime's front adds the simulated kernel.
func TestHardwareCheckAndHelmTestTellGoodFromBad(t *testing.T) {
	s := begin(t)
	kernel := s.kernel()
	require.NoError(t, checkout.Run(exec.CommandContext(t.Context(), "make", "-C", "../..", "dist/hardware")))
	require.NoError(t, checkout.Run(exec.CommandContext(t.Context(), "cp", "-r", "../../dist/hardware", filepath.Join(node.Dir, "tmp"))))
	onNode := func(args ...string) (string, error) {
		output, err := node.Command(t.Context(), append([]string{"env", sim.StateVariable + "=/run/lab/sim/state", "RUNC=/run/lab/bin/" + lab.RuncFront}, args...)...).CombinedOutput()
		return string(output), err
	}
	const check = "/var/tmp/hardware/check.sh"
	output, err := onNode(check)
	require.NoError(t, err, output)
	assert.Regexp(t, `(?s)(PASS: .*){3}`, output)
	for _, gpu := range kernel.GPUs {
		assert.Contains(t, output, gpu.UUID+" ran a kernel with CUDA 12.4")
	}
	output, err = onNode(check, "--driver-root=/nowhere")
	require.Error(t, err)
	assert.Contains(t, output, "FAIL: discovery")

	s.undo(func(context.Context) error { return kernel.Inject("cuLaunchKernel", sim.Fault{}) })
	failsWith := func(fault sim.Fault, message string) {
		require.NoError(t, kernel.Inject("cuLaunchKernel", fault))
		output, err := onNode(check)
		require.Error(t, err)
		assert.Contains(t, output, message)
	}
	failsWith(sim.Fault{Error: 719}, "cuLaunchKernel: error (719)")
	failsWith(sim.Fault{Corrupt: true}, "thread 0 computed 0, not 1") // Helm's test meets this fault too.
	s.undo(func(ctx context.Context) error {
		_, err := kubectl(ctx, "", "--namespace", lab.Namespace, "delete", "pod/gpugraft-selftest", "resourceclaimtemplate/gpugraft-selftest", "--ignore-not-found")
		return err
	})
	output, err = onNode("helm", "test", "gpugraft", "--namespace", lab.Namespace, "--logs")
	require.Error(t, err)
	assert.Regexp(t, `gpugraft: CUDA device 0: the kernel's thread 0`, output)

	spec := []string{"sh", "-c", `tar -xOf /var/tmp/hardware/rootfs.tar usr/bin/gpugraft >/var/tmp/gpugraft && chmod +x /var/tmp/gpugraft &&
		exec /var/tmp/gpugraft spec --state-dir /var/tmp/state "$@"`, "sh"}
	output, err = onNode(append(spec, "--gpus=1,"+kernel.GPUs[1].UUID, "--capabilities=Display")...)
	require.NoError(t, err, output)
	var printed struct{ Devices []specs.LinuxDevice }
	require.NoError(t, json.Unmarshal([]byte(output), &printed))
	assert.Len(t, printed.Devices, 7)
	assert.EqualValues(t, kernel.GPUs[1].Minor, printed.Devices[0].Minor)
	output, err = onNode(append(spec, "--gpus=99")...)
	require.Error(t, err)
	assert.Contains(t, output, `there is no GPU "99"; this node has 0 (`+kernel.GPUs[0].UUID)
}
