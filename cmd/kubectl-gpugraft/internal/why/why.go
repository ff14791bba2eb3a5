// Package why finds the reason for which a pod is pending, or is without its GPU.
package why

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/cmd/kubectl-gpugraft/internal/cluster"
	"github.com/gpugraft/gpugraft/internal/paged"
)

// Answer is one cause. Programs read its JSON, so that only gains fields.
type Answer struct {
	// Cause is one of the words in docs/kubectl.md.
	Cause string `json:"cause"`
	// Reason is one sentence, and Remedy says what to do. Both may quote other programs and users.
	Reason string `json:"reason"`
	Remedy string `json:"remedy,omitempty"`
}

func because(cause, remedy, reason string) *Answer {
	return &Answer{cause, strings.TrimRight(reason, ". ") + ".", remedy}
}

// inquiry is about one pod.
type inquiry struct {
	cluster.Cluster
	pod *corev1.Pod
	// events are the pod's, newest first.
	events []corev1.Event
}

// Ask takes a pod in the caller's namespace, or a workload whose pods could not be created.
func Ask(ctx context.Context, c cluster.Cluster, name string) (*Answer, error) {
	pod, err := c.Kube.CoreV1().Pods(c.Namespace).Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return uncreated(ctx, c, name)
	} else if err != nil {
		return nil, err
	}
	q := inquiry{Cluster: c, pod: pod}
	if q.events, err = eventsOf(ctx, c, "involvedObject.uid="+string(pod.UID)); err != nil {
		return nil, err
	}
	if answer, err := q.byDomain(ctx); answer != nil || err != nil {
		return answer, err
	}
	switch {
	case len(pod.Spec.ResourceClaims) == 0 && len(cluster.LimitsOf(pod)) == 0:
		return because("no-request", "Give a container the limit nvidia.com/gpu, or a claim. NVIDIA_VISIBLE_DEVICES and a runtime class grant nothing.", "It asks for no GPU"), nil
	case pod.Spec.NodeName != "":
		return q.onNode(), nil
	case len(pod.Spec.SchedulingGates) > 0:
		return because("gated", "Ask the controller that set the gate. If that is Kueue, the pod's Workload says what it waits for.",
			"The scheduling gate "+pod.Spec.SchedulingGates[0].Name+" holds it back"), nil
	}
	return q.unscheduled(ctx)
}

func eventsOf(ctx context.Context, c cluster.Cluster, fields string) (events []corev1.Event, err error) {
	err = paged.Each(ctx, "Events", paged.Selecting(c.Kube.CoreV1().Events(c.Namespace).List, "", fields), func(e *corev1.Event) { events = append(events, *e) })
	slices.Reverse(events) // Their names end in their times, and the times themselves are in whole seconds.
	slices.SortStableFunc(events, func(a, b corev1.Event) int { return lastSeen(b).Compare(lastSeen(a)) })
	return events, err
}

func lastSeen(e corev1.Event) time.Time {
	switch {
	case e.Series != nil:
		return e.Series.LastObservedTime.Time
	case e.LastTimestamp.IsZero():
		return e.EventTime.Time
	}
	return e.LastTimestamp.Time
}

// latest returns the newest event with one of some reasons, or the zero value.
func (q inquiry) latest(reasons ...string) corev1.Event {
	if i := slices.IndexFunc(q.events, func(e corev1.Event) bool { return slices.Contains(reasons, e.Reason) }); i >= 0 {
		return q.events[i]
	}
	return corev1.Event{}
}

// overQuota returns nil unless a message of the API server's is about a quota.
func overQuota(message string) *Answer {
	if _, quota, found := strings.Cut(message, "exceeded quota: "); found {
		return because("quota", "End other pods or claims in the namespace, or have the quota raised.", "It would exceed the quota "+quota)
	}
	return nil
}

// uncreated covers a quota on limits, which refuses the pod itself.
func uncreated(ctx context.Context, c cluster.Cluster, name string) (*Answer, error) {
	events, err := eventsOf(ctx, c, "reason=FailedCreate")
	if err != nil {
		return nil, err
	}
	for _, e := range events {
		owner := e.InvolvedObject
		if end := strings.LastIndex(owner.Name, "-"); owner.Name == name || owner.Kind == "ReplicaSet" && end > 0 && owner.Name[:end] == name {
			if answer := overQuota(e.Message); answer != nil {
				return answer, nil
			}
			return because("not-created", "Correct the workload's template.", "Its pod could not be created: "+e.Message), nil
		}
	}
	return nil, fmt.Errorf("the namespace %s has no pod named %q, and no workload of that name has failed to create one", c.Namespace, name)
}

// some joins a few of the names.
func some(names []string) string {
	const shown = 5
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	if len(names) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
	}
	return strings.Join(names, ", ")
}
