// Package usage charges what the GPUs' processes use to their containers. The Meter serves that
// to Prometheus and to gpugraft top, and the Watchdog holds shares to their memory.
//
// NVML is asked only for a reader, or while a share runs. So a figure over time covers only the part that was sampled.
package usage

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	// shortestWindow has a few of the samples that the NVIDIA driver takes, once a second at worst.
	shortestWindow = 2 * time.Second
	// longestGap is how far apart two samples may be, and still speak for the time between them.
	longestGap = 5 * time.Minute
)

// GPUs is the hardware. *gpu.Manager documents the methods.
type GPUs interface {
	Inventory() (device.Inventory, error)
	Sample(card device.GPU, detail device.Detail, since time.Time) (device.Sample, error)
	LimitMemory(card device.GPU, containerID string, pid int, bytes int64) error
}

// Meter is safe for concurrent use.
type Meter struct {
	GPUs GPUs
	// Holders lists the living containers' devices, and Reserved the devices of the pods that have not ended.
	Holders  func() []device.Holder
	Reserved func() map[device.Pod][]device.Assignment

	// readers take turns, so that a flood of scrapes cannot keep NVML from the watchdog or a container's start.
	readers sync.Mutex

	mu sync.Mutex
	// seen is keyed by the cards' UUIDs.
	seen    map[string]sighting
	tallies map[tallyKey]*tally
	idle    map[device.Pod]idleness
}

// sighting is what the last sample of a card leaves to the next.
type sighting struct {
	at time.Time
	// owners has the containers that each process was first seen in.
	owners map[int]string
}

// Card is a sample, charged to those who hold the card.
type Card struct {
	device.GPU
	Readings   device.Readings
	Partitions []Partition
	Charges    []Charge
}

// Partition is a GPU instance.
type Partition struct {
	device.Instance
	Readings device.Readings
}

// Charge is what a container uses of one device.
type Charge struct {
	Container device.Container
	// Assignments are all by which it has that device.
	Assignments []device.Assignment
	// Instance is the ID of its GPU instance, or wholeCard.
	Instance int
	Readings device.Readings
}

const wholeCard = -1

// Sample asks about the cards that are wanted, all at once. One that does not answer is left out.
func (m *Meter) Sample(detail device.Detail, wanted func(device.GPU) bool) []Card {
	if detail != device.ProcessesOnly {
		m.readers.Lock()
		defer m.readers.Unlock()
	}
	inventory, _ := m.GPUs.Inventory()
	gpus := slices.DeleteFunc(inventory.Present(), func(gpu device.GPU) bool { return !wanted(gpu) })
	cards, holders := make([]Card, len(gpus)), m.Holders()
	var calls sync.WaitGroup
	for i, gpu := range gpus {
		calls.Go(func() {
			if sample, err := m.GPUs.Sample(gpu, detail, m.windowOf(gpu)); err == nil {
				cards[i] = m.charge(gpu, sample, holders)
			}
		})
	}
	calls.Wait()
	cards = slices.DeleteFunc(cards, func(card Card) bool { return card.UUID == "" })
	m.noteIdleness(cards, holders)
	return cards
}

func everyCard(device.GPU) bool { return true }

// windowOf returns the time from which a sample is to cover the processes' utilisation.
func (m *Meter) windowOf(gpu device.GPU) time.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	if gap := time.Since(m.seen[gpu.UUID].at); gap <= longestGap {
		return time.Now().Add(-max(gap, shortestWindow))
	}
	return time.Now().Add(-shortestWindow)
}

func (m *Meter) charge(gpu device.GPU, sample device.Sample, holders []device.Holder) Card {
	m.mu.Lock()
	defer m.mu.Unlock()
	card := Card{GPU: gpu, Readings: sample.Readings, Partitions: partitionsOf(gpu, sample), Charges: chargesOn(gpu, holders)}
	owners := m.ownersOf(gpu, sample, card.Charges)
	for i := range card.Charges {
		c := &card.Charges[i]
		on, _ := find(gpu.Existing(), func(d device.Device) bool { return d.UUID == c.Assignments[0].UUID })
		c.Readings = total(sample, func(p device.ProcessSample) bool {
			return owners[p.PID] == c.Container.ID && (c.Instance == wholeCard || p.InstanceID == c.Instance && p.ComputeID == on.Partition.ComputeID)
		})
		// NVML has no utilisation for the processes of a partition, but one that a container has to itself speaks for that.
		alone := !slices.ContainsFunc(card.Charges, func(other Charge) bool { return other.Instance == c.Instance && other.Container.ID != c.Container.ID })
		if active, known := sample.Instances[c.Instance][device.EngineActive]; known && alone {
			c.Readings[device.Utilization] = active
		}
	}
	m.addToTallies(card)
	return card
}

// chargesOn leaves out a partition that is newer than the last scan, and admin access, which holds nothing.
func chargesOn(gpu device.GPU, holders []device.Holder) (charges []Charge) {
	existing := gpu.Existing()
	for _, h := range holders {
		instance := wholeCard
		if partition, ok := find(existing, func(d device.Device) bool { return d.UUID == h.UUID }); ok {
			instance = partition.Partition.InstanceID
		} else if h.UUID != gpu.UUID {
			continue
		}
		i := slices.IndexFunc(charges, func(c Charge) bool { return c.Container.ID == h.Container.ID && c.Assignments[0].UUID == h.UUID })
		if i < 0 {
			i, charges = len(charges), append(charges, Charge{Container: h.Container, Instance: instance})
		}
		charges[i].Assignments = append(charges[i].Assignments, h.Assignment)
	}
	charges = slices.DeleteFunc(charges, func(c Charge) bool {
		return !slices.ContainsFunc(c.Assignments, func(a device.Assignment) bool { return !a.AdminAccess })
	})
	slices.SortStableFunc(charges, func(a, b Charge) int { return cmp.Compare(a.Container.ID, b.Container.ID) })
	return charges
}

// ownersOf takes the outermost container that holds the card, since one that may write its cgroup could name a
// child for its neighbour. A context can outlast its process, so a PID that has changed hands is nobody's.
func (m *Meter) ownersOf(gpu device.GPU, sample device.Sample, charges []Charge) map[int]string {
	if m.seen == nil {
		m.seen = map[string]sighting{}
	}
	owners, before := map[int]string{}, m.seen[gpu.UUID]
	next := sighting{at: time.Now(), owners: map[int]string{}}
	for _, p := range sample.Processes {
		path := strings.Join(p.ContainerIDs, "/")
		first, listed := before.owners[p.PID]
		if !listed || next.at.Sub(before.at) > longestGap {
			first = path
		}
		if next.owners[p.PID] = first; first == path {
			owners[p.PID], _ = find(p.ContainerIDs, func(id string) bool {
				return slices.ContainsFunc(charges, func(c Charge) bool { return c.Container.ID == id })
			})
		}
	}
	m.seen[gpu.UUID] = next
	return owners
}

// total adds up some processes. It lacks a quantity that any of them does.
func total(sample device.Sample, counts func(device.ProcessSample) bool) device.Readings {
	sum := device.Readings{}
	if sample.Listed {
		sum[device.MemoryUsed] = 0
	}
	if sample.Utilized {
		sum[device.Utilization] = 0
	}
	for _, p := range sample.Processes {
		if !counts(p) {
			continue
		}
		for quantity := range sum {
			if value, known := p.Readings[quantity]; known {
				sum[quantity] += value
			} else {
				delete(sum, quantity)
			}
		}
	}
	if sum[device.Utilization] > 1 {
		sum[device.Utilization] = 1
	}
	return sum
}

func partitionsOf(gpu device.GPU, sample device.Sample) (partitions []Partition) {
	if !gpu.InMIGMode() {
		return nil
	}
	for _, instance := range gpu.MIG.Instances {
		readings := total(sample, func(p device.ProcessSample) bool { return p.InstanceID == instance.ID })
		if used, known := readings[device.MemoryUsed]; known {
			profile, _ := gpu.MIG.Profile(instance.Profile)
			readings[device.MemoryFree] = max(0, float64(profile.MemoryBytes)-used)
		}
		maps.Copy(readings, sample.Instances[instance.ID])
		partitions = append(partitions, Partition{instance, readings})
	}
	return partitions
}

func find[T comparable](list []T, match func(T) bool) (found T, ok bool) {
	if i := slices.IndexFunc(list, match); i >= 0 {
		return list[i], true
	}
	return found, false
}
