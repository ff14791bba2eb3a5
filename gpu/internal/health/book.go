package health

import (
	"errors"
	"io/fs"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/recorddir"
)

// Book holds the troubles of the node's GPUs, by UUID. It is safe for concurrent
// use. The disk is the truth, which two instances share, except for what could
// not be written: a full disk must not hide a fault.
type Book struct {
	rules Rules
	// disk is nil for a book that is kept in memory.
	disk *recorddir.Dir[record]

	mu      sync.Mutex
	records map[string]record
	unsaved map[string]bool
}

// NewBook returns the book in dir, or one in memory if that is empty. It does no I/O.
func NewBook(dir string, rules Rules) *Book {
	b := &Book{rules: rules, records: map[string]record{}, unsaved: map[string]bool{}}
	if dir != "" {
		b.disk = new(recorddir.NewDurable[record](dir))
	}
	return b
}

// edit reads the disk, lets change set records, and writes those.
func (b *Book) edit(change func(set func(uuid string, next record))) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	err := b.load()
	change(func(uuid string, next record) {
		next = next.afterRelapse()
		switch last, had := b.records[uuid]; {
		case next.empty() && had:
			delete(b.records, uuid)
			b.unsaved[uuid] = true
		case !next.empty() && !reflect.DeepEqual(last, next):
			b.records[uuid], b.unsaved[uuid] = next, true
		}
	})
	return errors.Join(err, b.save())
}

func (b *Book) load() error {
	if b.disk == nil {
		return nil
	}
	uuids, err := b.disk.Keys()
	if err != nil {
		return err
	}
	maps.DeleteFunc(b.records, func(uuid string, _ record) bool { return !b.unsaved[uuid] && !slices.Contains(uuids, uuid) })
	for _, uuid := range uuids {
		stored, readErr := b.disk.Get(uuid)
		known, inMemory := b.records[uuid]
		switch {
		case b.unsaved[uuid], errors.Is(readErr, fs.ErrNotExist):
		case readErr == nil:
			b.records[uuid] = stored
		case !inMemory:
			known.Last = time.Now().UTC()
			b.records[uuid] = known.raise(device.FaultUnknown, "its health record cannot be read", known.Last)
			fallthrough
		default:
			b.unsaved[uuid] = true
		}
	}
	return nil
}

func (b *Book) save() (err error) {
	for uuid := range b.unsaved {
		var failed error
		if next, stands := b.records[uuid]; b.disk != nil && stands {
			failed = b.disk.Put(uuid, next)
		} else if b.disk != nil {
			failed = b.disk.Delete(uuid)
		}
		if err = errors.Join(err, failed); failed == nil {
			delete(b.unsaved, uuid)
		}
	}
	return err
}

// of returns a GPU's record, with the GPU as it is now.
func (b *Book) of(gpu device.GPU, epoch string) record {
	r := b.records[gpu.UUID]
	gpu.Fault, gpu.Quarantine = r.GPU.Fault, r.GPU.Quarantine
	if r.GPU = gpu; r.Epoch == "" || gpu.Fault.Kind == "" && r.Waived == (probe.Symptoms{}) {
		r.Epoch = epoch
	}
	return r
}

// Sync takes in what the other instance has written.
func (b *Book) Sync() error { return b.edit(func(func(string, record)) {}) }

// Event notes what has befallen a GPU, and reports whether it is a fault.
func (b *Book) Event(gpu device.GPU, event probe.Event, epoch string) (fatal bool, err error) {
	err = b.edit(func(set func(string, record)) {
		var next record
		if next, fatal = b.of(gpu, epoch).afterEvent(event, b.rules, time.Now()); fatal {
			next.Epoch = epoch
		}
		if fatal || event.XID == ContainedXID {
			set(gpu.UUID, next)
		}
	})
	return fatal, err
}

// Scanned takes the cards that have answered a scan, and those that are lost.
func (b *Book) Scanned(cards []probe.Card, lost []device.GPU, epoch string, began time.Time) error {
	return b.edit(func(set func(string, record)) {
		for _, card := range cards {
			set(card.UUID, b.of(card.GPU, epoch).afterScan(card.Symptoms, epoch, began, b.rules))
		}
		answered := func(uuid string) bool {
			return slices.ContainsFunc(cards, func(card probe.Card) bool { return card.UUID == uuid })
		}
		for _, gpu := range lost {
			if r := b.of(gpu, epoch); r.Setup == nil {
				set(gpu.UUID, r.raise(device.FaultLost, lostReason, began))
			}
		}
		// A card that is still away after a reset has been taken out. Its quarantine waits for it.
		for uuid, r := range b.records {
			if !answered(uuid) && r.Epoch != epoch {
				r.Waived, r.Contained = probe.Symptoms{}, time.Time{}
				set(uuid, r.afterReset().recovered())
			}
		}
	})
}

// Quarantine keeps new work off a GPU until Clear is called.
func (b *Book) Quarantine(gpu device.GPU, reason, epoch string) error {
	return b.edit(func(set func(string, record)) {
		r := b.of(gpu, epoch)
		r.GPU.Quarantine = device.Fault{}
		set(gpu.UUID, r.quarantined(reason))
	})
}

// Clear ends a GPU's quarantine and fault. Its present symptoms raise no new one.
func (b *Book) Clear(gpu device.GPU) error {
	return b.edit(func(set func(string, record)) {
		r := b.records[gpu.UUID]
		gpu.Fault, gpu.Quarantine = device.Fault{}, device.Fault{}
		set(gpu.UUID, record{GPU: gpu, Epoch: r.Epoch, Symptoms: r.Symptoms, Waived: r.Symptoms})
	})
}

// Annotate returns an inventory with each GPU's trouble, and with the lost ones.
func (b *Book) Annotate(inventory device.Inventory) device.Inventory {
	b.mu.Lock()
	defer b.mu.Unlock()
	inventory.GPUs, inventory.Partitioned = slices.Clone(inventory.GPUs), slices.Clone(inventory.Partitioned)
	for _, list := range [][]device.GPU{inventory.GPUs, inventory.Partitioned} {
		for i := range list {
			known := b.records[list[i].UUID]
			if list[i].Quarantine, list[i].Resetting = known.GPU.Quarantine, known.Setup != nil; !b.rules.NoFaults {
				list[i].Fault, list[i].RecoveryAction = known.GPU.Fault, known.action()
			}
		}
	}
	// Nothing is known of a passed card's health.
	inventory.Passed = slices.Clone(inventory.Passed)
	for i, card := range inventory.Passed {
		inventory.Passed[i].Quarantine = b.records[card.UUID].GPU.Quarantine
	}
	for _, uuid := range slices.Sorted(maps.Keys(b.records)) {
		gpu := b.records[uuid].GPU
		taken := slices.ContainsFunc(inventory.All(), func(other device.GPU) bool { return other.UUID == uuid || other.Name == gpu.Name })
		if !taken && !b.rules.NoFaults && gpu.Name != "" && gpu.Fault.Kind != "" {
			// Only a card that answers can be reset.
			if gpu.RecoveryAction, gpu.Resetting = "", b.records[uuid].Setup != nil; b.records[uuid].action() != "" && !gpu.Resetting {
				gpu.RecoveryAction = device.RebootNode
			}
			inventory.Lost = append(inventory.Lost, gpu)
		}
	}
	return inventory
}
