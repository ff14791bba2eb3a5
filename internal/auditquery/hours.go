package auditquery

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"time"
)

// Usage is the time for which a namespace's containers ran with devices.
type Usage struct {
	Namespace      string  `json:"namespace"`
	GPUHours       float64 `json:"gpuHours"`
	PartitionHours float64 `json:"partitionHours"`
	ShareHours     float64 `json:"shareHours"`
	// EstimatedHours is the part of the three that comes from runs with no known end.
	EstimatedHours float64 `json:"estimatedHours"`
}

// span is the part of a holding that lies in the period. Its start and its
// device are the key under which it is sorted.
type span struct {
	Namespace string
	Access    Access
	Until     time.Time
	Exact     bool
}

// Hours returns each namespace's usage, by name. A device counts once for a
// namespace at any moment, however many of its containers have it.
func (q *Query) Hours() ([]Usage, error) {
	// Holdings come in order of their ends, and a union needs that of their starts.
	s := newSorter()
	defer s.close()
	err := q.Held(func(h Holding) error {
		from, until := later(h.From, q.Filter.Since), cmp.Or(h.Until, q.Now)
		if !q.Filter.Until.IsZero() && q.Filter.Until.Before(until) {
			until = q.Filter.Until
		}
		if h.Access == Admin || h.Access == Privileged || h.State == Unconfirmed || !from.Before(until) {
			return nil
		}
		data, err := json.Marshal(span{h.Pod.Namespace, h.Access, until.UTC(), h.State == Ended})
		if err != nil {
			return err
		}
		key := strings.Join([]string{h.Pod.Namespace, h.Node, cmp.Or(h.Device.UUID, h.Device.Device), h.Device.ShareID}, "\x00")
		return s.add(item{Time: from.UTC(), Name: key, Data: data})
	})
	if err != nil {
		return nil, err
	}

	usage := map[string]Usage{}
	var all, exact union
	err = s.drain(func(it item) error {
		var sp span
		if err := json.Unmarshal(it.Data, &sp); err != nil {
			return err
		}
		u, added := usage[sp.Namespace], all.add(it.Name, it.Time, sp.Until)
		switch sp.Access {
		case Partition:
			u.PartitionHours += added.Hours()
		case Share:
			u.ShareHours += added.Hours()
		default:
			u.GPUHours += added.Hours()
		}
		if sp.Exact {
			added -= exact.add(it.Name, it.Time, sp.Until)
		}
		u.Namespace, u.EstimatedHours = sp.Namespace, max(0, u.EstimatedHours+added.Hours())
		usage[sp.Namespace] = u
		return nil
	})
	return slices.SortedFunc(maps.Values(usage), func(a, b Usage) int { return cmp.Compare(a.Namespace, b.Namespace) }), err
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
