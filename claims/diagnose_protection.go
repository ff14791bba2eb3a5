package claims

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/gpugraft/gpugraft/internal/doctor"
	"github.com/gpugraft/gpugraft/internal/paged"
)

// mostNames is how many nodes or namespaces a result names in one list.
const mostNames = 20

func listOf(noun string, names []string) string {
	slices.Sort(names)
	text := strings.Join(names[:min(len(names), mostNames)], ", ")
	if len(names) > mostNames {
		text += fmt.Sprintf(" and %d more", len(names)-mostNames)
	}
	return fmt.Sprintf("%s (%s)", doctor.Count(len(names), noun), text)
}

// checkStandbys names the nodes on which a container would lose its GPU with the driver.
func (d *Diagnosis) checkStandbys(ctx context.Context) doctor.Outcome {
	const nameLabel = "app.kubernetes.io/name"
	list := func(ctx context.Context, options metav1.ListOptions) (*corev1.PodList, error) {
		options.LabelSelector = nameLabel + " in (gpugraft, gpugraft-standby)"
		return d.server.Load().CoreV1().Pods("").List(ctx, options)
	}
	hasStandby := map[string]bool{}
	if err := paged.Each(ctx, "Pods", list, func(pod *corev1.Pod) {
		if owner := metav1.GetControllerOf(pod); owner == nil || owner.Kind != "DaemonSet" || pod.Spec.NodeName == "" {
			return
		}
		ready := slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
		})
		hasStandby[pod.Spec.NodeName] = hasStandby[pod.Spec.NodeName] || ready && pod.Labels[nameLabel] == "gpugraft-standby"
	}); err != nil {
		return doctor.Skip(fmt.Sprint("cannot ", err))
	}
	lacking := slices.DeleteFunc(slices.Collect(maps.Keys(hasStandby)), func(node string) bool { return hasStandby[node] })
	switch {
	case len(hasStandby) == 0:
		return doctor.Skip("gpugraft runs on no node")
	case len(lacking) > 0:
		return doctor.Warned("no standby is ready on "+listOf("node", lacking)+", so a container that restarts there while the driver is away gets no GPU",
			"Set the chart's standby.enabled, or read the log of that node's gpugraft-standby pod.")
	}
	return doctor.Passed("gpugraft runs on " + doctor.Count(len(hasStandby), "node") + ", each with a ready standby")
}

// checkGuard says which namespaces the chart's policies guard. A namespace is under the first binding that selects it.
func (d *Diagnosis) checkGuard(ctx context.Context) doctor.Outcome {
	server := d.server.Load()
	left := map[string]labels.Set{}
	if err := paged.Each(ctx, "Namespaces", server.CoreV1().Namespaces().List, func(n *corev1.Namespace) { left[n.Name] = n.Labels }); err != nil {
		return doctor.Skip(fmt.Sprint("cannot ", err))
	}
	var details []string
	for _, scope := range []struct{ binding, guards string }{
		{"gpugraft-guard", "every claim and GPU limit is guarded in "},
		{"gpugraft-guard-limits", "gpugraft's claims and limits are guarded in "},
	} {
		binding, err := server.AdmissionregistrationV1().MutatingAdmissionPolicyBindings().Get(ctx, scope.binding, metav1.GetOptions{})
		if apierrors.IsNotFound(err) || err == nil && binding.Spec.MatchResources == nil {
			continue
		}
		var selector labels.Selector
		if err == nil {
			selector, err = metav1.LabelSelectorAsSelector(binding.Spec.MatchResources.NamespaceSelector)
		}
		if err != nil {
			return doctor.Skip(fmt.Sprint("cannot read the guard's policy: ", err))
		}
		var guarded []string
		for name, has := range left {
			if selector.Matches(has) {
				guarded = append(guarded, name)
				delete(left, name)
			}
		}
		if len(guarded) > 0 {
			details = append(details, scope.guards+listOf("namespace", guarded))
		}
	}
	if len(details) == 0 {
		return doctor.Skip("no namespace is guarded, so a container starts without its GPU while both the driver and the standby are away")
	}
	if len(left) > 0 {
		details = append(details, "nothing is guarded in "+listOf("namespace", slices.Collect(maps.Keys(left))))
	}
	return doctor.Passed(strings.Join(details, "; "))
}
