// Package power gives a card the power limit and the clock that its one claim asks for.
package power

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gpugraft/gpugraft/gpu/internal/inventory"
	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/gpu/internal/reconcile"
	"github.com/gpugraft/gpugraft/internal/device"
)

const milliwatts = 1000

// Feature is a reconcile.Feature, a reconcile.Restorer and a reconcile.Preserver.
type Feature struct {
	NVML    inventory.NVML
	Journal journal.Journal
}

// setting is one of the two.
type setting struct {
	// wanted is 0 for a use that does not ask for it.
	wanted func(device.Use) int
	apply  func(c change, value int) error
	revert func(c change, entry journal.Entry) error
}

var settings = map[journal.Setting]setting{
	journal.PowerLimit: {func(use device.Use) int { return use.Power.LimitWatts }, change.limitPower, change.restorePower},
	journal.GPUClock:   {func(use device.Use) int { return use.Power.ClockMHz }, change.lockClock, change.unlockClock},
}

// Restores reports whether a use has either setting.
func (Feature) Restores(use device.Use) bool { return use.Power != device.PowerSettings{} }

// Plan has a change for each setting of each use.
func (f Feature) Plan(s *inventory.Snapshot, uses []reconcile.Use) (changes []reconcile.Change, err error) {
	for _, use := range uses {
		for name, setting := range settings {
			if value := setting.wanted(*use.Use); value != 0 {
				c := change{f, s, use.Card, journal.Key{Device: use.Card.Name, Setting: name}}
				changes = append(changes, reconcile.Change{Key: c.key, Apply: func(context.Context) error { return setting.apply(c, value) }})
			}
		}
	}
	return changes, nil
}

// Applied lists the settings that gpugraft has changed.
func (f Feature) Applied(s *inventory.Snapshot, keys []journal.Key) (applied []reconcile.Applied, err error) {
	for _, key := range keys {
		setting, ours := settings[key.Setting]
		if card, present := s.Inventory.Card(key.Device); present && ours {
			applied = append(applied, reconcile.Applied{
				Key: key, Near: key.OnCardOf,
				NeededBy: func(use device.Use) bool {
					return key.OnCardOf(use) && (setting.wanted(use) != 0 || use.Unknown && !use.AdminAccess)
				},
				Revert: f.Journal.IfStands(key, func(_ context.Context, entry journal.Entry) error {
					// A card that has refused the change refuses its undoing too.
					if err := setting.revert(change{f, s, card, key}, entry); err != nil && !errors.Is(err, probe.ErrUnsupported) {
						return fmt.Errorf("restore %s: %w", key, err)
					}
					return f.Journal.Delete(key)
				}),
			})
		}
	}
	return applied, nil
}

// Preserve reads the power limit. NVML cannot tell whether a clock is locked.
func (f Feature) Preserve(s *inventory.Snapshot, card device.GPU, setup *device.Setup) {
	if reply, err := f.NVML.Ask(s, card, probe.Request{Op: probe.GetPowerLimit}); err == nil {
		setup.Settings[string(journal.PowerLimit)] = reply.PowerLimit.Now
	}
}

// Reinstate sets it again.
func (f Feature) Reinstate(_ context.Context, s *inventory.Snapshot, card device.GPU, setup device.Setup) error {
	if was, kept := setup.Settings[string(journal.PowerLimit)]; kept {
		if err := (change{Feature: f, snapshot: s, card: card}).restorePower(journal.Entry{Was: was}); err != nil {
			return fmt.Errorf("restore its power limit: %w", err)
		}
	}
	return nil
}

// change is that of one setting on one card.
type change struct {
	Feature
	snapshot *inventory.Snapshot
	card     device.GPU
	key      journal.Key
}

func (c change) ask(op probe.Op, value int) (probe.Reply, error) {
	return c.NVML.Ask(c.snapshot, c.card, probe.Request{Op: op, Value: value})
}

// set notes the change first.
func (c change) set(was int, op probe.Op, value int) error {
	err := c.Journal.PutFirst(c.key, was)
	if err == nil {
		_, err = c.ask(op, value)
	}
	return err
}

func (c change) limitPower(watts int) error {
	reply, err := c.ask(probe.GetPowerLimit, 0)
	if limit := reply.PowerLimit; err == nil {
		whole := device.Range{Min: (limit.Range.Min + milliwatts - 1) / milliwatts, Max: limit.Range.Max / milliwatts}
		if !whole.Has(watts) {
			return fmt.Errorf("powerLimitWatts: %s (%s) takes %s, not %d", c.card.Name, c.card.ProductName, whole, watts)
		} else if limit.Now != watts*milliwatts {
			err = c.set(limit.Now, probe.SetPowerLimit, watts*milliwatts)
		}
	}
	if err != nil {
		return fmt.Errorf("set the power limit of %s: %w", c.card.Name, err)
	}
	return nil
}

// restorePower goes by the card's default where the entry is damaged.
func (c change) restorePower(entry journal.Entry) error {
	reply, err := c.ask(probe.GetPowerLimit, 0)
	if was := cmp.Or(entry.Was, reply.PowerLimit.Default); err == nil && was != reply.PowerLimit.Now {
		_, err = c.ask(probe.SetPowerLimit, was)
	}
	return err
}

// lockClock does so every time, since NVML cannot tell whether a clock is locked.
func (c change) lockClock(megahertz int) error {
	reply, err := c.ask(probe.GetClockRange, 0)
	if err == nil {
		if !reply.Range.Has(megahertz) {
			return fmt.Errorf("gpuClockMHz: %s (%s) takes %s, not %d", c.card.Name, c.card.ProductName, reply.Range, megahertz)
		}
		err = c.set(0, probe.LockClock, megahertz)
	}
	if err != nil {
		return fmt.Errorf("lock the clock of %s: %w", c.card.Name, err)
	}
	return nil
}

func (c change) unlockClock(journal.Entry) error {
	_, err := c.ask(probe.UnlockClock, 0)
	return err
}
