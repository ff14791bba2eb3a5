// Package node watches the Node that the driver runs on.
package node

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/kubernetes"

	"github.com/gpugraft/gpugraft/claims/internal/informer"
	"github.com/gpugraft/gpugraft/internal/notify"
)

// Watch holds the latest state of one Node.
type Watch struct {
	name     string
	informer *informer.Informer[*corev1.Node]
	// Changes fires when Get has a new answer.
	Changes notify.Signal
}

// NewWatch returns a Watch that knows nothing until it runs.
func NewWatch(client kubernetes.Interface, name string) *Watch {
	w := &Watch{name: name}
	w.informer = informer.New(client, client.CoreV1().Nodes(), informer.Named(name), &corev1.Node{}, informer.Whole, func(*corev1.Node) { w.Changes.Notify() })
	return w
}

// Run follows the Node until ctx ends.
func (w *Watch) Run(ctx context.Context) { w.informer.Run(ctx) }

// Get returns the Node, or nil while it is not known. Callers must not modify it.
func (w *Watch) Get() *corev1.Node { return w.informer.Get("", w.name) }

// Cordoned reports whether the node takes no new pods.
func (w *Watch) Cordoned() bool {
	node := w.Get()
	return node != nil && node.Spec.Unschedulable
}

// KubeletMinor returns 33 for a 1.33 kubelet, or 0 while that is not known.
func (w *Watch) KubeletMinor() uint { return w.kubeletVersion().Minor() }

// KubeletAtLeast takes a release such as 1.36.2. It reports false while the kubelet's is not known.
func (w *Watch) KubeletAtLeast(release string) bool {
	return w.kubeletVersion().AtLeast(version.MustParseGeneric(release))
}

func (w *Watch) kubeletVersion() *version.Version {
	if node := w.Get(); node != nil {
		if v, err := version.ParseGeneric(node.Status.NodeInfo.KubeletVersion); err == nil {
			return v
		}
	}
	return version.MajorMinor(0, 0)
}
