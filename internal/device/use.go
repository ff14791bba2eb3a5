package device

import (
	"fmt"
	"slices"
	"strings"
)

const (
	partitionInfix = "-mig-"
	monitorSuffix  = "-monitor"
)

// CardOf returns the name of the GPU that a named device is on.
func CardOf(device string) string {
	card, _, _ := strings.Cut(strings.TrimSuffix(strings.TrimSuffix(device, monitorSuffix), vfioSuffix), partitionInfix)
	return card
}

// IsMonitor reports whether a named device is a monitor.
func IsMonitor(device string) bool { return strings.HasSuffix(device, monitorSuffix) }

// Device is a whole GPU, a MIG partition, a card that is passed through, or a monitor: the view of a whole card
// that admin access can have while it is tainted, or its partitions or shares are in use.
// A slot for an IMEX channel is one too, and has only a name.
type Device struct {
	Name string `json:"name"`
	// UUID is empty for a partition that has yet to be made or looked up.
	UUID       string    `json:"uuid"`
	PCIAddress string    `json:"pciAddress"`
	Partition  Partition `json:"partition,omitzero"`
	Monitor    bool      `json:"monitor,omitempty"`
}

// Partition is one compute instance, in a GPU instance at some placement.
type Partition struct {
	Placement
	ParentUUID string `json:"parentUUID"`
	// Slices is as in Part.
	Slices int `json:"slices,omitempty"`
	// The IDs go with the UUID.
	InstanceID int `json:"instanceID"`
	ComputeID  int `json:"computeID"`
}

// ProfileName is such as "3g.20gb", or "1c.3g.20gb" for a part of one.
func (p Partition) ProfileName() string {
	if p.Slices == 0 {
		return p.Profile
	}
	return fmt.Sprintf("%dc.%s", p.Slices, p.Profile)
}

// IsPartition reports whether the device is a MIG partition.
func (d Device) IsPartition() bool { return d.Partition.Profile != "" }

// IsWhole reports whether the device is a whole GPU.
func (d Device) IsWhole() bool { return !d.IsPartition() && !d.Monitor && d.OnNVIDIADriver() }

// IsSlot reports whether the device stands for an IMEX channel, and is on no GPU.
func (d Device) IsSlot() bool { return IsSlot(d.Name) }

// OnNVIDIADriver reports whether a container needs that driver's nodes and files for the device.
func (d Device) OnNVIDIADriver() bool { return !d.IsSlot() && !d.IsVFIO() }

// CardUUID returns the UUID of the GPU that the device is on.
func (d Device) CardUUID() string {
	if d.IsPartition() {
		return d.Partition.ParentUUID
	}
	return d.UUID
}

// Overlaps reports whether two devices have any hardware in common. Parts of one
// GPU instance do not count, since whoever split it meant them to be used at once.
func (d Device) Overlaps(other Device) bool {
	a, b := d.Partition, other.Partition
	switch {
	case d.Monitor || other.Monitor || d.IsSlot() || CardOf(d.Name) != CardOf(other.Name):
		return false
	case d.Name == other.Name || !d.IsPartition() || !other.IsPartition():
		return true
	}
	return a.Overlaps(b.Placement) && (a.Placement != b.Placement || a.Slices == 0 || b.Slices == 0)
}

// NameAt returns the name of the card at a PCI address.
func NameAt(pciAddress string) string {
	return "gpu-" + strings.NewReplacer(":", "-", ".", "-").Replace(pciAddress)
}

// AddressOf is the reverse of NameAt.
func AddressOf(card string) string {
	return strings.Replace(strings.Replace(strings.TrimPrefix(card, "gpu-"), "-", ":", 2), "-", ".", 1)
}

// InMIGMode reports whether the card was in MIG mode when it was last looked at.
func (g GPU) InMIGMode() bool { return g.MIG != nil && g.MIG.Enabled }

// Whole returns the card as a device.
func (g GPU) Whole() Device { return Device{Name: g.Name, UUID: g.UUID, PCIAddress: g.PCIAddress} }

// Monitor returns the card's monitor.
func (g GPU) Monitor() Device {
	return Device{Name: g.Name + monitorSuffix, UUID: g.UUID, PCIAddress: g.PCIAddress, Monitor: true}
}

var profileInName = strings.NewReplacer("-", "-no", "+", "-", ".", "-")

// At returns the partition that spans a placement. Its name is the same whoever
// makes it, so an allocation keeps its meaning when that changes.
func (g GPU) At(placement Placement) Device {
	return g.PartOf(Instance{Placement: placement}, Part{})
}

// PartOf returns a partition that exists.
func (g GPU) PartOf(instance Instance, part Part) Device {
	p := Partition{Placement: instance.Placement, ParentUUID: g.UUID, Slices: part.Slices, InstanceID: instance.ID, ComputeID: part.ID}
	name := fmt.Sprintf("%s%s%s-%d", g.Name, partitionInfix, profileInName.Replace(p.ProfileName()), p.Start)
	if part.Slices != 0 {
		name += fmt.Sprint("-", part.ID)
	}
	return Device{Name: name, UUID: part.UUID, PCIAddress: g.PCIAddress, Partition: p}
}

// Existing returns the partitions that the card had when it was last looked at.
func (g GPU) Existing() (devices []Device) {
	if g.MIG != nil {
		for _, instance := range g.MIG.Instances {
			for _, part := range instance.Parts {
				devices = append(devices, g.PartOf(instance, part))
			}
		}
	}
	return devices
}

// Device returns what a name means on this card, whether or not it is offered.
func (g GPU) Device(name string) (Device, bool) {
	switch {
	case name == g.AsVFIO().Name:
		return g.AsVFIO(), g.VFIO.UUID != ""
	case name == g.Name:
		return g.Whole(), true
	case name == g.Name+monitorSuffix:
		return g.Monitor(), true
	case g.MIG == nil:
		return Device{}, false
	}
	for _, profile := range g.MIG.Profiles {
		for _, start := range profile.Starts {
			if candidate := g.At(profile.At(start)); candidate.Name == name {
				return candidate, true
			}
		}
	}
	return first(g.Existing(), func(d Device) bool { return d.Name == name })
}

// Device returns what a name means, on a card that answers or is passed through.
func (inv Inventory) Device(name string) (Device, bool) {
	if card, ok := inv.Holding(name); ok && (!card.VFIO.Bound || IsVFIO(name)) {
		return card.Device(name)
	}
	return Device{}, false
}

// WithUUID returns the GPU or the existing partition that has a UUID, with its card, if that answers.
func (inv Inventory) WithUUID(uuid string) (GPU, Device, bool) {
	for _, card := range inv.Present() {
		if found, ok := first(append(card.Existing(), card.Whole()), func(d Device) bool { return d.UUID == uuid }); ok {
			return card, found, true
		}
	}
	return GPU{}, Device{}, false
}

// Use is what one result of a claim does with a device. It is stored with the claim.
type Use struct {
	Device
	AdminAccess bool    `json:"adminAccess"`
	Options     Options `json:"options,omitzero"`

	ShareID string `json:"shareID,omitempty"`
	Share   Share  `json:"share,omitzero"`
	// Shared is set for a share that leaves room for others.
	Shared bool `json:"shared,omitempty"`
	// TimeSlice is one of TimeSlices, or empty to leave the GPU as it is.
	TimeSlice string `json:"timeSlice,omitempty"`
	MPS       MPS    `json:"mps,omitzero"`
	// Power is set only for a whole GPU that is not Shared.
	Power PowerSettings `json:"power,omitzero"`
	// VFIO is set for a card that is passed through.
	VFIO VFIOUse `json:"vfio,omitzero"`
	// Channel is set for a slot.
	Channel Channel `json:"channel,omitzero"`

	// Unknown marks a use whose record cannot be read. It may need any setting,
	// and any MPS daemon whose name begins with MPS.Daemon.
	Unknown bool `json:"-"`
}

// TimeSlices lists the intervals, in the order of nvidia-smi's numbers.
func TimeSlices() []string { return []string{"Default", "Short", "Medium", "Long"} }

// MPS puts a device under a daemon. The uses with one Daemon differ only in MemoryLimit.
type MPS struct {
	Daemon           string `json:"daemon"`
	ThreadPercentage *int   `json:"threadPercentage,omitempty"`
	// MemoryLimit is in bytes for each client, or 0 for none.
	MemoryLimit int64 `json:"memoryLimit,omitempty"`
	MultiUser   bool  `json:"multiUser,omitempty"`
	// OfDevice is set where all the shares of a device are clients of one daemon, whose name begins with the device's.
	OfDevice bool `json:"ofDevice,omitempty"`
}

// Conflicts reports whether two claims cannot have their uses at once.
func (u Use) Conflicts(other Use) bool {
	return !u.AdminAccess && !other.AdminAccess && u.Overlaps(other.Device) && (!u.Shared || !other.Shared || u.Name != other.Name)
}

// Demand returns the uses that the node's claims have at this moment.
type Demand func() ([]Use, error)

// Process is a compute process on a GPU.
type Process struct {
	PID int
	// Command is empty if it has left /proc, though the GPU still has its context.
	Command string
	// ContainerID is empty unless it is known to be in a container.
	ContainerID string
}

// Cards returns the names of the GPUs that some uses are on.
func Cards(uses []Use) (names []string) {
	for _, use := range uses {
		names = append(names, CardOf(use.Name))
	}
	slices.Sort(names)
	return slices.Compact(names)
}
