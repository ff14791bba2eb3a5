package gpu_test

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/device"
)

// scanningOften starts a manager that watches its GPUs, and scans them again and again.
func (n *node) scanningOften() {
	n.t.Helper()
	n.opts.ScanInterval, n.opts.Health.Watch = 20*time.Millisecond, true
	n.start().unwatched(watched)
}

// startsPerScan returns the share of the next scans that start NVML anew.
func (n *node) startsPerScan() float64 {
	n.t.Helper()
	const start, scan, plenty, sample = "nvmlInit_v2", "nvmlDeviceGetCount_v2", 1 << 20, 40
	require.NoError(n.t, errors.Join(n.Inject(start, sim.Fault{Times: plenty}), n.Inject(scan, sim.Fault{Times: plenty})))
	require.Eventually(n.t, func() bool { return n.Pending(scan) <= plenty-sample }, 2*time.Minute, 20*time.Millisecond)
	return float64(plenty-n.Pending(start)) / float64(plenty-n.Pending(scan))
}

func TestMostRoutineScansAskTheWatchAndStillFindAFaultWithNoEvent(t *testing.T) {
	n := newNode(t, "H100:1")
	n.Version = newerVersion
	require.NoError(t, errors.Join(n.Load(), sim.InstallFiles(t.Context(), n.Root, n.Version)))
	n.scanningOften()
	assert.InDelta(t, 0.15, n.startsPerScan(), 0.1, "one in ten")

	const harmlessXID = 69
	require.NoError(t, n.RaiseXID(0, harmlessXID, true))
	n.await("the fault", func(inventory device.Inventory, err error) bool {
		return err == nil && inventory.GPUs[0].Fault.Reason == "the NVIDIA driver asks for a reset"
	})
	assert.InDelta(t, 1, n.startsPerScan(), 0.1, "with a fault")
}

func TestEachScanOfAGPUInMIGModeStartsNVMLAnew(t *testing.T) {
	n := newNode(t, "L4:1,A100+MIG:1")
	n.scanningOften()
	assert.InDelta(t, 1, n.startsPerScan(), 0.1)
}
