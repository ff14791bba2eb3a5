// Package device holds the plain data that the gpu, claims and nri packages
// pass to each other: what the node has, which container is asking, and what
// that container is given.
package device

import (
	"cmp"
	"slices"
	"time"
)

// Inventory lists the node's GPUs.
type Inventory struct {
	// DriverVersion is spelled as NVIDIA spells it, such as "550.163.01".
	DriverVersion string `json:"driverVersion"`
	// CUDAVersion is 1000*major + 10*minor, or 0 where it is not known.
	CUDAVersion int `json:"cudaVersion"`
	// GPUs can be used whole, and Partitioned ones are in MIG mode.
	GPUs        []GPU `json:"gpus"`
	Partitioned []GPU `json:"partitioned,omitempty"`
	// Passed ones are on a VFIO driver, or on their way to or from one. NVML knows nothing of them.
	Passed []GPU `json:"passed,omitempty"`
	// Lost ones no longer answer, and are described as they were last seen.
	Lost []GPU `json:"lost,omitempty"`
}

// GPU describes one card. Only Name, UUID, PCIAddress, Index and Minor are
// certain; the other fields are zero where the driver does not report them.
type GPU struct {
	// Name derives from the PCI address, so it outlasts a renumbering.
	Name       string `json:"name"`
	UUID       string `json:"uuid"`
	PCIAddress string `json:"pciAddress"`
	Index      int    `json:"index"`
	Minor      int    `json:"minor"`

	ProductName       string `json:"productName"`
	Brand             string `json:"brand"`
	Architecture      string `json:"architecture"`
	ComputeCapability string `json:"computeCapability"`
	AddressingMode    string `json:"addressingMode"`
	MemoryBytes       uint64 `json:"memoryBytes"`

	// NVLinkGroup is equal for the GPUs that NVLink joins.
	NVLinkGroup string `json:"nvlinkGroup,omitempty"`
	// Clique is equal for the GPUs, on any node, that NVLink joins. It is CLUSTER_UUID.CLIQUE_ID.
	Clique string `json:"clique,omitempty"`
	// MIGCapable is set if the card has a MIG mode, on or off.
	MIGCapable bool `json:"migCapable,omitempty"`
	// MemoryLimits is set if the kernel can limit the memory that a container takes of the whole card.
	MemoryLimits bool `json:"memoryLimits,omitempty"`
	// MIG is nil unless the card is in MIG mode, or can be switched to it.
	MIG *MIG `json:"mig,omitempty"`

	// VFIO is zero unless the card is passed through, or may be rebound for that.
	VFIO VFIO `json:"vfio,omitzero"`

	// Unready, unless empty, says why CUDA cannot start on the card yet. That is no fault, and ends no pod.
	Unready string `json:"unready,omitempty"`

	Fault      Fault `json:"fault,omitzero"`
	Quarantine Fault `json:"quarantine,omitzero"`
	// RecoveryAction is empty unless it is known what ends the Fault.
	RecoveryAction RecoveryAction `json:"recoveryAction,omitempty"`
	// Resetting is set from the beginning of a reset until the card has been tested. It is in Quarantine meanwhile.
	Resetting bool `json:"resetting,omitempty"`
}

// FaultKind says what is wrong with a GPU.
type FaultKind string

// The kinds. FaultUnknown stands for a fault whose record was damaged.
const (
	FaultXID        FaultKind = "xid"
	FaultECC        FaultKind = "ecc"
	FaultLost       FaultKind = "lost"
	FaultUnknown    FaultKind = "unknown"
	FaultQuarantine FaultKind = "quarantine"
)

// FaultKinds lists them all.
func FaultKinds() []FaultKind {
	return []FaultKind{FaultXID, FaultECC, FaultLost, FaultUnknown, FaultQuarantine}
}

// Fault keeps new work off a GPU. The zero value is no fault.
type Fault struct {
	Kind   FaultKind `json:"kind"`
	Reason string    `json:"reason"`
	Since  time.Time `json:"since"`
}

// Trouble returns a GPU's fault, or else its quarantine, and whether it has either.
func (g GPU) Trouble() (Fault, bool) {
	trouble := cmp.Or(g.Fault, g.Quarantine)
	return trouble, trouble.Kind != ""
}

// Find returns the first of the GPUs that can be used whole that matches.
func (inv Inventory) Find(match func(GPU) bool) (GPU, bool) { return first(inv.GPUs, match) }

// Present returns the cards that answer, by name.
func (inv Inventory) Present() []GPU { return byName(inv.GPUs, inv.Partitioned) }

// All returns the passed and the lost cards too.
func (inv Inventory) All() []GPU { return byName(inv.GPUs, inv.Partitioned, inv.Passed, inv.Lost) }

// Card returns the card that a named device is on, if that answers.
func (inv Inventory) Card(device string) (GPU, bool) {
	name := CardOf(device)
	return first(slices.Concat(inv.GPUs, inv.Partitioned), func(gpu GPU) bool { return gpu.Name == name })
}

// Holding is Card, also for one that is passed through.
func (inv Inventory) Holding(device string) (GPU, bool) {
	inv.GPUs = slices.Concat(inv.GPUs, inv.Passed)
	return inv.Card(device)
}

func byName(lists ...[]GPU) []GPU {
	all := slices.Concat(lists...)
	slices.SortFunc(all, func(a, b GPU) int { return cmp.Compare(a.Name, b.Name) })
	return all
}

func first[T any](list []T, match func(T) bool) (found T, ok bool) {
	if i := slices.IndexFunc(list, match); i >= 0 {
		return list[i], true
	}
	return found, false
}
