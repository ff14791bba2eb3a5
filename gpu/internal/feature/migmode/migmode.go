// Package migmode puts a card into MIG mode or out of it, where that needs no reset.
package migmode

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/gpu/internal/inventory"
	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/gpu/internal/reconcile"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	// linger is how long a switched card stays idle before it is switched
	// back. The next claim is likely to want the same mode.
	linger = 10 * time.Second
)

// Feature is a reconcile.Feature and a reconcile.Preserver.
type Feature struct {
	Node    *inventory.Node
	Journal journal.Journal
	// MaySwitch is false where only a switch back is allowed.
	MaySwitch bool
	HostRoot  string
	Log       logrus.FieldLogger
}

func (f *Feature) maySwitch(card device.GPU) bool {
	return f.MaySwitch && card.MIG != nil && card.MIG.Switchable
}

func wrongMode(card device.GPU, partitioned bool) error {
	if partitioned {
		return fmt.Errorf("%s is not in MIG mode; recreate the pod", card.Name)
	}
	return fmt.Errorf("%s is in MIG mode, so CUDA cannot use it whole; recreate the pod", card.Name)
}

// Plan trusts the last scan's mode only for a card that is never switched.
func (f *Feature) Plan(s *inventory.Snapshot, uses []reconcile.Use) (changes []reconcile.Change, err error) {
	for _, use := range uses {
		card, partitioned := use.Card, use.IsPartition()
		switch {
		case use.AdminAccess:
		case f.maySwitch(card) || f.Node.Cards.Switched(card):
			changes = append(changes, reconcile.Change{
				Key:   journal.ModeKey(card.Name),
				Holds: func() (bool, error) { return f.holds(s, card, partitioned) },
				Apply: func(ctx context.Context) error { return f.apply(ctx, s, card, partitioned) },
			})
		case partitioned != card.InMIGMode():
			return nil, wrongMode(card, partitioned)
		}
	}
	return changes, nil
}

// holds also waits for a card that has left MIG mode to join the NVSwitch fabric anew.
func (f *Feature) holds(s *inventory.Snapshot, card device.GPU, partitioned bool) (bool, error) {
	reply, err := f.Node.NVML.Ask(s, card, probe.Request{Op: probe.GetMIGMode})
	if err != nil || (reply.Value == 1) != partitioned {
		return false, err
	}
	return true, f.checkFabric(s, card, partitioned)
}

func (f *Feature) checkFabric(s *inventory.Snapshot, card device.GPU, partitioned bool) error {
	if partitioned || !f.Node.Cards.Switched(card) {
		return nil
	}
	reply, err := f.Node.NVML.Ask(s, card, probe.Request{Op: probe.GetFabric})
	if reply.Unready != "" {
		return device.Transient(fmt.Errorf("CUDA cannot start on %s: %s", card.Name, reply.Unready))
	}
	return err
}

func (f *Feature) apply(ctx context.Context, s *inventory.Snapshot, card device.GPU, partitioned bool) error {
	if holds, err := f.holds(s, card, partitioned); holds || err != nil {
		return err
	}
	want := 0
	if partitioned {
		want = 1
	}
	entry, changed, err := f.Journal.Get(journal.ModeKey(card.Name))
	switch {
	case err != nil:
	case !f.maySwitch(card) && (!changed || entry.Was != want):
		err = wrongMode(card, partitioned)
	case !changed:
		entry.Was = 1 - want
		err = f.Journal.Put(journal.ModeKey(card.Name), entry)
	}
	if err == nil {
		err = f.set(ctx, s, card, want, entry)
	}
	if err != nil {
		return err
	}
	return f.checkFabric(s, card, partitioned)
}

// Applied lists the switched cards.
func (f *Feature) Applied(s *inventory.Snapshot, keys []journal.Key) (applied []reconcile.Applied, err error) {
	for _, key := range keys {
		if card, present := s.Inventory.Card(key.Device); present && key.Setting == journal.MIGMode {
			applied = append(applied, reconcile.Applied{
				Key: key, Near: key.OnCardOf, Linger: linger,
				NeededBy: func(use device.Use) bool { return !use.AdminAccess && key.OnCardOf(use) },
				Revert: f.Journal.IfStands(key, func(ctx context.Context, entry journal.Entry) error {
					if len(card.MIG.HandMade()) > 0 {
						return f.Journal.Delete(key) // The administrator has taken the mode over.
					}
					return f.set(ctx, s, card, entry.Was, entry)
				}),
			})
		}
	}
	return applied, nil
}

// Preserve asks for the mode, since the last scan may be from before a switch.
func (f *Feature) Preserve(s *inventory.Snapshot, card device.GPU, setup *device.Setup) {
	if card.MIG == nil || !card.MIG.Switchable {
		return // An older card keeps its mode, or takes the one that an administrator has asked for.
	}
	mode := 0
	if reply, err := f.Node.NVML.Ask(s, card, probe.Request{Op: probe.GetMIGMode}); err == nil {
		mode = reply.Value
	} else if card.InMIGMode() {
		mode = 1
	}
	setup.Settings[string(journal.MIGMode)] = mode
}

// Reinstate switches the card back if it has to.
func (f *Feature) Reinstate(ctx context.Context, s *inventory.Snapshot, card device.GPU, setup device.Setup) error {
	mode, kept := setup.Settings[string(journal.MIGMode)]
	if !kept {
		return nil
	}
	reply, err := f.Node.NVML.Ask(s, card, probe.Request{Op: probe.GetMIGMode})
	if err == nil && reply.Value != mode {
		err = f.switchMode(ctx, s, card, mode)
	}
	if err != nil {
		return fmt.Errorf("restore its MIG mode: %w", err)
	}
	return nil
}

// set takes the mode's lock held, and its entry written.
func (f *Feature) set(ctx context.Context, s *inventory.Snapshot, card device.GPU, mode int, entry journal.Entry) error {
	unlock, err := f.Journal.LockSwitch(ctx)
	if err != nil {
		return device.Transient(err)
	}
	defer unlock()
	if mode == 0 && kernel.HasPartitions(f.HostRoot, f.Node.Cards.Minor(card)) {
		return device.Transient(fmt.Errorf("%s cannot leave MIG mode while it has partitions; if they are hand-made, recreate the pod", card.Name))
	}
	if err := f.switchMode(ctx, s, card, mode); err != nil {
		return inventory.MayPass(fmt.Errorf("switch the MIG mode of %s: %w", card.Name, err))
	}
	defer f.Node.Scanner.Rescan()
	defer f.Node.Cards.ReadMinors() // After the entry is touched, so that no container has to wait for that.
	f.Log.WithFields(logrus.Fields{"device": card.Name, "mig": mode == 1}).Info("Switched the MIG mode")
	if mode == entry.Was {
		return f.Journal.Delete(journal.ModeKey(card.Name))
	}
	return f.Journal.Put(journal.ModeKey(card.Name), entry) // The other instance scans when the entry is touched.
}

// switchMode gets every process of gpugraft's off the card first, since an open card cannot be switched.
func (f *Feature) switchMode(ctx context.Context, s *inventory.Snapshot, card device.GPU, mode int) error {
	over, err := f.Journal.Switch(ctx, card.Name)
	if err != nil {
		return err
	}
	defer f.Node.Cards.Changes.Notify()
	defer over()
	defer f.Node.Cards.ReadMinors() // Even a switch that has failed may have moved it.
	leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), inventory.LetGoLimit)
	defer cancel()
	f.Node.LetGo(leaving, card)
	// The other instance, in a rollout, notices by itself.
	for end := time.Now().Add(inventory.LetGoLimit); ; {
		_, err := f.Node.NVML.Ask(s, card, probe.Request{Op: probe.SetMIGMode, Value: mode})
		if !errors.Is(err, probe.ErrInUse) || time.Now().After(end) || !deadline.Sleep(ctx, inventory.LetGoLimit/10) {
			return err
		}
	}
}
