package gpus

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	resourceapi "k8s.io/api/resource/v1"
	"sigs.k8s.io/yaml"

	"github.com/gpugraft/gpugraft/cmd/kubectl-gpugraft/internal/cluster"
)

// read returns the card gpu-a, of whose device held two claims each have consumed.
func read(t *testing.T, held, consumed string, specs ...string) GPU {
	var hold cluster.Hold
	require.NoError(t, yaml.Unmarshal([]byte(consumed), &hold.Result.ConsumedCapacity))
	r := reader{holds: map[cluster.Device][]cluster.Hold{{Name: held}: {hold, hold}}, pools: map[string]*pool{}, offers: map[[2]string]*offer{}}
	for _, spec := range specs {
		var slice resourceapi.ResourceSlice
		require.NoError(t, yaml.UnmarshalStrict([]byte(spec), &slice.Spec))
		r.addSlice(&slice)
	}
	card := r.card("", "gpu-a")
	card.countFree()
	return card.GPU
}

func TestSharesLeaveTheRestOfTheirDevice(t *testing.T) {
	const shared = "devices: [{name: gpu-a, allowMultipleAllocations: true, capacity: {memory: {value: 80Gi}"
	assert.Equal(t, &Free{MemoryBytes: 60 << 30}, read(t, "gpu-a", "memory: 10Gi", shared+"}}]").Free)
	assert.Equal(t, &Free{Shares: 2}, read(t, "gpu-a", "shares: 3", shared+", shares: {value: 8}}}]").Free)
	assert.Equal(t, &Free{Whole: true}, read(t, "gpu-b", "", shared+"}}]").Free)
}

func TestOnlyTheNewestGenerationCountsInAnyOrder(t *testing.T) {
	const old, tainted = "{pool: {generation: 1}, devices: [{name: gpu-a}]}", "{pool: {generation: 2}, devices: [{name: gpu-a, taints: [{key: gpugraft.io/unhealthy, value: xid}]}]}"
	for _, gpu := range []GPU{read(t, "", "", old, tainted), read(t, "", "", tainted, old)} {
		assert.Equal(t, "fault: xid", gpu.Health)
		assert.Equal(t, &Free{}, gpu.Free)
	}
}

func TestCountersMayComeBeforeOrAfterTheirDevices(t *testing.T) {
	const set = "sharedCounters: [{name: gpu-a, counters: {m0: {value: 1}, m1: {value: 1}}}]"
	const devices = `devices:
- {name: gpu-a, consumesCounters: [{counters: {m0: {value: 1}, m1: {value: 1}}}]}
- {name: gpu-a-mig-1g-0, attributes: {profile: {string: 1g}}, consumesCounters: [{counters: {m0: {value: 1}}}]}
- {name: gpu-a-mig-1g-1, attributes: {profile: {string: 1g}}, consumesCounters: [{counters: {m1: {value: 1}}}]}`
	assert.Equal(t, &Free{Whole: true, Partitions: map[string]int{"1g": 2}}, read(t, "", "", set, devices).Free)
	assert.Equal(t, &Free{Partitions: map[string]int{"1g": 1}}, read(t, "gpu-a-mig-1g-0", "", devices, set).Free)
	assert.Equal(t, &Free{}, read(t, "gpu-a", "", devices, set).Free)
}
