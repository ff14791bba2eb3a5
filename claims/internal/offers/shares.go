package offers

import (
	"cmp"
	"slices"

	"github.com/gpugraft/gpugraft/claims/internal/features"
	"github.com/gpugraft/gpugraft/claims/internal/packing"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Holding says how a device is allocated. The zero value is whole.
type Holding struct {
	AsShares bool
	// Terms are those under which it was given out, or zero if that is not known.
	Terms Shares
	// Taken is the number of its counted shares that are out.
	Taken int
}

// With adds one of the device's assignments.
func (h Holding) With(a device.Assignment) Holding {
	h.AsShares, h.Taken = h.AsShares || a.ShareID != "", h.Taken+a.Share.Count
	// Only a container that lingers can have other terms than the rest. The choice must just not waver.
	terms := Shares{Count: a.Share.Total, ByMemory: a.Share.Total == 0 && a.Share.MemoryBytes > 0}
	if h.Terms == (Shares{}) || terms.Count > h.Terms.Count {
		h.Terms = terms
	}
	return h
}

// share never changes the terms of a device that is allocated. The scheduler does not count
// shares against a whole allocation or the other way round, and more shares would make each one smaller.
func (s State) share(c *Card) {
	const overlapping = "before Kubernetes " + features.SharesUseCountersSince + ", devices that overlap are not offered in shares"
	for i, offered := range c.Devices {
		holding, held := s.Held[offered.Name]
		terms := cmp.Or(holding.Terms, s.Settings.Shares)
		unsafe := s.Features.SharesSkipCounters && c.excludesOthers(offered)
		switch {
		case holding.AsShares && !s.sharing():
			c.Devices, c.Counters, c.Shortfall = nil, nil, "shares are switched off, and it offers nothing until its last has gone"
			return
		case holding.AsShares && unsafe:
			c.Devices, c.Counters, c.Shortfall = nil, nil, overlapping+", and it offers nothing until its last has gone"
			return
		case !s.sharing():
		case unsafe:
			c.Shortfall = overlapping
		case holding.AsShares == held && (c.MemoryBytes > 0 || !terms.ByMemory):
			c.Devices[i].Shares = terms
		}
	}
}

func (s State) sharing() bool { return s.Features.Shares && s.Settings.Shares != Shares{} }

// excludesOthers reports whether a device consumes a counter that does not suffice for all of the card's devices at once.
func (c *Card) excludesOthers(offered Device) bool {
	for name := range offered.Cost {
		demand := 0
		for _, other := range c.Devices {
			demand += other.Cost[name]
		}
		if name != packing.Memory && demand > c.Counters[name] {
			return true
		}
	}
	return false
}

// spread puts the GPUs with the fewest counted shares out first, since those shares take
// turns on their GPU. Shares of memory stay packed, which leaves room for large ones.
func (s State) spread(cards []Card) {
	slices.SortStableFunc(cards, func(a, b Card) int { return cmp.Compare(s.Held[a.Name].Taken, s.Held[b.Name].Taken) })
}
