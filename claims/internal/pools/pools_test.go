package pools

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/resourceslice"

	"github.com/gpugraft/gpugraft/claims/internal/features"
	"github.com/gpugraft/gpugraft/claims/internal/migtest"
	"github.com/gpugraft/gpugraft/claims/internal/offers"
	"github.com/gpugraft/gpugraft/internal/device"
)

func publish(state offers.State) resourceslice.DriverResources {
	return For("node", state, state.Decide(), fstest.MapFS{})
}

func TestUnknownValuesAreLeftOutAndLongOnesCut(t *testing.T) {
	gpu := device.GPU{Name: "gpu", UUID: "GPU-a", PCIAddress: "0001:00:00.0", ProductName: strings.Repeat("n", 63) + "é"}
	published := publish(offers.State{Inventory: device.Inventory{DriverVersion: "570.86", GPUs: []device.GPU{gpu}}}).Pools["node"].Slices[0].Devices[0]
	assert.ElementsMatch(t,
		[]resourceapi.QualifiedName{"type", "memoryEnforcement", "uuid", "index", "minor", "productName", "driverVersion", "resource.kubernetes.io/pciBusID"},
		slices.Collect(maps.Keys(published.Attributes)))
	assert.Equal(t, "570.86.0", *published.Attributes["driverVersion"].VersionValue)
	assert.Equal(t, strings.Repeat("n", 63), *published.Attributes["productName"].StringValue)
	assert.Empty(t, published.Capacity)
}

func TestSlicesAreSortedAndSplitAt64(t *testing.T) {
	var inventory device.Inventory
	assert.Empty(t, publish(offers.State{Inventory: inventory}).Pools)
	for i := range 65 {
		inventory.GPUs = append(inventory.GPUs, device.GPU{Name: fmt.Sprintf("gpu-%02d", 64-i)})
	}
	published := publish(offers.State{Inventory: inventory}).Pools["node"].Slices
	require.Len(t, published, 2)
	assert.Len(t, published[0].Devices, 64)
	assert.Equal(t, "gpu-64", published[1].Devices[0].Name)
}

func TestEveryPartitionConsumesItsMemoryForKueue(t *testing.T) {
	inventory := migtest.Node(1)
	mig := inventory.Partitioned[0].MIG
	profile, _ := mig.Profile("3g.20gb")
	mig.Instances = []device.Instance{{Placement: profile.At(4), Parts: []device.Part{{UUID: "MIG-a"}}}}
	published := publish(offers.State{Inventory: inventory, Features: features.Set{Counters: features.SeparateCounters}}).Pools["node"].Slices
	assert.Equal(t, "78Gi", new(published[1].SharedCounters[0].Counters["memory"].Value).String())
	partitions := 0
	for _, d := range published[0].Devices {
		if *d.Attributes["type"].StringValue == "mig" {
			partitions++
			require.Len(t, d.ConsumesCounters, 1, d.Name)
			assert.Equal(t, d.Capacity[Memory].Value, d.ConsumesCounters[0].Counters["memory"].Value, d.Name)
		}
	}
	assert.Greater(t, partitions, 1)
}

// The API server rejects a whole slice for one version that is not semantic.
func FuzzVersion(f *testing.F) {
	f.Add("550.163.01")
	f.Add("1.2.3.4")
	f.Fuzz(func(t *testing.T, text string) {
		a := attributes{}
		if a.version("v", text); len(a) > 0 {
			require.Regexp(t, `^(0|[1-9]\d*)(\.(0|[1-9]\d*)){2}$`, *a["v"].VersionValue)
		}
	})
}
