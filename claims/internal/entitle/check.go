package entitle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/claims/internal/pools"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/device"
)

// checkPod reads a pod's claims from the API server, and returns its entitlement.
//
// A finished pod has lost its reservations. Its entitlement is made from whatever is
// left of its claims, and only serves to report containers that were missed.
func (e *Entitlements) checkPod(ctx context.Context, pod *corev1.Pod) (store.Entitlement, error) {
	uses, err := pods.Uses(pod)
	if err != nil {
		return store.Entitlement{}, err
	}
	entitled := store.Entitlement{
		Pod: pods.Identify(pod), ServiceAccount: pod.Spec.ServiceAccountName,
		Claims: map[string]store.EntitledClaim{}, Containers: map[string][]device.Assignment{}, Refusals: map[string]string{},
	}
	claims := map[string]*resourceapi.ResourceClaim{}
	for _, use := range uses {
		claim, ok := claims[use.Claim]
		if !ok {
			claim, err = e.opts.Claims.Get(ctx, pod.Namespace, use.Claim)
			if apierrors.IsNotFound(err) && pods.Finished(pod) {
				continue
			} else if err != nil {
				return store.Entitlement{}, err
			}
			claims[use.Claim] = claim
		}
		allocated := allocation.Of(claim, e.opts.Claims.Driver)
		if !pods.Finished(pod) {
			if err := mayUse(pod, use, claim); err != nil {
				return store.Entitlement{}, err
			}
		}
		e.assign(&entitled, use, claim, allocated)
		if len(allocated.WithSlots()) > 0 {
			checkRequest(&entitled, use, claim)
		}
	}
	return entitled, nil
}

// checkRequest notes a request that the claim does not have. Neither the API server nor the kubelet minds that.
func checkRequest(entitled *store.Entitlement, use pods.Use, claim *resourceapi.ResourceClaim) {
	var requests []string
	for _, result := range claim.Status.Allocation.Devices.Results {
		if use.Takes(result.Request) {
			return
		}
		requests = append(requests, resourceclaim.BaseRequestRef(result.Request))
	}
	entitled.Refusals[use.Container] = fmt.Sprintf("it asks for the request %q of the claim %s, which has only %q; correct its resources.claims", use.Request, claim.Name, slices.Compact(requests))
}

// mayUse repeats the kubelet's checks. PodGroups count, since only a cluster
// that has them switched on reserves a claim for one.
func mayUse(pod *corev1.Pod, use pods.Use, claim *resourceapi.ResourceClaim) error {
	const podGroups = true
	var problem error
	switch {
	case claim.Status.Allocation == nil:
		problem = errors.New("is not allocated")
	case !resourceclaim.IsReservedForPod(pod, claim, podGroups):
		problem = errors.New("is not reserved for this pod")
	case use.MustOwn:
		return resourceclaim.IsForPod(pod, claim, podGroups)
	default:
		return nil
	}
	return fmt.Errorf("the claim %s/%s %w", claim.Namespace, claim.Name, problem)
}

// assign adds what one use takes from a claim to the entitlement.
func (e *Entitlements) assign(entitled *store.Entitlement, use pods.Use, claim *resourceapi.ResourceClaim, allocated allocation.Allocation) {
	for _, result := range allocated.WithSlots() {
		assignment := device.Assignment{
			Claim: claim.Name, ClaimUID: string(claim.UID),
			Request: result.Request, Device: result.Device, AdminAccess: allocation.IsAdmin(result), ShareID: allocation.ShareID(result), Share: e.ShareOf(result),
		}
		if use.Takes(result.Request) && !slices.Contains(entitled.Containers[use.Container], assignment) {
			entitled.Containers[use.Container] = append(entitled.Containers[use.Container], assignment)
			entitled.Claims[assignment.ClaimUID] = store.EntitledClaim{Name: claim.Name, Allocation: allocated.Digest()}
		}
	}
}

// ShareOf returns what a result was promised. The first release's allocations
// do not say of how many shares theirs are, so the setting has to do for those.
func (e *Entitlements) ShareOf(result resourceapi.DeviceRequestAllocationResult) device.Share {
	if result.ShareID == nil {
		return device.Share{}
	}
	memory, count, total := result.ConsumedCapacity[pools.Memory], result.ConsumedCapacity[pools.Shares], result.ConsumedCapacity[pools.TotalShares]
	share := device.Share{MemoryBytes: memory.Value(), Count: int(count.Value())}
	if share.Count > 0 {
		share.Total = max(share.Count, cmp.Or(int(total.Value()), e.opts.Shares))
	}
	return share
}
