package nodelabels

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
)

// Annotation lists the labels that gpugraft has put on a Node, with commas and without their domain.
const Annotation = "gpugraft.io/labels"

// owns reports whether a label may be changed. One that was set by hand may not. Where
// GPU Feature Discovery has left its timestamp behind, the labels were that one's.
func owns(node *corev1.Node, key string) bool {
	list, listed := node.Annotations[Annotation]
	if _, discovered := node.Labels[timestampKey]; discovered && !listed {
		return Keys.MatchString(key)
	}
	return Keys.MatchString(key) && slices.Contains(strings.Split(list, ","), strings.TrimPrefix(key, prefix))
}

// change is the metadata of a merge patch, in which nil removes a key.
type change struct {
	// ResourceVersion keeps a stale Node from deciding whose a label is.
	ResourceVersion string             `json:"resourceVersion,omitempty"`
	Labels          map[string]*string `json:"labels,omitempty"`
	Annotations     map[string]*string `json:"annotations,omitempty"`
}

// changeTo returns what gives a Node the wanted labels, and no others of gpugraft's.
func changeTo(node *corev1.Node, wanted map[string]string) change {
	c := change{Labels: map[string]*string{}}
	for key := range node.Labels {
		if _, ok := wanted[key]; !ok && owns(node, key) {
			c.Labels[key] = nil
		}
	}
	var own []string
	for _, key := range slices.Sorted(maps.Keys(wanted)) {
		value, has := node.Labels[key]
		if has && !owns(node, key) {
			continue
		}
		if own = append(own, strings.TrimPrefix(key, prefix)); !has || value != wanted[key] {
			c.Labels[key] = new(wanted[key])
		}
	}
	c.list(node, strings.Join(own, ","))
	return c
}

func (c *change) list(node *corev1.Node, keys string) {
	if keys == node.Annotations[Annotation] {
		return
	}
	if c.Annotations = map[string]*string{Annotation: nil}; keys != "" {
		c.Annotations[Annotation] = &keys
	}
}

// apply makes no call where there is nothing to change.
func (c change) apply(ctx context.Context, client kubernetes.Interface, node *corev1.Node) error {
	if len(c.Labels)+len(c.Annotations) == 0 {
		return nil
	}
	c.ResourceVersion = node.ResourceVersion
	patch, err := json.Marshal(map[string]change{"metadata": c})
	if err == nil {
		_, err = client.CoreV1().Nodes().Patch(ctx, node.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	}
	if err != nil {
		return fmt.Errorf("change the labels of the Node %s: %w", node.Name, err)
	}
	return nil
}

// Remove takes gpugraft's labels off a Node.
func Remove(ctx context.Context, client kubernetes.Interface, node *corev1.Node) error {
	if _, listed := node.Annotations[Annotation]; !listed {
		return nil
	}
	unversioned := *node
	unversioned.ResourceVersion = "" // There may be no second attempt.
	return changeTo(node, nil).apply(ctx, client, &unversioned)
}
