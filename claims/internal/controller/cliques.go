package controller

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/internal/domain"
)

// placeNodes keeps a record for each clique that has a node with a daemon of gpugraft's.
func (c *Controller) placeNodes(ctx context.Context, now *cluster) (err error) {
	members := map[string]map[string]domain.Report{}
	for _, record := range c.records.All() {
		if id, ok := strings.CutPrefix(record.Name, domain.CliquePrefix); ok {
			members[id] = map[string]domain.Report{}
		}
	}
	for node, report := range now.reports {
		if report.Supervised && report.Address.IsValid() {
			if members[report.Clique] == nil {
				members[report.Clique] = map[string]domain.Report{}
			}
			members[report.Clique][node] = report
		}
	}
	now.cliques = map[string]domain.Clique{}
	for id, nodes := range members {
		var failure error
		now.cliques[id], failure = c.keepClique(ctx, domain.CliquePrefix+id, nodes)
		err = cmp.Or(err, failure)
	}
	return err
}

func (c *Controller) keepClique(ctx context.Context, name string, members map[string]domain.Report) (domain.Clique, error) {
	ctx, cancel := context.WithTimeout(ctx, allocation.APITimeout)
	defer cancel()
	stored := c.records.Get(c.opts.Namespace, name)
	if len(members) == 0 && stored != nil {
		return domain.Clique{}, c.configMaps.Delete(ctx, name, metav1.DeleteOptions{Preconditions: &metav1.Preconditions{ResourceVersion: &stored.ResourceVersion}})
	}
	was, err := domain.Decode[domain.Clique](stored)
	if err != nil {
		return was, err
	}
	next := place(was, members, c.opts.CliqueSize)
	return next, domain.Store(ctx, c.configMaps, name, stored, next)
}

// place never moves a node that has a place, since its daemon knows itself by that index. A node's report
// has the index of the daemon that it runs, which makes up for a record that has been lost.
// Another size restarts every daemon, so it waits until no node has a channel.
func place(was domain.Clique, members map[string]domain.Report, size int) domain.Clique {
	for _, report := range members {
		if len(report.Held) > 0 && len(was.Places) > 0 {
			size = len(was.Places)
		}
	}
	next := domain.Clique{Places: make([]domain.Place, size)}
	put := func(node string, index int) {
		report, member := members[node]
		if member && index >= 0 && index < size && next.Places[index].Node == "" && !slices.ContainsFunc(next.Places, func(p domain.Place) bool { return p.Node == node }) {
			next.Places[index] = domain.Place{Node: node, Address: report.Address}
		}
	}
	for index, place := range was.Places {
		put(place.Node, index)
	}
	nodes := slices.Sorted(maps.Keys(members))
	for _, node := range nodes {
		if index := members[node].Index; index != nil {
			put(node, *index)
		}
	}
	for _, node := range nodes {
		put(node, slices.Index(next.Places, domain.Place{}))
	}
	return next
}
