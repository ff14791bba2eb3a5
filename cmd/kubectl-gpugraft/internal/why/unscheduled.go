package why

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"github.com/gpugraft/gpugraft/cmd/kubectl-gpugraft/internal/cluster"
)

const freeSome = "Wait for one of those to end, or add a node. kubectl gpugraft gpus shows what is free."

func (q inquiry) unscheduled(ctx context.Context) (*Answer, error) {
	claims, answer, err := q.pendingClaims(ctx)
	if answer = cmp.Or(answer, overQuota(q.verdict())); answer != nil || err != nil {
		return answer, err
	}
	classes, err := q.Classes(ctx)
	if err != nil {
		return nil, err
	}
	nodes, err := q.readNodes(ctx)
	if err != nil {
		return nil, err
	}
	limits := cluster.LimitsOf(q.pod)
	slices.SortFunc(limits, func(a, b cluster.Limit) int { return cmp.Compare(a.Resource, b.Resource) })
	for _, limit := range limits {
		i := slices.IndexFunc(classes, func(class *resourceapi.DeviceClass) bool {
			return class.Spec.ExtendedResourceName != nil && *class.Spec.ExtendedResourceName == string(limit.Resource)
		})
		if i >= 0 && len(nodes.offering(limit.Resource)) == 0 {
			claims = append(claims, claimFor(limit, classes[i]))
		} else if answer, err := q.byCount(ctx, nodes, limit); answer != nil || err != nil {
			return answer, err
		}
	}
	if len(claims) > 0 {
		answer, err = q.byAllocation(ctx, nodes, classes, claims)
	}
	return cmp.Or(answer, q.byScheduler()), err
}

// verdict returns the scheduler's own message.
func (q inquiry) verdict() string {
	for _, condition := range q.pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled && condition.Message != "" {
			return condition.Message
		}
	}
	return ""
}

func (q inquiry) byScheduler() *Answer {
	verdict, _, _ := strings.Cut(q.verdict(), " preemption: ")
	switch {
	case verdict == "":
		return because("scheduler", "If that lasts, check that this scheduler runs.", "The scheduler "+q.pod.Spec.SchedulerName+" has not tried it yet")
	case strings.Contains(verdict, "untolerated taint"):
		return because("node-taint", tolerate, "The scheduler says: "+verdict)
	}
	return because("scheduler", "Change the pod's other needs, or wait for room.", "The scheduler says: "+verdict)
}

// pendingClaims returns those that have no allocation yet, or the reason why one is missing.
func (q inquiry) pendingClaims(ctx context.Context) (claims []*resourceapi.ResourceClaim, _ *Answer, _ error) {
	for _, entry := range q.pod.Spec.ResourceClaims {
		name, _, err := resourceclaim.Name(q.pod, &entry)
		switch {
		case errors.Is(err, resourceclaim.ErrClaimNotFound):
			answer, err := q.uncreatedClaim(ctx, *entry.ResourceClaimTemplateName)
			return nil, answer, err
		case err != nil:
			return nil, nil, err
		case name == nil:
			continue
		}
		switch claim, err := q.DRA.ResourceClaims(q.Namespace).Get(ctx, *name, metav1.GetOptions{}); {
		case apierrors.IsNotFound(err):
			return nil, because("no-claim", "Create it, or correct the name.", "Its namespace has no ResourceClaim named "+*name), nil
		case err != nil:
			return nil, nil, err
		case claim.Status.Allocation == nil:
			claims = append(claims, claim)
		}
	}
	return claims, nil, nil
}

func (q inquiry) uncreatedClaim(ctx context.Context, template string) (*Answer, error) {
	if _, err := q.DRA.ResourceClaimTemplates(q.Namespace).Get(ctx, template, metav1.GetOptions{}); apierrors.IsNotFound(err) {
		return because("no-claim", "Create it, or correct the name.", "Its namespace has no ResourceClaimTemplate named "+template), nil
	} else if err != nil {
		return nil, err
	}
	message := q.latest("FailedResourceClaimCreation").Message
	return cmp.Or(overQuota(message), because("no-claim", "If that lasts, check the template and the controller manager.",
		"No claim has been made from the template "+template+": "+cmp.Or(message, "the controller has not tried yet"))), nil
}

// claimFor returns what the scheduler would make of a limit.
func claimFor(limit cluster.Limit, class *resourceapi.DeviceClass) *resourceapi.ResourceClaim {
	exact := &resourceapi.ExactDeviceRequest{DeviceClassName: class.Name, AllocationMode: resourceapi.DeviceAllocationModeExactCount, Count: limit.Count}
	return &resourceapi.ResourceClaim{Spec: resourceapi.ResourceClaimSpec{Devices: resourceapi.DeviceClaim{Requests: []resourceapi.DeviceRequest{{Name: string(limit.Resource), Exactly: exact}}}}}
}

// byCount is for a limit that a device plugin would serve. It returns nil if some node has room.
func (q inquiry) byCount(ctx context.Context, nodes nodes, limit cluster.Limit) (*Answer, error) {
	name := string(limit.Resource)
	if nodes == nil {
		return q.noneFree(name), nil
	}
	offering := nodes.offering(limit.Resource)
	if len(offering) == 0 {
		return because("not-offered", "Correct the resource's name, or see kubectl gpugraft gpus. Under DRA, limits need Kubernetes 1.36.", "No node or DeviceClass offers "+name), nil
	}
	open, answer := nodes.admitting(offering)
	if answer != nil {
		return answer, nil
	}
	limits, all, err := q.Limits(ctx)
	if err != nil {
		return nil, err
	}
	var (
		most    int64
		holders []string
	)
	for _, node := range open {
		left := nodes[node].count(limit.Resource)
		most = max(most, left)
		for _, held := range limits[node] {
			if held.Resource == limit.Resource {
				left, holders = left-held.Count, append(holders, held.Namespace+"/"+held.Pod)
			}
		}
		if all && left >= limit.Count {
			return nil, nil
		}
	}
	switch {
	case most < limit.Count:
		return tooMany(name, limit.Count, most), nil
	case !all:
		return q.noneFree(name), nil
	}
	return because("taken", freeSome, fmt.Sprintf("No node has %d of %s free: they are held by %s", limit.Count, name, some(holders))), nil
}

// noneFree is for a caller who cannot count, and has only the scheduler's word.
func (q inquiry) noneFree(resource string) *Answer {
	if strings.Contains(q.verdict(), "Insufficient "+resource) {
		return because("taken", "Wait for other pods to end. If that does not help, ask an operator whether any node has that many.", "No node has enough of "+resource+" free")
	}
	return nil
}

func tooMany(request string, count, most int64) *Answer {
	return because("too-many", "Ask for fewer, or split the work over several pods.", fmt.Sprintf("It asks for %d devices under %s, and no node that it can run on has more than %d", count, request, most))
}
