package nri

import (
	"context"
	"errors"
	"regexp"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/sirupsen/logrus"
	"golang.org/x/sync/semaphore"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
	"github.com/gpugraft/gpugraft/internal/serving"
	"github.com/gpugraft/gpugraft/nri/internal/conn"
	"github.com/gpugraft/gpugraft/nri/internal/containers"
	"github.com/gpugraft/gpugraft/nri/internal/cri"
	"github.com/gpugraft/gpugraft/nri/internal/inject"
	"github.com/gpugraft/gpugraft/nri/internal/ledger"
	"github.com/gpugraft/gpugraft/nri/internal/preflight"
	"github.com/gpugraft/gpugraft/nri/internal/sweep"
)

// Resolver knows which devices belong to a container.
type Resolver interface {
	// Entitlement answers from memory, or reports false.
	Entitlement(container device.Container) (device.Entitlement, bool)
	// Resolve returns all of a container's edits, or the reason to refuse it.
	Resolve(ctx context.Context, container device.Container) (device.Grant, error)
}

// Cluster is the plugin's view of the rest of the driver.
type Cluster interface {
	// WaitTurn returns when connecting would do no harm, or when ctx ends.
	WaitTurn(ctx context.Context)
	// Terminating reports whether a pod is being deleted or is gone, as far as
	// is known when ctx ends. The deadline is zero for one that is gone.
	Terminating(ctx context.Context, pod device.Pod) (deadline time.Time, ok bool)
	// BlocksToolkit reports, from memory, whether a container that gets no GPU
	// must be kept from getting one from a container toolkit.
	BlocksToolkit(container device.Container) bool
	// Warn puts an Event on a pod without waiting.
	Warn(pod device.Pod, reason, message string)
}

// Options configure a Plugin.
type Options struct {
	// Socket is the runtime's NRI socket.
	Socket string
	// CRISockets are tried in order.
	CRISockets []string
	// MaxConnectWait caps the wait for graceful stops before connecting.
	MaxConnectWait time.Duration
	// RefusedHandlers, unless nil, matches the runtime handlers whose containers
	// cannot be given a GPU by editing their spec.
	RefusedHandlers *regexp.Regexp
	// MayStopOversized, unless nil, says whether to stop the containers of a pod whose size keeps the plugin from connecting.
	MayStopOversized func() bool
	// StandbyDir, unless empty, is the run folder that the plugin shares with a standby.
	StandbyDir string

	// BeforeStart, unless nil, is given an injected container's first process, before its program begins.
	// It has 1 s, and its error refuses the start.
	BeforeStart func(ctx context.Context, containerID string, pid int, devices []device.Assignment) error

	Resolver Resolver
	Cluster  Cluster
	Audit    *audit.Log
	Log      logrus.FieldLogger
	Metrics  prometheus.Registerer
}

// Plugin is the NRI plugin of one node. It is safe for concurrent use.
type Plugin struct {
	opts      Options
	cri       *cri.Client
	ledger    *ledger.Ledger
	queue     *ledger.Queue
	running   *containers.Running
	sweeper   *sweep.Sweeper
	connector *conn.Connector
	connected *condition.Condition
	stuck     chan struct{}
}

// New returns a Plugin. It does no I/O.
func New(opts Options) *Plugin {
	p := &Plugin{
		opts: opts, cri: cri.New(opts.CRISockets), ledger: ledger.New(opts.Audit, countPrivileged(opts.Metrics)), running: &containers.Running{},
		connected: condition.New(errors.New("not connected to the container runtime's NRI socket yet")), stuck: make(chan struct{}, 1),
	}
	p.connected.Changes.OnChange(p.running.Changes.Notify)
	p.queue = ledger.NewQueue(p.ledger, p.cri.FillTimes, opts.Log)
	p.sweeper = sweep.New(sweep.Options{
		Resolver: opts.Resolver, Cluster: opts.Cluster, CRI: p.cri, Ledger: p.ledger, Running: p.running, Connected: p.connected, Metrics: opts.Metrics, Log: opts.Log,
	})
	role := conn.Sole
	if opts.StandbyDir != "" {
		role = conn.Primary
	}
	p.connector = conn.New(conn.Options{
		Socket: opts.Socket, Role: role, Connected: p.connected, Log: opts.Log,
		Preflight: preflight.New(preflight.Options{
			MaxConnectWait: opts.MaxConnectWait, MayStopOversized: opts.MayStopOversized, Cluster: opts.Cluster, CRI: p.cri, Connected: p.connected, Metrics: opts.Metrics, Log: opts.Log,
		}).Wait,
		Sessions: &inject.Options{
			Resolver: opts.Resolver, Cluster: opts.Cluster, RefusedHandlers: opts.RefusedHandlers, Audit: opts.Audit, Queue: p.queue, Running: p.running, Sweeper: p.sweeper, BeforeStart: opts.BeforeStart,
			Metrics: hookMetrics(opts.Metrics), Lookups: semaphore.NewWeighted(inject.MaxLookups), Stuck: func() { notify.Send(p.stuck) }, Log: opts.Log,
		},
	})
	p.registerGauges()
	return p
}

// Preflight returns nil once a standby can connect without crashing the runtime or holding it up.
// Of the Options it needs only CRISockets, MaxConnectWait and Log. terminating is as in Cluster.
func Preflight(ctx context.Context, opts Options, terminating func(context.Context, device.Pod) (time.Time, bool)) error {
	runtime := cri.New(opts.CRISockets)
	defer runtime.Close()
	return preflight.New(preflight.Options{
		MaxConnectWait: opts.MaxConnectWait, Cluster: bystander(terminating), CRI: runtime, Connected: condition.New(nil), Log: opts.Log,
	}).Wait(ctx)
}

// bystander leaves it to the driver to tell a pod that it is in the way.
type bystander func(context.Context, device.Pod) (time.Time, bool)

func (b bystander) Terminating(ctx context.Context, pod device.Pod) (time.Time, bool) {
	return b(ctx, pod)
}
func (bystander) Warn(device.Pod, string, string) {}

// Run stays connected to the runtime until ctx ends. It returns an error if a
// handler gets stuck: the process must then exit, since a runtime that honours
// the failure policy fails every container for as long as the plugin hangs.
func (p *Plugin) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer p.cri.Close()
	var tasks sync.WaitGroup
	tasks.Go(func() { p.opts.Cluster.WaitTurn(ctx); p.connector.Run(ctx) })
	if p.opts.StandbyDir != "" {
		tasks.Go(func() { serving.Driver.Show(ctx, p.opts.StandbyDir, p.connected) })
	}
	tasks.Go(func() { p.sweeper.Run(ctx) })
	tasks.Go(func() { p.queue.Run(ctx) }) // It hangs with the audit disk.
	select {
	case <-p.stuck:
		return errors.New("an NRI handler is stuck")
	case <-ctx.Done():
	}
	tasks.Wait()
	p.queue.Drain()
	return nil
}

// Ready says why the plugin cannot serve or defend containers, or returns nil.
func (p *Plugin) Ready() error {
	return errors.Join(p.connected.Err(), p.sweeper.Ready(), p.opts.Audit.Ready())
}

// WaitConnected returns nil once new containers will reach the plugin, or the
// reason why not when ctx ends.
func (p *Plugin) WaitConnected(ctx context.Context) error { return p.connected.Wait(ctx) }

// Holders lists the living containers that were given a device.
func (p *Plugin) Holders() []device.Holder {
	return p.HoldersWhere(func(*device.Holder) bool { return true })
}

// HoldersWhere copies only those that match. matches must neither modify a holder nor block.
func (p *Plugin) HoldersWhere(matches func(*device.Holder) bool) []device.Holder {
	return p.running.Holders(matches)
}

// PID returns a container's first process, or 0 unless it runs.
func (p *Plugin) PID(ctx context.Context, containerID string) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, cri.CallTimeout)
	defer cancel()
	details, err := p.cri.Inspect(ctx, containerID)
	if details.State != cri.Running {
		return 0, err
	}
	return details.PID, nil
}

// Kill ends a container with no grace.
func (p *Plugin) Kill(ctx context.Context, containerID string) error {
	pid, err := p.PID(ctx, containerID)
	if err != nil {
		return err
	}
	return p.cri.Kill(ctx, containerID, pid)
}

// OnChange calls subscriber, which must not block, whenever Holders or WaitConnected may have a new answer.
func (p *Plugin) OnChange(subscriber func()) (stop func()) {
	return p.running.Changes.OnChange(subscriber)
}
