package auditquery

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/gpugraft/gpugraft/internal/bill"
	"github.com/gpugraft/gpugraft/internal/device"
)

// unknownModel is for the records of a release that did not name it.
const unknownModel = "unknown"

// span is the part of a holding that lies in the period. Its start is the key under which it is sorted.
type span struct {
	Group  bill.Group
	Access Access
	// Run and Reservation name its device, for the two kinds of hours. Run is empty for a reservation.
	Run, Reservation string
	// Weight is 0 if the record does not tell.
	Weight float64
	Until  time.Time
	Exact  bool
}

// weightOf returns a device's part of its card, as far as a record of any release tells.
func weightOf(a device.Assignment) float64 {
	switch {
	case a.Fraction > 0 || a.ParentUUID != "":
		return a.Fraction
	case a.ShareID == "":
		return 1
	case a.Share.Total > 0:
		return a.Share.Fraction(0)
	}
	return 0
}

// Hours returns a row for each group. A device counts once for a namespace at any
// moment, however many of its pods have it, and goes to the pod that came first.
func (q *Query) Hours(by bill.Grouping) ([]bill.Row, error) {
	// Holdings come in order of their ends, and a union needs that of their starts.
	s := newSorter()
	defer s.close()
	old := false
	add := func(h Holding) error {
		from, until := later(h.From, q.Filter.Since), cmp.Or(h.Until, q.Now)
		if !q.Filter.Until.IsZero() && q.Filter.Until.Before(until) {
			until = q.Filter.Until
		}
		if h.Access == Admin || h.Access == Privileged || h.Access == Channel || h.State == Unconfirmed || !from.Before(until) {
			return nil
		}
		key := func(name string) string {
			return strings.Join([]string{h.Pod.Namespace, h.Node, name, h.Device.ShareID}, "\x00")
		}
		sp := span{
			Group:  by.Of(bill.Group{Namespace: h.Pod.Namespace, Pod: h.Pod.Name, Model: cmp.Or(h.Device.Model, unknownModel), Profile: h.Device.Profile}),
			Access: h.Access, Reservation: key(h.Device.Device), Weight: weightOf(h.Device), Until: until.UTC(), Exact: h.State == Ended,
		}
		if old = old || h.Device.Model == ""; !h.reservation {
			sp.Run = key(cmp.Or(h.Device.UUID, h.Device.Device))
		}
		data, err := json.Marshal(sp)
		if err != nil {
			return err
		}
		return s.add(item{Time: from.UTC(), Name: sp.Reservation, Data: data})
	}
	if err := q.held(true, add); err != nil {
		return nil, err
	}
	if old {
		q.Warn("some records are an earlier release's: they name no model and no time of reservation, and a partition or a share of memory in them counts as a whole GPU")
	}

	sums := totals{rows: map[bill.Group]bill.Row{}}
	err := s.drain(func(it item) error {
		var sp span
		err := json.Unmarshal(it.Data, &sp)
		if err == nil {
			sums.add(it.Time, sp)
		}
		return err
	})
	for group, row := range sums.rows {
		// A span with a known end may confirm hours that went to another group.
		row.EstimatedHours, row.EstimatedReservedHours = max(0, row.EstimatedHours), max(0, row.EstimatedReservedHours)
		sums.rows[group] = row
	}
	return bill.Sum(slices.Collect(maps.Values(sums.rows))), err
}

// totals adds up spans, given in order of their starts.
type totals struct {
	rows          map[bill.Group]bill.Row
	ran, reserved struct{ all, exact union }
}

func (t *totals) add(from time.Time, sp span) {
	measure := func(all, exact *union, key string) (hours, estimated float64) {
		added := all.add(key, from, sp.Until)
		if sp.Exact {
			return added.Hours(), (added - exact.add(key, from, sp.Until)).Hours()
		}
		return added.Hours(), added.Hours()
	}
	row, weight := t.rows[sp.Group], cmp.Or(sp.Weight, 1)
	hours, estimated := measure(&t.reserved.all, &t.reserved.exact, sp.Reservation)
	row.Group, row.ReservedHours, row.EstimatedReservedHours = sp.Group, row.ReservedHours+weight*hours, row.EstimatedReservedHours+weight*estimated
	if sp.Weight == 0 {
		row.UnweightedHours += hours
	}
	if sp.Run != "" {
		hours, estimated = measure(&t.ran.all, &t.ran.exact, sp.Run)
		row.WeightedHours, row.EstimatedHours = row.WeightedHours+weight*hours, row.EstimatedHours+estimated
		switch sp.Access {
		case Partition:
			row.PartitionHours += hours
		case Share:
			row.ShareHours += hours
		default:
			row.GPUHours += hours
		}
	}
	t.rows[sp.Group] = row
}

// union measures overlapping intervals, given in order of their starts.
type union struct {
	coveredUntil map[string]time.Time
	pruneAt      int
}

// add returns how much of an interval was not covered yet under its key.
func (u *union) add(key string, from, until time.Time) time.Duration {
	if u.coveredUntil == nil {
		u.coveredUntil = map[string]time.Time{}
	}
	// Each partition and share is a new key.
	if len(u.coveredUntil) >= u.pruneAt {
		maps.DeleteFunc(u.coveredUntil, func(_ string, end time.Time) bool { return end.Before(from) })
		u.pruneAt = 2*len(u.coveredUntil) + 1
	}
	from = later(from, u.coveredUntil[key])
	if !from.Before(until) {
		return 0
	}
	u.coveredUntil[key] = until
	return until.Sub(from)
}
