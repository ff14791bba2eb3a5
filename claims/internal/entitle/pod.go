package entitle

import (
	"slices"

	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Pod is one pod's entitlement.
type Pod struct {
	store.Entitlement
	// ReportOnly marks that of a finished pod, which grants nothing.
	ReportOnly bool
}

// Assignments returns this driver's devices on GPUs, of all containers.
func (p Pod) Assignments() []device.Assignment {
	return slices.DeleteFunc(p.WithSlots(), device.Assignment.IsSlot)
}

// WithSlots adds the slots for IMEX channels to those.
func (p Pod) WithSlots() (all []device.Assignment) {
	for container := range p.Containers {
		all = append(all, p.Of(container).Devices...)
	}
	return all
}

// HasSlot reports whether a container has one.
func (p Pod) HasSlot() bool { return slices.ContainsFunc(p.WithSlots(), device.Assignment.IsSlot) }

// HasClaim reports whether the scheduler has allocated one of this driver's devices to the pod. Admin access counts only where asked for.
func (p Pod) HasClaim(admin bool) bool {
	return slices.ContainsFunc(p.Assignments(), func(a device.Assignment) bool { return !p.IsFromKubelet(a) && (admin || !a.AdminAccess) })
}

// HoldsForeignDevice reports whether the pod has a GPU from NVIDIA's DRA driver.
func (p Pod) HoldsForeignDevice() bool {
	for _, assignments := range p.Containers {
		if slices.ContainsFunc(assignments, func(a device.Assignment) bool { return device.IsForeign(a.Device) && !a.AdminAccess }) {
			return true
		}
	}
	return false
}

// InUse returns the assignments of some pods and containers, each once, and none with admin access.
func InUse(live []Pod, holding []device.Holder) (all []device.Assignment) {
	type key struct{ claimUID, device, shareID string }
	seen := map[key]bool{}
	note := func(a device.Assignment) {
		if k := (key{a.ClaimUID, a.Device, a.ShareID}); !a.AdminAccess && !seen[k] {
			all, seen[k] = append(all, a), true
		}
	}
	for _, found := range live {
		for _, a := range found.Assignments() {
			note(a)
		}
	}
	for _, holder := range holding {
		note(holder.Assignment)
	}
	return all
}
