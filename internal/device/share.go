package device

import "math"

// Share is the part of a device that a claim was promised. The zero value says nothing.
type Share struct {
	// Count of Total shares. Both are 0 where the device is shared by memory.
	Count int `json:"count,omitempty"`
	Total int `json:"total,omitempty"`
	// MemoryBytes is 0 for a counted share that asked for none.
	MemoryBytes int64 `json:"memoryBytes,omitempty"`
}

// Fraction returns how much it takes of a device that has the given memory. Memory is offered in whole MiB.
func (s Share) Fraction(memoryBytes int64) float64 {
	if s.Total > 0 {
		return float64(s.Count) / float64(s.Total)
	}
	return float64(s.MemoryBytes>>20) / float64(max(1, memoryBytes>>20))
}

// SharesFit reports whether a device that has the given memory can keep all of these promises.
func SharesFit(shares []Share, memoryBytes int64) bool {
	const rounding = 1e-9
	var (
		fraction float64
		memory   int64
	)
	for _, share := range shares {
		fraction, memory = fraction+share.Fraction(memoryBytes), memory+share.MemoryBytes
	}
	return fraction <= 1+rounding && memory <= memoryBytes
}

// MemoryOf returns the memory of one of the card's devices in bytes, or 0 if that is not known.
func (g GPU) MemoryOf(d Device) int64 {
	size := g.MemoryBytes
	if profile, ok := g.MIG.Profile(d.Partition.Profile); ok {
		size = profile.MemoryBytes
	}
	if size > math.MaxInt64 {
		return 0
	}
	return int64(size)
}

// FractionOf returns how much of the card a device is, or a share of it. A partition counts by its memory slices.
func (g GPU) FractionOf(d Device, share Share) float64 {
	fraction := 1.0
	if profile, ok := g.MIG.Profile(d.Partition.Profile); ok {
		widest := 1
		for _, other := range g.MIG.Profiles {
			widest = max(widest, other.Width)
		}
		if fraction = float64(profile.Width) / float64(widest); d.Partition.Slices > 0 {
			fraction *= float64(d.Partition.Slices) / float64(max(1, profile.ComputeSlices))
		}
	}
	if share != (Share{}) {
		fraction *= min(1, share.Fraction(g.MemoryOf(d)))
	}
	return fraction
}
