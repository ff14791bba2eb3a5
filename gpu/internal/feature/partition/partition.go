// Package partition makes MIG partitions for claims, and destroys those that it has made.
package partition

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/gpu/internal/inventory"
	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/gpu/internal/reconcile"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Feature is a reconcile.Feature and a reconcile.Preserver. It is no Restorer: running containers would keep a lost partition's IDs.
type Feature struct {
	NVML    inventory.NVML
	Journal journal.Journal
	Log     logrus.FieldLogger
}

// Plan has a change for each partition, which also fills in its identity.
func (f Feature) Plan(s *inventory.Snapshot, uses []reconcile.Use) (changes []reconcile.Change, err error) {
	for _, use := range uses {
		if !use.IsPartition() {
			continue
		}
		profile, ok := use.Card.MIG.Profile(use.Partition.Profile)
		if !ok {
			return nil, fmt.Errorf("%s no longer has the MIG profile %s", use.Card.Name, use.Partition.Profile)
		}
		key := journal.Key{Device: use.Card.At(use.Partition.Placement).Name}
		changes = append(changes, reconcile.Change{Key: key, Apply: func(context.Context) error { return f.ensure(s, key, profile, use) }})
	}
	return changes, nil
}

// ensure looks a partition up, and makes it if it is not there.
func (f Feature) ensure(s *inventory.Snapshot, key journal.Key, profile device.Profile, use reconcile.Use) error {
	entry, own, err := f.Journal.Get(key)
	if err != nil {
		return err
	}
	card, request := use.Card, probe.Request{Op: probe.Find, Profile: profile, Start: use.Partition.Start}
	reply, err := f.NVML.Ask(s, card, request)
	if err != nil {
		return fmt.Errorf("look for the partition %s: %w", use.Name, err)
	}

	// Without an entry, an instance that is there is somebody else's, even with no parts.
	if missing := reply.Instance == nil || own && len(reply.Instance.Parts) == 0; missing {
		switch {
		case use.AdminAccess:
			return fmt.Errorf("the partition %s does not exist, and admin access makes none; ask for the DeviceClass monitor.gpugraft.io", use.Name)
		case use.Partition.Slices != 0:
			return fmt.Errorf("the hand-made partition %s no longer exists; recreate the pod", use.Name)
		}
		entry, own, request.Op = journal.Entry{}, true, probe.Create
		if err := f.Journal.Put(key, entry); err != nil {
			return err
		}
		if reply, err = f.NVML.Ask(s, card, request); errors.Is(err, probe.ErrNoRoom) {
			return fmt.Errorf("another partition is in the way of %s; if that was made by hand, recreate the pod: %w", use.Name, err)
		} else if err != nil {
			return fmt.Errorf("create the partition %s: %w", use.Name, err)
		}
		f.Log.WithFields(logrus.Fields{"device": use.Name, "uuid": reply.Instance.Parts[0].UUID}).Info("Created a partition")
	}

	i := slices.IndexFunc(reply.Instance.Parts, func(part device.Part) bool { return card.PartOf(*reply.Instance, part).Name == use.Name })
	if i < 0 {
		return fmt.Errorf("a hand-made GPU instance is in the place of %s, and has other compute instances; recreate the pod", use.Name)
	}
	use.Device = card.PartOf(*reply.Instance, reply.Instance.Parts[i])
	if own && entry.UUID == "" {
		if err := f.Journal.Put(key, journal.Entry{UUID: use.UUID}); err != nil {
			return err
		}
	}
	return f.Journal.SetIDOwner(use.Device)
}

// Applied lists the partitions that gpugraft has made.
func (f Feature) Applied(s *inventory.Snapshot, keys []journal.Key) (applied []reconcile.Applied, err error) {
	for _, key := range keys {
		if card, present := s.Inventory.Card(key.Device); present && key.Setting == "" {
			applied = append(applied, reconcile.Applied{
				Key: key,
				Near: func(use device.Use) bool {
					if !key.OnCardOf(use) {
						return false
					}
					made, _ := card.Device(key.Device)
					return use.Overlaps(made)
				},
				NeededBy: func(use device.Use) bool { return !use.AdminAccess && use.Name == key.Device },
				Revert:   f.Journal.IfStands(key, func(_ context.Context, entry journal.Entry) error { return f.destroy(s, card, key, entry) }),
			})
		}
	}
	return applied, nil
}

func (f Feature) destroy(s *inventory.Snapshot, card device.GPU, key journal.Key, entry journal.Entry) error {
	// A card that has no such profile any more has left MIG mode.
	if d, ok := card.Device(key.Device); ok && d.IsPartition() {
		profile, _ := card.MIG.Profile(d.Partition.Profile)
		reply, err := f.NVML.Ask(s, card, probe.Request{Op: probe.Destroy, Profile: profile, Start: d.Partition.Start, UUID: entry.UUID})
		if err != nil {
			return fmt.Errorf("destroy the partition %s: %w", key, err)
		}
		if reply.Instance != nil {
			f.Log.WithField("device", key.Device).Info("Destroyed a partition")
		}
	}
	return f.Journal.Delete(key)
}

// Preserve leaves gpugraft's own partitions out, since their layout or their next claim makes them anew.
func (Feature) Preserve(_ *inventory.Snapshot, card device.GPU, setup *device.Setup) {
	setup.Instances = card.MIG.HandMade()
}

// Reinstate makes the hand-made partitions again, which stay the administrator's.
func (f Feature) Reinstate(_ context.Context, s *inventory.Snapshot, card device.GPU, setup device.Setup) error {
	for _, instance := range setup.Instances {
		profile, _ := card.MIG.Profile(instance.Profile)
		if _, err := f.NVML.Ask(s, card, probe.Request{Op: probe.Rebuild, Profile: profile, Start: instance.Start, Parts: instance.Parts}); err != nil {
			return fmt.Errorf("restore its partition %s: %w", card.At(instance.Placement).Name, err)
		}
	}
	return nil
}
