package reconcile

import (
	"context"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/inventory"
	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Feature is one kind of change to the GPUs, such as a partition or a setting.
// Neither method may call NVML or change anything: the functions that they return do that.
type Feature interface {
	// Plan returns the changes that the uses need, or the reason why they are bound to fail.
	Plan(s *inventory.Snapshot, uses []Use) ([]Change, error)
	// Applied returns the changes that the feature has made and not reverted, given the journal's keys.
	Applied(s *inventory.Snapshot, keys []journal.Key) ([]Applied, error)
}

// Restorer is a Feature whose changes can be made again under running containers.
type Restorer interface {
	// Restores reports, with no I/O, whether a use needs any of them.
	Restores(use device.Use) bool
}

// Preserver is a Feature whose subject a reset takes from a card, whoever has set it. Both methods may call NVML.
type Preserver interface {
	// Preserve adds what it can read to a setup.
	Preserve(s *inventory.Snapshot, card device.GPU, setup *device.Setup)
	// Reinstate makes a card that has been reset fit the setup again. It leaves the journal as it is.
	Reinstate(ctx context.Context, s *inventory.Snapshot, card device.GPU, setup device.Setup) error
}

// Editor is a Feature that adds to the edits of its containers. It never calls NVML.
type Editor interface {
	Edit(edits *device.Edits, uses []device.Use, container device.Container) error
}

// Server is a Feature of devices that are on no card of NVML's, such as slots for IMEX channels. It sees only its own, and the other features see none.
type Server interface{ Serves(d device.Device) bool }

// sees reports whether a feature is to see a device.
func sees(feature Feature, d device.Device) bool {
	if server, ok := feature.(Server); ok {
		return server.Serves(d)
	}
	return d.OnNVIDIADriver()
}

// Use is a use with its card, if it is on one. A change may fill in the device's identity, which later features then see.
type Use struct {
	*device.Use
	Card device.GPU
}

// Change is something that uses need of the hardware.
type Change struct {
	Key journal.Key
	// Holds, unless nil, can tell that there is nothing to do, which spares a long hold of the lock.
	Holds func() (bool, error)
	// Apply has the key's lock held. It looks at the hardware, and writes to the journal before it changes that.
	Apply func(ctx context.Context) error
}

// Applied is a change that stands.
type Applied struct {
	Key journal.Key
	// Near reports whether it bears on a use's device, and NeededBy whether the use depends on it.
	Near, NeededBy func(device.Use) bool
	// Linger, unless zero, is how long it stays after its last use, for the next one. Only Collect reverts such a change.
	Linger time.Duration
	// Revert has the key's lock held, and deletes the journal's entry last.
	Revert func(ctx context.Context) error
}
