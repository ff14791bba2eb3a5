package claims

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/dynamic-resource-allocation/kubeletplugin"

	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	healthInterval = 250 * time.Millisecond
	// The kubelet takes a report for stale after 30 s.
	healthRepeat = 10 * time.Second
	// partitionsInterval spaces out the look at the prepared partitions, which reads files.
	partitionsInterval = time.Second
)

// tenancy is a device of a pod that has not finished.
type tenancy struct {
	pod              device.Pod
	claimUID, device string
}

// ailment is what a pod is told about a device. It is zero for a sound one.
type ailment struct{ reason, message string }

func (d *Driver) tenancies() (all []tenancy) {
	for _, found := range d.pins.all() {
		if pods.Live(d.pins.pods.Get(found.Pod)) {
			for _, a := range found.assignments() {
				all = append(all, tenancy{found.Pod, a.ClaimUID, a.Device})
			}
		}
	}
	return all
}

// ailments answers from memory. A quarantine says nothing about a GPU's health, and leaves its pods alone.
func (d *Driver) ailments() map[tenancy]ailment {
	inventory, err := d.opts.GPUs.Inventory()
	if err != nil {
		return nil
	}
	cards := map[string]device.GPU{}
	for _, card := range inventory.All() {
		cards[card.Name] = card
	}
	found, lost := map[tenancy]ailment{}, *d.lost.Load()
	for _, t := range d.tenancies() {
		card, known := cards[device.CardOf(t.device)]
		switch {
		case card.Fault.Kind != "":
			found[t] = ailment{"GPUUnhealthy", fmt.Sprintf("%s (%s) is unhealthy: %s", card.Name, card.UUID, card.Fault.Reason)}
		case !known:
			found[t] = ailment{"GPUUnhealthy", device.CardOf(t.device) + " is no longer on the node"}
		case lost[t] != "":
			found[t] = ailment{"GPUPartitionLost", lost[t] + "; restart the pod's containers to get it anew"}
		default:
			found[t] = ailment{}
		}
	}
	return found
}

// watchPartitions notes the prepared partitions that have been destroyed, until ctx ends.
func (d *Driver) watchPartitions(ctx context.Context) {
	for deadline.Tick(ctx, partitionsInterval) {
		inventory, _ := d.opts.GPUs.Inventory()
		lost := map[tenancy]string{}
		for _, t := range d.tenancies() {
			// Unprepare deletes the record and then the partition, so only a second look counts.
			if t.device != device.CardOf(t.device) && len(inventory.All()) > 0 && d.checkTenancy(t) != nil {
				if err := d.checkTenancy(t); err != nil {
					lost[t] = err.Error()
				}
			}
		}
		d.lost.Store(&lost)
	}
}

func (d *Driver) checkTenancy(t tenancy) error {
	record, err := d.store.Claims.Get(t.claimUID)
	if err != nil || record.Pending || record.BootID != d.opts.BootID {
		return nil
	}
	for _, prepared := range record.Devices {
		if prepared.Name == t.device {
			return d.checkPartition(prepared.Device)
		}
	}
	return nil
}

// keepWarning is the leader's: it puts an Event on a pod when one of its devices
// falls ill, and on the Node when a GPU does.
func (d *Driver) keepWarning(ctx context.Context) {
	var (
		warned map[tenancy]ailment
		faults map[string]device.Fault
	)
	for deadline.Tick(ctx, healthInterval) {
		now := d.ailments()
		for t, ill := range now {
			if ill != (ailment{}) && ill != warned[t] {
				d.Warn(t.pod, ill.reason, ill.message)
			}
		}
		inventory, _ := d.opts.GPUs.Inventory()
		last := faults
		warned, faults = now, map[string]device.Fault{}
		for _, card := range inventory.All() {
			if faults[card.UUID] = card.Fault; card.Fault.Kind != "" && card.Fault != last[card.UUID] {
				d.warnNode("GPUUnhealthy", fmt.Errorf("%s (%s) takes no new work: %s", card.Name, card.UUID, card.Fault.Reason))
			}
		}
	}
}

// WatchHealthStatus tells the kubelet of the devices that pods have. It reports no others.
func (p plugin) WatchHealthStatus(ctx context.Context, reports chan<- kubeletplugin.DeviceHealthReport) error {
	var (
		last map[string]string
		sent time.Time
	)
	for ; ctx.Err() == nil; deadline.Tick(ctx, healthInterval) {
		messages := map[string]string{}
		for t, ill := range p.ailments() {
			messages[t.device] = cmp.Or(messages[t.device], ill.message)
		}
		if maps.Equal(messages, last) && time.Since(sent) < healthRepeat {
			continue
		}
		var report kubeletplugin.DeviceHealthReport
		for _, name := range slices.Sorted(maps.Keys(messages)) {
			health := kubeletplugin.DeviceHealth{PoolName: p.opts.NodeName, DeviceName: name, Health: kubeletplugin.HealthStatusHealthy, LastUpdated: time.Now(), Message: messages[name]}
			if health.Message != "" {
				health.Health = kubeletplugin.HealthStatusUnhealthy
			}
			report.Devices = append(report.Devices, health)
		}
		select {
		case reports <- report:
			last, sent = messages, time.Now()
		case <-ctx.Done():
		}
	}
	return nil
}
