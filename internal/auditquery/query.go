package auditquery

import (
	"bytes"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/internal/audit"
)

// Query asks one question of some logs.
type Query struct {
	Source Source
	Filter Filter
	// Now is how long a container with no stop is taken to have run.
	Now time.Time
	// Warn is told of what may make the answer incomplete. The text is not safe for a terminal.
	Warn func(string)

	// gpuNodes holds the nodes on which a GPU of the filter was seen.
	gpuNodes map[string]bool
	// firstNode is the node of the first record that was read.
	firstNode string
	sequences sequences
}

// Records visits each matching record once, oldest first.
func (q *Query) Records(visit func(Entry) error) error {
	err := q.sorted(q.inPeriod, q.ifOnGPU(visit))
	if err == nil {
		q.warnOfGaps()
	}
	return err
}

// RecordsAsRead visits matching records at once, duplicates included.
func (q *Query) RecordsAsRead(visit func(Entry) error) error {
	visit = q.ifOnGPU(visit)
	return q.read(func(entry Entry, matches bool) error {
		if !matches || !q.inPeriod(entry.Record) {
			return nil
		}
		return visit(entry)
	})
}

func (q *Query) inPeriod(r audit.Record) bool { return q.Filter.overlaps(r.Time, r.Time) }

func (q *Query) ifOnGPU(visit func(Entry) error) func(Entry) error {
	return func(entry Entry) error {
		if slices.ContainsFunc(entry.Devices, q.Filter.matchesDevice) || q.mayHaveGPU(entry.Node) {
			return visit(entry)
		}
		return nil
	}
}

// mayHaveGPU reports whether a privileged container on a node could reach a GPU of the filter.
func (q *Query) mayHaveGPU(node string) bool {
	return len(q.gpuNodes) == 0 || q.gpuNodes[node] || slices.ContainsFunc(q.Filter.GPUs, func(gpu GPU) bool { return gpu.isName })
}

// read visits the records of the filter's nodes, and says whether their pods and GPUs match.
func (q *Query) read(visit func(entry Entry, matches bool) error) error {
	q.gpuNodes = map[string]bool{}
	nodeSeen := false
	r := reader{warn: q.Warn, visit: func(entry Entry) error {
		if !matchName(q.Filter.Nodes, entry.Node) {
			return nil
		}
		if !nodeSeen {
			nodeSeen, q.firstNode = true, entry.Node
		}
		onGPU := len(q.Filter.GPUs) == 0
		if !onGPU && slices.ContainsFunc(entry.Devices, q.Filter.matchesDevice) {
			onGPU, q.gpuNodes[entry.Node] = true, true
		}
		return visit(entry, entry.JSON != nil && (onGPU || entry.Privileged) && q.Filter.matchesPod(entry.Pod))
	}}
	if err := r.readAll(q.Source); err != nil {
		return err
	}
	if !nodeSeen {
		return fmt.Errorf("the input has no record of the nodes %q", q.Filter.Nodes)
	}
	if len(q.Filter.GPUs) > 0 && len(q.gpuNodes) == 0 {
		q.Warn("no record names that GPU")
	}
	return nil
}

// sorted visits each wanted record once, oldest first. The others go through
// the sort without their JSON, for the sake of their numbers.
func (q *Query) sorted(wanted func(audit.Record) bool, visit func(Entry) error) error {
	s := newSorter()
	defer s.close()
	err := q.read(func(entry Entry, matches bool) error {
		it := item{Time: entry.Time.UTC(), Name: entry.Node, Seq: entry.Seq}
		if matches && wanted(entry.Record) {
			it.Data = bytes.Clone(entry.JSON)
		}
		return s.add(it)
	})
	if err != nil {
		return err
	}
	var last item
	var copies []audit.Record
	return s.drain(func(it item) error {
		if it.compare(last) != 0 {
			q.sequences.add(it.Name, it.Seq, it.Time)
			copies = copies[:0]
		} else if bytes.Equal(it.Data, last.Data) {
			return nil
		}
		if last = it; it.Data == nil {
			return nil
		}
		entry, err := parseRecord(it.Data)
		// A collector may have changed a copy's spelling, and someone else its meaning.
		if err != nil || slices.ContainsFunc(copies, func(r audit.Record) bool { return reflect.DeepEqual(r, entry.Record) }) {
			return err
		}
		if copies = append(copies, entry.Record); len(copies) == 2 {
			q.Warn(fmt.Sprintf("the copies of record %d of node %s differ; each is used", it.Seq, it.Name))
		}
		return visit(entry)
	})
}

func (q *Query) warnOfGaps() {
	if gaps := q.sequences.report(q.Filter).Gaps; len(gaps) > 0 {
		q.Warn(fmt.Sprintf("the answer may be incomplete: `gpugraft audit gaps` finds %d in this input", len(gaps)))
	}
}
