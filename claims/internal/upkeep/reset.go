package upkeep

import (
	"context"
	"errors"
	"time"

	"github.com/gpugraft/gpugraft/claims/internal/prepare"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
)

// No event tells that a process has let go of a GPU. The wait for that grows by a tenth of its length so far.
const (
	minResetRetry = 3 * time.Second
	maxResetRetry = 5 * time.Minute
)

// Reset resets a GPU that nothing holds, and records each step. Only the leader can.
func (k *Keeper) Reset(ctx context.Context, card device.GPU) error {
	err := k.reset(ctx, card, false)
	if _, held := errors.AsType[*device.HeldError](err); err != nil && !held {
		k.History.ResetStep(card, audit.Failed, err.Error())
	}
	return err
}

func (k *Keeper) reset(ctx context.Context, card device.GPU, automatic bool) error {
	ctx, cancel := context.WithTimeout(ctx, prepare.HardwareLimit)
	defer cancel()
	if err := k.State.Holders.WaitConnected(ctx); err != nil {
		return device.Transient(err)
	}
	err := k.State.GPUs.Reset(ctx, card, device.ResetRequest{
		Automatic: automatic, Demand: k.Preparer.DemandWithLayouts,
		Unclaimed: func() error { return k.Preparer.Unclaimed(context.WithoutCancel(ctx), card) },
		Done:      func() { k.History.ResetStep(card, audit.Done, "") },
		Tested:    func() { k.History.ResetStep(card, audit.Tested, "") },
	})
	k.History.Notice()
	if held, ok := errors.AsType[*device.HeldError](err); ok {
		held.Containers = map[string]string{}
		for _, holder := range k.State.Holders.All() {
			held.Containers[holder.Container.ID] = holder.Container.String()
		}
		return held
	}
	return err
}

// wait is one GPU's, for its reset.
type wait struct {
	since, retry time.Time
	reason       string
}

// KeepResetting resets each GPU whose fault needs that, as soon as nothing holds it.
func (k *Keeper) KeepResetting(ctx context.Context) {
	waits := map[string]wait{}
	// A reset that hangs must not hold up this instance's exit. The next leader begins it anew.
	go notify.Loop(ctx, delay, func() (again time.Duration) {
		last := waits
		waits = map[string]wait{}
		inventory, _ := k.State.GPUs.Inventory()
		for _, card := range inventory.Present() {
			// During a pause, an operator is at work on the node.
			if !card.AwaitsReset() || k.State.Excludes(card) || k.State.Pause().Reason != "" || ctx.Err() != nil {
				continue
			}
			w, waiting := last[card.UUID]
			if !waiting {
				w.since = time.Now()
			}
			if time.Now().After(w.retry) {
				w = k.tryReset(ctx, card, w)
			}
			if waits[card.UUID] = w; !w.retry.IsZero() {
				again = minResetRetry
			}
		}
		return again
	}, &k.State.Changes, &k.Store.Changes)
}

func (k *Keeper) tryReset(ctx context.Context, card device.GPU, w wait) wait {
	err := k.reset(ctx, card, true)
	if err == nil || ctx.Err() != nil {
		return w
	}
	held, isHeld := errors.AsType[*device.HeldError](err)
	outcome := audit.Failed
	if isHeld || errors.Is(err, device.ErrPassing) {
		outcome = audit.Waiting
	}
	if w.reason != err.Error() {
		w.reason = err.Error()
		k.History.ResetStep(card, outcome, w.reason)
	}
	if isHeld && len(held.Claims) > 0 {
		return wait{since: time.Now(), reason: w.reason} // The store tells when a claim has gone.
	}
	w.retry = time.Now().Add(min(minResetRetry+time.Since(w.since)/10, maxResetRetry))
	return w
}
