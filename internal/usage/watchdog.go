package usage

import (
	"context"
	"fmt"
	"time"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/eventreason"
	"github.com/gpugraft/gpugraft/internal/notify"
)

const (
	// interval is under the second for which NVML's process waits for another request where no health watch keeps it.
	interval = 800 * time.Millisecond
	// quietTime is how long a claim has to keep to its share before another excess is reported.
	quietTime = time.Minute
	// stopLimit is how long the runtime may take over a container that has been killed.
	stopLimit = 2 * time.Second
)

// Runtime is the container runtime.
type Runtime interface {
	// PID returns a container's first process, or 0 unless it runs.
	PID(ctx context.Context, containerID string) (int, error)
	Kill(ctx context.Context, containerID string) error
}

// Watchdog holds shares to their memory.
type Watchdog struct {
	Meter   *Meter
	Runtime Runtime
	// Stop has a container killed whose claim is over its share.
	Stop bool
	// Warn puts an Event on a pod, and Record takes the audit record of each excess. Neither may block.
	Warn   func(pod device.Pod, reason, message string)
	Record func(audit.Record)
}

// excess is what the watchdog remembers of an account that has been over its limit.
type excess struct {
	at time.Time
	// container used the most then. It is empty once a sample has found the account within its limit.
	container string
	reported  bool
}

// Run samples the cards that have a running share, until ctx ends. changes fires when a holder comes or goes.
func (w *Watchdog) Run(ctx context.Context, changes notify.Source) {
	excesses := map[device.Assignment]excess{}
	notify.Loop(ctx, notify.Burst, func() time.Duration {
		for ctx.Err() == nil {
			shared := map[string]bool{}
			for _, h := range w.Meter.Holders() {
				if h.Share.MemoryBytes > 0 && !h.AdminAccess {
					shared[device.CardOf(h.Device)] = true
				}
			}
			if len(shared) == 0 {
				break
			}
			excesses = w.check(ctx, w.Meter.Sample(device.ProcessesOnly, func(card device.GPU) bool { return shared[card.Name] }), excesses)
			deadline.Sleep(ctx, interval)
		}
		return 0
	}, changes)
}

// check acts on an excess that two samples in a row have shown, in the same container.
func (w *Watchdog) check(ctx context.Context, cards []Card, before map[device.Assignment]excess) map[device.Assignment]excess {
	next := map[device.Assignment]excess{}
	for claim, was := range before {
		if time.Since(was.at) < quietTime {
			next[claim] = excess{at: was.at, reported: was.reported}
		}
	}
	for _, card := range cards {
		for _, a := range accountsOf(card.Charges) {
			if a.used <= a.limit {
				continue
			}
			now := excess{time.Now(), a.charges[0].Container.ID, next[a.claim()].reported}
			if before[a.claim()].container == now.container && (w.Stop || !now.reported) {
				w.act(ctx, a, now.reported)
				now.reported = true
			}
			next[a.claim()] = now
		}
	}
	return next
}

// act stops only the container that uses the most, which may be enough for the others.
func (w *Watchdog) act(ctx context.Context, a account, reported bool) {
	culprit := a.charges[0]
	record := recordOf(audit.Exceed, culprit.Container, culprit.Assignments)
	record.Usage = &audit.Usage{PeakMemoryBytes: &a.used, MemoryLimitBytes: a.limit}
	record.Reason = fmt.Sprintf("the claim %s uses %d MiB of %s, and its share is %d MiB", a.claim().Claim, (a.used+1<<20-1)>>20, a.claim().Device, a.limit>>20)
	outcome := "goes on, and may end its neighbours' jobs"
	if w.Stop {
		ctx, cancel := context.WithTimeout(ctx, stopLimit)
		defer cancel()
		if err := w.Runtime.Kill(ctx, culprit.Container.ID); err == nil {
			record.Outcome, outcome = audit.Stopped, "has been stopped"
		} else if outcome = fmt.Sprintf("cannot be stopped yet (%v)", err); reported {
			return
		}
	}
	w.Warn(culprit.Container.Pod, eventreason.GPUMemoryExceeded, fmt.Sprintf("Container %s %s: %s. Ask for a larger share, or use less memory.", culprit.Container.Name, outcome, record.Reason))
	w.Record(record)
}
