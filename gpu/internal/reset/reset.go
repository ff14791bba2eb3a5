// Package reset resets one card, gives it its setup back, and tests it.
package reset

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/health"
	"github.com/gpugraft/gpugraft/gpu/internal/inventory"
	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/gpu/internal/reconcile"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Resetter is safe for concurrent use, also beside another process's.
type Resetter struct {
	Node       *inventory.Node
	Journal    journal.Journal
	Reconciler *reconcile.Reconciler
	HostRoot   string
	// SelfTest is the command that runs a kernel on every GPU that it sees.
	SelfTest []string
}

// attempt is one reset.
type attempt struct {
	Resetter
	device.ResetRequest
	snapshot *inventory.Snapshot
	card     device.GPU
}

// Reset takes the node's cards one at a time, so that two cannot swap their minor numbers.
// ctx bounds the wait for that: a reset that has begun is seen through.
func (r Resetter) Reset(ctx context.Context, card device.GPU, request device.ResetRequest) error {
	if len(r.SelfTest) == 0 {
		return errors.New("no GPU can be reset without a command for its self-test")
	}
	unlock, err := r.Journal.LockReset(ctx)
	if err != nil {
		return device.Transient(fmt.Errorf("wait for another reset: %w", err))
	}
	defer unlock()
	ctx = context.WithoutCancel(ctx)
	a := attempt{Resetter: r, ResetRequest: request, snapshot: r.Node.Cards.Snapshot()}
	if card.VFIO.Bound {
		return errors.New("it is bound to VFIO, which resets it for each user")
	}
	if a.card, err = a.snapshot.CardOf(card.Whole()); err != nil {
		return err
	}
	present, _ := r.Node.Cards.Inventory()
	if now, _ := present.Card(card.Name); a.Automatic && !now.AwaitsReset() {
		return nil // An operator has come first.
	}
	if err := a.Unclaimed(); err != nil {
		return err
	}
	// That ends its MPS daemon. What a broken card cannot undo, the reset does.
	limited, cancel := context.WithTimeout(ctx, inventory.LetGoLimit)
	defer cancel()
	_ = r.Reconciler.Release(limited, []device.Use{{Device: a.card.Whole()}}, a.Demand)
	if _, err := r.Node.NVML.Holders(a.snapshot, a.card); err != nil {
		return err
	}
	return a.run(ctx)
}

func (a attempt) run(ctx context.Context) error {
	setup, resumed := a.Reconciler.Preserve(a.snapshot, a.card), false
	waiting, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	unlock, err := a.Journal.LockSwitch(waiting)
	if err != nil {
		return device.Transient(fmt.Errorf("wait for a scan: %w", err))
	}
	defer a.Node.Scanner.Rescan()
	defer unlock()
	note := func(change func(*health.Book, string) error) error {
		if err := a.Node.EditFaults(change); err != nil {
			return device.Transient(fmt.Errorf("note the reset on disk: %w", err))
		}
		return nil
	}
	err = note(func(faults *health.Book, epoch string) (err error) {
		setup, resumed, err = faults.BeginReset(a.card, setup, epoch)
		return err
	})
	// Unclaimed is asked again, now that no claim can be added.
	if err = cmp.Or(err, a.Unclaimed()); err == nil {
		err = a.resetOnceLeft(ctx)
	}
	_, held := errors.AsType[*device.HeldError](err)
	switch later, refused := held || errors.Is(err, device.ErrPassing), errors.Is(err, probe.ErrUnsupported); {
	case later && resumed:
		return err // The card is still untested, and stays out.
	case later, refused && !resumed:
		return errors.Join(err, note(func(faults *health.Book, _ string) error { return faults.CancelReset(a.card, refused) }))
	case err == nil:
		a.Done()
		err = a.verify(ctx, setup)
	}
	if err != nil {
		// What may pass elsewhere must not make the caller try again here.
		return errors.Join(errors.New(err.Error()), note(func(faults *health.Book, epoch string) error { return faults.FailReset(a.card, epoch) }))
	}
	a.Tested()
	return note(func(faults *health.Book, _ string) error { return faults.CompleteReset(a.card, a.Automatic) })
}

// resetOnceLeft gives the other instance, in a rollout, the time to notice the quarantine.
func (a attempt) resetOnceLeft(ctx context.Context) error {
	leaving, cancel := context.WithTimeout(ctx, inventory.LetGoLimit)
	defer cancel()
	a.Node.LetGo(leaving, a.card)
	for {
		err := a.runSMI()
		if !errors.Is(err, probe.ErrInUse) {
			return err
		}
		if !deadline.Sleep(leaving, inventory.LetGoLimit/5) {
			_, err = a.Node.NVML.Holders(a.snapshot, a.card)
			return cmp.Or[error](err, &device.HeldError{})
		}
	}
}

// nvidia-smi exits with 255 for most causes, so only its words tell that it has left a card as it was.
var (
	inUse   = regexp.MustCompile(`(?i)in use by another|currently being used`)
	refusal = regexp.MustCompile(`GPU Reset couldn't|is not supported|cannot be reset|could not be reset: GPU \S+ Not Supported`)
)

// runSMI resets the card, for which NVML has no call.
func (a attempt) runSMI() error {
	defer a.Node.Cards.ReadMinors()
	switch err := a.Node.NVML.SMIAlone(a.snapshot, a.card, "--gpu-reset"); {
	case err == nil:
		return nil
	case inUse.MatchString(err.Error()):
		return probe.ErrInUse
	case refusal.MatchString(err.Error()), errors.Is(err, os.ErrNotExist), errors.Is(err, os.ErrPermission):
		return device.Mark(err, probe.ErrUnsupported)
	default:
		return err
	}
}
