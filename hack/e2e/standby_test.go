//go:build e2e

package e2e

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/serving"
)

func findStandby(ctx context.Context) (running, error) {
	return find(ctx, map[string]string{"io.kubernetes.pod.namespace": lab.Namespace, "io.kubernetes.container.name": "standby"})
}

// servers returns nil once the driver is connected, and counts that many. Zero is for a node with no standby.
func servers(ctx context.Context, want float64) error {
	driver, err := findDriver(ctx)
	if err != nil {
		return err
	}
	name := serving.Metric
	if want == 0 {
		name, want = "gpugraft_nri_connected", 1
	}
	if count, err := driver.metric(ctx, name); count != want {
		return errors.Join(err, fmt.Errorf("%s is %v", name, count))
	}
	return nil
}

// bothServe waits for the driver and the standby, and returns the standby.
func (s scenario) bothServe() (standby running) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) (err error) {
		standby, err = findStandby(ctx)
		return errors.Join(err, servers(ctx, 2))
	})
	return standby
}

// removeStandby takes it off the node for the rest of the test.
func (s scenario) removeStandby() { s.takeOff("gpugraft-standby", findStandby) }

func TestStandbyGivesEachKindOfClaimItsGPUWhileTheDriverIsAway(t *testing.T) {
	s := begin(t)
	kinds := map[string]resourceapi.DeviceClaim{"whole": oneGPU(), "sliced": withConfig(oneGPU(), slicedAt("Long")), "mps": withConfig(oneGPU(), mpsFor("GpuConfig", ""))}
	if node.since(partitionable) {
		s.useGPUs("H100:4,A100+MIG:1")
		kinds["part"] = devices(partition("gpu", "2g.10gb"))
	}
	pods := map[string]*corev1.Pod{}
	for name, claim := range kinds {
		s.template(name, claim)
		pods[name] = s.start(pod(name, container("main", stay, name)))
	}
	forgotten, _ := s.run("forgotten", "gpu")
	plain, _ := s.run("plain")
	for _, p := range pods {
		s.record(p, audit.Start)
	}
	standby := s.bothServe()
	s.diagnosis(inDriverPod, "standby ok: both connected")
	served, err := standby.metric(t.Context(), "gpugraft_standby_injections_total")
	require.NoError(t, err)

	restore := s.removeDriver()
	require.NoError(t, os.Remove(node.NodePath(stateDir+"/pods/"+string(forgotten.UID)+".json")))
	s.crash(forgotten, "main")
	s.crash(plain, "main")
	for _, p := range pods {
		s.crash(p, "main")
	}
	for name, p := range pods {
		reports := s.reports(p, "main", 2)
		assert.Equal(t, reports[0], reports[1], name)
		s.eventually(func(context.Context) error {
			if starts, stops := len(s.records(p, audit.Start)), len(s.records(p, audit.Stop)); starts != 2 || stops != 1 {
				return fmt.Errorf("pod %s has %d starts and %d stops in the audit log", name, starts, stops)
			}
			return nil
		})
	}
	s.prints(pods["mps"], "main", "cuda-check", nodesCUDA)
	s.reports(plain, "main", 2)
	s.event("forgotten", "has to wait for the driver") // Only the kubelet's checkpoint tells of its claim.
	for name, want := range map[string]float64{serving.Metric: 1, "gpugraft_standby_injections_total": served + float64(len(pods))} {
		got, err := standby.metric(t.Context(), name)
		require.NoError(t, err)
		assert.Equal(t, want, got, name)
	}
	assert.Contains(t, s.runbook("A node has only one server"), "Connected to the container runtime")
	memory, err := os.ReadFile(node.NodePath(fmt.Sprintf("/proc/%d/smaps_rollup", standby.PID)))
	require.NoError(t, err)
	t.Logf("the standby has %q", regexp.MustCompile(`(?m)^(Rss|Pss|Anonymous): .*`).FindAll(memory, -1))

	restore()
	assert.Equal(t, s.gpus(forgotten, "main"), s.reports(forgotten, "main", 2)[1].GPUs)
}

func TestFrozenServerOfEitherKindStopsNoContainer(t *testing.T) {
	s := begin(t)
	p := s.start(pod("both", container("main", stay, "gpu"), container("plain", stay)))
	gpus := s.gpus(p, "main")
	for i, finder := range []func(context.Context) (running, error){findStandby, findDriver} {
		s.bothServe()
		s.running(p, "main")
		s.running(p, "plain")
		server, err := finder(t.Context())
		require.NoError(t, err)
		s.undo(func(ctx context.Context) error { _ = server.signal(ctx, "CONT"); return nil }) // Its liveness probe may have ended it.
		require.NoError(t, server.signal(t.Context(), "STOP"))
		began := time.Now()
		s.crash(p, "plain")
		s.crash(p, "main")
		s.reports(p, "plain", i+2)
		assert.Equal(t, gpus, s.reports(p, "main", i+2)[i+1].GPUs)
		if node.since(35) || i == 0 { // An older kubelet takes over 10 s for a second restart.
			assert.Less(t, time.Since(began), allow(12*time.Second), "that is before any probe has ended it")
		}
		_ = server.signal(t.Context(), "CONT")
	}
	s.bothServe()
}

var restarts = flag.Int("restarts", 2, "how often the runtime is restarted to measure the race with the kubelet")

var connectedLine = regexp.MustCompile(`time="([^"]+)" level=info msg="Connected to the container runtime`)

// connectedAfter returns how long after a moment a server's log says that it connected.
func (s scenario) connectedAfter(server running, since time.Time) (took time.Duration) {
	s.t.Helper()
	s.eventually(func(context.Context) error {
		for _, match := range connectedLine.FindAllStringSubmatch(server.log(), -1) {
			if at, err := time.Parse(time.RFC3339Nano, match[1]); err == nil && at.After(since) {
				took = at.Sub(since)
				return nil
			}
		}
		return errors.New("its log has no new connection")
	})
	return took
}

// The pod's containers end while the runtime is down, so the kubelet has work for it at once.
func TestKubeletLosesTheRaceAfterARestartOfTheRuntime(t *testing.T) {
	s := begin(t)
	p := s.start(pod("eager", container("a", report, "gpu"), container("b", report+"sleep 0.5", "gpu")))
	s.reports(p, "b", 2)
	for range *restarts {
		standby, driver := s.bothServe(), s.driver()
		before := len(s.records(p, audit.Inject))
		require.NoError(t, restart(lab.Runtime)(t.Context()))
		socket, err := os.Stat(node.NodePath("/run/nri/nri.sock"))
		require.NoError(t, err)
		var first audit.Record
		s.eventually(func(context.Context) error {
			records := s.records(p, audit.Inject)[before:]
			if i := slices.IndexFunc(records, func(r audit.Record) bool { return r.Time.After(socket.ModTime()) }); i >= 0 {
				first = records[i]
				return nil
			}
			return errors.New("no container has been created since")
		})
		since := socket.ModTime()
		drivers, standbys := s.connectedAfter(driver, since), s.connectedAfter(standby, since)
		t.Logf("after the socket: the driver %s, the standby %s, the first container %s", drivers, standbys, first.Time.Sub(since))
		assert.Less(t, min(drivers, standbys), allow(250*time.Millisecond))
	}
	for _, name := range []string{"a", "b"} {
		for _, report := range s.reports(p, name, 2) {
			assert.Len(t, report.GPUs, 1)
		}
	}
}
