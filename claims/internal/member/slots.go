package member

import (
	"context"
	"time"

	"k8s.io/dynamic-resource-allocation/resourceslice"

	"github.com/gpugraft/gpugraft/claims/internal/pools"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
)

// Publish offers the slots of a node with GPUs, until ctx ends. They stay while
// the daemon is not ready, since only a failed Prepare can tell a pod why.
func (m *Member) Publish(ctx context.Context) {
	publisher := &pools.Publisher{Client: m.opts.Client, Driver: device.ChannelDriver, Node: m.opts.NodeName, Log: m.opts.Log, Rejected: func() {}}
	defer publisher.Stop()
	var (
		slots          *resourceslice.DriverResources
		slotsClique    string
		failure, retry = condition.New(nil), deadline.Backoff(time.Second, lastRetry)
	)
	notify.Loop(ctx, notify.Burst, func() time.Duration {
		node := m.opts.State.Node.Get()
		inventory, err := m.opts.State.GPUs.Inventory()
		if node == nil || err != nil {
			return 0
		}
		if other := m.opts.OtherDriver.Err() != nil; other || len(inventory.All()) == 0 {
			err = publisher.Withdraw(ctx, other)
		} else {
			if clique, _ := inventory.Clique(); slots == nil || clique != slotsClique {
				slots, slotsClique = new(pools.Slots(m.opts.NodeName, clique)), clique
			}
			err = publisher.Publish(ctx, node, slots)
		}
		if failure.Set(err) && err != nil && ctx.Err() == nil {
			m.opts.Log.WithError(err).Error("Cannot offer the slots for IMEX channels")
		}
		if err != nil {
			deadline.Sleep(ctx, retry.NextBackOff())
			return time.Millisecond
		}
		retry.Reset()
		return 0
	}, &m.opts.State.Node.Changes, m.opts.State.GPUs, &m.opts.OtherDriver.Changes)
}
