package inventory

import (
	"context"
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/driverfiles"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
)

const (
	// The kernel's files are polled, since /proc and /sys have no inotify. On an idle node that happens when the watch wakes this process anyway.
	pollInterval     = time.Second
	idlePollInterval = probe.Heartbeat
	maxRetry         = 30 * time.Second
	// A tree goes when two collections in a row have found it unused.
	collectInterval = 10 * time.Second
)

// Scanner lists the GPUs with NVML whenever the kernel's files have changed, and every ScanInterval.
type Scanner struct {
	opts            *Options
	cards           *Cards
	nvml            NVML
	files           stager
	lister          lister
	rescan, recheck chan struct{}
	// busy tells the reader of the minors to look at once.
	busy notify.Signal
	// unlabelled warns that the staged files cannot be labelled.
	unlabelled sync.Once
}

// Rescan asks for a scan.
func (sc *Scanner) Rescan() { notify.Send(sc.rescan) }

// Recheck asks for a look at the kernel's files, the faults on disk and the Options' functions.
func (sc *Scanner) Recheck() {
	notify.Send(sc.recheck)
	sc.busy.Notify()
}

// nextPoll is the same moment for both loops, so that they wake the process once.
func (sc *Scanner) nextPoll() time.Duration {
	// A partition that is made by hand changes what can be offered.
	if s := sc.cards.Snapshot(); sc.opts.Idle != nil && sc.opts.Idle() && s.Err == nil && len(s.Inventory.Partitioned) == 0 {
		return deadline.Beat(idlePollInterval)
	}
	return deadline.Beat(pollInterval)
}

func (sc *Scanner) run(ctx context.Context) {
	var (
		seen         kernel.State
		hints        string
		paused       bool
		failed       bool
		due, scanned time.Time
		retry        = deadline.Backoff(pollInterval, maxRetry)
		uvm          = &uvmLoader{opts: sc.opts}

		collected time.Time
		collector = &driverfiles.Collector{Parent: sc.opts.StagingDir, Proc: filepath.Join(sc.opts.HostRoot, "proc"), Grace: collectInterval}
		tasks     sync.WaitGroup
	)
	defer collector.Hold("")
	defer tasks.Wait()
	tasks.Go(func() { sc.followMinors(ctx) })
	sc.cards.SyncFaults()
	for ctx.Err() == nil {
		if sc.cards.unsaved.Err() != nil {
			sc.cards.SyncFaults() // That tries the disk again.
		}
		if sc.cards.ReadBus() {
			due = time.Time{}
		}
		state, err := uvm.read(ctx)
		if now, pausedNow := sc.hints()+sc.files.hint(state), sc.opts.paused(); state != seen || now != hints || pausedNow != paused {
			if state != seen || now != hints {
				due = time.Time{}
				retry.Reset()
			}
			seen, hints, paused = state, now, pausedNow
			sc.cards.Changes.Notify()
		}
		if err := sc.cards.Snapshot().outdated(state); err != nil {
			sc.cards.set(&Snapshot{Err: err})
			due = time.Time{}
		}
		if routine := !due.IsZero() && !failed; !time.Now().Before(due) && (!routine || !paused) {
			if failed = !sc.refresh(ctx, state, err, routine); failed {
				due = time.Now().Add(retry.NextBackOff())
			} else {
				due = time.Now().Add(sc.opts.ScanInterval)
				retry.Reset()
			}
			scanned = time.Now()
		}
		if collector.Hold(sc.cards.Snapshot().Tree.Dir); err == nil && time.Since(collected) >= collectInterval {
			sc.collect(ctx, collector, state)
			collected = time.Now()
		}
		wait := sc.nextPoll()
		if left := time.Until(due); left > 0 {
			wait = min(wait, left)
		}
		select {
		case <-time.After(wait):
		case <-sc.recheck:
			deadline.Sleep(ctx, max(notify.Burst, pollInterval-time.Since(scanned))) // Each of many new partitions would bring a scan.
			sc.cards.SyncFaults()
		case <-sc.rescan:
			due = time.Time{}
			deadline.Sleep(ctx, 2*notify.Burst)
		case <-ctx.Done():
		}
	}
}

// followMinors goes on during a scan, which may take minutes.
func (sc *Scanner) followMinors(ctx context.Context) {
	last := sc.cards.ReadMinors()
	notify.Loop(ctx, notify.Burst, func() time.Duration {
		if next := sc.cards.ReadMinors(); !maps.Equal(last, next) {
			last = next
			sc.Rescan()
		}
		return sc.nextPoll()
	}, &sc.busy)
}

// hints returns a text that changes when a partition or a MIG mode has, or the choice of spared cards.
func (sc *Scanner) hints() string {
	hints := []string{kernel.Partitions(sc.opts.HostRoot)}
	for _, card := range sc.cards.Snapshot().Inventory.Present() {
		if at := sc.cards.switchedAt(card); !at.IsZero() {
			hints = append(hints, at.String())
		}
	}
	for _, card := range sc.nvml.spared() {
		hints = append(hints, card.UUID)
	}
	return strings.Join(hints, " ")
}

// refresh scans once, and reports whether all went well.
func (sc *Scanner) refresh(ctx context.Context, state kernel.State, kernelErr error, routine bool) bool {
	if kernelErr != nil && sc.cards.bus.Load().allPassed() || errors.Is(kernelErr, kernel.ErrNotLoaded) && !kernel.HasGPU(sc.opts.HostRoot) {
		sc.cards.set(&Snapshot{})
		return true
	}
	if kernelErr != nil {
		sc.cards.set(&Snapshot{Err: kernelErr})
		return false
	}
	next, err := sc.scan(ctx, state, routine)
	switch last := sc.cards.Snapshot(); {
	case ctx.Err() != nil:
	case err == nil:
		sc.cards.set(next)
		return len(next.failed)+len(next.missed) == 0 && !slices.ContainsFunc(next.Inventory.Present(), func(card device.GPU) bool { return card.Unready != "" })
	case sc.cards.bus.Load().allPassed() && len(sc.cards.minors.Load().of) == 0:
		sc.cards.set(&Snapshot{}) // NVML may not start on a module that has no card.
		return true
	case last.Err == nil && last.Kernel == state:
		// The same module serves the same cards, so containers can still start.
		sc.opts.Log.WithError(err).Warn("Cannot look at the GPUs again; keeping the last inventory")
	default:
		sc.cards.set(&Snapshot{Err: err})
	}
	return false
}

// collect removes the trees that no container uses any more.
func (sc *Scanner) collect(ctx context.Context, collector *driverfiles.Collector, state kernel.State) {
	removed, err := collector.Collect(ctx, state.Version)
	if err != nil && ctx.Err() == nil {
		sc.opts.Log.WithError(err).Warn("Cannot remove old driver files")
	}
	for _, tree := range removed {
		sc.opts.Log.WithField("files", tree).Info("Removed driver files that no container uses")
	}
}
