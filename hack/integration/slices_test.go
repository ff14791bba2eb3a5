package integration

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/sim"
)

func TestD8IdleDriverWritesNothing(t *testing.T) {
	n := newNode(t, "v1.37.2")
	n.launch("pod", n.runtime.NRISocket)
	n.published()
	n.client.ClearActions()
	// Several scans, and more than the slice controller's delay.
	assert.Never(t, func() bool {
		for _, action := range n.client.Actions() {
			if verb := action.GetVerb(); verb != "get" && verb != "list" && verb != "watch" {
				return true
			}
		}
		return false
	}, 5*time.Second, 100*time.Millisecond)

	// The scans were running all the while.
	require.NoError(t, n.kernel.Inject("nvmlDeviceGetUUID.gpu1", sim.Fault{Error: sim.GPULost}))
	n.eventually(func() bool { return len(n.published()) == 3 })
}

func TestOverlappingPartitionsHaveSharesOnlyWhereTheSchedulerCountsThem(t *testing.T) {
	for kubelet, want := range map[string]bool{"v1.35.12": false, "v1.36.1": false, "v1.36.2-gke.1000": true, "v1.37.0": true, "unknown": false} {
		t.Run(kubelet, func(t *testing.T) {
			n := newNode(t, kubelet)
			var err error
			n.kernel.GPUs, err = sim.ParseGPUs("A100+MIG:1")
			require.NoError(t, err)
			require.NoError(t, n.kernel.Load())
			n.offering.Shares = "4"
			n.launch("pod", n.runtime.NRISocket)
			var partition resourceapi.Device
			n.eventually(func() bool {
				list, err := n.client.ResourceV1().ResourceSlices().List(t.Context(), metav1.ListOptions{})
				require.NoError(t, err)
				for _, slice := range list.Items {
					if slice.Spec.Driver == driverName && len(slice.Spec.Devices) > 0 {
						partition = slice.Spec.Devices[0]
					}
				}
				return partition.Name != ""
			})
			assert.Contains(t, partition.Name, "-mig-")
			assert.Equal(t, want, partition.AllowMultipleAllocations != nil)
		})
	}
}

// On Azure a GPU hangs off the hypervisor's bus, in a PCI domain of its own and on no NUMA node.
func TestD3CloudVMsSysfsCostsOnlyTheTopology(t *testing.T) {
	n := newNode(t, "v1.37.2")
	n.kernel.GPUs = n.kernel.GPUs[:1]
	gpu := &n.kernel.GPUs[0]
	gpu.PCIAddress, gpu.PCIeRoot, gpu.NUMANode = "0001:00:00.0", "LNXSYSTM:00/LNXSYBUS:00/ACPI0004:00/VMBUS:00/47505500-0001-0000-3130-444531303244/pci0001:00", -1
	require.NoError(t, os.RemoveAll(filepath.Join(n.kernel.Root, "sys")))
	require.NoError(t, n.kernel.Load())
	n.launch("pod", n.runtime.NRISocket)
	published := n.published()[0]
	assert.Equal(t, "gpu-0001-00-00-0", published.Name)
	assert.Equal(t, "0001:00:00.0", *published.Attributes["resource.kubernetes.io/pciBusID"].StringValue)
	assert.Zero(t, published.Attributes["resource.kubernetes.io/numaNode"])
}
