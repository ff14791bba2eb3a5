package why

import (
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	scheduling "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/klog/v2"
)

const (
	tolerate     = "Give the pod a toleration, or have the taint removed."
	productLabel = "nvidia.com/gpu.product"
)

type node struct {
	allocatable corev1.ResourceList
	product     string
	selected    bool
	// taint is one that the pod does not tolerate.
	taint string
}

func (n node) count(resource corev1.ResourceName) int64 {
	return n.allocatable.Name(resource, "").Value()
}

// nodes is nil for a caller who may not list them.
type nodes map[string]node

func (q inquiry) readNodes(ctx context.Context) (nodes, error) {
	found, required := nodes{}, nodeaffinity.GetRequiredNodeAffinity(q.pod)
	visible, err := q.Nodes(ctx, func(n *corev1.Node) {
		own := node{allocatable: n.Status.Allocatable, product: n.Labels[productLabel]}
		own.selected, _ = required.Match(n) // The scheduler too takes a term that it cannot read for no match.
		if taint, bars := scheduling.FindMatchingUntoleratedTaint(klog.Background(), n.Spec.Taints, q.pod.Spec.Tolerations, func(t *corev1.Taint) bool {
			return t.Effect != corev1.TaintEffectPreferNoSchedule
		}, true); bars {
			own.taint = taint.ToString()
		}
		found[n.Name] = own
	})
	if !visible {
		return nil, err
	}
	return found, err
}

func (all nodes) offering(resource corev1.ResourceName) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(all)), func(name string) bool { return all[name].count(resource) == 0 })
}

// admitting returns those of some nodes that the pod may run on, or why there is none.
func (all nodes) admitting(names []string) (open []string, _ *Answer) {
	if all == nil {
		return names, nil
	}
	var taints, products []string
	for _, name := range names {
		switch n := all[name]; {
		case !n.selected && n.product != "":
			products = append(products, n.product)
		case !n.selected:
		case n.taint != "":
			taints = append(taints, n.taint)
		default:
			open = append(open, name)
		}
	}
	switch {
	case len(open) > 0:
		return open, nil
	case len(taints) > 0:
		return nil, because("node-taint", tolerate, "Each node with such a GPU has a taint that it does not tolerate: "+some(taints))
	}
	remedy := "Correct the selector."
	if len(products) > 0 {
		remedy += " The label " + productLabel + " of those nodes is " + some(products) + "."
	}
	return nil, because("node-selector", remedy, "Its node selector or affinity matches no node with such a GPU")
}
