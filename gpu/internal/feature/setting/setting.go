// Package setting gives a whole card the compute mode and the time slice that its claims need.
package setting

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpugraft/gpugraft/gpu/internal/inventory"
	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/gpu/internal/reconcile"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Feature is a reconcile.Feature, a reconcile.Restorer and a reconcile.Preserver.
type Feature struct {
	NVML    inventory.NVML
	Journal journal.Journal
}

var settings = []journal.Setting{journal.ComputeMode, journal.TimeSlice}

// settingsOf returns what a use needs of its card. A partition has no settings of its own.
func settingsOf(use device.Use) map[journal.Setting]int {
	needs := map[journal.Setting]int{}
	if !use.IsWhole() || use.AdminAccess {
		return needs
	}
	if use.TimeSlice != "" {
		needs[journal.TimeSlice] = slices.Index(device.TimeSlices(), use.TimeSlice)
	}
	switch {
	case use.Shared && !use.MPS.OfDevice || use.TimeSlice != "":
		needs[journal.ComputeMode] = probe.ComputeDefault
	case use.MPS.Daemon != "":
		needs[journal.ComputeMode] = probe.ComputeExclusive // So that no process gets past the daemon.
	}
	return needs
}

// Restores reports whether a use has any setting.
func (Feature) Restores(use device.Use) bool { return len(settingsOf(use)) > 0 }

// Plan has a change for each setting of each use.
func (f Feature) Plan(s *inventory.Snapshot, uses []reconcile.Use) (changes []reconcile.Change, err error) {
	for _, use := range uses {
		for setting, value := range settingsOf(*use.Use) {
			key := journal.Key{Device: use.Card.Name, Setting: setting}
			changes = append(changes, reconcile.Change{Key: key, Apply: func(context.Context) error {
				if err := f.apply(s, use.Card, key, value); err != nil {
					return fmt.Errorf("set the %s of %s: %w", strings.ReplaceAll(string(setting), "-", " "), key.Device, err)
				}
				return nil
			}})
		}
	}
	return changes, nil
}

func (f Feature) apply(s *inventory.Snapshot, card device.GPU, key journal.Key, value int) error {
	was, err := f.read(s, card, key.Setting)
	if errors.Is(err, probe.ErrUnsupported) {
		err = nil // A card that cannot tell is taken to have the default.
	}
	if err != nil || was == value {
		return err
	}
	if err := f.Journal.PutFirst(key, was); err != nil {
		return err
	}
	return f.write(s, card, key.Setting, value)
}

// Applied lists the settings that gpugraft has changed.
func (f Feature) Applied(s *inventory.Snapshot, keys []journal.Key) (applied []reconcile.Applied, err error) {
	for _, key := range keys {
		if card, present := s.Inventory.Card(key.Device); present && slices.Contains(settings, key.Setting) {
			applied = append(applied, reconcile.Applied{
				Key: key, Near: key.OnCardOf,
				NeededBy: func(use device.Use) bool {
					_, set := settingsOf(use)[key.Setting]
					return !use.AdminAccess && key.OnCardOf(use) && (set || use.Unknown)
				},
				Revert: f.Journal.IfStands(key, func(_ context.Context, entry journal.Entry) error { return f.revert(s, card, key, entry.Was) }),
			})
		}
	}
	return applied, nil
}

func (f Feature) revert(s *inventory.Snapshot, card device.GPU, key journal.Key, was int) error {
	if err := f.putBack(s, card, key, was); err != nil {
		return err
	}
	return f.Journal.Delete(key)
}

func (f Feature) putBack(s *inventory.Snapshot, card device.GPU, key journal.Key, was int) error {
	// A change that has failed needs no undoing, which would fail as well.
	if now, readErr := f.read(s, card, key.Setting); now != was || readErr != nil {
		if err := f.write(s, card, key.Setting, was); err != nil && !errors.Is(err, probe.ErrUnsupported) {
			return fmt.Errorf("restore %s: %w", key, err)
		}
	}
	return nil
}

// Preserve reads both settings.
func (f Feature) Preserve(s *inventory.Snapshot, card device.GPU, setup *device.Setup) {
	for _, setting := range settings {
		if value, err := f.read(s, card, setting); err == nil {
			setup.Settings[string(setting)] = value
		}
	}
}

// Reinstate sets those that were read.
func (f Feature) Reinstate(_ context.Context, s *inventory.Snapshot, card device.GPU, setup device.Setup) (err error) {
	for _, setting := range settings {
		if was, kept := setup.Settings[string(setting)]; kept {
			err = errors.Join(err, f.putBack(s, card, journal.Key{Device: card.Name, Setting: setting}, was))
		}
	}
	return err
}

// intervalRow matches the value in nvidia-smi's table.
var intervalRow = regexp.MustCompile(`(?i)\b(` + strings.Join(device.TimeSlices(), "|") + `)\b`)

// read and write run nvidia-smi for the time slice, which has no NVML call.
func (f Feature) read(s *inventory.Snapshot, card device.GPU, setting journal.Setting) (int, error) {
	if setting == journal.ComputeMode {
		reply, err := f.NVML.Ask(s, card, probe.Request{Op: probe.GetComputeMode})
		return reply.Value, err
	}
	table, err := f.NVML.SMI(s, card, "compute-policy", "-l")
	if err != nil {
		return 0, err
	}
	words := intervalRow.FindAllString(table, -1)
	if len(words) == 0 {
		return 0, probe.ErrUnsupported
	}
	return slices.IndexFunc(device.TimeSlices(), func(name string) bool { return strings.EqualFold(name, words[len(words)-1]) }), nil
}

func (f Feature) write(s *inventory.Snapshot, card device.GPU, setting journal.Setting, value int) (err error) {
	if setting == journal.ComputeMode {
		_, err = f.NVML.Ask(s, card, probe.Request{Op: probe.SetComputeMode, Value: value})
	} else {
		_, err = f.NVML.SMI(s, card, "compute-policy", "--set-timeslice", strconv.Itoa(value))
	}
	return err
}
