package auditquery

import (
	"cmp"
	"maps"
	"slices"

	"github.com/gpugraft/gpugraft/internal/audit"
)

func boundsReservation(r audit.Record) bool {
	return r.Event == audit.Reserve || r.Event == audit.Release
}

// reservations joins records, given in order of time, into the times for which pods held their devices. It is keyed by node and pod UID.
type reservations map[containerKey]run

// add returns the reservation that a record ends, if it ends one. Each record says when that began.
func (open reservations) add(record audit.Record) (run, bool) {
	key := containerKey{record.Node, record.Pod.UID}
	r := run{Record: record, from: cmp.Or(record.Since, record.Time), state: Running}
	if was, seen := open[key]; seen && was.from.Before(r.from) {
		r.from = was.from
	}
	if record.Event == audit.Reserve {
		open[key] = r
		return run{}, false
	}
	delete(open, key)
	if r.until, r.state = later(r.from, record.Time), Ended; record.Recovered {
		r.state = Vanished
	}
	return r, true
}

func (open reservations) unfinished() []run {
	return slices.SortedFunc(maps.Values(open), func(a, b run) int { return a.from.Compare(b.from) })
}
