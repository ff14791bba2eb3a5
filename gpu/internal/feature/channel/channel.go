// Package channel gives containers their IMEX channels, and keeps the daemon that those need.
//
// That daemon belongs to the node and not to a claim, so that no pod waits for its start.
// It is replaced or ended only while no claim or container has a channel.
package channel

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gpugraft/gpugraft/gpu/internal/edits"
	"github.com/gpugraft/gpugraft/gpu/internal/imex"
	"github.com/gpugraft/gpugraft/gpu/internal/inventory"
	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/gpu/internal/reconcile"
	"github.com/gpugraft/gpugraft/internal/device"
)

// key has a lock and no entry.
var key = journal.Key{Device: "imex"}

// Feature is a reconcile.Feature, Editor and SlotFeature.
type Feature struct {
	Folder imex.Folder
	// HostSocket, unless empty, is the node's path of the socket of its own IMEX service. No daemon is ordered then.
	HostSocket string
	Edits      edits.Builder
	Journal    journal.Journal
}

// Serves implements reconcile.Server.
func (*Feature) Serves(d device.Device) bool { return d.IsSlot() }

// Plan has one change for any number of channels. It makes nothing, but under the lock it
// sees whether the daemon has been given up since State, and after it the daemon cannot be.
func (f *Feature) Plan(s *inventory.Snapshot, uses []reconcile.Use) (changes []reconcile.Change, err error) {
	for _, use := range uses {
		if use.Channel.Number == 0 {
			continue
		}
		if _, err := f.nodes(use.Channel); err != nil {
			return nil, err
		}
		changes = []reconcile.Change{{Key: key, Apply: func(context.Context) error { return f.checkOrdered(s) }}}
	}
	return changes, nil
}

func (f *Feature) checkOrdered(s *inventory.Snapshot) error {
	if f.HostSocket != "" {
		return nil
	}
	_, knowsPeers, err := f.started(s)
	if err == nil && !knowsPeers {
		err = errors.New(imex.Program + " has yet to be told of a change in its clique")
	}
	if err != nil {
		return device.Transient(err)
	}
	return nil
}

// Applied has nothing to list.
func (*Feature) Applied(*inventory.Snapshot, []journal.Key) ([]reconcile.Applied, error) {
	return nil, nil
}

// nodes has today's device numbers.
func (f *Feature) nodes(channel device.Channel) ([]kernel.Node, error) {
	channels, err := kernel.ReadChannels(f.Edits.HostRoot)
	if err != nil {
		return nil, err
	}
	own, err := channels.Node(channel.Number)
	if !channel.All {
		return []kernel.Node{own}, err
	}
	nodes := make([]kernel.Node, channels.Count)
	for number := range nodes {
		nodes[number], _ = channels.Node(number)
	}
	return nodes, nil
}

// Edit does not look at the daemon: a container that restarts in the midst of a job is better off trying.
func (f *Feature) Edit(e *device.Edits, uses []device.Use, container device.Container) error {
	if len(uses) == 0 {
		return nil
	}
	var nodes []kernel.Node
	for _, use := range uses {
		if use.Channel.Number == 0 {
			e.Warn(fmt.Sprintf("it gets no channel of the ComputeDomain %s, as this node's GPUs are in no NVLink clique", use.Channel.Domain))
			continue
		}
		more, err := f.nodes(use.Channel)
		if err != nil {
			return err
		}
		nodes = append(nodes, more...)
	}
	slices.SortFunc(nodes, func(a, b kernel.Node) int { return int(a.Minor - b.Minor) })
	if nodes = slices.Compact(nodes); len(nodes) > 1 && nodes[0].Minor > 0 {
		e.Warn(fmt.Sprintf("it has %d IMEX channels, and CUDA uses only the lowest, %d", len(nodes), nodes[0].Minor))
	}
	devices, err := f.Edits.Devices(nodes, container)
	e.Devices = append(e.Devices, devices...)
	return err
}
