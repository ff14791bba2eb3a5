package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/containerd/nri/pkg/api"
	batchv1 "k8s.io/api/batch/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/gpugraft/gpugraft/hack/internal/hollow"
	"github.com/gpugraft/gpugraft/internal/deadline"
)

const (
	shortJob       = "churn"
	shortLifetime  = 8 * time.Second
	leaseInterval  = 15 * time.Second
	sandboxTime    = time.Second
	createAttempts = 10
)

// beat renews the nodes' leases, or the cluster would take them for dead.
func (f *fleet) beat(ctx context.Context) {
	leases := f.CoordinationV1().Leases(corev1.NamespaceNodeLease)
	for ; ctx.Err() == nil; deadline.Sleep(ctx, leaseInterval) {
		for name := range f.nodes {
			lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: coordinationv1.LeaseSpec{RenewTime: new(metav1.NowMicro())}}
			if _, err := leases.Patch(ctx, name, types.MergePatchType, fmt.Appendf(nil, `{"spec":{"renewTime":%q}}`, lease.Spec.RenewTime.Format(metav1.RFC3339Micro)), metav1.PatchOptions{}); err != nil {
				_, _ = leases.Create(ctx, lease, metav1.CreateOptions{})
			}
		}
	}
}

// playKubelets runs each workload's pod that is bound to a hollow node, until ctx ends.
func (f *fleet) playKubelets(ctx context.Context, fail context.CancelCauseFunc) error {
	informer := coreinformers.NewFilteredPodInformer(f, hollow.Namespace, 0, nil, func(o *metav1.ListOptions) { o.FieldSelector = "spec.nodeName!=" })
	_, err := cache.NewTypedSharedIndexInformer[*corev1.Pod](informer).AddTypedEventHandler(cache.TypedResourceEventHandlerFuncs[*corev1.Pod]{
		AddFunc: func(pod *corev1.Pod) {
			go func() {
				if err := f.runPod(ctx, f.nodes[pod.Spec.NodeName], pod); err != nil {
					fail(fmt.Errorf("the pod %s on %s: %w", pod.Name, pod.Spec.NodeName, err))
				}
			}()
		},
	})
	go informer.RunWithContext(ctx)
	return err
}

func (f *fleet) runPod(ctx context.Context, node *hollow.Node, pod *corev1.Pod) error {
	if node == nil || len(pod.Status.ResourceClaimStatuses) != 1 {
		return errors.New("it is not on a hollow node, or has no claim")
	}
	claim, err := f.ResourceV1().ResourceClaims(pod.Namespace).Get(ctx, *pod.Status.ResourceClaimStatuses[0].ResourceClaimName, metav1.GetOptions{})
	plugin, domain := node.Plugin, pod.Labels[domainLabel]
	if domain != "" {
		plugin = node.Channels
	}
	if err == nil {
		_, err = plugin.Prepare(ctx, claim)
	}
	if err != nil {
		return err
	}
	id, adjustment, err := f.create(ctx, node, pod)
	if err == nil && domain != "" {
		err = f.checkChannel(domain, adjustment)
	}
	if err == nil {
		err = errors.Join(node.CheckGPUs(adjustment, claim.Status.Allocation.Devices.Results[0].Device), node.Runtime.Start(id), f.report(ctx, pod, corev1.PodRunning, &f.running))
	}
	if err != nil || pod.Labels[batchv1.JobNameLabel] != shortJob || !deadline.Sleep(ctx, shortLifetime) {
		return err
	}
	return errors.Join(node.Runtime.Exit(id, 0), node.Unprepare(ctx, claim), f.report(ctx, pod, corev1.PodSucceeded, &f.finished))
}

// create waits as for a sandbox, and tries again after a refusal as the kubelet does.
func (f *fleet) create(ctx context.Context, node *hollow.Node, pod *corev1.Pod) (id string, adjustment *api.ContainerAdjustment, err error) {
	for range createAttempts {
		if !deadline.Sleep(ctx, sandboxTime) {
			return "", nil, ctx.Err()
		}
		if id, adjustment, err = node.Runtime.Create(hollow.Describe(pod)); err == nil {
			break
		}
		f.mu.Lock()
		f.refused++
		f.mu.Unlock()
	}
	return id, adjustment, err
}

func (f *fleet) report(ctx context.Context, pod *corev1.Pod, phase corev1.PodPhase, count *int) error {
	_, err := f.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.MergePatchType, fmt.Appendf(nil, `{"status":{"phase":%q}}`, phase), metav1.PatchOptions{}, "status")
	f.mu.Lock()
	defer f.mu.Unlock()
	*count++
	return err
}
