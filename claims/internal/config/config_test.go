package config

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	gpuHead = `{"apiVersion":"resource.nvidia.com/v1beta1","kind":"GpuConfig"`
	ownHead = `{"apiVersion":"gpugraft.io/v1alpha1","kind":"ClaimConfig"`
	migHead = `{"apiVersion":"resource.nvidia.com/v1beta1","kind":"MigDeviceConfig"`
)

func withSharing(fields string) string { return gpuHead + `,"sharing":{` + fields + `}}` }
func withMPS(fields string) string {
	return withSharing(`"strategy":"MPS","mpsConfig":{` + fields + `}`)
}

func withInterval(value string) string {
	return withSharing(`"strategy":"TimeSlicing","timeSlicingConfig":{"interval":` + value + `}`)
}

func block(source resourceapi.AllocationConfigSource, raw string, requests ...string) resourceapi.DeviceAllocationConfiguration {
	return resourceapi.DeviceAllocationConfiguration{Source: source, Requests: requests, DeviceConfiguration: resourceapi.DeviceConfiguration{
		Opaque: &resourceapi.OpaqueDeviceConfiguration{Parameters: runtime.RawExtension{Raw: []byte(raw)}},
	}}
}

func fromClaim(raw string, requests ...string) resourceapi.DeviceAllocationConfiguration {
	return block(resourceapi.AllocationConfigSourceClaim, raw, requests...)
}

// verdict judges the blocks for one GPU, allocated for the request gpu/big.
func verdict(blocks ...resourceapi.DeviceAllocationConfiguration) error {
	_, err := shared(device.Use{Device: device.Device{UUID: "GPU-a"}}, blocks...)
	return err
}

func shared(use device.Use, blocks ...resourceapi.DeviceAllocationConfiguration) (device.Use, error) {
	set, err := Parse(allocation.Allocation{Config: blocks, Results: []resourceapi.DeviceRequestAllocationResult{{Request: "gpu/big"}}})
	if err == nil {
		_, err = set.Options(set.allocation.Results[0], nil)
	}
	uses := []device.Use{use}
	if err == nil {
		err = set.Share(uses, "claim")
	}
	return uses[0], err
}

var accepted = []string{ownHead + "}", gpuHead + "}", gpuHead + `,"sharing":null}`, withSharing(`"strategy":"TimeSlicing"`), withInterval(`"Default"`), migHead + `,"sharing":{"strategy":"MPS"}}`}

var refused = map[string]string{
	``:                   "apiVersion: Required value",
	`{}`:                 "kind: Required value",
	`[]`:                 "parameters: must be an object",
	`{"kind":7}`:         ": kind: must be a string",
	gpuHead + `,"x":1}`:  `unknown field "x"`,
	withSharing(``):      "sharing.strategy: Required value",
	withInterval(`"x"`):  `sharing.timeSlicingConfig.interval: Unsupported value: "x"`,
	withInterval(`3`):    "sharing.timeSlicingConfig.interval: must be a string",
	withMPS(`"multi":1`): `unknown field "sharing.mpsConfig.multi"`,

	`{"apiVersion":"resource.nvidia.com/v1","kind":"GpuConfig"}`:                   `apiVersion: Unsupported value: "resource.nvidia.com/v1"`,
	`{"apiVersion":"resource.nvidia.com/v1beta1","kind":"VfioDeviceConfig","a":1}`: `unknown field "a"`,

	gpuHead + `,"Sharing":{}}`:                                   `unknown field "Sharing"`,
	gpuHead + `,"sharing":"MPS"}`:                                "sharing: must be an object",
	withSharing(`"strategy":"mps"`):                              `supported values: "TimeSlicing", "MPS"`,
	withSharing(`"strategy":"MPS","strategy":"MPS"`):             `duplicate field "sharing.strategy"`,
	withSharing(`"strategy":"MPS","timeSlicingConfig":{}`):       "sharing.timeSlicingConfig: Forbidden",
	withSharing(`"strategy":"TimeSlicing","mpsConfig":{}`):       "sharing.mpsConfig: Forbidden",
	withMPS(`"defaultActiveThreadPercentage":101`):               "sharing.mpsConfig.defaultActiveThreadPercentage: Invalid value: 101",
	withMPS(`"defaultActiveThreadPercentage":"50"`):              "sharing.mpsConfig.defaultActiveThreadPercentage: must be a whole number, without quotes",
	withMPS(`"defaultPinnedDeviceMemoryLimit":"10GB"`):           `sharing.mpsConfig.defaultPinnedDeviceMemoryLimit: Invalid value: "10GB"`,
	withMPS(`"defaultPinnedDeviceMemoryLimit":"1e-999999999"`):   "must be a quantity",
	withMPS(`"defaultPerDevicePinnedMemoryLimit":{"0":"1Ki"}`):   "defaultPerDevicePinnedMemoryLimit[0]: Invalid value",
	withMPS(`"defaultPerDevicePinnedMemoryLimit":{"1":"1Gi"}`):   `Invalid value: "1": unknown device`,
	withMPS(`"defaultPerDevicePinnedMemoryLimit":{"GPU-b":1e9}`): `Invalid value: "GPU-b": unknown device`,

	ownHead + `,"capabilities":["video","grafics"]}`:                    `capabilities[1]: Unsupported value: "grafics"`,
	ownHead + `,"capabilities":"video"}`:                                "capabilities: must be a list",
	ownHead + `,"cudaCompat":"true"}`:                                   "cudaCompat: must be true or false, without quotes",
	ownHead + `,"sharing":{}}`:                                          `unknown field "sharing"`,
	ownHead + `,"extraDevices":["imex"]}`:                               `extraDevices[0]: Unsupported value: "imex"`,
	ownHead + `,"extraDevices":["gds"]}`:                                "extraDevices[0]: Forbidden: neither the DeviceClass nor",
	gpuHead + `,"cudaCompat":true}`:                                     `unknown field "cudaCompat"`,
	`{"apiVersion":"gpugraft.io/v1alpha1","kind":"GpuConfig"}`:          `kind: Unsupported value: "GpuConfig"`,
	`{"apiVersion":"resource.nvidia.com/v1beta1","kind":"ClaimConfig"}`: "a ClaimConfig takes gpugraft.io/v1alpha1",
}

func TestConfigThatAsksForNothingIsAccepted(t *testing.T) {
	for _, raw := range accepted {
		assert.NoError(t, verdict(fromClaim(raw)), raw)
	}
}

func TestEveryRefusalNamesTheField(t *testing.T) {
	for raw, message := range refused {
		assert.ErrorContains(t, verdict(fromClaim(raw)), message, raw)
	}
}

func TestOneBlockGovernsEachDevice(t *testing.T) {
	plain, long, migMPS := gpuHead+"}", withInterval(`"Long"`), migHead+`,"sharing":{"strategy":"MPS"}}`
	fromClass := func(raw string, requests ...string) resourceapi.DeviceAllocationConfiguration {
		return block(resourceapi.AllocationConfigSourceClass, raw, requests...)
	}
	var whole, partition, admin device.Use
	partition.Partition.Profile, admin.AdminAccess = "1g.5gb", true
	gets := func(use device.Use, blocks ...resourceapi.DeviceAllocationConfiguration) string {
		t.Helper()
		use, err := shared(use, blocks...)
		require.NoError(t, err)
		return use.TimeSlice + use.MPS.Daemon
	}
	assert.Empty(t, gets(whole, fromClaim(plain), fromClass(long)), "claim beats class")
	assert.Empty(t, gets(whole, fromClaim(long), fromClaim(plain, "gpu")), "later beats earlier")
	assert.Empty(t, gets(whole, fromClaim(long, "gpu/small")), "it is for another request")
	assert.Empty(t, gets(admin, fromClass(long)))
	assert.Equal(t, "Default", gets(whole, fromClaim(withSharing(`"strategy":"TimeSlicing"`))))
	assert.Equal(t, "Long", gets(whole, fromClass(plain), fromClass(long), fromClaim(migMPS)))
	assert.Equal(t, "claim-1", gets(partition, fromClaim(long), fromClaim(migMPS), fromClass(long, "gpu")))
	assert.Empty(t, gets(partition, fromClaim(migHead+`,"sharing":{"strategy":"TimeSlicing"}}`)))

	require.ErrorContains(t, verdict(fromClaim(migHead+"}", "gpu")), "the claim's config for the requests [gpu]: kind: Invalid value: \"MigDeviceConfig\": the request gpu/big was given a whole GPU")
	_, err := shared(partition, fromClaim(plain, "gpu"))
	require.ErrorContains(t, err, "was given a MIG partition, which takes a MigDeviceConfig")
	require.ErrorContains(t, verdict(fromClass("{}", "other"), fromClaim(plain)), "the DeviceClass's config", "a block that does not apply must still be valid")
}

func TestMemoryLimitsGoByDeviceAndNeverPastAShare(t *testing.T) {
	set, err := Parse(allocation.Allocation{Results: make([]resourceapi.DeviceRequestAllocationResult, 5), Config: []resourceapi.DeviceAllocationConfiguration{
		fromClaim(withMPS(`"defaultPinnedDeviceMemoryLimit":"4Gi","defaultPerDevicePinnedMemoryLimit":{"1":"2Gi","2":"2Gi","GPU-c":"3Gi","4":"1e99"}`)),
	}})
	require.NoError(t, err)
	uses := make([]device.Use, 5)
	uses[2].UUID, uses[3].MPS.MemoryLimit = "GPU-c", 1<<30
	require.NoError(t, set.Share(uses, "claim"))
	var limits []int64
	for _, use := range uses {
		limits = append(limits, use.MPS.MemoryLimit>>30)
	}
	assert.Equal(t, []int64{4, 2, 3, 1, 1 << 20}, limits)
}

func TestOnlyAClassOrTheNodeAllowsExtraDevices(t *testing.T) {
	result := resourceapi.DeviceRequestAllocationResult{Request: "gpu"}
	options := func(allowed []device.Extra, blocks ...resourceapi.DeviceAllocationConfiguration) (device.Options, error) {
		set, err := Parse(allocation.Allocation{Config: blocks, Results: []resourceapi.DeviceRequestAllocationResult{result}})
		require.NoError(t, err)
		return set.Options(result, allowed)
	}
	const gds = ownHead + `,"extraDevices":["gds"]}`
	class := block(resourceapi.AllocationConfigSourceClass, gds, "gpu")
	onlyGDS := device.Options{ExtraDevices: []device.Extra{device.GDS}}
	gives := func(want device.Options, allowed []device.Extra, blocks ...resourceapi.DeviceAllocationConfiguration) {
		t.Helper()
		got, err := options(allowed, blocks...)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	gives(onlyGDS, nil, class, fromClaim(gpuHead+"}"))
	gives(onlyGDS, nil, class, fromClaim(gds))
	gives(onlyGDS, onlyGDS.ExtraDevices, fromClaim(gds))
	gives(device.Options{CUDACompat: true, Capabilities: []device.Capability{device.Video}}, nil,
		fromClaim(ownHead+`,"cudaCompat":true,"capabilities":[" Video"]}`), class)
	gives(device.Options{NoCUDACompat: true}, nil, fromClaim(ownHead+`,"cudaCompat":false}`))
	gives(device.Options{}, nil, fromClaim(ownHead+`,"cudaCompat":null}`))

	_, err := options([]device.Extra{device.GDRCopy}, block(resourceapi.AllocationConfigSourceClass, gds, "another"), fromClaim(gds))
	assert.ErrorContains(t, err, "the claim's config: extraDevices[0]: Forbidden", "the class of another request allows nothing here")
}

func FuzzParse(f *testing.F) {
	for raw := range refused {
		f.Add(raw)
	}
	for _, raw := range accepted {
		f.Add(raw)
	}
	f.Fuzz(func(t *testing.T, raw string) {
		if err := verdict(fromClaim(raw)); err != nil {
			require.True(t, strings.HasPrefix(err.Error(), "the claim's config: "), err)
			return
		}
		config, err := decode([]byte(raw))
		require.NoError(t, err)
		require.Contains(t, []string{apiVersion, ownAPIVersion}, config.APIVersion)
		require.True(t, config.Sharing == nil || config.Sharing.Strategy == timeSlicing || config.Sharing.Strategy == mps)
	})
}
