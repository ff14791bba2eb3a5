package auditquery

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/internal/audit"
)

// State says how much the log knows of a container's run.
type State string

// The states.
const (
	// Ended means that both ends are known.
	Ended State = "ended"
	// Vanished means that it was found gone, and ended at some time before that.
	Vanished State = "vanished"
	// Running means that the input has no stop.
	Running State = "running"
	// Unconfirmed means that it was created, and the log cannot say whether it ran.
	Unconfirmed State = "unconfirmed"
)

// closedMemory is how many of a node's ended containers are remembered, at
// least. A line is repeated by the next driver, among its first records.
const closedMemory = 512

// run is the life of one container.
type run struct {
	// Record is the latest of its records.
	audit.Record
	from, until time.Time
	state       State
}

type containerKey struct{ node, id string }

// recentIDs forgets the older half whenever it is full.
type recentIDs struct{ young, old map[string]bool }

func (r recentIDs) has(id string) bool { return r.young[id] || r.old[id] }

func (r recentIDs) with(id string) recentIDs {
	if r.young == nil || len(r.young) == closedMemory {
		r = recentIDs{young: map[string]bool{}, old: r.young}
	}
	r.young[id] = true
	return r
}

// pairer joins records, given in order of time, into runs.
type pairer struct {
	open   map[containerKey]run
	closed map[string]recentIDs
}

func newPairer() pairer { return pairer{map[containerKey]run{}, map[string]recentIDs{}} }

func boundsRun(r audit.Record) bool {
	return slices.Contains([]audit.Event{audit.Inject, audit.Privileged, audit.Start, audit.Running, audit.Stop, audit.Missed}, r.Event)
}

// add returns the run that a record ends, if it ends one.
func (p pairer) add(record audit.Record) (run, bool) {
	key := containerKey{record.Node, record.Container.ID}
	if p.closed[key.node].has(key.id) {
		return run{}, false
	}
	r, seen := p.open[key]
	record.Privileged = record.Privileged || r.Privileged
	record.Mounts, record.Env, record.DeviceNodes = nil, nil, nil
	r.Record = record
	switch {
	case !record.StartedAt.IsZero():
		r.from, r.state = record.StartedAt, Running
	case record.Event == audit.Start && r.state != Running:
		r.from, r.state = record.Time, Running
	case !seen:
		r.from, r.state = record.Time, Unconfirmed
	}
	if record.Event != audit.Stop && record.Event != audit.Missed {
		p.open[key] = r
		return run{}, false
	}

	delete(p.open, key)
	p.closed[key.node] = p.closed[key.node].with(key.id)
	if record.Event == audit.Missed {
		r.Devices = nil // They are what it should have had.
	}
	r.until = later(r.from, cmp.Or(record.FinishedAt, record.Time))
	unseen := record.Recovered && record.FinishedAt.IsZero()
	switch {
	case r.state == Unconfirmed:
		return r, record.StartAttempted || seen && (unseen || record.HasOwnExit()) // Otherwise the runtime has said that it never started.
	case unseen:
		r.state = Vanished
	default:
		r.state = Ended
	}
	return r, true
}

// unfinished returns the runs that have no end, oldest first.
func (p pairer) unfinished() []run {
	return slices.SortedFunc(maps.Values(p.open), func(a, b run) int {
		return cmp.Or(a.from.Compare(b.from), cmp.Compare(a.Container.ID, b.Container.ID))
	})
}
