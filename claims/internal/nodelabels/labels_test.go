package nodelabels

import (
	"os"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/gpugraft/gpugraft/claims/internal/offers"
	"github.com/gpugraft/gpugraft/claims/internal/pluginconfig"
	"github.com/gpugraft/gpugraft/internal/device"
)

func a100s(config pluginconfig.Config, partitioned ...bool) Node {
	n := Node{Config: config, Inventory: device.Inventory{DriverVersion: "550.107.02", CUDAVersion: 12040}, Sysfs: fstest.MapFS{
		"class/dmi/id/product_name": {Data: []byte("Standard PC (Q35 + ICH9, 2009)\n")}, "bus/pci/devices/pci/class": {Data: []byte("0x030200\n")},
	}}
	profile := device.Profile{Name: "1g.5gb", MemoryBytes: 4864 << 20, ComputeSlices: 1, CopyEngines: 1}
	for i, inParts := range partitioned {
		card := offers.Card{GPU: device.GPU{
			Name: string(rune('a' + i)), PCIAddress: "pci", ProductName: "NVIDIA A100-SXM4-40GB", ComputeCapability: "8.0", MemoryBytes: 40 << 30, MIGCapable: true,
		}}
		if card.Devices = []offers.Device{{Device: card.Whole()}}; inParts {
			card.MIG = &device.MIG{Enabled: true, Profiles: []device.Profile{profile}}
			made := offers.Device{Device: card.PartOf(device.Instance{Placement: profile.At(0)}, device.Part{UUID: "MIG-1"}), Multiprocessors: 14}
			card.Devices = []offers.Device{made, {Device: card.At(profile.At(1))}}
		}
		n.Cards, n.Inventory.GPUs = append(n.Cards, card), append(n.Inventory.GPUs, card.GPU)
	}
	return n
}

func parse(text string) map[string]string {
	parsed := map[string]string{}
	for pair := range strings.FieldsSeq(text) {
		key, value, _ := strings.Cut(pair, "=")
		parsed[prefix+key] = value
	}
	return parsed
}

func TestWholeGPUsHaveExactlyNVIDIAsLabels(t *testing.T) {
	assert.Equal(t, parse(`gpu.product=NVIDIA-A100-SXM4-40GB gpu.count=2 gpu.memory=40960 gpu.replicas=1 gpu.sharing-strategy=none
		gpu.compute.major=8 gpu.compute.minor=0 gpu.family=ampere gpu.machine=Standard-PC-Q35-ICH9-2009 gpu.mode=compute mig.capable=true mps.capable=false
		cuda.driver.major=550 cuda.driver.minor=107 cuda.driver.rev=02 cuda.runtime.major=12 cuda.runtime.minor=4
		cuda.driver-version.major=550 cuda.driver-version.minor=107 cuda.driver-version.revision=02 cuda.driver-version.full=550.107.02
		cuda.runtime-version.major=12 cuda.runtime-version.minor=4 cuda.runtime-version.full=12.4`), a100s(pluginconfig.Config{}, false, false).Labels())
	assert.Empty(t, a100s(pluginconfig.Config{}).Labels())
}

func TestSharingAndMIGChangeTheLabels(t *testing.T) {
	four, single := map[string]int{pluginconfig.GPU: 4}, pluginconfig.Config{MIGStrategy: pluginconfig.Single}
	for want, n := range map[string]Node{
		"gpu.product=NVIDIA-A100-SXM4-40GB-SHARED gpu.replicas=4 gpu.sharing-strategy=time-slicing": a100s(pluginconfig.Config{Sharing: pluginconfig.TimeSlicing, Replicas: four}, false),
		"gpu.product=NVIDIA-A100-SXM4-40GB gpu.sharing-strategy=mps mps.capable=true":               a100s(pluginconfig.Config{Sharing: pluginconfig.MPS, Replicas: four, Rename: true}, false),
		`mig.strategy=mixed gpu.count=2 gpu.replicas=0 mig-1g.5gb.count=2 mig-1g.5gb.product=NVIDIA-A100-SXM4-40GB-MIG-1g.5gb mig-1g.5gb.memory=4864
			mig-1g.5gb.multiprocessors=14 mig-1g.5gb.slices.ci=1 mig-1g.5gb.engines.copy=1 mig-1g.5gb.replicas=1`: a100s(pluginconfig.Config{}, true, true),
		"mig.strategy=single gpu.product=NVIDIA-A100-SXM4-40GB-MIG-1g.5gb gpu.memory=4864 gpu.slices.gi=1 gpu.replicas=1": a100s(single, true),
		"gpu.product=NVIDIA-A100-SXM4-40GB-MIG-INVALID gpu.count=0 gpu.memory=0":                                          a100s(single, true, false),
	} {
		got := n.Labels()
		assert.Subset(t, got, parse(want))
		for key := range got {
			assert.Regexp(t, Keys, key)
		}
	}
}

func TestChartsPolicyAllowsTheSameKeys(t *testing.T) {
	policy, err := os.ReadFile("../../../deploy/helm/gpugraft/templates/own-node-policies.yaml")
	require.NoError(t, err)
	assert.Contains(t, string(policy), "'"+Keys.String()+"'")
}

func TestPatchSparesLabelsSetByHandAndWritesNothingAtRest(t *testing.T) {
	for before, want := range map[string][2]string{
		"gpu.product=mine gpu.family=mine gpu.present=true":             {"gpu.product=mine gpu.family=mine gpu.present=true gpu.count=8", "gpu.product=mine gpu.family=mine gpu.present=true"},
		"gfd.timestamp=1 gpu.product=old gpu.family=old vgpu.present=c": {"gpu.product=H100 gpu.count=8 vgpu.present=c", "vgpu.present=c"},
	} {
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node", Labels: parse(before)}}
		client, wanted := fake.NewClientset(node), parse("gpu.product=H100 gpu.count=8")
		after := func(err error) map[string]string {
			require.NoError(t, err)
			node, err = client.CoreV1().Nodes().Get(t.Context(), "node", metav1.GetOptions{})
			require.NoError(t, err)
			return node.Labels
		}
		assert.Equal(t, parse(want[0]), after(changeTo(node, wanted).apply(t.Context(), client, node)))
		client.ClearActions()
		require.NoError(t, changeTo(node, wanted).apply(t.Context(), client, node))
		assert.Empty(t, client.Actions())
		assert.Equal(t, parse(want[1]), after(Remove(t.Context(), client, node)))
		assert.Empty(t, node.Annotations)
	}
}
