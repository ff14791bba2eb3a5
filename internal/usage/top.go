package usage

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/status"
)

// idleness says since when a pod has been sampled with no long gap, and since when it has done nothing, as of a sample.
type idleness struct{ sampled, since, at time.Time }

// chargesByPod also names the pods with a running container whose device was not sampled.
func chargesByPod(cards []Card, holders []device.Holder) (charges map[device.Pod][]Charge, missed map[device.Pod]bool) {
	charges, missed = map[device.Pod][]Charge{}, map[device.Pod]bool{}
	charged := map[tallyKey]bool{}
	for _, card := range cards {
		for _, c := range card.Charges {
			charges[c.Container.Pod], charged[tallyKey{c.Container.ID, c.Assignments[0].UUID}] = append(charges[c.Container.Pod], c), true
		}
	}
	for _, h := range holders {
		if !h.AdminAccess && !charged[tallyKey{h.Container.ID, h.UUID}] {
			missed[h.Container.Pod] = true
		}
	}
	return charges, missed
}

// mayBeBusy takes a container whose utilisation is not known for busy, unless it has nothing on the device.
func (c Charge) mayBeBusy() bool {
	if utilization, known := c.Readings[device.Utilization]; known {
		return utilization > 0
	}
	used, known := c.Readings[device.MemoryUsed]
	return !known || used > 0
}

func (m *Meter) noteIdleness(cards []Card, holders []device.Holder) {
	charges, missed := chargesByPod(cards, holders)
	reserved, now := m.Reserved(), time.Now()
	m.mu.Lock()
	defer m.mu.Unlock()
	next := map[device.Pod]idleness{}
	for pod := range reserved {
		known := m.idle[pod]
		if !missed[pod] {
			if now.Sub(known.at) > longestGap {
				known = idleness{sampled: now, since: now}
			}
			if known.at = now; slices.ContainsFunc(charges[pod], Charge.mayBeBusy) {
				known.since = now
			}
		}
		next[pod] = known
	}
	m.idle = next
}

// Top samples every card, and returns what each pod that holds a device uses, also one with no running container.
func (m *Meter) Top() []status.PodUsage {
	charges, missed := chargesByPod(m.Sample(device.Devices, everyCard), m.Holders())
	pods := []status.PodUsage{}
	for pod, assignments := range m.Reserved() {
		row := status.PodUsage{Namespace: pod.Namespace, Pod: pod.Name}
		for _, a := range assignments {
			row.GPUs += a.Fraction
		}
		if !missed[pod] {
			row.MemoryBytes, row.BusyGPUs = sumOf(charges[pod], device.MemoryUsed), sumOf(charges[pod], device.Utilization)
			m.mu.Lock()
			known := m.idle[pod]
			m.mu.Unlock()
			row.IdleSeconds, row.SampledSeconds = known.at.Sub(known.since).Seconds(), known.at.Sub(known.sampled).Seconds()
		}
		pods = append(pods, row)
	}
	slices.SortFunc(pods, func(a, b status.PodUsage) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Pod, b.Pod))
	})
	return pods
}

// sumOf returns nil unless all have the quantity. A partition's utilisation counts for its part of the card.
func sumOf(charges []Charge, quantity device.Quantity) *float64 {
	var sum float64
	for _, c := range charges {
		value, known := c.Readings[quantity]
		if !known {
			return nil
		}
		if quantity == device.Utilization && c.Instance != wholeCard {
			value *= c.Assignments[0].Fraction
		}
		sum += value
	}
	return &sum
}
