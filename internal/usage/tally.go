package usage

import (
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
)

type tallyKey struct{ containerID, uuid string }

// tally is what a container has used of a device so far.
type tally struct {
	record audit.Record
	at     time.Time
	// busy is the utilisation summed over measured, in seconds.
	busy, measured float64
	// energy is the card's counter at energyAt.
	energy   float64
	energyAt time.Time
}

// addToTallies takes the lock held. Only the containers of a whole GPU have its energy, in equal parts.
func (m *Meter) addToTallies(card Card) {
	if m.tallies == nil {
		m.tallies = map[tallyKey]*tally{}
	}
	now := time.Now()
	for _, c := range card.Charges {
		key := tallyKey{c.Container.ID, c.Assignments[0].UUID}
		t := m.tallies[key]
		if t == nil {
			t = &tally{at: now, record: recordOf(audit.Used, c.Container, c.Assignments)}
			t.record.Usage, m.tallies[key] = &audit.Usage{}, t
		}
		sum, gap := t.record.Usage, now.Sub(t.at)
		if used, known := c.Readings[device.MemoryUsed]; known && (sum.PeakMemoryBytes == nil || int64(used) > *sum.PeakMemoryBytes) {
			sum.PeakMemoryBytes = new(int64(used))
		}
		if t.at = now; gap > 0 && gap <= longestGap {
			sum.SampledSeconds += gap.Seconds()
			if utilization, known := c.Readings[device.Utilization]; known {
				t.busy, t.measured = t.busy+utilization*gap.Seconds(), t.measured+gap.Seconds()
				sum.MeanUtilization = new(t.busy / t.measured)
			}
		}
		if energy, known := card.Readings[device.Energy]; known && c.Instance == wholeCard && c.Assignments[0].ShareID == "" {
			t.addEnergy(energy, now, len(card.Charges))
		}
	}
}

// addEnergy skips a step back, which the counter takes when the NVIDIA driver is reloaded.
func (t *tally) addEnergy(counter float64, now time.Time, containers int) {
	if sum := t.record.Usage; now.Sub(t.energyAt) <= longestGap && counter >= t.energy {
		if sum.EnergyJoules == nil {
			sum.EnergyJoules = new(0.0)
		}
		*sum.EnergyJoules += (counter - t.energy) / float64(containers)
	}
	t.energy, t.energyAt = counter, now
}

func recordOf(event audit.Event, container device.Container, devices []device.Assignment) audit.Record {
	return audit.Record{Event: event, Pod: audit.Pod{Pod: container.Pod}, Container: audit.Container{Name: container.Name, ID: container.ID}, Devices: devices}
}

// Ended forgets the containers that were sampled and are no longer holders, and returns a record for each of their devices.
func (m *Meter) Ended() (records []audit.Record) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.tallies) == 0 {
		return nil
	}
	holders := m.Holders()
	for key, t := range m.tallies {
		if !slices.ContainsFunc(holders, func(h device.Holder) bool { return h.Container.ID == key.containerID }) {
			records = append(records, t.record)
			delete(m.tallies, key)
		}
	}
	return records
}
