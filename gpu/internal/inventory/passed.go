package inventory

import (
	"maps"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/internal/device"
)

// bus is one look at the GPUs' PCI drivers, by address. Of a card that NVIDIA's module has, it knows only the VFIO.
type bus map[string]device.GPU

// ReadBus looks at the GPUs' PCI drivers, and returns whether they have changed. It does nothing where passthrough is off.
func (c *Cards) ReadBus() (changed bool) {
	if c.opts.Bus == nil {
		return false
	}
	c.busTurn.Lock()
	defer c.busTurn.Unlock()
	next := bus{}
	for address, found := range c.opts.Bus.GPUs() {
		card := device.GPU{Name: device.NameAt(address), UUID: found.UUID, PCIAddress: address, Index: -1, Minor: -1, ProductName: found.ProductName}
		// A card that gpugraft has rebound keeps its identity, and so its quarantine.
		if entry, rebound, _ := c.opts.Journal.Get(journal.DriverKey(card.Name)); rebound {
			if found.Bound, found.Rebound = true, true; entry.Card.UUID != "" {
				card = entry.Card
			}
		}
		card.VFIO = found
		next[address] = card
	}
	if changed = !maps.Equal(*c.bus.Swap(&next), next); changed {
		c.publish()
	}
	return changed
}

// passed reports whether NVIDIA's module is not meant to have a card.
func (b bus) passed(card device.GPU) bool { return b[card.PCIAddress].VFIO.Bound }

// allPassed reports whether the node has GPUs, and needs no NVIDIA driver for any.
func (b bus) allPassed() bool {
	return len(b) > 0 && !slices.ContainsFunc(slices.Collect(maps.Values(b)), func(card device.GPU) bool { return !card.VFIO.Bound })
}

// overlay corrects the inventory of a scan, which takes longer than a rebinding.
func (b bus) overlay(inventory device.Inventory, rebind bool) device.Inventory {
	if len(b) == 0 {
		return inventory
	}
	for _, list := range []*[]device.GPU{&inventory.GPUs, &inventory.Partitioned} {
		*list = slices.DeleteFunc(slices.Clone(*list), b.passed)
		for i := 0; rebind && i < len(*list); i++ {
			(*list)[i].VFIO = b[(*list)[i].PCIAddress].VFIO
		}
	}
	for _, address := range slices.Sorted(maps.Keys(b)) {
		if b.passed(b[address]) {
			inventory.Passed = append(inventory.Passed, b[address])
		}
	}
	return inventory
}

// ScannedSince returns a card, and whether it has answered a scan that began after a time.
func (s *Snapshot) ScannedSince(card string, after time.Time) (device.GPU, bool) {
	found, present := s.Inventory.Card(card)
	return found, present && s.began.After(after) && !slices.Contains(s.missed, found.UUID) && !s.cards[found.UUID].carried
}
