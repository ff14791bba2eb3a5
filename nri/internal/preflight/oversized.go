package preflight

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/eventreason"
	"github.com/gpugraft/gpugraft/nri/internal/cri"
)

// OversizedNotice is how long a pod may keep the plugin from connecting before its containers are stopped.
const OversizedNotice = 10 * time.Second

// sizeCheck keeps the plugin from connecting while that would crash the runtime, or fail.
type sizeCheck struct {
	opts   Options
	survey Survey
	// noticed holds when each pod was found to be in the way, or was last stopped.
	noticed map[device.Pod]time.Time
}

// clear returns nil if the plugin can connect now. The runtime leaves out
// containers that have exited, so stopping a pod's makes room until the kubelet restarts them.
func (c *sizeCheck) clear(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, cri.CallTimeout)
	defer cancel()
	obstacles, err := c.survey.Obstacles(ctx)
	if err == nil && c.stopOverdue(ctx, obstacles) {
		obstacles, err = c.survey.Obstacles(ctx)
	}
	switch {
	case errors.Is(err, cri.ErrNeverAnswered):
		return nil // Readiness tells of that, and the plugin is of use without it.
	case err != nil:
		return fmt.Errorf("the container runtime has to list its containers before an NRI plugin can safely connect: %w", err)
	case len(obstacles) > 0:
		return fmt.Errorf("not connecting to the container runtime, which might crash: %w", obstacles[0])
	}
	clear(c.noticed)
	return nil
}

// stopOverdue tells new obstacles of their part. It reports whether it has stopped any container.
func (c *sizeCheck) stopOverdue(ctx context.Context, obstacles []Obstacle) bool {
	mayStop := c.opts.MayStopOversized != nil && c.opts.MayStopOversized()
	overdue := false
	for _, obstacle := range obstacles {
		if _, known := c.noticed[obstacle.Pod]; !known {
			c.noticed[obstacle.Pod] = time.Now()
			c.opts.Cluster.Warn(obstacle.Pod, eventreason.PodTooLarge, fmt.Sprintf("gpugraft cannot serve this node, because %v. Move large values into a volume.", obstacle))
		}
		overdue = overdue || len(obstacle.Running) > 0 && time.Since(c.noticed[obstacle.Pod]) >= OversizedNotice
	}
	if !mayStop || !overdue {
		return false
	}
	// All at once, or the first would be back before the last has gone.
	var stops sync.WaitGroup
	for _, obstacle := range obstacles {
		if len(obstacle.Running) == 0 {
			continue
		}
		c.noticed[obstacle.Pod] = time.Now()
		c.opts.Cluster.Warn(obstacle.Pod, eventreason.PodTooLarge, "Its containers are being stopped, so that gpugraft can connect to the container runtime. They may then restart.")
		c.opts.Log.WithError(obstacle).Warn("Stopping the containers of a pod that keeps the plugin from connecting")
		for _, id := range obstacle.Running {
			stops.Go(func() {
				details, _ := c.opts.CRI.Inspect(ctx, id)
				if err := c.opts.CRI.Kill(ctx, id, details.PID); err != nil {
					c.opts.Log.WithError(err).WithField("pod", obstacle.Pod.String()).Error("Cannot stop a container")
				}
			})
		}
	}
	stops.Wait()
	return true
}
