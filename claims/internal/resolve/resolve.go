// Package resolve answers the NRI plugin: which devices and edits does this container get?
package resolve

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpugraft/gpugraft/claims/internal/entitle"
	"github.com/gpugraft/gpugraft/claims/internal/hardware"
	"github.com/gpugraft/gpugraft/claims/internal/node"
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/claims/internal/prepare"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Resolver is safe for concurrent use. Package claims documents its settings and methods.
type Resolver struct {
	Entitlements *entitle.Entitlements
	Store        *store.Store
	Node         *node.Watch
	GPUs         hardware.GPUs
	Preparer     *prepare.Preparer

	NodeName, HostRoot, ExtendedResourceName string
	BlockToolkit, DevicePlugin               bool
	ToolkitNamespaces                        []string
}

// Entitlement returns what a container's claims give it, from memory alone.
// It reports false where that is not known yet.
func (r *Resolver) Entitlement(container device.Container) (device.Entitlement, bool) {
	found, known := r.recall(container)
	entitlement := found.Of(container.Name)
	entitlement.Unmet = found.Refusals[container.Name] != "" || r.unallocatedLimit(container, nil) != "" || container.Allocated && len(entitlement.Devices) == 0
	return entitlement, known
}

// Resolve grants a device only where the pod's record and the claim's agree.
func (r *Resolver) Resolve(ctx context.Context, container device.Container) (device.Grant, error) {
	found, pod, err := r.entitlementOf(ctx, container)
	grant := device.Grant{Entitlement: found.Of(container.Name)}
	switch {
	case err != nil:
		return grant, fmt.Errorf("cannot tell whether it claims a GPU: %w", err)
	case found.ReportOnly:
		return grant, errors.New("its pod has finished")
	case found.Refusals[container.Name] != "":
		return grant, errors.New(found.Refusals[container.Name])
	}
	if err := r.checkLimits(container, pod); err != nil || len(grant.Devices) == 0 {
		return grant, err
	}

	uses, records, err := store.Join(grant.Devices, func(claimUID string) (store.Claim, error) {
		return r.Preparer.EnsurePrepared(ctx, found.Entitlement, claimUID)
	})
	if err != nil {
		return grant, err
	}
	if grant.Edits, err = r.GPUs.Grant(uses, container); err != nil {
		// If the error is a daemon's, that may be back for the next attempt.
		for _, record := range records {
			go func() { _ = r.Preparer.Restore(ctx, record) }()
		}
		return grant, err
	}
	for _, record := range records {
		if err := r.Preparer.EnsureRestored(ctx, record, container); err != nil {
			return grant, fmt.Errorf("the claim %s is not ready: %w", record.Name, err)
		}
	}
	if !slices.ContainsFunc(uses, func(use device.Use) bool { return !use.IsSlot() }) && r.BlocksToolkit(container) {
		grant.Edits.Env = append(grant.Edits.Env, device.NoToolkitDevices)
	}
	grant.Confirm = func() error { return r.Store.StillPrepared(records) }
	return grant, nil
}

// entitlementOf is identify, or for a container of the device plugin's, what the kubelet has allocated to it.
func (r *Resolver) entitlementOf(ctx context.Context, container device.Container) (entitle.Pod, *corev1.Pod, error) {
	if cached, _ := r.Entitlements.Cached(container.Pod.UID); !cached.NeedsCheckpoint(container) {
		if found, pod, err := r.identify(ctx, container); err != nil || !found.NeedsCheckpoint(container) {
			return found, pod, err
		}
	}
	found, err := r.Entitlements.EnsureAllocated(ctx, container.Pod, container.Static)
	return found, nil, cmp.Or(err, found.CheckAllocated(container.Name))
}

// recall returns the entitlement that governs a container, with no I/O. For one that
// needs none, that is an empty one.
func (r *Resolver) recall(container device.Container) (found entitle.Pod, known bool) {
	if found, ok := r.Entitlements.Cached(container.Pod.UID); ok {
		return found, true
	}
	if pod := r.Entitlements.Pods.Get(container.Pod); pod != nil {
		found.ServiceAccount = pod.Spec.ServiceAccountName
		return found, !pods.NamesClaim(pod, container.Name)
	}
	// A static pod is not in the API under its UID, and cannot have claims.
	return found, container.Static
}

// lookLimit is how long a container that may start regardless waits for its Pod.
const lookLimit = 200 * time.Millisecond

// identify is recall, with the help of the store and the API server. It also returns
// the Pod if it has fetched that: after an outage, the watch may lag behind the kubelet's.
func (r *Resolver) identify(ctx context.Context, container device.Container) (entitle.Pod, *corev1.Pod, error) {
	partial, known := r.recall(container)
	if known {
		return partial, nil, nil
	}
	if found, ok := r.Entitlements.Read(container.Pod.UID); ok {
		return found, nil, nil
	}
	// A claim of ours is prepared before its containers are made, so with no
	// record in the namespace the container may start. The sweep looks again later.
	if r.Entitlements.Pods.Get(container.Pod) == nil && !container.Guarded && !r.hasRecordsIn(container.Pod.Namespace) {
		ctx, cancel := context.WithTimeout(ctx, lookLimit)
		defer cancel()
		pod, _ := r.Entitlements.Pods.Fetch(ctx, container.Pod) // Only for a limit that nothing serves.
		return partial, pod, nil
	}
	pod, err := r.Entitlements.Pods.Fetch(ctx, container.Pod)
	if err != nil || !pods.NamesClaim(pod, container.Name) {
		return partial, pod, err
	}
	found, err := r.Entitlements.Ensure(ctx, pod)
	if err != nil {
		return partial, pod, err
	}
	return found, pod, nil
}

// hasRecordsIn passes over earlier boots' records. They grant nothing, and could
// keep out the very pods, such as kube-proxy, that make the API server reachable.
func (r *Resolver) hasRecordsIn(namespace string) bool {
	found, _ := r.Store.FindClaim(func(record *store.Claim) bool { return record.Namespace == namespace })
	return found != nil
}
