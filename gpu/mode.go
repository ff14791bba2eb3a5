package gpu

import (
	"context"
	"fmt"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/internal/device"
)

func modeKey(card device.GPU) journal.Key {
	return journal.Key{Device: card.Name, Setting: journal.MIGMode}
}

func (m *Manager) maySwitch(card device.GPU) bool {
	return m.opts.SwitchMIGMode && card.MIG != nil && card.MIG.Switchable
}

// switched reports whether an instance has switched the card's mode since the
// boot, so that the last scan's mode and minor may be out of date.
func (m *Manager) switched(card device.GPU) bool {
	return card.MIG != nil && card.MIG.Switchable && !m.journal.Touched(modeKey(card)).IsZero()
}

// withLiveMinor asks the kernel, where a switch may have changed the minor.
func (m *Manager) withLiveMinor(card device.GPU) device.GPU {
	if m.switched(card) {
		if now, ok := kernel.CardAt(m.opts.HostRoot, card.PCIAddress); ok {
			card.Minor = now.Minor
		}
	}
	return card
}

// ensureMode puts a card into MIG mode or out of it, if that is needed and allowed.
func (m *Manager) ensureMode(ctx context.Context, s *snapshot, card device.GPU, partitioned bool) error {
	allowed := m.maySwitch(card)
	want, refusal := 0, fmt.Errorf("%s is in MIG mode, so CUDA cannot use it whole; recreate the pod", card.Name)
	if partitioned {
		want, refusal = 1, fmt.Errorf("%s is not in MIG mode; recreate the pod", card.Name)
	}
	if !allowed && !m.switched(card) {
		if partitioned != (card.MIG != nil && card.MIG.Enabled) {
			return refusal
		}
		return nil
	}
	// The lock is held only to switch, so that a card's partitions are made at once. Passing
	// through it waits out a switch back that began before this use was in demand.
	key := modeKey(card)
	unlock, err := m.journal.Lock(ctx, key)
	if err != nil {
		return passing{err}
	}
	unlock()
	if now, err := m.ask(s, card, probe.Request{Op: probe.GetMIGMode}); err != nil || now.Value == want {
		return err
	}
	if unlock, err = m.journal.Lock(ctx, key); err != nil {
		return passing{err}
	}
	defer unlock()
	if now, err := m.ask(s, card, probe.Request{Op: probe.GetMIGMode}); err != nil || now.Value == want {
		return err
	}
	entry, changed, err := m.journal.Get(key)
	switch {
	case err != nil:
		return err
	case !allowed && (!changed || entry.Was != want):
		return refusal
	case !changed:
		entry.Was = 1 - want
		if err := m.journal.Put(key, entry); err != nil {
			return err
		}
	}
	return m.setMode(ctx, s, card, want, entry)
}

// setMode takes the mode's lock held, and its entry written.
func (m *Manager) setMode(ctx context.Context, s *snapshot, card device.GPU, mode int, entry journal.Entry) error {
	over, err := m.journal.Turn(ctx, true)
	if err != nil {
		return passing{err}
	}
	defer over()
	if mode == 0 && kernel.HasPartitions(m.opts.HostRoot, m.withLiveMinor(card).Minor) {
		return passing{fmt.Errorf("%s cannot leave MIG mode while it has partitions; if they are hand-made, recreate the pod", card.Name)}
	}
	// The card cannot be switched while it is watched, and may have another minor
	// afterwards. So a child of its own does it, and the others start afresh.
	resume := m.watch.spare(card.UUID)
	defer resume()
	m.nvml.Retire()
	switcher := &probe.Client{Command: m.opts.ProbeCommand, Timeout: m.opts.ProbeTimeout}
	_, err = switcher.Call(s.library(), probe.Request{Op: probe.SetMIGMode, GPU: card.UUID, Value: mode})
	switcher.Retire()
	m.nvml.Retire()
	if err != nil {
		return mayPass(fmt.Errorf("switch the MIG mode of %s: %w", card.Name, err))
	}
	defer signal(m.rescan)
	m.opts.Log.WithFields(logrus.Fields{"device": card.Name, "mig": mode == 1}).Info("Switched the MIG mode")
	if mode == entry.Was {
		return m.journal.Delete(modeKey(card))
	}
	return m.journal.Put(modeKey(card), entry) // The other instance scans when the entry is touched.
}
