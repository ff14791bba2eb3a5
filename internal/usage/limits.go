package usage

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/eventreason"
	"github.com/gpugraft/gpugraft/internal/notify"
)

// limitTime is how long a container's start waits for NVML. The runtime allows 2 s, and holds up the whole node meanwhile.
const limitTime = 600 * time.Millisecond

// kernelLimit is a container's on one card.
type kernelLimit struct {
	card  device.GPU
	bytes int64
}

func (w *Watchdog) kernelLimits(devices []device.Assignment) (limits []kernelLimit) {
	if !slices.ContainsFunc(devices, func(a device.Assignment) bool { return a.Share.MemoryBytes > 0 }) {
		return nil
	}
	inventory, _ := w.Meter.GPUs.Inventory()
	for _, card := range inventory.GPUs {
		own := slices.DeleteFunc(slices.Clone(devices), func(a device.Assignment) bool { return a.UUID != card.UUID })
		if bytes, bounded := limitOf(own); bounded && card.MemoryLimits && uint64(bytes)>>20 < card.MemoryBytes>>20 {
			limits = append(limits, kernelLimit{card, bytes})
		}
	}
	return limits
}

// Limit has the kernel hold a container to its shares, on the cards where it can. pid is the container's first process.
func (w *Watchdog) Limit(ctx context.Context, containerID string, pid int, devices []device.Assignment) error {
	limits := w.kernelLimits(devices)
	if len(limits) == 0 {
		return nil
	}
	err := deadline.Do(ctx, limitTime, func(context.Context) error {
		for _, limit := range limits {
			if err := w.Meter.GPUs.LimitMemory(limit.card, containerID, pid, limit.bytes); err != nil {
				return fmt.Errorf("%s: %w", limit.card.Name, err)
			}
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("cannot set the memory limit of its share: %w", err)
	}
	return nil
}

// KeepLimits checks each running container's limits when it is first seen, and then once a minute, until ctx ends.
// One that was started while the driver was away has none, and a reset of its GPU may take them away.
func (w *Watchdog) KeepLimits(ctx context.Context, changes notify.Source) {
	due := map[string]time.Time{}
	notify.Loop(ctx, notify.Burst, func() (again time.Duration) {
		containers, devices, next := map[string]device.Container{}, map[string][]device.Assignment{}, map[string]time.Time{}
		for _, h := range w.Meter.Holders() {
			containers[h.Container.ID], devices[h.Container.ID] = h.Container, append(devices[h.Container.ID], h.Assignment)
		}
		for id, container := range containers {
			if next[id] = due[id]; time.Now().Before(due[id]) || len(w.kernelLimits(devices[id])) == 0 {
				continue
			}
			pid, err := w.Runtime.PID(ctx, id)
			if err != nil || pid == 0 { // It has not started yet, or has just ended.
				again = interval
				continue
			}
			next[id] = time.Now().Add(notify.Resync - time.Second)
			if err := w.Limit(ctx, id, pid, devices[id]); err != nil {
				if still, _ := w.Runtime.PID(ctx, id); still != 0 {
					w.Warn(container.Pod, eventreason.GPUSharingFailed, fmt.Sprintf("Container %s is held only by the watchdog: %v", container.Name, err))
				}
			}
		}
		due = next
		return again
	}, changes)
}
