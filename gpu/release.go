package gpu

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/mps"
	"github.com/gpugraft/gpugraft/internal/device"
)

// modePatience is how long a switched card stays idle before it is switched
// back. The next claim is likely to want the same mode.
const modePatience = 10 * time.Second

// Release undoes the changes around some devices that no use in demand needs.
// That serves both after a claim has gone, and to clear the way for the next.
// With no NVIDIA driver it leaves them to Collect.
func (m *Manager) Release(ctx context.Context, around []device.Use, demand device.Demand) error {
	cards := device.Cards(around)
	return m.undo(ctx, demand, func(card device.GPU, key journal.Key) bool {
		if key.Setting != "" {
			return key.Setting != journal.MIGMode && slices.Contains(cards, card.Name)
		}
		partition, _ := card.Device(key.Device)
		return slices.ContainsFunc(around, func(use device.Use) bool { return use.Overlaps(partition) })
	}, func(order mps.Order) bool {
		return slices.ContainsFunc(order.Devices, func(d mps.Device) bool { return slices.Contains(cards, device.CardOf(d.Name)) })
	})
}

// Collect undoes every change that no use in demand needs. One goroutine calls it, again and again.
func (m *Manager) Collect(ctx context.Context, demand device.Demand) error {
	return m.undo(ctx, demand, func(device.GPU, journal.Key) bool { return true }, func(mps.Order) bool { return true })
}

// verdicts asks the demand whether a change is needed. A glance is at an answer that
// all changes share, which spares a wait for the lock of one that is being made.
// Only a look counts, with the change's lock held.
type verdicts struct{ glance, look device.Demand }

// needed is true on an error too.
func needed(demand device.Demand, by func(device.Use) bool) (bool, error) {
	uses, err := demand()
	return err != nil || slices.ContainsFunc(uses, by), err
}

func (m *Manager) undo(ctx context.Context, demand device.Demand, concerns func(device.GPU, journal.Key) bool, concernsDaemon func(mps.Order) bool) error {
	if m.opts.RunDir == "" {
		return nil
	}
	s, v := m.current.Load(), verdicts{glance: sync.OnceValues(demand), look: demand}
	// Daemons go first: their servers keep a partition in use.
	names, daemonsErr := m.mps.Orders.Keys()
	for _, name := range names {
		if order, err := m.mps.Orders.Get(name); err != nil || concernsDaemon(order) {
			daemonsErr = errors.Join(daemonsErr, m.stopDaemon(ctx, name, v))
		}
	}
	keys, err := m.journal.Keys()
	errs := make([]error, len(keys))
	var steps sync.WaitGroup
	for i, key := range keys {
		if card, ok := s.inventory.Card(key.Device); ok && concerns(card, key) {
			steps.Go(func() { errs[i] = m.undoOne(ctx, s, card, key, v) })
		}
	}
	steps.Wait()
	return errors.Join(append(errs, daemonsErr, err)...)
}

func (m *Manager) stopDaemon(ctx context.Context, name string, v verdicts) error {
	by := func(use device.Use) bool {
		return use.MPS.Daemon == name || use.Unknown && strings.HasPrefix(name, use.MPS.Daemon)
	}
	if keep, err := needed(v.glance, by); keep {
		return err
	}
	return m.withDaemon(ctx, name, func(ctx context.Context) error {
		if keep, err := needed(v.look, by); keep {
			return err
		}
		return mayPass(m.mps.Stop(ctx, name))
	})
}

// needs reports whether a use depends on a change.
func needs(use device.Use, key journal.Key) bool {
	if use.AdminAccess || device.CardOf(use.Name) != key.Card() {
		return false
	}
	if key.Setting == "" {
		return use.Name == key.Device
	}
	_, set := settingsOf(use)[key.Setting]
	return set || use.Unknown || key.Setting == journal.MIGMode
}

func (m *Manager) undoOne(ctx context.Context, s *snapshot, card device.GPU, key journal.Key, v verdicts) error {
	by := func(use device.Use) bool { return needs(use, key) }
	keep, err := needed(v.glance, by)
	if key.Setting == journal.MIGMode && !m.idleLongEnough(card, keep) || keep {
		return err
	}
	unlock, err := m.journal.Lock(ctx, key)
	if err != nil {
		return passing{err}
	}
	defer unlock()
	entry, stands, err := m.journal.Get(key)
	if !stands || err != nil {
		return err
	}
	if keep, err := needed(v.look, by); keep {
		return err
	}
	switch key.Setting {
	case "":
		return m.destroyPartition(s, card, key, entry)
	case journal.ComputeMode, journal.TimeSlice:
		return m.restore(s, card, key, entry)
	case journal.MIGMode:
		if len(card.MIG.HandMade()) > 0 {
			return m.journal.Delete(key) // The administrator has taken the mode over.
		}
		return m.setMode(ctx, s, card, entry.Was, entry)
	}
	return nil // A later release has changed it, and will undo it.
}

func (m *Manager) idleLongEnough(card device.GPU, busy bool) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if since := m.busyAt[card.Name]; busy || since.IsZero() {
		m.busyAt[card.Name] = time.Now()
	}
	return time.Since(m.busyAt[card.Name]) >= modePatience && time.Since(m.journal.Touched(modeKey(card))) >= modePatience
}
