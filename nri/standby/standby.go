// Package standby is a node's second NRI plugin. The runtime calls it after the
// driver, so it has work only for a container that the driver has not seen.
//
// It has the driver's handlers, and none of what makes the driver large: neither
// a CRI client nor the sweep, and no Prometheus client. Keep it that way.
package standby

import (
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sync/semaphore"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
	"github.com/gpugraft/gpugraft/internal/serving"
	"github.com/gpugraft/gpugraft/nri/internal/conn"
	"github.com/gpugraft/gpugraft/nri/internal/containers"
	"github.com/gpugraft/gpugraft/nri/internal/inject"
	"github.com/gpugraft/gpugraft/nri/internal/ledger"
)

// lag lets a driver that runs write each start and stop first, since its records are the fuller ones.
const lag = time.Second

// Resolver is as in package nri, but Entitlement may read a file, under a deadline of its own.
type Resolver interface {
	Entitlement(container device.Container) (device.Entitlement, bool)
	Resolve(ctx context.Context, container device.Container) (device.Grant, error)
}

// Options configure a Plugin.
type Options struct {
	// Socket is the runtime's NRI socket.
	Socket string
	// RunDir is shared with the driver.
	RunDir string
	// RefusedHandlers is as in package nri.
	RefusedHandlers *regexp.Regexp
	// Preflight has nri.Preflight run in another process. A restart of the runtime needs none, unless its containers are too large.
	Preflight func(context.Context) error

	Resolver Resolver
	Audit    *audit.Log
	Log      logrus.FieldLogger
}

// Plugin is safe for concurrent use.
type Plugin struct {
	opts                 Options
	queue                *ledger.Queue
	connector            *conn.Connector
	connected            *condition.Condition
	stuck                chan struct{}
	injections, refusals atomic.Int64
}

// New returns a Plugin. It does no I/O.
func New(opts Options) *Plugin {
	p := &Plugin{
		opts: opts, queue: ledger.NewQueue(ledger.New(opts.Audit, func() {}), nil, opts.Log),
		connected: condition.New(errors.New("not connected to the container runtime's NRI socket yet")), stuck: make(chan struct{}, 1),
	}
	p.connector = conn.New(conn.Options{
		Socket: opts.Socket, Role: conn.Standby, Preflight: opts.Preflight, Connected: p.connected, Log: opts.Log,
		Sessions: &inject.Options{
			Resolver: opts.Resolver, Cluster: alone{opts.Log}, Sweeper: alone{opts.Log}, RefusedHandlers: opts.RefusedHandlers, Audit: opts.Audit, Queue: lagging{p.queue},
			Running: &containers.Running{}, Lookups: semaphore.NewWeighted(inject.MaxLookups), Stuck: func() { notify.Send(p.stuck) }, Log: opts.Log,
			Metrics: inject.Metrics{Injected: func() { p.injections.Add(1) }, Refused: func() { p.refusals.Add(1) }, Answered: func(inject.Outcome, time.Duration) {}},
		},
	})
	return p
}

// Run stays connected to the runtime until ctx ends. It returns an error if a handler gets stuck, and the process must then exit.
func (p *Plugin) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var tasks sync.WaitGroup
	tasks.Go(func() { p.connector.Run(ctx) })
	tasks.Go(func() { serving.Standby.Show(ctx, p.opts.RunDir, p.connected) })
	go p.queue.Run(ctx) // It hangs with the audit disk. The driver's sweep makes up for what it leaves.
	select {
	case <-p.stuck:
		return errors.New("an NRI handler is stuck")
	case <-ctx.Done():
	}
	tasks.Wait()
	return nil
}

// Ready says why the plugin cannot serve containers, or returns nil.
func (p *Plugin) Ready() error { return errors.Join(p.connected.Err(), p.opts.Audit.Ready()) }

// WriteMetrics writes them in Prometheus's text format.
func (p *Plugin) WriteMetrics(w io.Writer) {
	write := func(name, kind, help string, value int64) {
		_, _ = fmt.Fprintf(w, "# HELP %[1]s %[3]s\n# TYPE %[1]s %[2]s\n%[1]s %[4]d\n", name, kind, help, value)
	}
	write(serving.Metric, "gauge", serving.MetricHelp, int64(serving.Count(p.opts.RunDir)))
	write("gpugraft_standby_injections_total", "counter", "Containers that the standby gave GPUs.", p.injections.Load())
	write("gpugraft_standby_refusals_total", "counter", "Creations and starts of containers that the standby refused.", p.refusals.Load())
}

// lagging holds each record back. The ledger then drops those that the driver has written.
type lagging struct{ queue *ledger.Queue }

func (l lagging) Add(record audit.Record) { time.AfterFunc(lag, func() { l.queue.Add(record) }) }

// alone stands for the parts that only the driver has.
type alone struct{ log logrus.FieldLogger }

func (alone) Now()                                {}
func (alone) Soon()                               {}
func (alone) BlocksToolkit(device.Container) bool { return false }

func (a alone) Warn(pod device.Pod, reason, message string) {
	go a.log.WithFields(logrus.Fields{"pod": pod.String(), "reason": reason, "message": message}).Warn("A container has its GPU, with a warning")
}
