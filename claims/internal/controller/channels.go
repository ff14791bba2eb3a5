package controller

import (
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/domain"
	"github.com/gpugraft/gpugraft/internal/paged"
)

// channelKey stands for one claim template of a domain.
type channelKey struct {
	domainKey
	ref string
}

func channelOf(a domain.Assignment) channelKey {
	return channelKey{domainKey{a.Namespace, a.DomainUID}, a.Ref}
}

// assignChannels frees a channel in two steps. It first stores it as retiring, after which no node gives it
// out. A later pass drops it, if the reports that the API server has at that moment show no holder.
func (c *Controller) assignChannels(ctx context.Context, now *cluster) error {
	ctx, cancel := context.WithTimeout(ctx, allocation.APITimeout)
	defer cancel()
	stored := c.records.Get(c.opts.Namespace, domain.AssignmentsName)
	assigned, err := domain.Decode[domain.Assignments](stored)
	if err != nil {
		return err
	}
	held := heldIn(now.reports)
	unheld := func(a domain.Assignment) bool { _, has := held[a.Number]; return a.Retiring && !has }
	if stored == nil || slices.ContainsFunc(assigned.Channels, unheld) {
		if held, err = c.heldNow(ctx); err != nil {
			return err
		}
		assigned.Channels = slices.DeleteFunc(assigned.Channels, unheld)
	}
	last := lastChannel(now.reports)
	assigned = now.assign(assigned, held, last, c.opts.AllChannelsNamespaces)
	if err := domain.Store(ctx, c.configMaps, domain.AssignmentsName, stored, assigned); err != nil {
		return err
	}
	now.assigned = map[channelKey]domain.Assignment{}
	free := last
	for _, a := range assigned.Channels {
		if !a.Retiring {
			now.assigned[channelOf(a)] = a
		}
		if a.Number <= last {
			free--
		}
	}
	c.metrics.channels.WithLabelValues("assigned").Set(float64(len(assigned.Channels)))
	c.metrics.channels.WithLabelValues("free").Set(float64(free))
	return nil
}

// heldNow does not go by the cache.
func (c *Controller) heldNow(ctx context.Context) (map[int]domain.Assignment, error) {
	var records []*corev1.ConfigMap
	err := paged.Each(ctx, "nodes' reports", paged.Selecting(c.configMaps.List, domain.RecordLabel, ""), func(record *corev1.ConfigMap) { records = append(records, record) })
	if err != nil {
		return nil, err
	}
	reports, err := reportsIn(records)
	return heldIn(reports), err
}

func heldIn(reports map[string]domain.Report) map[int]domain.Assignment {
	held := map[int]domain.Assignment{}
	for _, report := range reports {
		for _, a := range report.Held {
			held[a.Number] = a
		}
	}
	return held
}

// lastChannel is the highest that every node in a clique has. One that has none to assign does not hold the others back.
func lastChannel(reports map[string]domain.Report) int {
	last := domain.LastChannel
	for _, report := range reports {
		if report.Clique != "" && report.Channels > 1 {
			last = min(last, report.Channels-1)
		}
	}
	return last
}

// wanted lists the channels that the domains ask for, with no numbers.
func (now *cluster) wanted() (wanted []domain.Assignment) {
	for _, d := range now.domains {
		if checkSpec(d) != nil {
			continue
		}
		_, configs := d.Templates()
		for _, config := range configs {
			wanted = append(wanted, domain.Assignment{Namespace: d.Namespace, Channel: device.Channel{
				Domain: d.Name[:min(len(d.Name), domain.NameLength)], DomainUID: config.DomainID, Ref: config.ChannelRef, All: config.AllocationMode == domain.All,
			}})
		}
	}
	return wanted
}

// assign returns what is to follow some assignments. It drops none.
func (now *cluster) assign(was domain.Assignments, held map[int]domain.Assignment, last int, mayHaveAll []string) domain.Assignments {
	byNumber, active := map[int]domain.Assignment{}, map[channelKey]bool{}
	// The nodes' word makes up for a record that has been lost.
	for number, a := range held {
		if a.Retiring, a.All = true, false; number >= 1 && number <= domain.LastChannel {
			byNumber[number] = a
		}
	}
	for _, a := range was.Channels {
		byNumber[a.Number], active[channelOf(a)] = a, active[channelOf(a)] || !a.Retiring
	}
	wanted, asks := now.wanted(), map[channelKey]domain.Assignment{}
	for _, a := range wanted {
		asks[channelOf(a)] = a
	}
	for _, number := range slices.Sorted(maps.Keys(byNumber)) {
		a := byNumber[number]
		key := channelOf(a)
		ask, asked := asks[key]
		if needed := asked || len(now.claims[key.domainKey]) > 0; !needed || !active[key] {
			a.Retiring, active[key] = !needed, needed
		}
		if asked {
			a.All = ask.All
		}
		byNumber[number] = a
	}
	next := domain.Assignments{Last: was.Last}
	for searched := 0; len(wanted) > 0 && searched < last; {
		if active[channelOf(wanted[0])] {
			wanted = wanted[1:]
			continue
		}
		number := (max(0, was.Last)+searched)%last + 1
		if searched++; byNumber[number].Number == 0 {
			wanted[0].Number, next.Last = number, number
			byNumber[number], wanted = wanted[0], wanted[1:]
		}
	}
	for _, number := range slices.Sorted(maps.Keys(byNumber)) {
		a := byNumber[number]
		a.All = a.All && slices.Contains(mayHaveAll, a.Namespace)
		next.Channels = append(next.Channels, a)
	}
	return next
}
