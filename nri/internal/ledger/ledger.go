// Package ledger remembers how far the audit log has got with each container.
//
// Two instances, and each one's handlers and sweep, may all see the same start or
// stop: the ledger lets one of them write it. After a crash it also knows of
// the containers that went away unseen, whose intervals would stay open.
//
// The log is written first and the ledger second, so a crash between the two
// repeats a record and never loses one.
package ledger

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/filelock"
	"github.com/gpugraft/gpugraft/internal/recorddir"
)

const (
	// CreationLag is how long a container may be missing from the runtime's
	// list after the plugin has answered for it.
	CreationLag = time.Minute
	// WriteLimit is how long a handler or the sweep waits for the audit log.
	WriteLimit = 500 * time.Millisecond
	// keepClosed lets a slower instance find out that a stop is already written.
	keepClosed = 15 * time.Second
)

// Ledger is safe for concurrent use, also by two processes.
type Ledger struct {
	log        *audit.Log
	dir        string
	entries    recorddir.Dir[audit.Progress]
	privileged func()
	// Callers wait for these with a deadline, so that a hung disk keeps one thread for each and no more.
	locking, settling *semaphore.Weighted
	// repeated is when Settle last looked at the running containers. It belongs to settling.
	repeated audit.Progress
}

// New returns the ledger of a log. It lives beside the log, so that the two
// fail together. It calls privileged for each such container that it puts in the log.
func New(log *audit.Log, privileged func()) *Ledger {
	dir := audit.ProgressDir(log.Path)
	return &Ledger{
		log: log, dir: dir, entries: recorddir.New[audit.Progress](dir), privileged: privileged,
		locking: semaphore.NewWeighted(1), settling: semaphore.NewWeighted(1),
	}
}

// Injected takes note of an injection that is in the log already, and of its StartAttempted,
// unless the container has got further since.
func (l *Ledger) Injected(ctx context.Context, record audit.Record) error {
	release, err := l.lock(ctx)
	if err != nil {
		return err
	}
	defer release()
	if known, err := l.entries.Get(record.Container.ID); errors.Is(err, fs.ErrNotExist) {
		l.remember(record)
	} else if record.StartAttempted && known.Latest.Event == audit.Inject {
		known.Latest.StartAttempted = true
		l.remember(known.Latest)
	}
	return nil
}

func (l *Ledger) lock(ctx context.Context) (release func(), err error) {
	return filelock.Queue(ctx, l.locking, l.dir, 0o700, ".lock")
}

func (l *Ledger) write(ctx context.Context, record audit.Record) error {
	if err := l.log.Append(ctx, record); err != nil {
		return err
	}
	l.remember(record)
	return nil
}

func (l *Ledger) remember(record audit.Record) {
	record.Mounts, record.Env = nil, nil
	// The record is in the log, which is what counts. Without its entry it may
	// be written again.
	_ = l.entries.Put(record.Container.ID, audit.Progress{Latest: record, Written: time.Now()})
	if file, err := l.entries.File(record.Container.ID); err == nil {
		l.log.FlushAlong(file)
	}
}

// Observe writes a start, a stop or a miss, and reports false if the log had it
// already. A stop that overtook its start brings that along, and so does
// a privileged container's first record the event that says so.
func (l *Ledger) Observe(ctx context.Context, record audit.Record) (bool, error) {
	release, err := l.lock(ctx)
	if err != nil {
		return false, err
	}
	defer release()

	known, _ := l.entries.Get(record.Container.ID)
	last := known.Latest.Event
	if record.Privileged && !known.Latest.Privileged && !closes(last) {
		if err := l.announce(ctx, record, known.Latest); err != nil {
			return false, err
		}
	}
	record.Privileged = record.Privileged || known.Latest.Privileged
	if last == record.Event || closes(last) && record.Event != audit.Missed {
		return false, nil
	}
	record.StartAttempted = known.Latest.StartAttempted && record.Event == audit.Stop && record.StartedAt.IsZero()
	if record.Event == audit.Stop && last != audit.Start && !record.StartedAt.IsZero() {
		start := record
		start.Event, start.FinishedAt, start.ExitCode = audit.Start, time.Time{}, nil
		if err := l.write(ctx, start); err != nil {
			return false, err
		}
	}
	err = l.write(ctx, record)
	return err == nil, err
}

// announce writes that a container is privileged. Its entry stays at the event
// that it had reached: an earlier release may have written the start already.
func (l *Ledger) announce(ctx context.Context, record, latest audit.Record) error {
	record.Event, record.Outcome, record.FinishedAt, record.ExitCode = audit.Privileged, "", time.Time{}, nil
	if err := l.log.Append(ctx, record); err != nil {
		return err
	}
	l.privileged()
	if latest.Event == "" {
		latest = record
	}
	latest.Privileged = true
	l.remember(latest)
	return nil
}

func closes(event audit.Event) bool { return event == audit.Stop || event == audit.Missed }

// Settle deals with the containers that the runtime did not have at listedAt:
// it closes their intervals, and a little later forgets them. It reports whether there was any.
func (l *Ledger) Settle(ctx context.Context, listedAt time.Time, exists func(id string) bool) (some bool, err error) {
	if err := l.settling.Acquire(ctx, 1); err != nil {
		return false, err
	}
	defer l.settling.Release(1)
	ids, err := l.entries.Keys()
	if err == nil && l.repeated.DueAgain() {
		err = l.repeatStarts(ctx, slices.DeleteFunc(slices.Clone(ids), func(id string) bool { return !exists(id) }))
	}
	for _, id := range ids {
		if exists(id) {
			continue
		}
		some = true
		known, readErr := l.entries.Get(id)
		record, age := known.Latest, listedAt.Sub(known.Written)
		if age < -CreationLag {
			age = -age // The clock was set back.
		}
		switch {
		case errors.Is(readErr, recorddir.ErrDamaged), readErr == nil && closes(record.Event) && age > keepClosed:
			err = errors.Join(err, l.entries.Delete(id))
		case (record.Event == audit.Start || record.Event == audit.Privileged) && age > 0, record.Event == audit.Inject && age > CreationLag:
			record.Event, record.Recovered = audit.Stop, true
			_, writeErr := l.Observe(ctx, record)
			err = errors.Join(err, writeErr)
		}
	}
	return some, err
}

// repeatStarts says once a day that an injected container still runs, so that the records of any later day show it.
func (l *Ledger) repeatStarts(ctx context.Context, ids []string) error {
	began := time.Now()
	for _, id := range ids {
		if err := l.repeatStart(ctx, id); err != nil {
			return err
		}
	}
	l.repeated.Written = began
	return nil
}

func (l *Ledger) repeatStart(ctx context.Context, id string) error {
	release, err := l.lock(ctx)
	if err != nil {
		return err
	}
	defer release()
	known, _ := l.entries.Get(id)
	if known.Latest.Event != audit.Start || len(known.Latest.Devices) == 0 || !known.DueAgain() {
		return nil
	}
	if known.Latest.StartedAt.IsZero() {
		known.Latest.StartedAt = known.Written.UTC()
	}
	again := known.Latest
	again.Event, again.DeviceNodes, again.Recovered = audit.Running, nil, false
	if err := l.log.Append(ctx, again); err != nil {
		return err
	}
	l.remember(known.Latest)
	return nil
}
