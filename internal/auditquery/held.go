package auditquery

import (
	"fmt"
	"time"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Access says in what way a container could reach a GPU, or with a channel, the memory that others export.
type Access string

// The kinds of access. Only the first three count as hours.
const (
	Whole      Access = "gpu"
	Partition  Access = "partition"
	Share      Access = "share"
	Admin      Access = "admin"
	Privileged Access = "privileged"
	Channel    Access = "channel"
)

func accessOf(a device.Assignment) Access {
	switch {
	case a.IsSlot():
		return Channel
	case a.AdminAccess:
		return Admin
	case a.ShareID != "":
		return Share
	case a.ParentUUID != "":
		return Partition
	}
	return Whole
}

// Holding is one container's access to one device.
type Holding struct {
	Node      string          `json:"node"`
	Pod       audit.Pod       `json:"pod"`
	Container audit.Container `json:"container"`
	Access    Access          `json:"access"`
	// Device is zero for privileged access, which is to every GPU of the node.
	Device device.Assignment `json:"device,omitzero"`
	From   time.Time         `json:"from"`
	// Until is zero if the input has no stop.
	Until time.Time `json:"until,omitzero"`
	State State     `json:"state"`

	// reservation is set for a pod's hold on the device, which has no container.
	reservation bool
}

// Held visits the holdings that touch the filter's period, in the order in
// which they ended.
func (q *Query) Held(visit func(Holding) error) error { return q.held(false, visit) }

func (q *Query) held(withReservations bool, visit func(Holding) error) error {
	// These are read first, so that the log has the stop of any that ends meanwhile.
	var starts []audit.Record
	knowsLiving := false
	if len(q.Source.Paths) == 0 {
		var err error
		if starts, err = living(q.Source.NodeLog); err != nil {
			q.Warn(fmt.Sprintf("cannot tell which containers are running: %v", err))
		}
		knowsLiving = err == nil && len(starts) > 0
	}
	unlogged := map[string]audit.Record{}
	for _, start := range starts {
		unlogged[start.Container.ID] = start
	}

	p, reserved := newPairer(), reservations{}
	wanted := func(r audit.Record) bool { return boundsRun(r) || withReservations && boundsReservation(r) }
	err := q.sorted(wanted, func(entry Entry) error {
		delete(unlogged, entry.Container.ID)
		add := p.add
		if boundsReservation(entry.Record) {
			add = reserved.add
		}
		if r, ended := add(entry.Record); ended {
			return q.holdingsOf(r, visit)
		}
		return nil
	})
	if err != nil {
		return err
	}
	for _, start := range unlogged {
		if start.Node = q.firstNode; q.Filter.matchesPod(start.Pod) {
			p.add(start)
		}
	}
	for _, r := range append(p.unfinished(), reserved.unfinished()...) {
		if err := q.holdingsOf(r, visit); err != nil {
			return err
		}
	}
	q.warnOfGaps()
	q.warnOfBeginning(knowsLiving)
	return nil
}

func (q *Query) holdingsOf(r run, visit func(Holding) error) error {
	// At the moment at which it ends, a container no longer holds anything.
	if !q.Filter.overlaps(r.from, r.until) || !r.until.IsZero() && r.until.Equal(q.Filter.Since) {
		return nil
	}
	h := Holding{Node: r.Node, Pod: r.Pod, Container: r.Container, Access: Privileged, From: r.from, Until: r.until, State: r.state, reservation: boundsReservation(r.Record)}
	if r.Privileged && q.mayHaveGPU(r.Node) {
		if err := visit(h); err != nil {
			return err
		}
	}
	for _, a := range r.Devices {
		if h.Access, h.Device = accessOf(a), a; q.Filter.matchesDevice(a) {
			if err := visit(h); err != nil {
				return err
			}
		}
	}
	return nil
}

func (q *Query) warnOfBeginning(knowsLiving bool) {
	c := q.sequences.report(q.Filter)
	if c.MissingStart == 0 {
		return
	}
	begins := fmt.Sprintf("the input lacks records from before %s, on %d of %d nodes: ", c.CompleteFrom.Format(time.RFC3339), c.MissingStart, c.Nodes)
	if q.Filter.Since.Before(c.CompleteFrom) {
		q.Warn(begins + "containers that had ended by then may be left out")
	}
	if !knowsLiving {
		q.Warn(begins + "containers that had started by then and still run may be left out")
	}
}
