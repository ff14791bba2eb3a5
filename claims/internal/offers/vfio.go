package offers

import (
	"cmp"

	"github.com/gpugraft/gpugraft/claims/internal/features"
	"github.com/gpugraft/gpugraft/claims/internal/packing"
)

// addVFIO offers a card for a virtual machine too. That takes all of its counters, so the scheduler can pick only one form.
func (s State) addVFIO(c *Card) {
	_, held := s.Held[c.AsVFIO().Name]
	why := c.VFIO.Unsafe
	switch {
	case c.VFIO.UUID == "" || c.VFIO.Rebound && !held:
		return
	case c.VFIO.Bound:
	case s.Features.Counters == features.NoCounters:
		why = "vfio.rebind needs partitionable devices, which the cluster does not have"
	case s.Features.SharesSkipCounters && s.sharing():
		why = "before Kubernetes " + features.SharesUseCountersSince + ", vfio.rebind does not go with shares"
	case len(c.MIG.HandMade()) > 0 && !held:
		why = "it has hand-made partitions"
	}
	// The scheduler counts only the devices that are listed, so an allocated one has to stay.
	if why != "" && (!held || s.Features.Counters == features.NoCounters && !c.VFIO.Bound) {
		c.Shortfall = cmp.Or(c.Shortfall, "it is not offered for passthrough: "+why)
		return
	}
	if !c.VFIO.Bound && c.Counters == nil {
		c.Counters, c.Monitored = packing.Counters{packing.Memory: max(1, int(c.MemoryBytes))}, true
		for i := range c.Devices {
			c.Devices[i].Cost = c.Counters
		}
	}
	c.Devices = append(c.Devices, Device{Device: c.AsVFIO(), Cost: c.Counters})
}
