// Package pools turns the cards' offers into the ResourceSlices to publish. The
// attribute names are those of NVIDIA's DRA driver, so selectors carry over.
package pools

import (
	"io/fs"
	"slices"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/deviceattribute"
	"k8s.io/dynamic-resource-allocation/resourceslice"

	"github.com/gpugraft/gpugraft/claims/internal/features"
	"github.com/gpugraft/gpugraft/claims/internal/offers"
)

// sliceSize is the API's limit for a slice in which any device has a taint or counters.
// The controller does not split slices, so they are never filled past it.
const sliceSize = resourceapi.ResourceSliceMaxDevicesWithAdvancedFeatures

// For returns the node's pool, or no pool if it offers nothing. sysfs gives the
// PCIe root and the NUMA node.
func For(node string, state offers.State, cards []offers.Card, sysfs fs.ReadLinkFS) resourceslice.DriverResources {
	var (
		pool resourceslice.Pool
		sets []resourceapi.CounterSet
	)
	// add keeps a card in one slice where it can, since older schedulers take slices in any order.
	add := func(devices []resourceapi.Device) {
		for part := range slices.Chunk(devices, sliceSize) {
			if last := len(pool.Slices) - 1; last >= 0 && pool.Slices[last].SharedCounters == nil && len(pool.Slices[last].Devices)+len(part) <= sliceSize {
				pool.Slices[last].Devices = append(pool.Slices[last].Devices, part...)
			} else {
				pool.Slices = append(pool.Slices, resourceslice.Slice{Devices: part})
			}
		}
	}
	for _, card := range cards {
		var devices []resourceapi.Device
		common := inherited(card.GPU, state.Inventory, deviceattribute.WithFS(sysfs))
		for _, offered := range card.Devices {
			var described resourceapi.Device
			if offered.IsVFIO() {
				described = describeVFIO(card, offered, sysfs)
			} else {
				described = describe(card, offered, common, state.Settings.Enforced)
			}
			described.Taints = taintsOf(card.GPU, state.Settings.Evict)
			devices = append(devices, described)
		}
		set := resourceapi.CounterSet{Name: card.Name, Counters: counters(card.Counters)}
		switch {
		case card.Counters == nil:
			add(devices)
		case state.Features.Counters == features.InlineCounters:
			// Such a slice has room for the counters of two cards at most.
			pool.Slices = append(pool.Slices, resourceslice.Slice{Devices: devices, SharedCounters: []resourceapi.CounterSet{set}})
		default:
			add(devices)
			sets = append(sets, set)
		}
	}
	for part := range slices.Chunk(sets, resourceapi.ResourceSliceMaxCounterSets) {
		pool.Slices = append(pool.Slices, resourceslice.Slice{SharedCounters: part})
	}
	return resourcesOf(node, pool)
}

// Monitors returns the pool of the cards' monitors. They have no taints, since a sick GPU is the
// one to watch, and their attributes are in the GPUs' driver's domain, so that one selector fits both.
func Monitors(node, driver string, state offers.State, cards []offers.Card, sysfs fs.ReadLinkFS) resourceslice.DriverResources {
	var (
		pool     resourceslice.Pool
		monitors []resourceapi.Device
	)
	for _, card := range cards {
		if !card.Monitored {
			continue
		}
		own := inherited(card.GPU, state.Inventory, deviceattribute.WithFS(sysfs))
		own.text("type", "monitor")
		own.text("uuid", card.UUID)
		monitor := resourceapi.Device{Name: card.Monitor().Name, Attributes: attributes{}}
		for name, value := range own {
			if !strings.Contains(string(name), "/") {
				name = resourceapi.QualifiedName(driver+"/") + name
			}
			monitor.Attributes[name] = value
		}
		monitors = append(monitors, monitor)
	}
	slices.SortFunc(monitors, func(a, b resourceapi.Device) int { return strings.Compare(a.Name, b.Name) })
	for part := range slices.Chunk(monitors, sliceSize) {
		pool.Slices = append(pool.Slices, resourceslice.Slice{Devices: part})
	}
	return resourcesOf(node, pool)
}

func resourcesOf(node string, pool resourceslice.Pool) resourceslice.DriverResources {
	if len(pool.Slices) == 0 {
		return resourceslice.DriverResources{}
	}
	return resourceslice.DriverResources{Pools: map[string]resourceslice.Pool{node: pool}}
}
