package main

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/gpugraft/gpugraft/hack/internal/hollow"
	"github.com/gpugraft/gpugraft/hack/lab"
)

// workload is a pod as the scheduler leaves it, with a claim for each of its devices.
type workload struct {
	pod    *corev1.Pod
	claims []*resourceapi.ResourceClaim
}

// wish describes a workload.
type wish struct {
	node    string
	devices []string
	// shared makes each device a share, and podless leaves the pod out.
	shared, podless bool
}

func (b *bench) schedule(ctx context.Context, w wish) (made workload, err error) {
	name := string(uuid.NewUUID())
	made.pod = &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: hollow.Namespace, Name: name, UID: types.UID(name)},
		Spec:       corev1.PodSpec{NodeName: w.node, Containers: []corev1.Container{{Name: "main", Image: lab.WorkloadImage}}},
	}
	claims, spec := b.ResourceV1().ResourceClaims(hollow.Namespace), &made.pod.Spec
	for range w.devices {
		claim, err := claims.Create(ctx, &resourceapi.ResourceClaim{
			ObjectMeta: metav1.ObjectMeta{Name: string(uuid.NewUUID())},
			Spec: resourceapi.ResourceClaimSpec{Devices: resourceapi.DeviceClaim{Requests: []resourceapi.DeviceRequest{
				{Name: "gpu", Exactly: &resourceapi.ExactDeviceRequest{DeviceClassName: hollow.Driver}},
			}}},
		}, metav1.CreateOptions{})
		if err != nil {
			return workload{}, err
		}
		made.claims = append(made.claims, claim)
		spec.ResourceClaims = append(spec.ResourceClaims, corev1.PodResourceClaim{Name: claim.Name, ResourceClaimName: &claim.Name})
		spec.Containers[0].Resources.Claims = append(spec.Containers[0].Resources.Claims, corev1.ResourceClaim{Name: claim.Name})
	}
	if !w.podless {
		if made.pod, err = b.CoreV1().Pods(hollow.Namespace).Create(ctx, made.pod, metav1.CreateOptions{}); err != nil {
			return workload{}, err
		}
	}
	for i, claim := range made.claims {
		result := resourceapi.DeviceRequestAllocationResult{Request: "gpu", Driver: hollow.Driver, Pool: w.node, Device: w.devices[i]}
		if w.shared {
			result.ShareID, result.ConsumedCapacity = new(uuid.NewUUID()), map[resourceapi.QualifiedName]resource.Quantity{"shares": resource.MustParse("1")}
		}
		claim.Status.ReservedFor = []resourceapi.ResourceClaimConsumerReference{{Resource: "pods", Name: name, UID: made.pod.UID}}
		claim.Status.Allocation = &resourceapi.AllocationResult{
			Devices: resourceapi.DeviceAllocationResult{Results: []resourceapi.DeviceRequestAllocationResult{result}},
			NodeSelector: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchFields: []corev1.NodeSelectorRequirement{
				{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{w.node}},
			}}}},
		}
		if made.claims[i], err = claims.UpdateStatus(ctx, claim, metav1.UpdateOptions{}); err != nil {
			return workload{}, err
		}
	}
	return made, nil
}

// allocate makes a claim for each device, with no pod.
func (b *bench) allocate(ctx context.Context, c *contender, devices ...string) ([]*resourceapi.ResourceClaim, error) {
	made, err := b.schedule(ctx, wish{node: c.Name, devices: devices, podless: true})
	return made.claims, err
}

// prepareAll makes a call for each claim, all at once.
func (c *contender) prepareAll(ctx context.Context, claims []*resourceapi.ResourceClaim) error {
	var calls errgroup.Group
	for _, claim := range claims {
		calls.Go(func() error { _, err := c.Prepare(ctx, claim); return err })
	}
	return calls.Wait()
}

func (c *contender) unprepareEach(ctx context.Context, claims []*resourceapi.ResourceClaim) (err error) {
	for _, claim := range claims {
		err = errors.Join(err, c.Unprepare(ctx, claim))
	}
	return err
}
