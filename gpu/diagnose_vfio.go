package gpu

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gpugraft/gpugraft/gpu/internal/vfio"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/doctor"
)

// allOnVFIO reports whether the node has GPUs, and needs no NVIDIA driver for any.
func (d *Diagnosis) allOnVFIO() bool {
	if !d.opts.VFIO.Enabled {
		return false
	}
	cards := slices.Collect(maps.Values((&vfio.Bus{HostRoot: d.opts.HostRoot}).GPUs()))
	return len(cards) > 0 && !slices.ContainsFunc(cards, func(card device.VFIO) bool { return !card.Bound })
}

func (d *Diagnosis) checkVFIO(context.Context) doctor.Outcome {
	var (
		fit    int
		unsafe []string
		cards  = (&vfio.Bus{HostRoot: d.opts.HostRoot}).GPUs()
	)
	for _, address := range slices.Sorted(maps.Keys(cards)) {
		switch card := cards[address]; {
		case !card.Bound && !d.opts.VFIO.Rebind:
		case card.Unsafe != "":
			unsafe = append(unsafe, fmt.Sprintf("%s is not offered for passthrough: %s", device.NameAt(address), card.Unsafe))
		default:
			fit++
		}
	}
	switch {
	case len(unsafe) > 0:
		return doctor.Failed(strings.Join(unsafe, "; "), "See the group's members in /sys/bus/pci/devices/ADDRESS/iommu_group/devices. Another slot, or ACS in the firmware, may part them.")
	case fit == 0:
		return doctor.Skip("no GPU is bound to a VFIO driver")
	}
	return doctor.Passed(doctor.Count(fit, "GPU") + " can be passed through")
}
