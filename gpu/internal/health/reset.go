package health

import (
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	// resetInterval is the least time between two automatic resets of a GPU.
	resetInterval = 24 * time.Hour

	resettingReason = "its reset has not ended"
	relapseReason   = "it has failed again within a day of its reset"
)

// action returns what would end the fault. A GPU that is lost with no XID has none, since it may have been unbound on purpose.
func (r record) action() device.RecoveryAction {
	switch kind := r.GPU.Fault.Kind; {
	case kind == "":
	case r.NeedsReboot || r.Symptoms.NeedsReboot && !r.Waived.NeedsReboot:
		return device.RebootNode
	case kind == device.FaultLost || r.Symptoms.RemapFailed:
	case r.needsReset() || r.Symptoms.NeedsReset && !r.Waived.NeedsReset || r.Symptoms.ECCErrors > r.Waived.ECCErrors:
		return device.ResetGPU
	}
	return ""
}

// quarantined keeps a quarantine that stands.
func (r record) quarantined(reason string) record {
	if r.GPU.Quarantine.Kind == "" {
		r.GPU.Quarantine = device.Fault{Kind: device.FaultQuarantine, Reason: reason, Since: time.Now().UTC().Truncate(time.Second)}
	}
	return r
}

// afterRelapse puts a GPU in quarantine if its last reset has not lasted. That outlasts a reboot, which a fault would not.
func (r record) afterRelapse() record {
	if time.Since(r.ResetAt) >= resetInterval {
		r.ResetAt = time.Time{}
	} else if r.Setup == nil && r.action() != "" {
		r = r.quarantined(relapseReason)
	}
	return r
}

func (r record) afterReset() record {
	if r.Setup = nil; r.GPU.Quarantine.Reason == resettingReason {
		r.GPU.Quarantine = device.Fault{}
	}
	return r
}

// BeginReset keeps new work off a GPU, and notes its setup. If an earlier reset
// was cut short it returns the setup from before that one, and reports so.
func (b *Book) BeginReset(gpu device.GPU, setup device.Setup, epoch string) (_ device.Setup, resumed bool, err error) {
	err = b.edit(func(set func(string, record)) {
		r := b.of(gpu, epoch)
		if resumed = r.Setup != nil; resumed {
			setup = *r.Setup
		}
		r.Setup = new(setup)
		set(gpu.UUID, r.quarantined(resettingReason))
	})
	return setup, resumed, err
}

func (b *Book) endReset(gpu device.GPU, change func(record) record) error {
	return b.edit(func(set func(string, record)) {
		r := b.records[gpu.UUID]
		gpu.Fault, gpu.Quarantine = r.GPU.Fault, r.GPU.Quarantine
		r.GPU = gpu
		set(gpu.UUID, change(r.afterReset()))
	})
}

// CancelReset is for a reset that has changed nothing. If the GPU takes none, only a reboot is left for its fault.
func (b *Book) CancelReset(gpu device.GPU, refused bool) error {
	return b.endReset(gpu, func(r record) record {
		r.NeedsReboot = r.NeedsReboot || refused && r.action() != ""
		return r
	})
}

// FailReset leaves a GPU with a fault that a reboot ends.
func (b *Book) FailReset(gpu device.GPU, epoch string) error {
	const reason = "its reset has failed"
	return b.endReset(gpu, func(r record) record {
		if b.rules.NoFaults {
			return r.quarantined(reason)
		}
		r.Epoch, r.Last, r.Shown, r.NeedsReset, r.NeedsReboot = epoch, time.Now().UTC(), false, true, true
		return r.raise(device.FaultXID, reason, r.Last)
	})
}

// CompleteReset ends the fault of a GPU that has passed its self-test.
func (b *Book) CompleteReset(gpu device.GPU, automatic bool) error {
	return b.endReset(gpu, func(r record) record {
		if r.Symptoms, r.Waived = (probe.Symptoms{}), (probe.Symptoms{}); automatic {
			r.ResetAt = time.Now().UTC()
		}
		return r.recovered()
	})
}
