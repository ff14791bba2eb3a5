// Package recorded answers the standby from the node's store alone: which devices and edits does this container get?
// It writes no record, and links nothing of Kubernetes.
package recorded

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/gpugraft/gpugraft/claims/internal/checkpoint"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	// readLimit is how long a disk that hangs can hold up a container, and maxReads how many containers it can.
	readLimit = 450 * time.Millisecond
	maxReads  = 4
)

// Options configure a Resolver.
type Options struct {
	// DriverName, BootID and StateDir are as in package claims.
	DriverName, BootID, StateDir string
	// KubeletDir and HostRoot are where this process sees that folder and the node's root.
	KubeletDir, HostRoot string
	// Grant returns the edits for prepared uses, if their devices are still there.
	Grant func(uses []device.Use, container device.Container) (device.Edits, error)
}

// Resolver is safe for concurrent use.
type Resolver struct {
	opts  Options
	store *store.Store
	reads *semaphore.Weighted
}

// New does no I/O.
func New(opts Options) *Resolver {
	return &Resolver{opts, store.New(opts.StateDir, opts.BootID), semaphore.NewWeighted(maxReads)}
}

// Entitlement always reports true. Where the disk does not answer, only a guarded container is taken to have a claim.
func (r *Resolver) Entitlement(container device.Container) (device.Entitlement, bool) {
	if !r.reads.TryAcquire(1) {
		return device.Entitlement{Unmet: container.Guarded}, true
	}
	entitlement, err := deadline.Run(context.Background(), readLimit, func(context.Context) (device.Entitlement, error) {
		defer r.reads.Release(1)
		pod, err := r.podOf(container)
		found := pod.Of(container.Name)
		found.Unmet = err != nil
		return found, nil
	})
	if err != nil {
		entitlement.Unmet = container.Guarded
	}
	return entitlement, true
}

// Resolve grants a device only where the pod's record and the claim's agree.
func (r *Resolver) Resolve(_ context.Context, container device.Container) (device.Grant, error) {
	pod, err := r.podOf(container)
	grant := device.Grant{Entitlement: pod.Of(container.Name)}
	if err != nil || len(grant.Devices) == 0 {
		return grant, err
	}
	uses, records, err := store.Join(grant.Devices, func(claimUID string) (store.Claim, error) {
		if record, ok := r.store.Prepared(claimUID); ok && record.Allocation == pod.Claims[claimUID].Allocation {
			return record, nil
		}
		return store.Claim{}, errors.New("the store has no such record of it")
	})
	if err == nil {
		grant.Edits, err = r.opts.Grant(uses, container)
	}
	if err != nil {
		return grant, awaitsDriver(err)
	}
	grant.Confirm = func() error { return r.store.StillPrepared(records) }
	return grant, nil
}

// podOf returns the record of a container's pod, which is empty for one with no claim, or the reason to refuse the container.
func (r *Resolver) podOf(container device.Container) (store.Entitlement, error) {
	pod, err := r.store.Pods.Get(container.Pod.UID)
	switch {
	case err == nil && pod.Refusals[container.Name] != "":
		return pod, errors.New(pod.Refusals[container.Name])
	case err == nil && pod.NeedsCheckpoint(container):
		if err = r.checkAllocation(pod, container); err == nil {
			return pod, nil
		}
	case err == nil:
		return pod, nil
	case !container.Guarded && !kubeletHasClaim(r.opts.KubeletDir, r.opts.DriverName, container.Pod.UID):
		return store.Entitlement{}, nil
	case errors.Is(err, fs.ErrNotExist):
		err = errors.New("the driver has not checked its pod's claims")
	}
	return store.Entitlement{}, awaitsDriver(err)
}

// checkAllocation returns nil if a pod's record has what the kubelet has allocated at this moment.
func (r *Resolver) checkAllocation(pod store.Entitlement, container device.Container) error {
	entries, err := checkpoint.Read(r.opts.HostRoot)
	if err == nil && entries.Of(pod.Pod.UID).Digest() != pod.Claims[pod.Pod.UID].Allocation {
		err = errors.New("the driver has not seen the kubelet's allocation")
	}
	return cmp.Or(err, pod.CheckAllocated(container.Name))
}

func awaitsDriver(cause error) error {
	return fmt.Errorf("it has to wait for the driver, since the standby cannot serve it: %w", cause)
}
