package controller

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	working           prometheus.Gauge
	domains, channels *prometheus.GaugeVec
	// reasons are those that have had a domain.
	reasons map[string]bool
}

func newMetrics(registerer prometheus.Registerer) metrics {
	with := promauto.With(registerer)
	return metrics{
		working:  with.NewGauge(prometheus.GaugeOpts{Name: "gpugraft_controller_working", Help: "From the controller: 1 while this one leads, and its last pass has succeeded."}),
		domains:  with.NewGaugeVec(prometheus.GaugeOpts{Name: "gpugraft_compute_domains", Help: "From the controller: ComputeDomains by the reason of their condition."}, []string{"reason"}),
		channels: with.NewGaugeVec(prometheus.GaugeOpts{Name: "gpugraft_imex_channels", Help: "From the controller: IMEX channels that are assigned or free."}, []string{"state"}),
		reasons:  map[string]bool{},
	}
}

func (m metrics) count(byReason map[string]int) {
	for reason := range byReason {
		m.reasons[reason] = true
	}
	for reason := range m.reasons {
		m.domains.WithLabelValues(reason).Set(float64(byReason[reason]))
	}
}
