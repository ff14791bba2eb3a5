package inventory

import (
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/internal/device"
)

// sampleLimit is how long a caller waits for NVML.
const sampleLimit = 2 * time.Second

var errOverdue = fmt.Errorf("NVML has not answered within %s", sampleLimit)

// Sampler measures what the cards and their processes use.
type Sampler struct {
	opts    *Options
	nvml    NVML
	watcher *Watcher
	// overdue has the UUIDs of the cards with a call that has been given up on, and has not ended.
	overdue sync.Map
}

// Sample fails at once for a card that gpugraft has to stay off, or that has yet to answer an earlier call.
func (sa *Sampler) Sample(card device.GPU, detail device.Detail, since time.Time) (device.Sample, error) {
	s := sa.nvml.cards.Snapshot()
	if _, hangs := sa.overdue.Load(card.UUID); hangs {
		return device.Sample{}, errOverdue
	}
	if s.Err != nil || sa.opts.paused() || among(sa.nvml.spared(), card.UUID) {
		return device.Sample{}, errors.Join(s.Err, errors.New("gpugraft has let go of the GPU"))
	}
	var (
		reply probe.Reply
		err   error
		done  = make(chan struct{})
	)
	go func() {
		defer close(done)
		reply, err = sa.nvml.Ask(s, card, probe.Request{Op: probe.Sample, Detail: detail, Since: since.UnixMicro(), Instances: countersOf(card, detail)})
	}()
	select {
	case <-done:
	case <-time.After(sampleLimit):
		sa.overdue.Store(card.UUID, nil)
		go func() { <-done; sa.overdue.Delete(card.UUID) }()
		return device.Sample{}, errOverdue
	}
	return sa.complete(card, reply.Sample), err
}

// countersOf names each GPU instance by its first partition, whose UUID a new instance under the same ID does not have.
func countersOf(card device.GPU, detail device.Detail) map[string]int {
	instances := map[string]int{}
	if card.InMIGMode() {
		for _, instance := range card.MIG.Instances {
			if len(instance.Parts) > 0 {
				instances[instance.Parts[0].UUID] = instance.ID
			}
		}
	} else if detail == device.Counters {
		instances[card.UUID] = probe.NoInstance
	}
	return instances
}

func (sa *Sampler) complete(card device.GPU, sample device.Sample) device.Sample {
	for i, p := range sample.Processes {
		sample.Processes[i].ContainerIDs = kernel.ContainerIDs(sa.opts.HostRoot, p.PID)
	}
	if sample.Readings == nil {
		return sample
	}
	maps.Copy(sample.Readings, sample.Instances[probe.NoInstance])
	delete(sample.Instances, probe.NoInstance)
	if xid, _ := sa.watcher.lastXIDs.Load(card.UUID); sa.watcher.Unwatched(card) == nil {
		number, _ := xid.(uint64)
		sample.Readings[device.LastXID] = float64(number)
	}
	return sample
}

// LimitMemory sets the kernel's limit for the container that a process is in.
func (n NVML) LimitMemory(card device.GPU, containerID string, pid int, bytes int64) error {
	cgroup, err := kernel.CgroupOf(n.opts.HostRoot, containerID, pid)
	if err == nil {
		_, err = n.Ask(n.cards.Snapshot(), card, probe.Request{Op: probe.LimitMemory, Cgroup: cgroup, Bytes: uint64(bytes)})
	}
	return err
}
