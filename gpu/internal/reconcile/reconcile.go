// Package reconcile brings the GPUs in line with what claims need, in both
// directions: it applies the changes that are missing, and reverts those of its
// own that no claim needs. The features say what those changes are.
package reconcile

import (
	"context"
	"errors"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/gpugraft/gpugraft/gpu/internal/inventory"
	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Reconciler is safe for concurrent use, also beside another process's.
type Reconciler struct {
	cards    *inventory.Cards
	journal  journal.Journal
	features []Feature
	// idleSince holds, by key, when each lingering change was first found unneeded.
	idleSince sync.Map
}

// New takes the features in the order in which they are applied.
func New(cards *inventory.Cards, changes journal.Journal, features ...Feature) *Reconciler {
	return &Reconciler{cards: cards, journal: changes, features: features}
}

// plan returns each feature's changes. It fails before any is made, so that none is made only to be reverted.
func plan(s *inventory.Snapshot, features []Feature, wanted []device.Use) ([][]Change, error) {
	var uses []Use
	for i := range wanted {
		card, err := s.CardOf(wanted[i].Device)
		if err == nil || !wanted[i].OnNVIDIADriver() {
			uses = append(uses, Use{&wanted[i], card})
		} else if s.Err != nil || !wanted[i].AdminAccess { // A GPU that has gone must not keep monitoring from the others.
			return nil, err
		}
	}
	steps := make([][]Change, len(features))
	for i, feature := range features {
		var err error
		if steps[i], err = feature.Plan(s, slices.DeleteFunc(slices.Clone(uses), func(use Use) bool { return !sees(feature, use.Device) })); err != nil {
			return nil, err
		}
	}
	return steps, nil
}

// applied returns each feature's, as far as they can be read.
func (r *Reconciler) applied(s *inventory.Snapshot) ([][]Applied, error) {
	keys, err := r.journal.Keys()
	steps := make([][]Applied, len(r.features))
	for i, feature := range r.features {
		var failed error
		steps[i], failed = feature.Applied(s, keys)
		err = errors.Join(err, failed)
	}
	return steps, err
}

// Fits reports whether Release and Prepare have nothing to do for some uses.
func (r *Reconciler) Fits(uses []device.Use) bool {
	s := r.cards.Snapshot()
	if changes, err := plan(s, r.features, uses); err != nil || len(slices.Concat(changes...)) > 0 {
		return false
	}
	applied, err := r.applied(s)
	return err == nil && !slices.ContainsFunc(slices.Concat(applied...), func(a Applied) bool { return slices.ContainsFunc(uses, a.Near) })
}

// Prepare applies one feature after the other, and the changes of each all at once.
func (r *Reconciler) Prepare(ctx context.Context, uses []device.Use) ([]device.Use, error) {
	s, prepared := r.cards.Snapshot(), slices.Clone(uses)
	steps, err := plan(s, r.features, prepared)
	if err != nil {
		return nil, err
	}
	for _, changes := range steps {
		var step errgroup.Group
		for _, change := range changes {
			step.Go(func() error { return r.apply(ctx, change) })
		}
		if err := step.Wait(); err != nil {
			applied, _ := r.applied(s)
			if slices.ContainsFunc(slices.Concat(applied...), func(a Applied) bool { return a.Linger == 0 && slices.ContainsFunc(uses, a.NeededBy) }) {
				err = device.Mark(err, device.ErrPartlyPrepared)
			}
			return nil, err
		}
	}
	return prepared, nil
}

func (r *Reconciler) apply(ctx context.Context, change Change) error {
	r.idleSince.Delete(change.Key)
	if change.Holds != nil {
		// Passing through the lock waits out a revert that began before this use was in demand.
		if err := r.locked(ctx, change.Key, func() error { return nil }); err != nil {
			return err
		}
		if holds, err := change.Holds(); holds || err != nil {
			return err
		}
	}
	return r.locked(ctx, change.Key, func() error { return change.Apply(ctx) })
}

func (r *Reconciler) locked(ctx context.Context, key journal.Key, f func() error) error {
	unlock, err := r.journal.Lock(ctx, key)
	if err != nil {
		return device.Transient(err)
	}
	defer unlock()
	return f()
}

// CanDrift reports whether Restore has anything to look at for a use.
func (r *Reconciler) CanDrift(use device.Use) bool {
	return slices.ContainsFunc(r.features, func(feature Feature) bool {
		restorer, ok := feature.(Restorer)
		return ok && restorer.Restores(use)
	})
}

// Restore applies the changes of the Restorers again. It asks for the uses anew under
// each lock, so that it cannot bring back a setting of a claim that has just gone.
func (r *Reconciler) Restore(ctx context.Context, prepared device.Demand) error {
	restorers := slices.DeleteFunc(slices.Clone(r.features), func(feature Feature) bool { _, ok := feature.(Restorer); return !ok })
	wanted := func() ([]Change, error) {
		uses, err := prepared()
		if err != nil {
			return nil, err
		}
		steps, err := plan(r.cards.Snapshot(), restorers, uses)
		return slices.Concat(steps...), err
	}
	changes, err := wanted()
	for _, change := range changes {
		err = errors.Join(err, r.locked(ctx, change.Key, func() error {
			now, err := wanted()
			if i := slices.IndexFunc(now, func(c Change) bool { return c.Key == change.Key }); i >= 0 {
				return now[i].Apply(ctx)
			}
			return err
		}))
	}
	return err
}

// Edit returns a container's edits with what the Editors add.
func (r *Reconciler) Edit(edits device.Edits, uses []device.Use, container device.Container) (device.Edits, error) {
	for _, feature := range r.features {
		if editor, ok := feature.(Editor); ok {
			own := slices.DeleteFunc(slices.Clone(uses), func(use device.Use) bool { return !sees(feature, use.Device) })
			if err := editor.Edit(&edits, own, container); err != nil {
				return device.Edits{}, err
			}
		}
	}
	return edits, nil
}
