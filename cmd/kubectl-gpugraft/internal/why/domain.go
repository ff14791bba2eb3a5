package why

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/internal/domain"
	"github.com/gpugraft/gpugraft/internal/eventreason"
)

// byDomain returns nil unless a ComputeDomain of a pod that has not finished is in trouble.
func (q inquiry) byDomain(ctx context.Context) (*Answer, error) {
	const cause, describe = "compute-domain", "kubectl describe computedomain says more. An operator can run: kubectl gpugraft doctor NODE"
	var templates []string
	for _, entry := range q.pod.Spec.ResourceClaims {
		if entry.ResourceClaimTemplateName != nil {
			templates = append(templates, *entry.ResourceClaimTemplateName)
		}
	}
	if phase := q.pod.Status.Phase; len(templates) == 0 || phase == corev1.PodSucceeded || phase == corev1.PodFailed {
		return nil, nil
	}
	domains, err := domain.List(ctx, q.Kube, q.Namespace)
	if err != nil && !apierrors.IsForbidden(err) {
		return nil, err
	}
	// The Event speaks for a domain that the caller may not read, or whose definition has no conditions.
	warned := err != nil && q.pod.Status.Phase == corev1.PodPending
	for _, d := range domains {
		names, _ := d.Templates()
		i := slices.IndexFunc(names, func(name string) bool { return slices.Contains(templates, name) })
		if i < 0 {
			continue
		}
		if trouble := d.Trouble(); trouble != "" {
			return because(cause, describe, "Its ComputeDomain "+d.Name+" is not ready: "+trouble), nil
		}
		if _, err := q.DRA.ResourceClaimTemplates(q.Namespace).Get(ctx, names[i], metav1.GetOptions{}); apierrors.IsNotFound(err) && q.pod.Spec.NodeName == "" {
			return because(cause, "Have an operator check that the chart has computeDomains.enabled, and that gpugraft-controller runs.",
				"No controller has made the template "+names[i]+" of its ComputeDomain "+d.Name), nil
		}
		warned = warned || d.Status.Status == domain.NotReady && len(d.Status.Conditions) == 0
	}
	if e := q.latest(eventreason.ComputeDomainNotReady); warned && e.Reason != "" {
		return because(cause, describe, e.Message), nil
	}
	if e := q.latest(eventreason.IMEXRestarted, "Started"); e.Reason == eventreason.IMEXRestarted {
		return because(cause, "Restart every pod of the job.", e.Message), nil
	}
	return nil, nil
}
