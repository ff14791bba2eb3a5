// Package health decides which GPUs have a fault and when they have recovered,
// and keeps that on the node's disk.
package health

import (
	"fmt"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/internal/device"
)

const lostReason = "it does not answer"

// Rules are the operator's choices.
type Rules struct {
	IgnoredXIDs []uint64
	// QuietTime clears a fault that NVML shows no sign of. Zero means never.
	QuietTime time.Duration
	// NoFaults leaves only quarantines in force, since no scan would clear a fault.
	NoFaults bool
}

// record is what is known of one GPU's trouble.
type record struct {
	// GPU is how it was last seen, for when it is lost. It has the Fault and the Quarantine.
	GPU device.GPU `json:"gpu"`
	// Epoch changes with each boot and each loading of the module. Both reset the GPU.
	Epoch string `json:"epoch"`
	// Last is the time of the fault's latest event.
	Last time.Time `json:"last,omitzero"`
	// Shown is set once a scan has seen a symptom, whose going then proves a reset.
	Shown bool `json:"shown,omitempty"`
	// NeedsReset is set by an XID whose fault no quiet time ends.
	NeedsReset bool `json:"needsReset,omitempty"`
	// NeedsReboot is set for a GPU that has fallen off the bus, and for one that a reset could not mend.
	NeedsReboot bool `json:"needsReboot,omitempty"`
	// Setup is the card's from before a reset that has not ended, and ResetAt the end of its last automatic one.
	Setup   *device.Setup `json:"setup,omitempty"`
	ResetAt time.Time     `json:"resetAt,omitzero"`
	// Contained is the time of a contained memory error that no scan has counted yet.
	Contained time.Time `json:"contained,omitzero"`
	// Symptoms are the latest, and Waived those under which an operator cleared the fault.
	Symptoms probe.Symptoms `json:"symptoms,omitzero"`
	Waived   probe.Symptoms `json:"waived,omitzero"`
}

func (r record) empty() bool {
	_, troubled := r.GPU.Trouble()
	return !troubled && r.Waived == probe.Symptoms{} && r.Contained.IsZero() && r.ResetAt.IsZero()
}

func xidReason(xid uint64) string { return fmt.Sprint("XID ", xid) }

// needsReset goes by the reason too, since an older release notes nothing else.
func (r record) needsReset() bool {
	return r.NeedsReset || slices.ContainsFunc(resetXIDs, func(xid uint64) bool { return r.GPU.Fault.Reason == xidReason(xid) })
}

func (r record) recovered() record {
	r.GPU.Fault, r.Shown, r.NeedsReset, r.NeedsReboot, r.Last = device.Fault{}, false, false, false, time.Time{}
	return r
}

// raise keeps the first cause, which is mostly the true one.
func (r record) raise(kind device.FaultKind, reason string, now time.Time) record {
	if r.GPU.Fault.Kind == "" || r.GPU.Fault.Kind == device.FaultLost && kind != device.FaultLost {
		r.GPU.Fault = device.Fault{Kind: kind, Reason: reason, Since: now.UTC().Truncate(time.Second)}
	}
	return r
}

// afterEvent reports false for an event that is no fault.
func (r record) afterEvent(event probe.Event, rules Rules, now time.Time) (record, bool) {
	reason := "an uncorrectable ECC error"
	switch event.Kind {
	case device.FaultLost:
		reason = lostReason
	case device.FaultXID:
		if event.XID == ContainedXID {
			r.Contained = now.UTC()
		}
		if rules.ignores(event.XID) {
			return r, false
		}
		reason, r.NeedsReset = xidReason(event.XID), r.NeedsReset || slices.Contains(resetXIDs, event.XID)
		r.NeedsReboot = r.NeedsReboot || event.XID == offTheBusXID
	}
	r.Last = now.UTC()
	return r.raise(event.Kind, reason, now), true
}

// afterScan judges a GPU that has answered a scan which began at the given time.
func (r record) afterScan(symptoms probe.Symptoms, epoch string, began time.Time, rules Rules) record {
	reset := r.Epoch != epoch
	if reset {
		r = r.afterReset()
	} else if r.Setup != nil {
		return r // Its self-test will tell.
	}
	if reset || symptoms == (probe.Symptoms{}) {
		r.Waived = probe.Symptoms{}
	}
	// A contained error is counted like any other. One that is not contained has an event of its own.
	if !r.Contained.IsZero() && !reset && r.GPU.Fault.Kind == "" {
		r.Waived.ECCErrors = symptoms.ECCErrors
	}
	if began.After(r.Contained) {
		r.Contained = time.Time{}
	}
	r.Epoch, r.Symptoms = epoch, symptoms
	switch fault := r.GPU.Fault; {
	case symptoms.RemapFailed && !r.Waived.RemapFailed:
		r = r.raise(device.FaultECC, "no spare memory row is left", began)
	case symptoms.ECCErrors > r.Waived.ECCErrors:
		r = r.raise(device.FaultECC, "uncorrectable ECC errors since its last reset", began)
	case symptoms.NeedsReboot && !r.Waived.NeedsReboot:
		r = r.raise(device.FaultXID, "the NVIDIA driver asks for a reboot", began)
	case symptoms.NeedsReset && !r.Waived.NeedsReset:
		r = r.raise(device.FaultXID, "the NVIDIA driver asks for a reset", began)
	default:
		quiet := began.Sub(r.Last)
		if quiet > 0 && (reset || r.Shown || fault.Kind == device.FaultLost || rules.QuietTime > 0 && quiet >= rules.QuietTime && !r.needsReset()) {
			return r.recovered()
		}
		return r
	}
	r.Shown = true
	return r
}
