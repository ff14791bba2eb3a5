// Package preflight finds out over CRI when a plugin can connect to the runtime without crashing it or holding it up.
package preflight

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/nri/internal/cri"
)

// Options configure a Check. Package nri documents them.
type Options struct {
	MaxConnectWait   time.Duration
	MayStopOversized func() bool
	Cluster          interface {
		Terminating(ctx context.Context, pod device.Pod) (deadline time.Time, ok bool)
		Warn(pod device.Pod, reason, message string)
	}
	CRI *cri.Client
	// Connected is set to each reason for waiting.
	Connected *condition.Condition
	Metrics   prometheus.Registerer
	Log       logrus.FieldLogger
}

// Check is for one goroutine.
type Check struct {
	opts   Options
	sizes  sizeCheck
	waited prometheus.Counter
}

// New does no I/O.
func New(opts Options) *Check {
	return &Check{
		opts: opts, sizes: sizeCheck{opts: opts, survey: Survey{CRI: opts.CRI}, noticed: map[device.Pod]time.Time{}},
		waited: promauto.With(opts.Metrics).NewCounter(prometheus.CounterOpts{
			Name: "gpugraft_nri_connect_wait_seconds_total", Help: "Time for which connecting was put off because a container was in a graceful stop.",
		}),
	}
}

// Wait returns nil when it is time to connect, and an error only if ctx ends first.
func (c *Check) Wait(ctx context.Context) error {
	for wait := (stopWait{}); c.awaitStops(ctx, &wait); {
		err := c.sizes.clear(ctx)
		if err == nil {
			break
		}
		c.holdOff(ctx, err, "Not connected to the container runtime")
	}
	return ctx.Err()
}

func (c *Check) holdOff(ctx context.Context, reason error, message string) {
	if c.opts.Connected.Set(reason) && ctx.Err() == nil {
		c.opts.Log.WithError(reason).Warn(message)
	}
	deadline.Sleep(ctx, stopPoll)
}
