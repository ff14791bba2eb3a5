package store

import (
	"fmt"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/internal/device"
)

// Claim records that one allocation of a ResourceClaim was prepared.
type Claim struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	UID       string `json:"uid"`
	// Allocation is the digest of the results and config that were prepared.
	Allocation string `json:"allocation"`
	// A record from another boot grants nothing and holds nothing.
	BootID     string    `json:"bootID"`
	PreparedAt time.Time `json:"preparedAt"`
	Devices    []Device  `json:"devices"`
	// Pending is set while the hardware is being changed. Such a record holds its devices, and grants nothing.
	Pending bool `json:"pending,omitempty"`
	// FromKubelet is set for what the kubelet has allocated to a pod's limits. The name and the UID are then the pod's.
	FromKubelet bool `json:"fromKubelet,omitempty"`
}

// Uses returns what the claim does with each of its devices.
func (c Claim) Uses() (uses []device.Use) {
	for _, d := range c.Devices {
		uses = append(uses, d.Use)
	}
	return uses
}

// Holding leaves admin access and slots out of Uses.
func (c Claim) Holding() []device.Use {
	return slices.DeleteFunc(c.Uses(), func(use device.Use) bool { return use.AdminAccess || use.IsSlot() })
}

// HasSlot reports whether the claim is for an IMEX channel, alone or beside GPUs.
func (c Claim) HasSlot() bool { return slices.ContainsFunc(c.Devices, Device.IsSlot) }

// State is as in status.Claim.
func (c Claim) State() string {
	if c.Pending {
		return "preparing"
	}
	return "prepared"
}

func (c Claim) String() string { return c.Namespace + "/" + c.Name }

// Device is one prepared result. It has identities only: device numbers change.
type Device struct {
	Request string `json:"request"`
	device.Use
	// Model and Fraction are for the audit log, as in device.Assignment.
	Model    string  `json:"model,omitempty"`
	Fraction float64 `json:"fraction,omitempty"`
}

// NewDevice returns the record of a use.
func NewDevice(request string, use device.Use, inventory device.Inventory) Device {
	d := Device{Request: request, Use: use}
	if card, ok := inventory.Holding(use.Name); ok {
		d.Model, d.Fraction = card.ProductName, card.FractionOf(use.Device, use.Share)
	}
	return d
}

// Entitlement records what a pod's containers are entitled to. Its claims never change, though
// their names in the pod's status can be edited. A pod whose claims all
// belong to other drivers has a record with no claims.
type Entitlement struct {
	Pod            device.Pod `json:"pod"`
	ServiceAccount string     `json:"serviceAccount"`
	// Claims is keyed by UID.
	Claims map[string]EntitledClaim `json:"claims"`
	// Containers is keyed by name, and leaves out those that get nothing.
	Containers map[string][]device.Assignment `json:"containers"`
	// Refusals says, by container name, why one cannot have what it asks for.
	Refusals map[string]string `json:"refusals,omitempty"`
}

// Of leaves out what NVIDIA's DRA driver gave under the same name. This
// one never prepares those devices, so a container that has one got it through CDI.
func (e Entitlement) Of(container string) device.Entitlement {
	own := slices.DeleteFunc(slices.Clone(e.Containers[container]), func(a device.Assignment) bool { return device.IsForeign(a.Device) })
	return device.Entitlement{ServiceAccount: e.ServiceAccount, Devices: own}
}

// IsFromKubelet reports whether the kubelet has allocated a device, and not the scheduler.
func (e Entitlement) IsFromKubelet(a device.Assignment) bool { return e.Claims[a.ClaimUID].FromKubelet }

// NeedsCheckpoint reports whether a container's devices hold only if the kubelet's checkpoint agrees.
func (e Entitlement) NeedsCheckpoint(container device.Container) bool {
	return container.Allocated || slices.ContainsFunc(e.Containers[container.Name], e.IsFromKubelet)
}

// CheckAllocated returns an error unless the kubelet has allocated a device to a container.
func (e Entitlement) CheckAllocated(container string) error {
	if !slices.ContainsFunc(e.Containers[container], e.IsFromKubelet) {
		return fmt.Errorf("it has a mount at %s, but the kubelet has allocated it no GPU", device.AllocationGuardPath)
	}
	return nil
}

// EntitledClaim is the allocation that a claim had when the pod was checked.
type EntitledClaim struct {
	Name       string `json:"name"`
	Allocation string `json:"allocation"`
	// FromKubelet is as in Claim.
	FromKubelet bool `json:"fromKubelet,omitempty"`
}
