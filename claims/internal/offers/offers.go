// Package offers decides what each card offers to the scheduler. It does no I/O.
package offers

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpugraft/gpugraft/claims/internal/features"
	"github.com/gpugraft/gpugraft/claims/internal/packing"
	"github.com/gpugraft/gpugraft/internal/device"
)

// State is all that a decision depends on.
type State struct {
	Inventory device.Inventory
	Settings  Settings
	Features  features.Set
	// Held has each device that is allocated.
	Held map[string]Holding
}

// Card is one GPU's offer.
type Card struct {
	device.GPU
	// Devices are in the order in which the scheduler should try them.
	Devices []Device
	// Counters is nil unless the devices overlap.
	Counters packing.Counters
	// Standing are the partitions of its layout, which are to exist with no claim.
	Standing []device.Device
	// Shortfall says why it offers nothing, or less than was asked for.
	Shortfall string
	Excluded  bool
	// Monitored is set where the scheduler might not give admin access the card itself, which then has a monitor.
	Monitored bool
}

// Device is one that is offered.
type Device struct {
	device.Device
	Cost   packing.Counters
	Shares Shares
	// Multiprocessors is set for a partition.
	Multiprocessors int
}

// Decide returns the cards in the order in which the scheduler should try them.
// It fills one before it opens the next, and those that NVLink joins are neighbours.
func (s State) Decide() (cards []Card) {
	for _, gpu := range byLinks(s.Inventory.All()) {
		card := Card{GPU: gpu, Excluded: slices.ContainsFunc(s.Settings.Excluded, func(selector device.Selector) bool { return selector.Matches(gpu) })}
		if !card.Excluded && !gpu.VFIO.Bound {
			s.fill(&card)
			s.share(&card)
			if gpu.Unready != "" {
				card.Devices, card.Counters, card.Shortfall = nil, nil, gpu.Unready
			}
		}
		// A card that offers nothing may still have tenants, whom no counter would then count.
		if !card.Excluded && (gpu.VFIO.Bound || len(card.Devices) > 0) {
			s.addVFIO(&card)
		}
		_, troubled := gpu.Trouble()
		if troubled && !s.Features.Taints {
			card.Devices, card.Counters = nil, nil
		}
		// The scheduler holds taints against admin access too, and counts it against a device's shares.
		card.Monitored = !card.Excluded && !gpu.VFIO.Bound && (card.Monitored || troubled || s.sharing() || len(card.Devices) == 0)
		cards = append(cards, card)
	}
	s.spread(cards)
	return cards
}

// byLinks moves each GPU up behind the first of its NVLink group.
func byLinks(gpus []device.GPU) []device.GPU {
	first := map[string]string{}
	for _, gpu := range gpus {
		if gpu.NVLinkGroup != "" && first[gpu.NVLinkGroup] == "" {
			first[gpu.NVLinkGroup] = gpu.Name
		}
	}
	slices.SortStableFunc(gpus, func(a, b device.GPU) int {
		return cmp.Compare(cmp.Or(first[a.NVLinkGroup], a.Name), cmp.Or(first[b.NVLinkGroup], b.Name))
	})
	return gpus
}

func (s State) fill(c *Card) {
	enabled := c.InMIGMode()
	switchable := c.MIG != nil && c.MIG.Switchable && s.Settings.SwitchMode
	layout := slices.IndexFunc(s.Settings.Layouts, func(l Layout) bool { return l.matches(c.GPU) })
	onDemand := s.Features.Counters != features.NoCounters
	if !enabled && (!switchable || !onDemand && layout < 0) {
		c.Devices = []Device{{Device: c.Whole()}}
		return
	}

	handMade := c.MIG.HandMade()
	for _, instance := range handMade {
		for _, part := range instance.Parts {
			if part.UUID != "" {
				c.Devices = append(c.Devices, Device{Device: c.PartOf(instance, part), Multiprocessors: part.Multiprocessors})
			}
		}
	}
	why := "the cluster has no partitionable devices, and the chart's mig.layouts has no entry for the " + c.ProductName
	switch {
	case len(c.MIG.Profiles) == 0:
		why = "NVML lists no MIG profile for it"
	case onDemand:
		s.addOnDemand(c, switchable && len(handMade) == 0)
		why = "none of the chart's mig.profiles is one of its own, or has room beside its hand-made instances"
	case layout >= 0:
		s.addLayout(c, s.Settings.Layouts[layout])
		why = ""
	}
	if len(c.Devices) == 0 && why != "" {
		c.Shortfall = "it is in MIG mode, and offers nothing: " + why
	}
	c.Monitored = true
}

func (s State) addOnDemand(c *Card, whole bool) {
	budget := packing.NewBudget(c.MIG.Profiles)
	left := budget.Total
	for _, instance := range c.MIG.HandMade() {
		left, _ = left.Less(budget.Cost(instance.Placement))
	}
	before := len(c.Devices)
	if whole {
		c.Devices = append(c.Devices, Device{Device: c.Whole(), Cost: left})
	}
	for _, placement := range packing.Order(c.MIG.Profiles) {
		profile, _ := c.MIG.Profile(placement.Profile)
		offered := Device{Device: c.At(placement), Cost: budget.Cost(placement), Multiprocessors: profile.Multiprocessors}
		// The scheduler counts only the devices that are listed, so an allocated one has to stay.
		_, held := s.Held[offered.Name]
		listed := len(s.Settings.Profiles) == 0 || slices.Contains(s.Settings.Profiles, placement.Profile)
		if _, fits := left.Less(offered.Cost); fits && (listed || held) {
			c.Devices = append(c.Devices, offered)
		}
	}
	if len(c.Devices) > before {
		c.Counters = left
	}
	c.countMemory()
}

// countMemory has each of a partitioned card's devices consume its memory. The total must never be what
// refuses one, though a hand-made one may be counted twice: for its tenant, and for admin access.
func (c *Card) countMemory() {
	if len(c.Devices) == 0 {
		return
	}
	total := max(int(c.MemoryBytes), packing.MostMemory(c.MIG.Profiles))
	for i, offered := range c.Devices {
		size := c.MemoryBytes
		if profile, ok := c.MIG.Profile(offered.Partition.Profile); ok {
			size = profile.MemoryBytes
		}
		if offered.Cost == nil {
			total += 2 * int(size)
		}
		c.Devices[i].Cost = offered.Cost.With(packing.Memory, int(size))
	}
	c.Counters = c.Counters.With(packing.Memory, total)
}

// addLayout offers a partition once it exists. One that a claim of an earlier
// layout is in the way of waits for that claim to go.
func (s State) addLayout(c *Card, layout Layout) {
	placements, err := packing.Place(layout.Profiles, c.MIG, c.MIG.HandMade())
	switch {
	case err != nil:
		c.Shortfall = fmt.Sprintf("the layout for %s is not applied: %v", layout.Model, err)
	case len(placements) < len(layout.Profiles):
		c.Shortfall = fmt.Sprintf("hand-made instances leave room for %d of the %d partitions of the layout for %s", len(placements), len(layout.Profiles), layout.Model)
	case len(placements) == 0 && len(c.Devices) == 0:
		c.Shortfall = fmt.Sprintf("it is in MIG mode, and offers nothing: the layout for %s is empty", layout.Model)
	}
	for _, placement := range packing.Order(c.MIG.Profiles) {
		wanted := c.At(placement)
		if !slices.Contains(placements, placement) || s.inTheWay(c.GPU, wanted) {
			continue
		}
		c.Standing = append(c.Standing, wanted)
		profile, _ := c.MIG.Profile(placement.Profile)
		for _, existing := range c.Existing() {
			if existing.Name == wanted.Name && existing.UUID != "" {
				c.Devices = append(c.Devices, Device{Device: existing, Multiprocessors: profile.Multiprocessors})
			}
		}
	}
}

func (s State) inTheWay(gpu device.GPU, wanted device.Device) bool {
	for name := range s.Held {
		if held, ok := gpu.Device(name); ok && name != wanted.Name && held.Overlaps(wanted) {
			return true
		}
	}
	return false
}
