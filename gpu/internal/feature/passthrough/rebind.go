package passthrough

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/gpu/internal/inventory"
	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

// card returns the GPU of a name as it is now, under whichever driver.
func (f *Feature) card(name string) (device.GPU, error) {
	f.Node.Cards.ReadBus()
	inventory, err := f.Node.Cards.Inventory()
	if err != nil {
		return device.GPU{}, device.Transient(err)
	}
	if card, ok := inventory.Holding(name); ok {
		return card, nil
	}
	return device.GPU{}, errors.New("it is no longer on the node; recreate the pod")
}

// take binds a card to a VFIO driver, unless it has one. It can be repeated after a crash at any point.
func (f *Feature) take(ctx context.Context, d device.Device) error {
	card, err := f.card(d.Name)
	function, key := f.functionAt(d.PCIAddress), journal.DriverKey(card.Name)
	switch {
	case err != nil:
		return err
	case card.VFIO.Bound && !card.VFIO.Rebound:
		return nil
	case card.VFIO == device.VFIO{}:
		return errors.New("it is not bound to a VFIO driver, and the chart's vfio.rebind is off; recreate the pod")
	case card.VFIO.Unsafe != "" && !card.VFIO.Rebound:
		return errors.New(card.VFIO.Unsafe)
	}
	entry, _, err := f.Journal.Get(key)
	if err != nil {
		return err
	}
	if function.OnVFIO() && len(function.Companions()) == 0 {
		return f.checkSettled(card)
	}
	driver, err := function.LoadDriver(ctx)
	if err != nil {
		return fmt.Errorf("load the VFIO driver: %w", err)
	}
	if !card.VFIO.Rebound {
		if entry, err = f.describe(card); err != nil {
			return err
		}
	}
	return f.whileSpared(ctx, card, func() error {
		// An unbind waits for every holder, so there must be none but a race's.
		if err := f.awaitUnheld(ctx, card); err != nil {
			return err
		}
		if err := f.Journal.Put(key, entry); err != nil {
			return err
		}
		if s := f.Node.Cards.Snapshot(); entry.Persistent && function.Driver() != "" && !function.OnVFIO() {
			if err := f.Node.NVML.SMIAlone(s, card, "-pm", "0"); err != nil {
				return err
			}
		}
		return f.rebind(card, driver, entry.Companions)
	})
}

// describe returns all that giveBack needs of a card which NVIDIA's module still has.
func (f *Feature) describe(card device.GPU) (journal.Entry, error) {
	s := f.Node.Cards.Snapshot()
	if kernel.HasPartitions(f.HostRoot, f.Node.Cards.Minor(card)) {
		return journal.Entry{}, device.Transient(errors.New("it has MIG partitions; if they are hand-made, recreate the pod"))
	}
	persistent, _ := f.Node.NVML.Holders(s, card)
	setup := f.Setups.Preserve(s, card)
	card.MIG, card.VFIO, card.Fault, card.Quarantine, card.RecoveryAction, setup.Instances = nil, device.VFIO{}, device.Fault{}, device.Fault{}, "", nil
	return journal.Entry{Card: card, Setup: setup, Persistent: persistent, Companions: f.functionAt(card.PCIAddress).Companions()}, nil
}

// awaitUnheld gives the other instance, in a rollout, the time to let go.
func (f *Feature) awaitUnheld(ctx context.Context, card device.GPU) error {
	if function := f.functionAt(card.PCIAddress); function.Driver() == "" || function.OnVFIO() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, inventory.LetGoLimit)
	defer cancel()
	for {
		_, err := f.Node.NVML.Holders(f.Node.Cards.Snapshot(), card)
		f.Node.LetGo(ctx, card)
		if err == nil {
			return nil
		} else if !deadline.Sleep(ctx, inventory.LetGoLimit/10) {
			return device.Transient(err)
		}
	}
}

// whileSpared keeps both instances' scans and watches off a card.
func (f *Feature) whileSpared(ctx context.Context, card device.GPU, change func() error) error {
	unlock, err := f.Journal.LockSwitch(ctx)
	if err != nil {
		return device.Transient(err)
	}
	defer f.Node.Scanner.Rescan()
	defer unlock()
	over, err := f.Journal.Switch(ctx, card.Name)
	if err != nil {
		return device.Transient(err)
	}
	defer f.Node.Cards.Changes.Notify()
	defer over()
	defer f.Node.Cards.ReadBus()
	return change()
}

// giveBack returns a card to NVIDIA's module, with the setup that it had.
func (f *Feature) giveBack(ctx context.Context, key journal.Key, entry journal.Entry) error {
	card := entry.Card
	if card.UUID == "" { // The entry is damaged.
		card = device.GPU{Name: key.Device, PCIAddress: device.AddressOf(key.Device)}
		if known, err := f.card(key.Device); err == nil {
			card = known
		}
	}
	function := f.functionAt(card.PCIAddress)
	if holders := function.Holders(); len(holders) > 0 {
		return device.Transient(&device.HeldError{Processes: holders})
	}
	if function.IsGPU() { // Or else it has been taken out.
		if err := f.whileSpared(ctx, card, func() error { return f.rebind(card, "", entry.Companions) }); err != nil {
			return err
		}
		if err := f.reinstate(ctx, card, entry); err != nil {
			return err
		}
	}
	defer f.Node.Cards.ReadBus()
	return f.Journal.Delete(key)
}

// reinstate waits for a scan first, so that the card is offered with its new minor.
func (f *Feature) reinstate(ctx context.Context, was device.GPU, entry journal.Entry) error {
	limit := f.Limit
	if now, _ := f.card(was.Name); now.Quarantine.Kind != "" {
		limit = min(limit, inventory.LetGoLimit) // It is tried again and again, and the other cards' changes wait behind it.
	}
	unlisted := errors.New("NVML does not list it")
	ctx, cancel := context.WithTimeoutCause(ctx, limit, unlisted)
	defer cancel()
	began := time.Now()
	f.Node.Scanner.Rescan()
	for {
		s := f.Node.Cards.Snapshot()
		card, answers := s.ScannedSince(was.Name, began)
		switch {
		case answers:
		case deadline.Sleep(ctx, 50*time.Millisecond):
			continue
		case errors.Is(context.Cause(ctx), unlisted):
			return f.quarantine(was, unlisted)
		default: // The caller has left, as in a rollout, which says nothing of the card.
			return device.Transient(fmt.Errorf("wait for NVML to list it: %w", ctx.Err()))
		}
		defer f.Node.Scanner.Rescan()
		if entry.Persistent {
			if err := f.Node.NVML.SMIAlone(s, card, "-pm", "1"); err != nil {
				return err
			}
		}
		return f.Setups.Reinstate(ctx, s, card, entry.Setup)
	}
}

func (f *Feature) checkSettled(card device.GPU) error {
	lock, err := f.Journal.LockRebind(card.Name)
	if err != nil {
		return device.Transient(err)
	}
	return errors.Join(os.Remove(lock.Name()), lock.Close())
}

// rebind leaves a child that hangs to finish by itself, since nothing could end it.
func (f *Feature) rebind(card device.GPU, driver string, companions []string) error {
	lock, err := f.Journal.LockRebind(card.Name)
	if err != nil {
		return device.Transient(err)
	}
	err = deadline.Do(context.Background(), f.Limit, func(ctx context.Context) error {
		defer f.Node.Cards.Changes.Notify()
		defer lock.Close()
		defer os.Remove(lock.Name())
		cmd := exec.CommandContext(context.WithoutCancel(ctx), f.Command[0], slices.Concat(f.Command[1:], []string{f.HostRoot, driver, card.PCIAddress}, companions)...)
		cmd.ExtraFiles = []*os.File{lock}
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%.300s (%w)", strings.TrimSpace(string(output)), err)
		}
		f.Node.NVML.Rebound()
		return nil
	})
	if errors.Is(err, deadline.ErrAbandoned) {
		err = fmt.Errorf("it has not ended within %s", f.Limit)
	}
	if err != nil {
		return f.quarantine(card, err)
	}
	f.Log.WithFields(logrus.Fields{"device": card.Name, "vfio": driver != ""}).Info("Rebound a GPU")
	return nil
}

// quarantine keeps a reason that stands, and returns the cause.
func (f *Feature) quarantine(card device.GPU, cause error) error {
	cause = fmt.Errorf("its rebinding has failed: %w", cause)
	if now, err := f.card(card.Name); err == nil && now.Quarantine.Kind == "" {
		return errors.Join(cause, f.Node.Quarantine(now, cause.Error()))
	}
	return cause
}
