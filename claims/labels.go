package claims

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/gpugraft/gpugraft/claims/internal/nodelabels"
	"github.com/gpugraft/gpugraft/internal/paged"
)

// RemoveNodeLabels takes the labels that drivers have patched in off every Node. A driver that still runs puts its own back.
func RemoveNodeLabels(ctx context.Context, client kubernetes.Interface) (err error) {
	listErr := paged.Each(ctx, "Nodes", client.CoreV1().Nodes().List, func(node *corev1.Node) {
		err = errors.Join(err, nodelabels.Remove(ctx, client, node))
	})
	return errors.Join(listErr, err)
}
