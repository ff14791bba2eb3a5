package prepare

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/claims/internal/checkpoint"
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/claims/internal/resources"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/device"
)

// prepareLimits is Prepare for what the kubelet has allocated to a pod, if that still has the given digest.
func (p *Preparer) prepareLimits(ctx context.Context, pod device.Pod, digest string) (store.Claim, error) {
	entries, err := checkpoint.Read(p.opts.HostRoot)
	if entries = entries.Of(pod.UID); err != nil || entries.Digest() != digest {
		return store.Claim{}, errors.Join(err, errors.New("the kubelet no longer has that allocation"))
	}
	inventory, err := p.opts.GPUs.Inventory()
	if err != nil {
		return store.Claim{}, device.Transient(err)
	}
	planned := store.Claim{
		Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, Allocation: digest, BootID: p.opts.Store.BootID, PreparedAt: time.Now().UTC(), Pending: true, FromKubelet: true,
	}
	for _, entry := range entries {
		uses, err := resources.Uses(entry, inventory)
		if err != nil {
			return store.Claim{}, err
		}
		for _, use := range uses {
			// The kubelet gives an init container's devices to a later container too.
			if !slices.ContainsFunc(planned.Devices, func(d store.Device) bool { return d.Name == use.Name && d.ShareID == use.ShareID }) {
				planned.Devices = append(planned.Devices, store.NewDevice(entry.ResourceName, use, inventory))
			}
		}
	}
	record, _, err := p.prepare(ctx, planned, func(store.Device, device.GPU) bool { return false })
	return record, err
}

// kubeletHas reports whether a record's allocation stands. The kubelet drops an ended pod's only when it allocates to another.
func (p *Preparer) kubeletHas(ctx context.Context, record store.Claim) (bool, error) {
	entries, err := checkpoint.Read(p.opts.HostRoot)
	if err != nil || entries.Of(record.UID).Digest() != record.Allocation {
		return false, err
	}
	pod, err := p.opts.Entitlements.Pods.Fetch(ctx, device.Pod{Namespace: record.Namespace, Name: record.Name, UID: record.UID})
	if errors.Is(err, pods.ErrGone) {
		return false, nil
	}
	return pods.Live(pod), err
}
