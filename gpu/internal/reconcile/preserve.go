package reconcile

import (
	"context"

	"github.com/gpugraft/gpugraft/gpu/internal/inventory"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Preserve returns what a reset would take from a card.
func (r *Reconciler) Preserve(s *inventory.Snapshot, card device.GPU) device.Setup {
	setup := device.Setup{Settings: map[string]int{}}
	for _, feature := range r.features {
		if preserver, ok := feature.(Preserver); ok {
			preserver.Preserve(s, card, &setup)
		}
	}
	return setup
}

// Reinstate gives that back, in the order of the features.
func (r *Reconciler) Reinstate(ctx context.Context, s *inventory.Snapshot, card device.GPU, setup device.Setup) error {
	for _, feature := range r.features {
		if preserver, ok := feature.(Preserver); ok {
			if err := preserver.Reinstate(ctx, s, card, setup); err != nil {
				return err
			}
		}
	}
	return nil
}
