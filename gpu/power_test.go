package gpu_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/device"
)

// powered returns a use of the first card.
func (n *node) powered(watts, megahertz int) []device.Use {
	inventory, _ := n.Inventory()
	return []device.Use{{Device: inventory.GPUs[0].Whole(), Power: device.PowerSettings{LimitWatts: watts, ClockMHz: megahertz}}}
}

// power returns a card's limit in milliwatts and its locked clock. Each is 0 for the default.
func (n *node) power(gpu int) [2]int {
	state, err := n.State(gpu)
	require.NoError(n.t, err)
	return [2]int{state.PowerLimit, state.LockedClock}
}

func TestPowerSettingsComeBackAfterAResetAndGoWithTheLastClaim(t *testing.T) {
	n := changeable(t, "H100:2")
	require.NoError(t, n.SetPower(0, 450_500, 0))
	first := n.powered(300, 1200)
	assert.Equal(t, []bool{false, true}, []bool{n.CanDrift(n.powered(0, 0)[0]), n.CanDrift(first[0])})
	_, err := n.Prepare(t.Context(), first)
	require.NoError(t, err)
	assert.Equal(t, [][2]int{{300_000, 1200}, {}}, [][2]int{n.power(0), n.power(1)})

	require.NoError(t, n.SetPower(0, 0, 0))
	require.NoError(t, n.Restore(t.Context(), func() ([]device.Use, error) { return first, nil }))
	assert.Equal(t, [2]int{300_000, 1200}, n.power(0))
	unreadable := []device.Use{{Device: first[0].Device, Unknown: true}}
	require.NoError(t, n.Collect(t.Context(), func() ([]device.Use, error) { return unreadable, nil }))
	assert.Equal(t, [2]int{300_000, 1200}, n.power(0), "a claim whose record cannot be read may need them")

	// The next claim comes before the first one's changes have been undone.
	next := n.powered(250, 0)
	assert.False(t, n.Fits(n.powered(0, 0)))
	require.NoError(t, n.Release(t.Context(), next, func() ([]device.Use, error) { return next, nil }))
	_, err = n.Prepare(t.Context(), next)
	require.NoError(t, err)
	assert.Equal(t, [2]int{250_000, 0}, n.power(0))
	require.NoError(t, n.Release(t.Context(), next, nobody))
	assert.Equal(t, [2]int{450_500, 0}, n.power(0), "the administrator's own")
	assert.True(t, n.Fits(n.powered(0, 0)))
}

func TestPowerSettingsAreUndoneAfterACrash(t *testing.T) {
	for _, setter := range []string{"nvmlDeviceSetPowerManagementLimit", "nvmlDeviceSetGpuLockedClocks"} {
		t.Run(setter, func(t *testing.T) {
			n := changeable(t, "H100:1")
			require.NoError(t, n.SetPower(0, 450_000, 0))
			require.NoError(t, n.Inject(setter, sim.Fault{Crash: true, After: true, Times: 1}))
			_, err := n.Prepare(t.Context(), n.powered(300, 1200))
			require.ErrorIs(t, err, device.ErrPartlyPrepared)
			assert.NotEqual(t, [2]int{450_000, 0}, n.power(0))

			_, err = n.scan() // A new instance, which has only the journal.
			require.NoError(t, err)
			require.NoError(t, n.Collect(t.Context(), nobody))
			assert.Equal(t, [2]int{450_000, 0}, n.power(0))
		})
	}
}

func TestPowerLimitGoesBackToTheDefaultIfItsEntryIsDamaged(t *testing.T) {
	n := changeable(t, "H100:1")
	uses, err := n.Prepare(t.Context(), n.powered(300, 0))
	require.NoError(t, err)
	assert.NoDirExists(t, filepath.Join(n.opts.RunDir, "changes"), "the first release would take it for a time slice there")
	require.NoError(t, os.Truncate(filepath.Join(n.opts.RunDir, "settings", uses[0].Name+".power-limit.json"), 3))
	require.NoError(t, n.Collect(t.Context(), nobody))
	assert.Zero(t, n.power(0))
}

func TestPowerSettingsThatTheCardRefusesChangeNothing(t *testing.T) {
	n := changeable(t, "L4:1")
	require.NoError(t, n.SetPower(0, 0, 900))
	for want, uses := range map[string][]device.Use{
		"powerLimitWatts: gpu-0000-19-00-0 (NVIDIA L4) takes from 40 to 72, not 73": n.powered(73, 0), "from 40 to 72, not 39": n.powered(39, 0),
		"gpuClockMHz: gpu-0000-19-00-0 (NVIDIA L4) takes from 210 to 2040, not 2041": n.powered(0, 2041), "from 210 to 2040, not 209": n.powered(0, 209),
	} {
		_, err := n.Prepare(t.Context(), uses)
		require.ErrorContains(t, err, want)
		require.NotErrorIs(t, err, device.ErrPassing)
		require.NoError(t, n.Release(t.Context(), uses, nobody))
	}
	assert.Equal(t, [2]int{0, 900}, n.power(0), "the administrator's lock stays")

	for _, setter := range []string{"nvmlDeviceSetPowerManagementLimit", "nvmlDeviceSetGpuLockedClocks", "nvmlDeviceResetGpuLockedClocks"} {
		require.NoError(t, n.Inject(setter, sim.Fault{Error: sim.NoPermission}))
	}
	for want, uses := range map[string][]device.Use{"set the power limit of": n.powered(40, 0), "lock the clock of": n.powered(0, 210)} {
		_, err := n.Prepare(t.Context(), uses)
		require.ErrorContains(t, err, want)
		require.NoError(t, n.Release(t.Context(), uses, nobody))
	}
	assert.True(t, n.Fits(n.powered(0, 0)), "nothing is in the next claim's way")
}
