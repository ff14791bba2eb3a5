// Package audit writes the node's audit log: one JSON line for each injection,
// refusal and miss, and for each start and stop of an injected or privileged
// container. docs/audit.md describes the format.
//
// One goroutine does the file I/O and another feeds the mirror, so a stalled
// disk or log pipe holds no caller past its deadline. A record is in the file
// when Append returns, and on the disk within a second.
package audit

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/internal/fsync"
	"github.com/gpugraft/gpugraft/internal/notify"
	"github.com/gpugraft/gpugraft/internal/writable"
)

// MinFileSize is the smallest size at which a file may be rotated.
const MinFileSize = MaxRecordSize

// MostFiles is the highest number of files that a log may have.
const MostFiles = 100

const (
	queueLength  = 1024
	syncInterval = time.Second
	// lockPatience bounds the writes that no caller is waiting for.
	lockPatience = 5 * time.Second
)

// Options configure a Log.
type Options struct {
	Path string
	// The log takes at most MaxFiles files of MaxFileSize bytes.
	MaxFileSize int64
	MaxFiles    int
	Node        string
	// Mirror, unless nil, gets a copy of each line.
	Mirror io.Writer
	Log    logrus.FieldLogger
}

// Log is the audit log. It is safe for concurrent use, also by two processes.
type Log struct {
	Options
	files    files
	refusals coalescer
	probe    writable.Probe

	appends chan request
	refused chan Record
	lines   chan []byte
	dirty   atomic.Bool
	written notify.Signal

	mu sync.Mutex
	// companions are the other files that the next flush takes along.
	companions map[string]bool
}

type request struct {
	record   Record
	deadline time.Time
	done     chan error
}

// New checks the options. Nothing is written until Run is called.
func New(opts Options) (*Log, error) {
	if opts.MaxFileSize < MinFileSize {
		return nil, fmt.Errorf("an audit file must be allowed at least %d bytes, not %d", MinFileSize, opts.MaxFileSize)
	}
	if opts.MaxFiles < 2 || opts.MaxFiles > MostFiles {
		return nil, fmt.Errorf("the audit log must have from 2 to %d files, not %d", MostFiles, opts.MaxFiles)
	}
	l := &Log{
		Options:    opts,
		files:      files{path: opts.Path, maxSize: opts.MaxFileSize, maxFiles: opts.MaxFiles},
		refusals:   coalescer{},
		companions: map[string]bool{},
		appends:    make(chan request),
		refused:    make(chan Record, queueLength),
		lines:      make(chan []byte, queueLength),
	}
	l.probe.What, l.probe.Trial = "the audit log", l.files.try
	return l, nil
}

// Ready says why the log would not take a record, or returns nil.
func (l *Log) Ready() error { return l.probe.Err() }

// Append writes a record. If ctx ends while the disk is stalled, the record
// may still appear later.
func (l *Log) Append(ctx context.Context, record Record) error {
	req := request{record: record, deadline: time.Now().Add(lockPatience), done: make(chan error, 1)}
	if d, ok := ctx.Deadline(); ok {
		req.deadline = d
	}
	select {
	case l.appends <- req:
		select {
		case err := <-req.done:
			return err
		case <-ctx.Done():
		}
	case <-ctx.Done():
	}
	return fmt.Errorf("the audit log %s did not take the record in time: %w", l.Path, ctx.Err())
}

// Refused notes a refusal without waiting. The first of a container is written
// at once, and repeats are summed up.
func (l *Log) Refused(record Record) {
	record.Event = Refuse
	select {
	case l.refused <- record:
	default: // The disk has stalled. The NRI plugin logs each refusal as well.
	}
}

// Run writes records until ctx ends, and then those that are still held.
func (l *Log) Run(ctx context.Context) {
	var background sync.WaitGroup
	background.Go(l.mirror)
	background.Go(func() {
		notify.Loop(ctx, syncInterval, func() time.Duration { l.sync(); return 0 }, &l.written)
	})
	var summary <-chan time.Time
	for ctx.Err() == nil {
		if summary == nil && len(l.refusals) > 0 {
			summary = time.After(firstWindow / 4)
		}
		select {
		case req := <-l.appends:
			req.done <- l.serve(req)
		case record := <-l.refused:
			l.writeRefusals(l.refusals.add(record, time.Now()))
		case now := <-summary:
			summary = nil
			l.writeRefusals(l.refusals.due(now))
		case <-ctx.Done():
		}
	}
	l.drainRefusals()
	for key := range l.refusals {
		l.writeRefusals(l.refusals.end(key))
	}
	l.sync()
	close(l.lines)
	background.Wait()
}

// serve writes a record after the refusals that came before it.
func (l *Log) serve(req request) error {
	l.drainRefusals()
	if req.record.Event == Inject {
		l.writeRefusals(l.refusals.end(keyOf(req.record)))
	}
	return l.write(req.record, req.deadline)
}

func (l *Log) drainRefusals() {
	for range len(l.refused) {
		l.writeRefusals(l.refusals.add(<-l.refused, time.Now()))
	}
}

func (l *Log) writeRefusals(records []Record) {
	for _, record := range records {
		if err := l.write(record, time.Now().Add(lockPatience)); err != nil {
			l.Log.WithError(err).WithField("pod", record.Pod.String()).Error("A refusal is missing from the audit log")
		}
	}
}

func (l *Log) write(record Record, by time.Time) error {
	ctx, cancel := context.WithDeadline(context.Background(), by)
	defer cancel()
	record.Version, record.Node = FormatVersion, l.Node
	var line []byte
	err := ctx.Err()
	if err == nil {
		line, err = l.files.append(ctx, record)
	}
	if err != nil {
		return fmt.Errorf("write to the audit log %s: %w", l.Path, err)
	}
	l.dirty.Store(true)
	l.written.Notify()
	if l.Mirror != nil && line != nil {
		select {
		case l.lines <- line:
		default: // The mirror has stalled. Its reader sees a gap in the sequence.
		}
	}
	return nil
}

func (l *Log) mirror() {
	failing := false
	for line := range l.lines {
		_, err := l.Mirror.Write(line)
		if err != nil && !failing {
			l.Log.WithError(err).Error("Cannot mirror the audit log")
		}
		failing = err != nil
	}
}

// FlushAlong has a file that describes the log's records flushed with them, so that a power cut takes both or neither.
func (l *Log) FlushAlong(path string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.companions[path], l.companions[filepath.Dir(path)] = true, true
	l.dirty.Store(true)
	l.written.Notify()
}

func (l *Log) sync() {
	if !l.dirty.Swap(false) {
		return
	}
	l.mu.Lock()
	companions := slices.Collect(maps.Keys(l.companions))
	clear(l.companions)
	l.mu.Unlock()
	if err := errors.Join(l.files.sync(), fsync.Paths(companions...)); err != nil {
		l.Log.WithError(err).Error("Cannot flush the audit log to disk")
	}
}
