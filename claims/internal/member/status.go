package member

import (
	"cmp"
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/status"
)

// Status asks neither the daemon nor the API server.
func (m *Member) Status() *status.IMEX {
	now := &status.IMEX{Problem: "this instance has not looked at it"}
	if said := m.said.Load(); said != nil {
		now.Clique, now.Problem = said.Clique, said.Problem
	}
	entry := func(channel device.Channel, namespace, claim, request, state string) *status.Claim {
		i := slices.IndexFunc(now.Channels, func(c status.Channel) bool {
			return c.Channel == channel && c.Claim.Namespace == namespace && c.Claim.Name == claim && c.Claim.Request == request
		})
		if i < 0 {
			i, now.Channels = len(now.Channels), append(now.Channels, status.Channel{Channel: channel, Claim: status.Claim{Namespace: namespace, Name: claim, Request: request, State: state}})
		}
		return &now.Channels[i].Claim
	}
	_, _ = m.opts.State.Store.EachClaim(func(record *store.Claim) { // The GPUs' part of the status has the error.
		for _, d := range record.Devices {
			if d.IsSlot() {
				entry(d.Channel, record.Namespace, record.Name, d.Request, record.State())
			}
		}
	})
	for _, h := range m.opts.State.Holders.OfSlots() {
		claim := entry(h.Channel, h.Container.Pod.Namespace, h.Claim, h.Request, "gone")
		claim.Containers = append(claim.Containers, status.Container{Pod: h.Container.Pod.Name, Name: h.Container.Name, ID: h.Container.ID})
	}
	slices.SortFunc(now.Channels, func(a, b status.Channel) int {
		return cmp.Or(a.Number-b.Number, cmp.Compare(a.Claim.Name, b.Claim.Name))
	})
	return now
}

var readyDesc = prometheus.NewDesc("gpugraft_imex_ready", "1 while the node's IMEX daemon would serve a new pod. Only a node in an NVLink clique has it.", []string{"clique"}, nil)

// Describe implements prometheus.Collector.
func (*Member) Describe(out chan<- *prometheus.Desc) { out <- readyDesc }

// Collect implements prometheus.Collector.
func (m *Member) Collect(out chan<- prometheus.Metric) {
	if said := m.said.Load(); said != nil && said.Clique != "" {
		ready := 0.0
		if said.Problem == "" {
			ready = 1
		}
		out <- prometheus.MustNewConstMetric(readyDesc, prometheus.GaugeValue, ready, said.Clique)
	}
}
