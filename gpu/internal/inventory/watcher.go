package inventory

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/gpu/internal/health"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
)

const (
	// rewatchDelay is the pause after a watch has failed.
	rewatchDelay = 2 * time.Second
	// handoverLimit is how long the last watch stays for the next one to listen.
	handoverLimit = 5 * time.Second
)

// Watcher keeps a process listening for NVML's events, and notes the faults that they mean.
type Watcher struct {
	opts    *Options
	cards   *Cards
	nvml    NVML
	scanner *Scanner
	watches watches
	// lastXIDs is keyed by the cards' UUIDs.
	lastXIDs sync.Map
}

// wanted returns the cards to watch, and a text that changes when the watch must start afresh.
func (w *Watcher) wanted() (view probe.View, uuids []string, fingerprint string) {
	s := w.cards.Snapshot()
	if s.Err != nil || w.opts.paused() {
		return probe.View{}, nil, ""
	}
	spared := w.nvml.spared()
	inventory, _ := w.cards.Inventory()
	for _, card := range inventory.Present() {
		if card.Fault.Kind != device.FaultLost && !among(spared, card.UUID) {
			uuids, fingerprint = append(uuids, card.UUID), fingerprint+card.UUID+strconv.Itoa(w.cards.Minor(card))
		}
	}
	if view = w.nvml.viewWithout(s, spared); len(uuids) > 0 {
		fingerprint += fmt.Sprint(view, s.Kernel.Load())
	}
	return view, uuids, fingerprint
}

// run starts each watch before it ends the last, so that no event falls between them.
func (w *Watcher) run(ctx context.Context) {
	var (
		tasks   sync.WaitGroup
		current string
		stop    = func() {}
		failure = condition.New(nil)
		ended   chan struct{}
		retry   time.Time
	)
	defer tasks.Wait()
	notify.Loop(ctx, 0, func() time.Duration {
		select {
		case <-ended:
			current, ended, retry = "", nil, time.Now().Add(rewatchDelay)
		default:
		}
		view, uuids, fingerprint := w.wanted()
		if left := time.Until(retry); fingerprint == current || left > 0 {
			return max(left, 0)
		}
		defer stop()
		current, stop, ended = fingerprint, func() {}, nil
		if len(uuids) == 0 {
			return 0
		}
		watchCtx, cancel := context.WithCancel(ctx)
		listening, done := make(chan struct{}, 1), make(chan struct{})
		stop, ended = cancel, done
		tasks.Go(func() {
			defer w.cards.Changes.Notify()
			defer close(done)
			if err := w.watch(watchCtx, view, uuids, listening); failure.Set(err) && err != nil {
				w.opts.Log.WithError(err).Warn("Cannot watch the GPUs' health")
			}
		})
		select {
		case <-listening:
		case <-done:
		case <-time.After(handoverLimit):
		}
		return 0
	}, &w.cards.Changes)
}

// watch listens until ctx ends or NVML fails, and signals each heartbeat.
func (w *Watcher) watch(ctx context.Context, view probe.View, uuids []string, listening chan<- struct{}) error {
	own := w.watches.begin(uuids)
	silence := time.AfterFunc(maxSilence, w.cards.Changes.Notify)
	defer silence.Stop()
	err := w.opts.Client.Watch(ctx, view, uuids, func(event probe.Event) {
		if event.Kind != "" {
			w.noteEvent(event)
			return
		}
		if w.watches.note(own, event) {
			w.cards.Changes.Notify()
			if event.NoEventsReason != "" {
				w.opts.Log.WithFields(logrus.Fields{"uuid": cmp.Or(event.GPU, "all"), "reason": event.NoEventsReason}).Warn("A GPU gives no events, so its XIDs go unnoticed")
			}
		}
		if event.GPU == "" {
			silence.Reset(maxSilence)
			notify.Send(listening)
		}
	})
	w.watches.end(own, err)
	return err
}

func (w *Watcher) noteEvent(event probe.Event) {
	s := w.cards.Snapshot()
	card, err := s.CardOf(device.Device{UUID: event.GPU})
	if err != nil {
		w.scanner.Rescan()
		return
	}
	if event.Kind == device.FaultXID {
		w.lastXIDs.Store(card.UUID, event.XID)
	}
	fatal, err := w.opts.Faults.Event(card, event, s.epoch(w.opts.HostRoot))
	w.opts.Log.WithFields(logrus.Fields{"device": card.Name, "kind": event.Kind, "xid": event.XID, "fatal": fatal}).Info("NVML reported an event")
	if fatal {
		w.cards.noteFaults(err)
	}
	if fatal || event.XID == health.ContainedXID {
		w.scanner.Rescan() // For its symptoms, whose going will show a reset.
	}
}

// Unwatched says why a fault of a GPU would go unnoticed at present, or returns nil. It answers from memory.
func (w *Watcher) Unwatched(card device.GPU) error {
	switch s := w.cards.Snapshot(); {
	case !w.opts.Watch:
		return errors.New("health checks are off")
	case s.Err != nil:
		return s.Err
	case card.VFIO.Bound:
		return errors.New("it is bound to VFIO")
	case card.Quarantine.Kind != "":
		return errors.New("it is in quarantine")
	case w.opts.excluded(card):
		return errors.New("it is left out")
	case card.Fault.Kind == device.FaultLost:
		return errors.New("it does not answer")
	case w.opts.paused():
		return errors.New("the watch is paused")
	}
	return w.watches.miss(card.UUID)
}
