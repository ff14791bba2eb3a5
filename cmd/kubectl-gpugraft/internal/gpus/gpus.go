// Package gpus lists a cluster's GPUs, with what is free of each and who holds the rest.
package gpus

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpugraft/gpugraft/cmd/kubectl-gpugraft/internal/cluster"
)

// List is the answer. Programs read its JSON, so that only gains fields.
type List struct {
	// Namespace is set if the caller sees only the holders in that one.
	Namespace string `json:"namespace,omitempty"`
	// NodesHidden is set if the caller may not list Nodes, so that those in device-plugin mode are missing.
	NodesHidden bool  `json:"nodesHidden,omitempty"`
	GPUs        []GPU `json:"gpus"`
}

// GPU is one card. In device-plugin mode, where the API names no card, it is all of a node's devices of one resource.
type GPU struct {
	Node        string `json:"node"`
	Name        string `json:"name"`
	UUID        string `json:"uuid,omitempty"`
	Model       string `json:"model"`
	MemoryBytes int64  `json:"memoryBytes,omitempty"`
	// Count is set in device-plugin mode.
	Count  int64  `json:"count,omitempty"`
	Health string `json:"health"`
	// Free is nil if the caller cannot see all holders.
	Free    *Free    `json:"free,omitempty"`
	Holders []Holder `json:"holders,omitempty"`
}

// Free lists alternatives: to take one leaves less of the others.
type Free struct {
	Whole bool `json:"whole"`
	// Partitions says how many of each profile still fit.
	Partitions map[string]int `json:"partitions,omitempty"`
	// MemoryBytes is the largest share of memory that is left, and Shares the number of counted ones.
	MemoryBytes int64 `json:"memoryBytes,omitempty"`
	Shares      int64 `json:"shares,omitempty"`
	// Count is set in device-plugin mode.
	Count int64 `json:"count,omitempty"`
}

// Holder is a claim, or in device-plugin mode a pod.
type Holder struct {
	Namespace   string   `json:"namespace"`
	Claim       string   `json:"claim,omitempty"`
	Pods        []string `json:"pods,omitempty"`
	Profile     string   `json:"profile,omitempty"`
	MemoryBytes int64    `json:"memoryBytes,omitempty"`
	Shares      int64    `json:"shares,omitempty"`
	Count       int64    `json:"count,omitempty"`
}

const healthy = "ok"

// Read returns the GPUs in the order of their nodes and names.
func Read(ctx context.Context, c cluster.Cluster) (List, error) {
	list := List{GPUs: []GPU{}}
	if err := list.addPublished(ctx, c); err != nil {
		return list, err
	}
	err := list.addAllocatable(ctx, c)
	slices.SortFunc(list.GPUs, func(a, b GPU) int { return cmp.Or(cmp.Compare(a.Node, b.Node), cmp.Compare(a.Name, b.Name)) })
	return list, err
}

// addAllocatable adds the nodes that a device plugin serves.
func (l *List) addAllocatable(ctx context.Context, c cluster.Cluster) error {
	var found []GPU
	visible, err := c.Nodes(ctx, func(node *corev1.Node) {
		for name, capacity := range node.Status.Capacity {
			if !cluster.IsGPU(name) || capacity.IsZero() {
				continue
			}
			usable := node.Status.Allocatable[name]
			gpu := GPU{Node: node.Name, Name: string(name), Model: node.Labels["nvidia.com/gpu.product"], Count: capacity.Value(), Health: healthy, Free: &Free{Count: usable.Value()}}
			if capacity.Sub(usable); !capacity.IsZero() {
				gpu.Health = capacity.String() + " unhealthy"
			}
			found = append(found, gpu)
		}
	})
	if l.NodesHidden = !visible; err != nil || len(found) == 0 {
		return err
	}
	limits, all, err := c.Limits(ctx)
	published := map[string]bool{}
	for _, gpu := range l.GPUs {
		published[gpu.Node] = true
	}
	for _, gpu := range found {
		// The kubelet lists a plugin's devices as unhealthy for five minutes after the node has moved to DRA.
		if published[gpu.Node] && gpu.Free.Count == 0 {
			continue
		}
		for _, limit := range limits[gpu.Node] {
			if string(limit.Resource) == gpu.Name {
				gpu.Holders = append(gpu.Holders, Holder{Namespace: limit.Namespace, Pods: []string{limit.Pod}, Count: limit.Count})
				gpu.Free.Count = max(0, gpu.Free.Count-limit.Count)
			}
		}
		if !all {
			gpu.Free, l.Namespace = nil, c.Namespace
		}
		l.GPUs = append(l.GPUs, gpu)
	}
	return err
}
