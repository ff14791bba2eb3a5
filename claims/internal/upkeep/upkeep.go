// Package upkeep is the leader's care for the hardware between the kubelet's calls.
package upkeep

import (
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	"k8s.io/client-go/kubernetes"

	"github.com/gpugraft/gpugraft/claims/internal/events"
	"github.com/gpugraft/gpugraft/claims/internal/prepare"
	"github.com/gpugraft/gpugraft/claims/internal/publish"
	"github.com/gpugraft/gpugraft/claims/internal/report"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/eventreason"
	"github.com/gpugraft/gpugraft/internal/notify"
)

const (
	// delay lets one pass serve a second of changes.
	delay      = time.Second
	retryDelay = 3 * time.Second
	// restoreInterval spaces out the looks at settings, whose change no event tells of.
	restoreInterval = time.Minute
)

// Keeper has the loops that only the leader runs.
type Keeper struct {
	State      *state.State
	Store      *store.Store
	Preparer   *prepare.Preparer
	Publisher  *publish.Publisher
	History    *report.History
	Client     kubernetes.Interface
	InstanceID string
	Events     *events.Recorder
	Log        logrus.FieldLogger
}

// KeepHardware undoes what no claim needs, after a crash or a failed release. It
// makes the partitions of layouts, and puts back the settings that claims have lost.
func (k *Keeper) KeepHardware(ctx context.Context) {
	// A pass that NVML holds up must not hold up this instance's exit.
	go k.keepRestoring(ctx)
	go k.keepCollecting(ctx)
}

func (k *Keeper) keepCollecting(ctx context.Context) {
	failure := condition.New(nil)
	notify.Loop(ctx, delay, func() time.Duration {
		// Without the holders, the pods and the layouts, nothing can be told to be unneeded.
		if _, decided := k.Publisher.Offered(); !decided || k.State.Holders.WaitConnected(ctx) != nil {
			return 0
		}
		limited, cancel := context.WithTimeout(ctx, prepare.HardwareLimit)
		defer cancel()
		err := errors.Join(k.State.GPUs.Collect(limited, k.Preparer.DemandWithLayouts), k.makeLayouts(limited))
		if failure.Set(err) && err != nil && ctx.Err() == nil {
			k.Log.WithError(err).Error("Cannot bring the GPUs in line with their claims and layouts")
			k.Events.WarnNode(eventreason.GPUChangeFailed, err)
		}
		if err == nil {
			return 0
		}
		deadline.Sleep(ctx, retryDelay-delay)
		return delay
	}, &k.State.Changes, &k.Store.Changes, &k.Publisher.Changes)
}

func (k *Keeper) makeLayouts(ctx context.Context) error {
	inventory, _ := k.State.GPUs.Inventory()
	standing, _ := k.Publisher.Standing()
	missing := slices.DeleteFunc(standing, func(wanted device.Device) bool {
		card, present := inventory.Card(wanted.Name)
		_, troubled := card.Trouble()
		return !present || troubled || slices.ContainsFunc(card.Existing(), func(existing device.Device) bool { return existing.Name == wanted.Name })
	})
	if len(missing) == 0 {
		return nil
	}
	uses, err := k.Preparer.Demand()
	if err != nil {
		return err
	}
	errs := make([]error, len(missing))
	var making sync.WaitGroup
	for i, wanted := range missing {
		// One that a claim has is that claim's to make anew. Its IDs must not change under it unseen.
		if !slices.ContainsFunc(uses, func(use device.Use) bool { return !use.AdminAccess && use.Overlaps(wanted) }) {
			making.Go(func() { _, errs[i] = k.State.GPUs.Prepare(ctx, []device.Use{{Device: wanted}}) })
		}
	}
	making.Wait()
	return errors.Join(errs...)
}

// keepRestoring also looks when the inventory has changed, as after a reset or a reload of the driver.
func (k *Keeper) keepRestoring(ctx context.Context) {
	var (
		seen    device.Inventory
		due     time.Time
		failure = condition.New(nil)
	)
	notify.Loop(ctx, delay, func() time.Duration {
		now := k.State.Snapshot()
		if left := time.Until(due); left > 0 && reflect.DeepEqual(seen, now.Inventory) {
			return left
		}
		seen, due = now.Inventory, time.Now().Add(restoreInterval)
		if err := k.restore(ctx, now); failure.Set(err) && err != nil && ctx.Err() == nil {
			k.Log.WithError(err).Warn("Cannot put back a claim's settings")
		}
		return 0
	}, k.State.GPUs)
}

// restore stays off the cards that an operator may be about to reset, and looks once for all the like shares of a device.
func (k *Keeper) restore(ctx context.Context, now state.Snapshot) error {
	if now.Pause.Reason != "" {
		return nil
	}
	records := map[string]store.Claim{}
	_, err := k.Store.EachClaim(func(record *store.Claim) {
		var needs []string
		for _, use := range record.Holding() {
			card, present := now.Inventory.Card(use.Name)
			if _, troubled := card.Trouble(); troubled || !present || record.Pending {
				return
			}
			if k.State.GPUs.CanDrift(use) {
				needs = append(needs, use.Name, use.TimeSlice, use.MPS.Daemon)
			}
		}
		if len(needs) > 0 {
			records[strings.Join(needs, " ")] = *record
		}
	})
	for _, needs := range slices.Sorted(maps.Keys(records)) {
		if ctx.Err() == nil {
			err = errors.Join(err, k.Preparer.Restore(ctx, records[needs]))
		}
	}
	return err
}
