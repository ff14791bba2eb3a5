package resources

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/gpugraft/gpugraft/claims/internal/checkpoint"
	"github.com/gpugraft/gpugraft/claims/internal/offers"
	"github.com/gpugraft/gpugraft/claims/internal/pluginconfig"
	"github.com/gpugraft/gpugraft/internal/device"
)

// node has a card for each NVLink group, with the UUIDs a, b and so on.
func node(config pluginconfig.Config, groups ...string) State {
	s := State{Config: config, NUMANode: func(string) int64 { return 1 }}
	for i, group := range groups {
		gpu := device.GPU{Name: fmt.Sprint("gpu", i), UUID: string(rune('a' + i)), NVLinkGroup: group, MemoryBytes: 40 << 30}
		s.Cards = append(s.Cards, offers.Card{GPU: gpu, Devices: []offers.Device{{Device: gpu.Whole()}}})
	}
	return s
}

func replicas(strategy string, n int) pluginconfig.Config {
	return pluginconfig.Config{Sharing: strategy, Replicas: map[string]int{pluginconfig.GPU: n}}
}

func decide(t *testing.T, s State) []Resource {
	all, err := s.Decide()
	require.NoError(t, err)
	return all
}

func healthy(t *testing.T, s State) map[string]string {
	ids := map[string]string{}
	for _, resource := range decide(t, s) {
		ids[resource.Name] = ""
		for _, d := range resource.Devices {
			if d.Healthy {
				ids[resource.Name] = strings.TrimSpace(ids[resource.Name] + " " + d.ID)
			}
		}
	}
	return ids
}

func allocate(t *testing.T, s State, id string) checkpoint.Entry {
	resource := decide(t, s)[0]
	answer, err := resource.Allocate([]string{id})
	require.NoError(t, err)
	assert.Empty(t, answer.GetDevices())
	kept, err := proto.Marshal(answer)
	require.NoError(t, err)
	entry := checkpoint.Entry{ResourceName: resource.Name, DeviceIDs: map[string][]string{"1": {id}}, AllocResp: kept}
	require.True(t, entry.Own())
	return entry
}

func TestStrategiesNamePartitionsAsNVIDIAsPluginDoes(t *testing.T) {
	s := node(pluginconfig.Config{}, "", "")
	s.Cards[1].Devices[0].Device = device.Device{UUID: "MIG-1", Partition: device.Partition{Placement: device.Placement{Profile: "1g.5gb+me"}}}
	assert.Equal(t, map[string]string{"nvidia.com/gpu": "a", "nvidia.com/mig-1g.5gb.me": "MIG-1"}, healthy(t, s))
	s.Config.MIGStrategy = pluginconfig.None
	assert.Equal(t, map[string]string{"nvidia.com/gpu": "a"}, healthy(t, s))
	s.Config.MIGStrategy = pluginconfig.Single
	_, err := s.Decide()
	require.ErrorContains(t, err, "whole GPUs, 1g.5gb+me")
	s.Cards = s.Cards[1:]
	assert.Equal(t, map[string]string{"nvidia.com/gpu": "MIG-1"}, healthy(t, s))
}

func TestDeviceThatIsHeldUnderAnotherConfigIsNotOfferedAgain(t *testing.T) {
	s := node(replicas(pluginconfig.TimeSlicing, 2), "", "")
	s.Held = checkpoint.Entries{allocate(t, s, "a::1")}
	assert.Equal(t, map[string]string{"nvidia.com/gpu": "a::0 a::1 b::0 b::1"}, healthy(t, s))
	s.Config.Rename = true
	assert.Equal(t, map[string]string{"nvidia.com/gpu": "", "nvidia.com/gpu.shared": "b::0 b::1"}, healthy(t, s))
	s.Config = replicas(pluginconfig.MPS, 2)
	assert.Equal(t, map[string]string{"nvidia.com/gpu": "b::0 b::1"}, healthy(t, s))
	s.Config = pluginconfig.Config{}
	assert.Equal(t, map[string]string{"nvidia.com/gpu": "b"}, healthy(t, s))
}

func TestMPSReplicaIsAnEqualPartOfItsDevicesDaemon(t *testing.T) {
	s := node(replicas(pluginconfig.MPS, 3), "")
	entry := allocate(t, s, "a::2")
	uses, err := Uses(entry, device.Inventory{GPUs: []device.GPU{s.Cards[0].GPU}})
	require.NoError(t, err)
	assert.Equal(t, []device.Use{{
		Device: s.Cards[0].Whole(), ShareID: "a::2", Share: device.Share{Count: 1, Total: 3}, Shared: true,
		MPS: device.MPS{Daemon: "gpu0-3", OfDevice: true, ThreadPercentage: new(33), MemoryLimit: 13653 << 20},
	}}, uses)
	_, err = Uses(entry, device.Inventory{})
	assert.ErrorContains(t, err, "a::2, which the node no longer has")
}

func TestPreferenceKeepsLinkedGPUsTogetherAndSpreadsReplicas(t *testing.T) {
	bridged, packed := node(pluginconfig.Config{}, "x", "x", "y", "y", "z", "z", "z", "z"), replicas(pluginconfig.TimeSlicing, 2)
	spread := node(packed, "", "")
	packed.Pack = true
	for _, c := range []struct {
		state                     State
		available, required, want string
	}{
		{bridged, "b c d e f g h", "", "c d"},
		{bridged, "a b d e f g h", "", "d"},
		{bridged, "a b c d e f g h", "", "e f g"},
		{bridged, "a b c d", "d", "d c"},
		{bridged, "b c d", "", "c d b"},
		{spread, "a::1 b::0 b::1", "", "b::0"},
		{spread, "a::1 b::0 b::1", "", "b::0 a::1"},
		{node(packed, "", ""), "a::0 a::1 b::1", "", "b::1"},
	} {
		want := strings.Fields(c.want)
		assert.Equal(t, want, decide(t, c.state)[0].Prefer(strings.Fields(c.available), strings.Fields(c.required), len(want)), c.available)
	}
}
