package claims

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/gpugraft/gpugraft/claims/internal/report"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
	"github.com/gpugraft/gpugraft/internal/status"
	"github.com/gpugraft/gpugraft/internal/usage"
)

// Enforcement says what is done about a claim that takes more memory than its share.
type Enforcement string

// Under the first two the kernel also limits a share, where it can. The zero value is NoEnforcement.
const (
	ReportExcess  Enforcement = "report"
	StopExcess    Enforcement = "stop"
	NoEnforcement Enforcement = "none"
)

// Validate accepts the three above.
func (e Enforcement) Validate() error {
	if !slices.Contains([]Enforcement{ReportExcess, StopExcess, NoEnforcement}, e) {
		return fmt.Errorf("--enforcement-action must be report, stop or none, not %q", e)
	}
	return nil
}

func (e Enforcement) on() bool { return e == ReportExcess || e == StopExcess }

// maxExcesses bounds the records that wait for the audit log's disk.
const maxExcesses = 256

// measure sets up the meter and the watchdog, and returns the leader's workers for them.
func (d *Driver) measure(opts Options) (workers []func(context.Context)) {
	d.meter = &usage.Meter{GPUs: d.state.GPUs, Holders: d.state.Holders.All, Reserved: func() map[device.Pod][]device.Assignment { return report.Reserved(d.state) }}
	if opts.Metrics != nil {
		opts.Metrics.MustRegister(usage.Collector{Meter: d.meter, DCGMNames: opts.DCGMNames, Node: opts.NodeName}, report.Capacity{State: d.state, Offered: d.slices.Description})
	}
	var (
		excesses = make(chan audit.Record, maxExcesses)
		exceeded notify.Signal
	)
	workers = append(workers, func(ctx context.Context) {
		notify.Loop(ctx, notify.Burst, func() time.Duration {
			var records []audit.Record
			for range len(excesses) {
				records = append(records, <-excesses)
			}
			if d.state.Holders.Connected(ctx) { // Only then are the holders complete.
				records = append(records, d.meter.Ended()...)
			}
			report.Write(ctx, opts.Audit, records, opts.Log)
			return 0
		}, &d.state.Holders.Changes, &exceeded)
	})
	if opts.Audit != nil {
		workers = append(workers, report.NewReservations(opts.StateDir, d.state, opts.Audit, opts.Log).Run)
	}
	if !opts.Enforcement.on() {
		return workers
	}
	count := promauto.With(opts.Metrics).NewCounter(prometheus.CounterOpts{Name: "gpugraft_share_excesses_total", Help: "Times that a claim was found to use more memory than its share."})
	d.watchdog = &usage.Watchdog{Meter: d.meter, Runtime: d.state.Holders, Stop: opts.Enforcement == StopExcess, Warn: d.Warn, Record: func(record audit.Record) {
		count.Inc()
		opts.Log.WithField("pod", record.Pod.String()).WithField("reason", record.Reason).Warn("A claim is over its share")
		select {
		case excesses <- record:
			exceeded.Notify()
		default:
		}
	}}
	// NVML must not hold up the exit.
	return append(workers, func(ctx context.Context) {
		go d.watchdog.Run(ctx, &d.state.Holders.Changes)
		go d.watchdog.KeepLimits(ctx, &d.state.Changes)
	})
}

// LimitMemory has the kernel hold a container to its shares, where it can. pid is the container's
// first process, whose program has not begun. An error means that it must not. It waits for NVML for 0.6 s at most.
func (d *Driver) LimitMemory(ctx context.Context, containerID string, pid int, devices []device.Assignment) error {
	if d.watchdog == nil {
		return nil
	}
	return d.watchdog.Limit(ctx, containerID, pid, devices)
}

// Top says what each pod uses of its devices. It waits for NVML for 2 s at most.
func (d *Driver) Top() []status.PodUsage {
	pods := d.meter.Top()
	for i := range pods {
		pods[i].Node = d.view.NodeName
	}
	return pods
}
