package nri

import (
	"context"

	"github.com/gpugraft/gpugraft/internal/doctor"
	"github.com/gpugraft/gpugraft/internal/serving"
	"github.com/gpugraft/gpugraft/nri/internal/settings"
)

// checkStandby says what a container that restarts would get, were the driver away.
func (d *Diagnosis) checkStandby(context.Context) doctor.Outcome {
	const readLog = "Read the log of this node's gpugraft-standby pod."
	guarded := "a guarded container fails to start, since the runtime's default NRI validator is off"
	if setting, _ := settings.Last(settings.OfRuntime(d.opts.Host, d.runtime.Load().name), "enable", "nri_enable_default_validator"); setting.Value == "true" {
		guarded = "a guarded container waits, since the runtime's default NRI validator is on"
	}
	switch driver, standby := serving.Driver.Connected(d.opts.RunDir), serving.Standby.Connected(d.opts.RunDir); {
	case driver && standby:
		return doctor.Passed("the driver and the standby are both connected to the runtime; while neither is, " + guarded)
	case standby:
		return doctor.Warned("only the standby is connected to the runtime; while neither is, "+guarded, "Read the log of this node's gpugraft pod.")
	case driver || d.opts.Standby:
		return doctor.Warned("the standby is not connected to the runtime, so while the driver is away a container starts without its GPU, and "+guarded, readLog)
	}
	return doctor.Skip("no standby runs, so while the driver is away a container starts without its GPU, and " + guarded)
}
