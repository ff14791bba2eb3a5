package controller

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpugraft/gpugraft/internal/doctor"
	"github.com/gpugraft/gpugraft/internal/domain"
	"github.com/gpugraft/gpugraft/internal/eventreason"
)

// maxChannels is how many one domain can have.
const maxChannels = 32

// problem is why a domain is not ready. docs/compute-domains.md lists the reasons.
type problem struct{ reason, message string }

// checkSpec finds what NVIDIA's definition lets through.
func checkSpec(d *domain.ComputeDomain) *problem {
	invalid := func(message string) *problem { return &problem{"InvalidSpec", message + "; make the domain anew"} }
	names, _ := d.Templates()
	if (d.Spec.Channel == nil) == (len(d.Spec.Channels) == 0) || len(names) > maxChannels {
		return invalid(fmt.Sprintf("the spec needs either a channel, or from 1 to %d channels", maxChannels))
	}
	for i, name := range names {
		if len(validation.IsDNS1123Subdomain(name)) > 0 {
			return invalid(fmt.Sprintf("resourceClaimTemplate.name must have only lower-case letters, digits, inner dashes and dots, unlike %.80q", name))
		} else if slices.Contains(names[:i], name) {
			return invalid("two channels name the template " + name)
		}
	}
	return nil
}

// serve gives each domain its templates and its status.
func (c *Controller) serve(ctx context.Context, now *cluster) error {
	warnings, counts := map[corev1.ObjectReference]string{}, map[string]int{}
	err := each(ctx, now.domains, func(ctx context.Context, d *domain.ComputeDomain) error {
		trouble, err := c.ensureTemplates(ctx, now, d)
		if err != nil {
			return err
		}
		nodes, nodeTrouble := now.nodesOf(d)
		trouble = cmp.Or(trouble, nodeTrouble)
		status := statusOf(d, nodes, trouble)

		c.mu.Lock()
		if counts[status.Conditions[0].Reason]++; trouble != nil {
			warnings[corev1.ObjectReference{APIVersion: domain.APIVersion, Kind: domain.Kind, Namespace: d.Namespace, Name: d.Name, UID: d.UID}] = trouble.message
			for _, user := range now.claims[keyOf(d)] {
				for _, pod := range user.pods {
					warnings[pod] = cmp.Or(min(warnings[pod], warning(d, trouble)), warning(d, trouble))
				}
			}
		}
		unchanged := status.Status == d.Status.Status && slices.Equal(status.Nodes, d.Status.Nodes) &&
			(slices.Equal(status.Conditions, d.Status.Conditions) || c.dropsConditions && len(d.Status.Conditions) == 0)
		if c.mu.Unlock(); unchanged {
			return nil
		}
		stored, err := c.patch(ctx, d, patch{Status: &status}, "status")
		if err == nil {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.dropsConditions = len(stored.Status.Conditions) == 0
		}
		return err
	})
	for object, message := range warnings {
		if c.told[object] != message {
			c.events.Event(&object, corev1.EventTypeWarning, eventreason.ComputeDomainNotReady, message)
		}
	}
	c.told = warnings
	c.metrics.count(counts)
	return err
}

func warning(d *domain.ComputeDomain, trouble *problem) string {
	return "The ComputeDomain " + d.Name + " is not ready: " + trouble.message
}

// ensureTemplates returns the first problem that is the domain's own, and not one of its nodes'.
func (c *Controller) ensureTemplates(ctx context.Context, now *cluster, d *domain.ComputeDomain) (*problem, error) {
	if invalid := checkSpec(d); invalid != nil {
		return invalid, nil
	}
	var first *problem
	names, configs := d.Templates()
	for i, config := range configs {
		trouble, err := c.ensureTemplate(ctx, now, d, names[i], config)
		if err != nil {
			return nil, err
		}
		switch assigned, has := now.assigned[channelKey{keyOf(d), config.ChannelRef}]; {
		case trouble != nil:
		case !has:
			trouble = &problem{"NoFreeChannel", "every IMEX channel is taken; it gets one when another domain and its pods have gone"}
		case config.AllocationMode == domain.All && !assigned.All:
			trouble = &problem{"AllChannelsNotAllowed", "allocationMode All would open every tenant's channel, and the chart's computeDomains.allChannelsNamespaces lacks " + d.Namespace}
		case c.classes.Get("", classOf(config)) == nil:
			trouble = &problem{"NoDeviceClass", "the DeviceClass " + classOf(config) + " is missing, as after NVIDIA's chart has taken its own away; upgrade gpugraft's release again"}
		}
		first = cmp.Or(first, trouble)
	}
	return first, nil
}

// nodesOf returns those on which a claim of a domain is allocated, and the problem of the first that is not ready.
func (now *cluster) nodesOf(d *domain.ComputeDomain) (nodes []domain.Node, first *problem) {
	var names []string
	for _, user := range now.claims[keyOf(d)] {
		for _, slot := range user.slots {
			if slot.domainUID == string(d.UID) {
				names = append(names, slot.node)
			}
		}
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		report, reported := now.reports[name]
		node := domain.Node{Name: name, CliqueID: report.Clique, Status: domain.Ready}
		if report.Address.IsValid() {
			node.IPAddress = report.Address.String()
		}
		places := now.cliques[report.Clique].Places
		index := slices.IndexFunc(places, func(place domain.Place) bool { return place.Node == name })
		switch node.Index = max(0, index); {
		case !reported:
			report.Problem = "gpugraft there has not reported yet"
		case report.Supervised && index < 0 && len(places) > 0 && !slices.Contains(places, domain.Place{}):
			report.Problem = fmt.Sprintf("its clique has more than %s; raise the chart's computeDomains.maxNodesPerClique", doctor.Count(len(places), "node"))
		}
		if report.Problem != "" {
			node.Status, first = domain.NotReady, cmp.Or(first, &problem{"NodeNotReady", "on the node " + name + ", " + report.Problem})
		}
		nodes = append(nodes, node)
	}
	return nodes, first
}

// statusOf follows NVIDIA's rule: a domain is ready with at least numNodes nodes, of which none is not.
func statusOf(d *domain.ComputeDomain, nodes []domain.Node, trouble *problem) domain.Status {
	if trouble == nil && len(nodes) < d.Spec.NumNodes {
		trouble = &problem{domain.WaitingForNodes, fmt.Sprintf("its pods are on %d of %s", len(nodes), doctor.Count(d.Spec.NumNodes, "node"))}
	}
	status := domain.Status{Status: domain.Ready, Nodes: nodes}
	ready := metav1.Condition{Type: domain.Ready, Status: metav1.ConditionTrue, Reason: domain.Ready, Message: describeCliques(nodes)}
	if trouble != nil {
		status.Status, ready.Status, ready.Reason, ready.Message = domain.NotReady, metav1.ConditionFalse, trouble.reason, trouble.message
	}
	if was := meta.FindStatusCondition(d.Status.Conditions, domain.Ready); was != nil {
		status.Conditions = []metav1.Condition{*was}
	}
	meta.SetStatusCondition(&status.Conditions, ready)
	return status
}

// describeCliques tells of a domain whose pods all run, and cannot all reach each other.
func describeCliques(nodes []domain.Node) string {
	var cliques []string
	for _, node := range nodes {
		if node.CliqueID == "" {
			return "the node " + node.Name + " is in no NVLink clique, so its pods get no channel"
		}
		cliques = append(cliques, node.CliqueID)
	}
	slices.Sort(cliques)
	if cliques = slices.Compact(cliques); len(cliques) > 1 {
		return fmt.Sprintf("its nodes are in %d cliques, such as %s, and memory is shared only within each", len(cliques), strings.Join(cliques[:2], " and "))
	}
	return ""
}
