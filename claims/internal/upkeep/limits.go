package upkeep

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpugraft/gpugraft/claims/internal/checkpoint"
	"github.com/gpugraft/gpugraft/claims/internal/otherdrivers"
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
)

// PrepareLimits prepares each pod's devices as soon as the kubelet has allocated them, so that its containers need not wait.
// One that comes first does the work itself, and is told of any failure. folder fires when the kubelet's checkpoint may have changed.
func (k *Keeper) PrepareLimits(ctx context.Context, hostRoot string, folder notify.Source) {
	notify.Loop(ctx, notify.Burst/5, func() time.Duration {
		var (
			preparing sync.WaitGroup
			failed    atomic.Bool
		)
		entries, _ := checkpoint.Read(hostRoot)
		for _, pod := range k.State.Entitlements.Pods.All() {
			allocated := entries.Of(string(pod.UID))
			// The kubelet writes the file after each container, so a pod may be there in part.
			if len(allocated) == 0 || len(allocated) < pods.CountLimits(pod, otherdrivers.IsGPUResource) || pods.Finished(pod) || pod.DeletionTimestamp != nil {
				continue
			}
			if record, ok := k.Store.Prepared(string(pod.UID)); ok && record.Allocation == allocated.Digest() {
				if found, _ := k.State.Entitlements.Cached(record.UID); found.Claims[record.UID].Allocation == record.Allocation {
					continue
				}
			}
			preparing.Go(func() {
				if err := k.prepareLimits(ctx, pods.Identify(pod)); err != nil {
					k.Log.WithError(err).WithField("pod", pods.Identify(pod).String()).Debug("Cannot prepare a pod's devices yet")
					failed.Store(true)
				}
			})
		}
		if preparing.Wait(); failed.Load() {
			return retryDelay
		}
		return 0
	}, &k.State.Changes, folder)
}

func (k *Keeper) prepareLimits(ctx context.Context, pod device.Pod) error {
	found, err := k.State.Entitlements.EnsureAllocated(ctx, pod, false)
	if err == nil {
		_, err = k.Preparer.EnsurePrepared(ctx, found.Entitlement, pod.UID)
	}
	return err
}
