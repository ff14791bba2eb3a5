package nri

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/gpugraft/gpugraft/internal/serving"
	"github.com/gpugraft/gpugraft/nri/internal/inject"
)

// counter registers one, unless registerer is nil, and returns its Inc.
func counter(opts prometheus.CounterOpts, registerer prometheus.Registerer) func() {
	return promauto.With(registerer).NewCounter(opts).Inc
}

func countPrivileged(registerer prometheus.Registerer) func() {
	return counter(prometheus.CounterOpts{Name: "gpugraft_privileged_containers_total", Help: "Privileged containers, which can open every GPU, that this instance put in the audit log."}, registerer)
}

func hookMetrics(registerer prometheus.Registerer) inject.Metrics {
	durations := promauto.With(registerer).NewHistogramVec(prometheus.HistogramOpts{
		Name: "gpugraft_hook_duration_seconds", Help: "Time taken to answer the runtime's CreateContainer call.",
		// From a container with no claim up to the runtime's limit.
		Buckets: []float64{.00005, .0001, .00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2},
	}, []string{"outcome"})
	byOutcome := map[inject.Outcome]prometheus.Observer{}
	for _, o := range []inject.Outcome{inject.None, inject.Injected, inject.Refused} {
		byOutcome[o] = durations.WithLabelValues(string(o))
	}
	return inject.Metrics{
		Answered: func(outcome inject.Outcome, took time.Duration) { byOutcome[outcome].Observe(took.Seconds()) },
		Injected: counter(prometheus.CounterOpts{Name: "gpugraft_injections_total", Help: "Containers that were given GPUs."}, registerer),
		Refused:  counter(prometheus.CounterOpts{Name: "gpugraft_refusals_total", Help: "Creations and starts of containers that were refused."}, registerer),
		Blocked:  counter(prometheus.CounterOpts{Name: "gpugraft_toolkit_blocks_total", Help: "Containers with no claim whose NVIDIA_VISIBLE_DEVICES asked for GPUs, and was set to void."}, registerer),
	}
}

func (p *Plugin) registerGauges() {
	factory := promauto.With(p.opts.Metrics)
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "gpugraft_nri_connected", Help: "1 while the plugin is connected to the runtime and synchronised."}, func() float64 {
		if p.connected.Err() != nil {
			return 0
		}
		return 1
	})
	if dir := p.opts.StandbyDir; dir != "" {
		factory.NewGaugeFunc(prometheus.GaugeOpts{Name: serving.Metric, Help: serving.MetricHelp}, func() float64 { return float64(serving.Count(dir)) })
	}
}
