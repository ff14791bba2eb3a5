package report

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpugraft/gpugraft/claims/internal/entitle"
	"github.com/gpugraft/gpugraft/claims/internal/offers"
	"github.com/gpugraft/gpugraft/claims/internal/packing"
	"github.com/gpugraft/gpugraft/claims/internal/pluginconfig"
	"github.com/gpugraft/gpugraft/claims/internal/publish"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/internal/device"
)

var (
	podDesc = prometheus.NewDesc("gpugraft_pod_gpus", "The part of a GPU that a pod holds through a device, from its allocation on, also if it cannot start.",
		[]string{"device", "model", "profile", "workload_namespace", "workload_pod", "claim"}, nil)
	allocatedDesc = prometheus.NewDesc("gpugraft_allocated_devices", "GPUs, partitions and shares that are allocated. The label share is a size, such as 1/4 or 10240Mi.",
		[]string{"model", "profile", "share"}, nil)
	freeDesc = prometheus.NewDesc("gpugraft_free_devices", "How many more of this kind the node could give out. Profiles are alternatives, so do not add them up.",
		[]string{"model", "profile", "share"}, nil)
	freeMemoryDesc = prometheus.NewDesc("gpugraft_free_share_memory_bytes", "Memory that is left for shares of memory.", []string{"model", "profile"}, nil)
)

// kind has the labels model, profile and share.
type kind [3]string

// Capacity is the Prometheus collector of what is allocated, and what is free. Only the leader knows the second.
type Capacity struct {
	State   *state.State
	Offered func() (publish.Description, bool)
}

// Describe implements prometheus.Collector.
func (Capacity) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{podDesc, allocatedDesc, freeDesc, freeMemoryDesc} {
		out <- desc
	}
}

// Collect implements prometheus.Collector.
func (c Capacity) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	held := map[[6]string]float64{}
	for pod, assignments := range Reserved(c.State) {
		for _, a := range assignments {
			held[[6]string{a.Device, a.Model, a.Profile, pod.Namespace, pod.Name, a.Claim}] += a.Fraction
		}
	}
	for labels, fraction := range held {
		gauge(podDesc, fraction, labels[:]...)
	}
	inventory, _ := c.State.GPUs.Inventory()
	inUse := entitle.InUse(c.State.Entitlements.Live(), c.State.Holders.All())
	allocated, free, memory := map[kind]float64{}, map[kind]float64{}, map[kind]float64{}
	for _, a := range inUse {
		card, _ := inventory.Holding(a.Device)
		d, _ := card.Device(a.Device)
		allocated[kind{card.ProductName, profileOf(d), sizeOf(a.Share)}]++
	}
	offered, _ := c.Offered()
	for _, card := range offered.Cards {
		addFree(card, offered.Config, inUse, free, memory)
	}
	for desc, counts := range map[*prometheus.Desc]map[kind]float64{allocatedDesc: allocated, freeDesc: free} {
		for k, count := range counts {
			gauge(desc, count, k[:]...)
		}
	}
	for k, bytes := range memory {
		gauge(freeMemoryDesc, bytes, k[:2]...)
	}
}

// profileOf keeps a card for a virtual machine apart from the same card for a container.
func profileOf(d device.Device) string {
	if d.IsVFIO() {
		return device.VFIOProfile
	}
	return d.Partition.ProfileName()
}

func sizeOf(share device.Share) string {
	switch {
	case share.Total > 0:
		return fmt.Sprint(share.Count, "/", share.Total)
	case share.MemoryBytes > 0:
		return fmt.Sprint(share.MemoryBytes>>20, "Mi")
	}
	return ""
}

// addFree fills the card with each profile in turn, as the scheduler would.
func addFree(card offers.Card, config pluginconfig.Config, inUse []device.Assignment, free, memory map[kind]float64) {
	taken, left := map[string][]device.Assignment{}, card.Counters
	for _, d := range card.Devices {
		if taken[d.Name] = slices.DeleteFunc(slices.Clone(inUse), func(a device.Assignment) bool { return a.Device != d.Name }); len(taken[d.Name]) > 0 {
			left, _ = left.Less(d.Cost)
		}
	}
	_, troubled := card.Trouble()
	byProfile := map[string]packing.Counters{}
	for _, d := range card.Devices {
		profile, room := profileOf(d.Device), 1.0
		if _, begun := byProfile[profile]; !begun {
			byProfile[profile] = left
		}
		if after, fits := byProfile[profile].Less(d.Cost); troubled || len(taken[d.Name]) == 0 && !fits {
			room = 0
		} else if len(taken[d.Name]) == 0 {
			byProfile[profile] = after
		}
		size := card.MemoryOf(d.Device)
		for _, a := range taken[d.Name] {
			if a.ShareID == "" {
				room = 0
			}
			room = max(0, room-a.Share.Fraction(size))
		}
		k := kind{card.ProductName, profile, ""}
		switch count := cmp.Or(d.Shares.Count, replicasOf(config, profile)); {
		case d.Shares.ByMemory:
			memory[k] += math.Round(room*float64(size>>20)) * (1 << 20)
			free[k] += math.Floor(room)
		case count > 0:
			k[2] = sizeOf(device.Share{Count: 1, Total: count})
			free[k] += math.Round(room * float64(count))
		default:
			free[k] += math.Floor(room)
		}
	}
}

func replicasOf(config pluginconfig.Config, profile string) int {
	if profile != "" && config.Strategy(true) == pluginconfig.Mixed {
		return config.Replicas[pluginconfig.MIGResource(profile)]
	}
	return config.Replicas[pluginconfig.GPU]
}
