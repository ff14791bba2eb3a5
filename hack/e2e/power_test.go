//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
)

const powerAllowed = "--set=power.allowed={powerLimitWatts,gpuClockMHz},power.minWatts=250"

func powerConfig(watts, megahertz int) string {
	return fmt.Sprintf(`%s,"powerLimitWatts":%d,"gpuClockMHz":%d}`, ownConfig, watts, megahertz)
}

func TestClaimSetsPowerAndClockAndTheEarlierOnesComeBack(t *testing.T) {
	s := begin(t)
	kernel := s.useGPUs("H100:1")
	hasPower := func(milliwatts, megahertz int) func(context.Context) error {
		return func(context.Context) error {
			state, err := kernel.State(0)
			if err == nil && (state.PowerLimit != milliwatts || state.LockedClock != megahertz) {
				err = fmt.Errorf("the GPU has %+v", state)
			}
			return err
		}
	}
	const administrators = 450_000
	require.NoError(t, kernel.SetPower(0, administrators, 0))
	s.template("capped", withConfig(oneGPU(), powerConfig(300, 1200)))
	p := s.start(pod("capped", container("main", stay, "capped")))
	s.event("capped", "powerLimitWatts: Forbidden: the chart's power.allowed")

	s.undo(reinstall)
	s.upgrade("--wait", powerAllowed)
	s.gpus(p, "main")
	require.NoError(t, hasPower(300_000, 1200)(t.Context()))
	assert.Equal(t, device.PowerSettings{LimitWatts: 300, ClockMHz: 1200}, s.record(p, audit.Inject).Devices[0].Power)
	s.says("(300 W, 1200 MHz)", "status")
	require.NoError(t, kernel.SetPower(0, 0, 0))
	s.crash(p, "main")
	s.regains(p, 1)
	require.NoError(t, hasPower(300_000, 1200)(t.Context()), "what a reset took away is back before the container")
	require.NoError(t, s.clear(t.Context()))
	require.NoError(t, hasPower(administrators, 0)(t.Context()))

	for watts, refusal := range map[int]string{249: "on this node it must be at least 250", 701: "takes from 200 to 700, not 701"} {
		name := fmt.Sprint("at-", watts)
		s.template(name, withConfig(oneGPU(), powerConfig(watts, 1200)))
		s.start(pod(name, container("main", stay, name)))
		s.event(name, refusal)
		require.NoError(t, s.clear(t.Context()))
		s.eventually(hasPower(administrators, 0))
	}

	t.Log("the driver dies between setting the power and recording the claim")
	s.inject("nvmlDeviceSetPowerManagementLimit", sim.Fault{Delay: time.Hour, After: true, Times: 1})
	s.template("cut-short", withConfig(oneGPU(), powerConfig(350, 1500)))
	p = s.start(pod("cut-short", container("main", stay, "cut-short")))
	s.eventually(hasPower(350_000, 1500))
	s.forceDelete(p)
	require.NoError(t, kill(findDriver, 0)(t.Context()))
	s.eventually(hasPower(administrators, 0))
}
