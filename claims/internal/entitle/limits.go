package entitle

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/gpugraft/gpugraft/claims/internal/checkpoint"
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/claims/internal/resources"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/device"
)

// EnsureAllocated returns a pod's entitlement, with what the kubelet has allocated to its limits at this moment.
// That counts as one claim, which has the pod's name and UID and a request for each resource.
func (e *Entitlements) EnsureAllocated(ctx context.Context, id device.Pod, static bool) (Pod, error) {
	entries, err := checkpoint.Read(e.opts.HostRoot)
	if err != nil {
		return Pod{}, err
	}
	allocated := entries.Of(id.UID)
	if len(allocated) == 0 {
		return Pod{}, errors.New("the kubelet has allocated none of gpugraft's devices to its pod")
	}
	found, known := e.Read(id.UID)
	if found.Claims[id.UID].Allocation == allocated.Digest() {
		return found, nil
	}
	if found.Pod = id; !known && !static { // A static pod has neither claims nor an account.
		pod, err := e.Pods.Fetch(ctx, id)
		if err != nil {
			return Pod{}, err
		}
		if found.Entitlement, err = e.checkPod(ctx, pod); err != nil {
			return Pod{}, err
		}
		found.ReportOnly = pods.Finished(pod)
	}
	if found.Entitlement, err = e.withAllocation(found.Entitlement, allocated); err != nil {
		return Pod{}, err
	}
	e.mu.Lock()
	e.byUID[id.UID] = found
	e.mu.Unlock()
	e.Changes.Notify()
	e.keep(found)
	return found, nil
}

// withAllocation returns a copy in which the given allocation takes the place of any earlier one.
func (e *Entitlements) withAllocation(was store.Entitlement, allocated checkpoint.Entries) (store.Entitlement, error) {
	inventory, err := e.opts.Inventory()
	if err != nil {
		return was, err
	}
	id, next := was.Pod, was
	next.Claims, next.Containers = map[string]store.EntitledClaim{}, map[string][]device.Assignment{}
	maps.Copy(next.Claims, was.Claims)
	next.Claims[id.UID] = store.EntitledClaim{Name: id.Name, Allocation: allocated.Digest(), FromKubelet: true}
	for name, assignments := range was.Containers {
		next.Containers[name] = slices.DeleteFunc(slices.Clone(assignments), was.IsFromKubelet)
	}
	for _, entry := range allocated {
		uses, err := resources.Uses(entry, inventory)
		if err != nil {
			return was, err
		}
		for _, use := range uses {
			next.Containers[entry.ContainerName] = append(next.Containers[entry.ContainerName], device.Assignment{
				Claim: id.Name, ClaimUID: id.UID, Request: entry.ResourceName, Device: use.Name, ShareID: use.ShareID, Share: use.Share,
			})
		}
	}
	return next, nil
}
