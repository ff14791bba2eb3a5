package preflight

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/nri/internal/cri"
)

const (
	// harmlessStop is the longest freeze that connecting may cause.
	harmlessStop = 3 * time.Second
	// patience is how long to wait for stops that have no end in sight.
	patience = time.Minute
	// podsLimit is how long to wait for the API server before connecting blind.
	podsLimit = 2 * time.Second
	stopPoll  = 200 * time.Millisecond
)

// stop is a running container of a pod that is being deleted.
type stop struct {
	pod device.Pod
	// deadline is when the kubelet kills it. It is zero after a force deletion.
	deadline time.Time
}

// stopWait decides when to connect. containerd synchronises a new plugin only
// when no container is being stopped, and starts nothing on the node until then.
//
// Connecting into a stop gains nothing, since the plugin cannot serve before
// that stop ends. So the stops that were under way at first are waited out, to
// their deadlines. Later ones and overdue ones get only so much patience, or an
// endless series or an unkillable process would keep the plugin away.
// The zero value is a wait that has not begun.
type stopWait struct {
	began time.Time
	first []stop
	// firstSeen is when one of the first stops was last seen before its deadline.
	firstSeen time.Time
}

// blocker returns a pod to wait for, if there is one.
func (w *stopWait) blocker(stops []stop, now time.Time, maxWait time.Duration) (device.Pod, bool) {
	stops = slices.DeleteFunc(stops, func(s stop) bool { return s.deadline.Sub(now).Abs() <= harmlessStop })
	if len(stops) == 0 {
		*w = stopWait{}
		return device.Pod{}, false
	}
	if w.began.IsZero() {
		w.began, w.first, w.firstSeen = now, stops, now
	}
	for _, s := range stops {
		if s.deadline.After(now) && slices.ContainsFunc(w.first, func(first stop) bool { return first.pod == s.pod }) {
			w.firstSeen = now
		}
	}
	longest := slices.MaxFunc(stops, func(a, b stop) int { return a.deadline.Compare(b.deadline) })
	return longest.pod, now.Sub(w.began) < maxWait && now.Sub(w.firstSeen) < patience
}

// awaitStops returns true when it is time to connect, and false if ctx ends first.
func (c *Check) awaitStops(ctx context.Context, wait *stopWait) bool {
	for ctx.Err() == nil {
		pod, blocked := wait.blocker(c.stops(ctx), time.Now(), c.opts.MaxConnectWait)
		if !blocked {
			break
		}
		reason := fmt.Errorf("not connecting to the container runtime until pod %s has stopped: that would hold up every container on the node", pod)
		c.holdOff(ctx, reason, "Waiting for a graceful stop")
		c.waited.Add(stopPoll.Seconds())
	}
	return ctx.Err() == nil
}

// stops takes what runs from the runtime, since a Pod's status may be stale.
func (c *Check) stops(ctx context.Context) []stop {
	ctx, cancel := context.WithTimeout(ctx, podsLimit)
	defer cancel()
	var stops []stop
	listing, _ := c.opts.CRI.List(ctx)
	for _, container := range listing.Containers {
		if container.State != cri.Running || container.Static {
			continue
		}
		if end, ok := c.opts.Cluster.Terminating(ctx, container.Pod); ok {
			stops = append(stops, stop{container.Pod, end})
		}
	}
	return stops
}
