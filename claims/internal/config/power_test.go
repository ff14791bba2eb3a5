package config

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/internal/device"
)

func TestPowerSettingsNeedTheAdministratorsLeaveAndAWholeGPU(t *testing.T) {
	result := resourceapi.DeviceRequestAllocationResult{Request: "gpu"}
	both := PowerPolicy{Allowed: []string{"powerLimitWatts", " GPUClockMhz"}, Watts: device.Range{Min: 250, Max: 500}, ClockMHz: device.Range{Max: 1500}}
	require.NoError(t, both.Validate())
	asks := func(fields string) resourceapi.DeviceAllocationConfiguration {
		return fromClaim(ownHead + "," + fields + "}")
	}
	class := block(resourceapi.AllocationConfigSourceClass, ownHead+`,"powerLimitWatts":400}`)
	type blocks = []resourceapi.DeviceAllocationConfiguration
	partition := device.Device{Partition: device.Partition{Placement: device.Placement{Profile: "1g.5gb"}}}
	for name, c := range map[string]struct {
		blocks  blocks
		use     device.Use
		policy  PowerPolicy
		want    device.PowerSettings
		refusal string
	}{
		"none asked":       {blocks: blocks{asks(`"cudaCompat":true`)}, use: device.Use{Shared: true}},
		"the ends":         {blocks: blocks{asks(`"powerLimitWatts":250,"gpuClockMHz":1500`)}, policy: both, want: device.PowerSettings{LimitWatts: 250, ClockMHz: 1500}},
		"a class's":        {blocks: blocks{class}, policy: both, want: device.PowerSettings{LimitWatts: 400}},
		"the claim's wins": {blocks: blocks{class, asks(`"gpuClockMHz":1`)}, policy: both, want: device.PowerSettings{ClockMHz: 1}},
		"admin access":     {blocks: blocks{class}, use: device.Use{AdminAccess: true}, policy: both},
		"by default":       {blocks: blocks{class}, refusal: "the DeviceClass's config: powerLimitWatts: Forbidden: the chart's power.allowed"},
		"only the other":   {blocks: blocks{asks(`"gpuClockMHz":900`)}, policy: PowerPolicy{Allowed: []string{limitField}}, refusal: "gpuClockMHz: Forbidden"},
		"too low":          {blocks: blocks{asks(`"powerLimitWatts":249`)}, policy: both, refusal: "powerLimitWatts: Invalid value: 249: on this node it must be from 250 to 500"},
		"too high":         {blocks: blocks{asks(`"gpuClockMHz":1501`)}, policy: both, refusal: "gpuClockMHz: Invalid value: 1501: on this node it must be at most 1500"},
		"a share":          {blocks: blocks{class}, use: device.Use{Shared: true}, policy: both, refusal: "the request gpu needs one to itself"},
		"a partition":      {blocks: blocks{class}, use: device.Use{Device: partition}, policy: both, refusal: "the request gpu needs one to itself"},
	} {
		set, err := Parse(allocation.Allocation{Config: c.blocks, Results: []resourceapi.DeviceRequestAllocationResult{result}})
		require.NoError(t, err, name)
		got, err := set.Power(result, c.use, c.policy)
		if assert.Equal(t, c.want, got, name); c.refusal == "" {
			require.NoError(t, err, name)
		} else {
			require.ErrorContains(t, err, c.refusal, name)
		}
	}
	assert.ErrorContains(t, PowerPolicy{Watts: device.Range{Min: 500, Max: 250}}.Validate(), "--power-min-watts must not be above --power-max-watts")
}
