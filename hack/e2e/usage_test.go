//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/bill"
)

// uses is a script that keeps some MiB of its GPU, and with "busy" after the number runs kernels.
func uses(what string) string { return report + "exec cuda-check --hold 3600 " + what }

// scraped waits until the driver's metrics have a line for each pattern.
func (s scenario) scraped(patterns ...string) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) error {
		text, err := s.driver().get(ctx, "/metrics")
		for _, pattern := range patterns {
			if !regexp.MustCompile(`(?m)^` + pattern + `$`).MatchString(text) {
				err = errors.Join(err, fmt.Errorf("the scrape has no line %s", pattern))
			}
		}
		return err
	})
}

// enforcedBy waits until a GPU is offered in shares of memory, with that attribute.
func (s scenario) enforcedBy(gpu sim.GPU, how string) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) error {
		all, err := published(ctx)
		if !slices.ContainsFunc(on(gpu, all), func(d resourceapi.Device) bool {
			value := d.Attributes["memoryEnforcement"].StringValue
			return value != nil && *value == how
		}) {
			return errors.Join(err, fmt.Errorf("%s has no memoryEnforcement %s", gpu.PCIAddress, how))
		}
		return nil
	})
}

func TestShareThatTakesTooMuchIsStoppedAndEachTenantIsChargedItsOwnUse(t *testing.T) {
	need(t, partitionable, "consumable capacity")
	s := begin(t)
	buildPlugin(t)
	s.undo(reinstall)
	gpu := s.useGPUs("A100-80GB:1").GPUs[0]
	s.enforcedBy(gpu, "hardware")
	s.upgrade("--wait", "--set", "shares=memory,enforcement.action=stop,monitoring.dcgmNames=true")
	s.enforcedBy(gpu, "watchdog")
	s.template("share", shareOf("20Gi"))
	s.claim("common", shareOf("10Gi"))
	worker := s.start(pod("worker", container("main", uses("8192 busy"), "share")))
	idler := s.start(pod("idler", container("main", uses("4096"), "common")))
	stuck := container("main", stay, "share")
	stuck.Image = "gpugraft.test/absent"
	s.start(pod("stuck", stuck))

	s.scraped(
		`gpugraft_container_gpu_memory_used_bytes\{.*workload_pod="worker"\} 8.589934592e\+09`, `gpugraft_container_gpu_utilization_ratio\{.*workload_pod="worker"\} 1`,
		`gpugraft_container_gpu_memory_used_bytes\{.*workload_pod="idler"\} 4.294967296e\+09`, `gpugraft_container_gpu_utilization_ratio\{.*workload_pod="idler"\} 0`,
		`gpugraft_gpu_power_watts\{.*\} 400`, `DCGM_FI_DEV_FB_USED\{.*UUID="`+gpu.UUID+`".*gpu="0".*pod=""\} 12288`, `DCGM_FI_DEV_GPU_UTIL\{.*\} 100`,
		`gpugraft_pod_gpus\{.*workload_pod="stuck"\} 0.25`, `gpugraft_allocated_devices\{.*share="20480Mi"\} 2`, `gpugraft_free_share_memory_bytes\{.*\} 3.221225472e\+10`,
	)
	s.plugin("worker lab 0.25 1.00 8192Mi -", "top")
	s.plugin(s.namespace+" 0.62 1.00 12288Mi", "top", "--by=namespace")
	assert.NotContains(t, s.plugin("idler lab 0.12 0.00 4096Mi", "top", "--idle=1s"), "worker")

	// By itself the second pod would fit the claim that it has in common with the first.
	greedy := s.start(once(pod("greedy", container("main", uses("8192"), "common"))))
	excess := s.record(greedy, audit.Exceed)
	assert.Equal(t, audit.Stopped, excess.Outcome)
	assert.Equal(t, &audit.Usage{PeakMemoryBytes: new(int64(12 << 30)), MemoryLimitBytes: 10 << 30}, excess.Usage)
	took := excess.Time.Sub(s.record(greedy, audit.Start).StartedAt)
	t.Logf("it was stopped %s after its start", took)
	assert.Less(t, took, allow(5*time.Second))
	assert.Equal(t, "GPUMemoryExceeded", s.event("greedy", "has been stopped: the claim common uses 12288 MiB").Reason)
	s.phase(greedy, corev1.PodFailed)
	s.measures("gpugraft_share_excesses_total", 1)
	assert.Contains(t, s.runbook("A claim is over its share"), "greedy")

	s.checkHungSamples()
	for _, p := range []*corev1.Pod{worker, idler} {
		assert.Empty(t, s.records(p, audit.Stop), p.Name)
	}
	require.NoError(t, s.clear(t.Context()))
	s.checkBill(worker, gpu)
}

func (s scenario) checkHungSamples() {
	s.inject("nvmlDeviceGetPowerUsage", sim.Fault{Delay: 4 * time.Second, Times: 1})
	text, err := s.driver().get(s.t.Context(), "/metrics")
	require.NoError(s.t, err)
	assert.NotContains(s.t, text, "gpugraft_gpu_temperature_celsius")
	assert.Contains(s.t, text, "\ngpugraft_ready 1\n")
	s.scraped(`gpugraft_gpu_temperature_celsius\{.*\} 30`)
}

func (s scenario) checkBill(worker *corev1.Pod, gpu sim.GPU) {
	used := s.record(worker, audit.Used).Usage
	assert.Equal(s.t, new(int64(8<<30)), used.PeakMemoryBytes)
	assert.Greater(s.t, *used.MeanUtilization, 0.5)
	assert.Nil(s.t, used.EnergyJoules, "a share's is not known")
	var rows []bill.Row
	s.eventually(func(context.Context) error {
		if rows = askAudit[bill.Row](s, "hours", "--namespace", s.namespace, "--by=pod,model", "--pod=stuck,worker"); len(rows) != 2 || rows[0].EstimatedReservedHours+rows[1].EstimatedReservedHours > 0 {
			return fmt.Errorf("the bill is %+v", rows)
		}
		return nil
	})
	assert.Equal(s.t, bill.Row{Group: bill.Group{Namespace: s.namespace, Pod: "stuck", Model: gpu.Name}, ReservedHours: rows[0].ReservedHours}, rows[0])
	assert.Positive(s.t, rows[0].ReservedHours)
	assert.InEpsilon(s.t, rows[1].ShareHours/4, rows[1].WeightedHours, 1e-6)
	assert.Greater(s.t, rows[1].ReservedHours, rows[1].WeightedHours)
	s.plugin("RESERVED-UNWEIGHTED "+gpu.Name+",0.000,0.000,0.", "audit", "hours", "--by=model", "-o=csv")
}

func TestKernelHoldsAShareFromItsStartAndAgainAfterAnOutage(t *testing.T) {
	need(t, partitionable, "consumable capacity")
	if controllers, _ := node.Output(t.Context(), "cat", "/sys/fs/cgroup/cgroup.controllers"); !slices.Contains(strings.Fields(controllers), "misc") {
		t.Skip("it needs cgroup v2 with the misc controller, as a guest has")
	}
	s := begin(t)
	s.undo(reinstall)
	kernel, files := s.useGPUs("A100-80GB:1"), node.NodePath(lab.DriverHome)
	install := func(ctx context.Context, version string) error {
		kernel.Version = version
		return errors.Join(os.RemoveAll(files+"/usr"), sim.InstallFiles(ctx, files, version), kernel.Load())
	}
	was := kernel.Version
	s.undo(func(ctx context.Context) error { return install(ctx, was) })
	require.NoError(t, install(t.Context(), "615.71.09"))
	s.upgrade("--wait", "--set", "shares=memory")
	s.enforcedBy(kernel.GPUs[0], "kernel")
	s.template("share", shareOf("1Gi"))
	const tooMuch, outOfMemory = "cuda-check --hold 0 1025 || true", "CUDA error 2\n"
	neighbour := s.start(pod("neighbour", container("main", uses("1024"), "share")))
	p := s.start(pod("greedy", container("main", "cuda-check --hold 0 1025 >/dev/shm/first; "+stay, "share")))
	s.reports(p, "main", 1)
	s.prints(p, "main", "cat /dev/shm/first; cuda-check --hold 0 1024", outOfMemory+"held\n")

	restore := s.removeDriver()
	s.crash(p, "main")
	s.reports(p, "main", 2)
	s.prints(p, "main", tooMuch, "held\n") // The standby has no NVML.
	restore()
	s.eventually(func(ctx context.Context) error {
		if output, _, err := s.running(p, "main").exec(ctx, tooMuch); output != outOfMemory {
			return errors.Join(err, fmt.Errorf("it printed %q", output))
		}
		return nil
	})

	s.inject("nvmlDeviceSetMemoryLimits_v1", sim.Fault{Delay: 5 * time.Second, Times: 1})
	s.crash(p, "main")
	assert.Contains(t, s.record(p, audit.Refuse).Reason, "cannot set the memory limit of its share")
	s.reports(p, "main", 3)
	s.prints(p, "main", "cat /dev/shm/first", outOfMemory)
	assert.Empty(t, s.records(neighbour, audit.Stop))
}
