package gpu_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/device"
)

func TestSampleHasWhatNVMLMeasuresAndLacksTheRest(t *testing.T) {
	n := newNode(t, "L4:1,H100+MIG:1", "nvmlDeviceGetTemperature")
	n.opts.Health.Watch = true
	require.NoError(t, n.AddPartition(1, "3g.40gb", 4))
	require.NoError(t, n.Inject("nvmlDeviceGetTotalEnergyConsumption", sim.Fault{Error: sim.NotSupported}))
	outer, inner := strings.Repeat("a", 64), strings.Repeat("b", 64)
	n.write("proc/4242/cgroup", "0::/kubepods/"+outer+"/"+inner+"\n")
	_, err := n.AddProcess(0, "", 4242)
	require.NoError(t, err)
	inventory := n.start().offers(1)
	n.holds(0, 1)

	var sample device.Sample
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		sample, err = n.Sample(inventory.GPUs[0], device.Counters, time.Now())
		assert.NoError(c, err)
		assert.Contains(c, sample.Readings, device.LastXID)
	}, time.Minute, 100*time.Millisecond)
	assert.Equal(t, device.Readings{
		device.Utilization: 0, device.MemoryUtilization: 0, device.MemoryUsed: 256 << 20, device.MemoryFree: (23034 - 256) << 20,
		device.Power: 70, device.SMClock: 1980e6, device.MemoryClock: 2619e6, device.LastXID: 0,
	}, sample.Readings)
	require.Len(t, sample.Processes, 1)
	assert.Equal(t, []string{outer, inner}, sample.Processes[0].ContainerIDs)
	assert.Equal(t, device.Readings{device.MemoryUsed: 256 << 20, device.Utilization: 0}, sample.Processes[0].Readings)

	card := inventory.Partitioned[0]
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		sample, _ = n.Sample(card, device.Devices, time.Now())
		assert.Contains(c, sample.Instances[card.MIG.Instances[0].ID], device.EngineActive)
	}, time.Minute, 100*time.Millisecond)
	assert.NotContains(t, sample.Readings, device.Utilization)
	assert.False(t, sample.Utilized)

	require.NoError(t, n.Quarantine(card, "to be reset"))
	_, err = n.Sample(card, device.Devices, time.Now())
	assert.ErrorContains(t, err, "has let go of the GPU")
}

func TestSampleThatHangsCostsOnlyItsCardAndOneWait(t *testing.T) {
	n := newNode(t, "L4:2")
	n.opts.Health.Watch = true
	cards := n.start().offers(2).GPUs
	n.holds(0, 1)
	require.NoError(t, n.Inject("nvmlDeviceGetPowerUsage.gpu0", sim.Fault{Delay: 15 * time.Second, Times: 1}))
	for range 2 { // The second would find NVML well again.
		_, err := n.Sample(cards[0], device.Devices, time.Now())
		require.ErrorContains(t, err, "has not answered")
	}
	_, err := n.Sample(cards[1], device.Devices, time.Now())
	assert.NoError(t, err)
}

func TestKernelLimitNeedsTheDriverTheControllerAndTheWatch(t *testing.T) {
	for name, c := range map[string]struct {
		version, controllers string
		watch, want          bool
	}{
		"all": {"615.71.09", "cpu memory misc", true, true}, "dmem": {"615.71.09", "dmem", true, true}, "old driver": {sim.DefaultVersion, "misc", true, false},
		"no controller": {"615.71.09", "cpu memory", true, false}, "cgroup v1": {"615.71.09", "", true, false}, "no watch": {"615.71.09", "misc", false, false},
	} {
		t.Run(name, func(t *testing.T) {
			n := limitingNode(t, c.version, c.controllers)
			n.opts.Health.Watch = c.watch
			assert.Equal(t, c.want, n.scanned().GPUs[0].MemoryLimits)
		})
	}
}

func limitingNode(t *testing.T, version, controllers string) *node {
	n := newNode(t, "L4:1")
	if n.Version != version {
		n.Version = version
		require.NoError(t, n.Load())
		require.NoError(t, sim.InstallFiles(t.Context(), n.Root, version))
	}
	if controllers != "" {
		n.write("sys/fs/cgroup/cgroup.controllers", controllers+"\n")
	}
	return n
}

func TestKernelLimitGoesOnTheContainersOwnCgroup(t *testing.T) {
	n, id := limitingNode(t, "615.71.09", "misc"), strings.Repeat("a", 64)
	own := "kubepods.slice/crio-" + id + ".scope"
	n.write("sys/fs/cgroup/"+own+"/container/cgroup.procs", "7\n")
	n.write("proc/7/cgroup", "0::/"+own+"/container\n")
	n.write("proc/8/cgroup", "0::/kubepods.slice/crio-"+strings.Repeat("b", 64)+".scope\n")
	n.write("proc/9/cgroup", "0::/../../"+own+"\n")
	card := n.scanned().GPUs[0]
	require.NoError(t, n.LimitMemory(card, id, 7, 1<<30))
	info, err := os.Stat(filepath.Join(n.Root, "sys/fs/cgroup", own))
	require.NoError(t, err)
	set, err := os.ReadFile(fmt.Sprint(n.StateDir(), "/cards/limits/0.", info.Sys().(*syscall.Stat_t).Ino))
	require.NoError(t, err)
	assert.Equal(t, "soft=0\nhard=1073741824\n", string(set))

	for _, pid := range []int{0, 8, 9} {
		assert.ErrorContains(t, n.LimitMemory(card, id, pid, 1<<30), "is in no cgroup of the container")
	}
	require.NoError(t, n.Inject("nvmlDeviceGetMemoryLimits_v1", sim.Fault{Error: sim.Unknown}))
	assert.ErrorContains(t, n.LimitMemory(card, id, 7, 2<<30), "nvmlDeviceGetMemoryLimits_v1", "a limit that cannot be read back is none")
}
