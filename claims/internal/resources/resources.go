// Package resources decides what the device plugin offers, and says what an allocation of that means. It does no I/O.
package resources

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gpugraft/gpugraft/claims/internal/checkpoint"
	"github.com/gpugraft/gpugraft/claims/internal/offers"
	"github.com/gpugraft/gpugraft/claims/internal/pluginconfig"
)

// replicaSeparator stands between a UUID and a replica's number, where dcgm-exporter looks for it.
const replicaSeparator = "::"

// NoNUMANode is for a card that has no affinity.
const NoNUMANode = -1

// Resource is the devices behind one limit.
type Resource struct {
	Name    string
	Devices []Device
	Sharing Sharing
	// OneReplica and Pack are as in pluginconfig.
	OneReplica, Pack bool
}

// Device is a GPU, a partition, or a replica of either.
type Device struct {
	ID       string
	Healthy  bool
	NUMANode int64
	// Neighbours is equal for the GPUs that NVLink joins, and for the partitions of a card.
	Neighbours string
}

func uuidOf(id string) string {
	uuid, _, _ := strings.Cut(id, replicaSeparator)
	return uuid
}

// State is all that a decision depends on.
type State struct {
	Cards  []offers.Card
	Config pluginconfig.Config
	// Held has what gpugraft has allocated to the pods that have not ended.
	Held     checkpoint.Entries
	NUMANode func(pciAddress string) int64
}

// Decide returns the resources in the order of their names, or the reason why there can be none.
func (s State) Decide() ([]Resource, error) {
	byName, profiles := map[string]Resource{}, map[string]bool{}
	for _, held := range s.Held {
		// The kubelet restarts no container whose resource has been without a plugin for five minutes.
		byName[held.ResourceName] = Resource{Name: held.ResourceName}
	}
	strategy := s.Config.Strategy(true)
	for _, card := range s.Cards {
		for _, offered := range card.Devices {
			name := pluginconfig.GPU
			if offered.IsPartition() && strategy == pluginconfig.None {
				continue
			} else if offered.IsPartition() && strategy == pluginconfig.Mixed {
				name = pluginconfig.MIGResource(offered.Partition.ProfileName())
			}
			profiles[offered.Partition.ProfileName()] = true
			resource := s.resource(name)
			resource.Devices = slices.Concat(byName[resource.Name].Devices, s.devices(resource, card, offered))
			byName[resource.Name] = resource
		}
	}
	if strategy == pluginconfig.Single && len(profiles) > 1 {
		return nil, fmt.Errorf("the MIG strategy single needs devices of one kind, but the node has %s; use mixed", describe(profiles))
	}
	return slices.SortedFunc(maps.Values(byName), func(a, b Resource) int { return strings.Compare(a.Name, b.Name) }), nil
}

func describe(profiles map[string]bool) string {
	names := slices.Sorted(maps.Keys(profiles))
	if names[0] == "" {
		names[0] = "whole GPUs"
	}
	return strings.Join(names, ", ")
}

func (s State) resource(name string) Resource {
	replicas := s.Config.Replicas[name]
	if replicas == 0 {
		return Resource{Name: name}
	}
	if s.Config.Rename {
		name += pluginconfig.SharedSuffix
	}
	return Resource{Name: name, Sharing: Sharing{s.Config.Sharing, replicas}, OneReplica: s.Config.OneReplica, Pack: s.Config.Pack}
}

// devices keeps a device back while a pod has it from an earlier config, since the kubelet would take the new IDs for free.
func (s State) devices(resource Resource, card offers.Card, offered offers.Device) (devices []Device) {
	_, troubled := card.Trouble()
	taken := slices.ContainsFunc(s.Held, func(held checkpoint.Entry) bool {
		return slices.ContainsFunc(held.IDs(), func(id string) bool { return uuidOf(id) == offered.UUID }) &&
			(held.ResourceName != resource.Name || sharingOf(held) != resource.Sharing)
	})
	d := Device{ID: offered.UUID, Healthy: !troubled && !taken, NUMANode: s.NUMANode(card.PCIAddress), Neighbours: card.NVLinkGroup}
	if d.Neighbours == "" || offered.IsPartition() {
		d.Neighbours = card.Name
	}
	if resource.Sharing.Replicas == 0 {
		return []Device{d}
	}
	for i := range resource.Sharing.Replicas {
		d.ID = fmt.Sprint(offered.UUID, replicaSeparator, i)
		devices = append(devices, d)
	}
	return devices
}
