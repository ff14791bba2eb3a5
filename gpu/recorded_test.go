package gpu_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/internal/device"
)

func recorded(n *node) { n.opts.Recorded = true }

// grantRecorded asks a manager that could not start NVML.
func (n *node) grantRecorded(use device.Use) (device.Edits, error) {
	opts := n.opts
	opts.ProbeCommand = nil
	return gpu.NewManager(opts).GrantRecorded([]device.Use{use}, device.Container{Env: capabilities("all")})
}

func TestRecordedScanGivesTheSameEditsForAsLongAsItHolds(t *testing.T) {
	for name, c := range map[string]struct {
		harm func(n *node, tree string) error
		want string
	}{
		"a file has gone": {func(_ *node, tree string) error { return os.Remove(filepath.Join(tree, "bin/nvidia-smi")) }, "not whole"},
		"a reload":        {func(n *node, _ string) error { return n.Load() }, "modules have changed"},
		"another card":    {func(n *node, _ string) error { n.GPUs[0].UUID = "GPU-other"; return n.Update() }, "another GPU has taken the place"},
		"a card unbound":  {func(n *node, _ string) error { return os.RemoveAll(filepath.Join(n.Root, "proc/driver/nvidia/gpus")) }, "not bound"},
		"it has been split": {func(n *node, _ string) error {
			return os.MkdirAll(filepath.Join(n.Root, "proc/driver/nvidia/capabilities/gpu0/mig/gi1"), 0o755)
		}, "it has partitions"},
	} {
		t.Run(name, func(t *testing.T) {
			n := changeable(t, "A100:1", recorded)
			use, err := n.prepare("")
			require.NoError(t, err)
			want, err := n.Grant([]device.Use{use}, device.Container{Env: capabilities("all")})
			require.NoError(t, err)
			got, err := n.grantRecorded(use)
			require.NoError(t, err)
			assert.Equal(t, want, got)

			require.NoError(t, c.harm(n, got.Mounts[0].Source))
			_, err = n.grantRecorded(use)
			assert.ErrorContains(t, err, c.want)
		})
	}
}

func TestRecordedScanGivesNoPartitionThatWasReplacedByHand(t *testing.T) {
	n := changeable(t, "A100+MIG:1", recorded)
	ours, err := n.prepare("-mig-3g-20gb-4")
	require.NoError(t, err)
	_, err = n.grantRecorded(ours)
	require.NoError(t, err, "no scan has to have seen it")

	time.Sleep(1100 * time.Millisecond) // One that is younger cannot be told from its replacement.
	require.NoError(t, n.Wipe(0))
	require.NoError(t, n.AddPartition(0, "3g.20gb", 4, 1, 1))
	_, err = n.grantRecorded(ours)
	require.ErrorContains(t, err, "may have taken the place")

	_, err = n.scan()
	require.NoError(t, err)
	_, err = n.grantRecorded(ours)
	assert.ErrorIs(t, err, device.ErrPartitionLost)
}

func TestNothingIsRecordedWithNoStandby(t *testing.T) {
	assert.NoDirExists(t, filepath.Join(changeable(t, "A100:1").opts.RunDir, "gpus"))
}
