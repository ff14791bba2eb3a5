package pools

import (
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/resourceslice"

	"github.com/gpugraft/gpugraft/internal/device"
)

// SlotCount is how many claims for channels a node can have at once.
const SlotCount = 64

// Slots returns the node's pool for IMEX channels. Before Kubernetes 1.34 no device can have two claims, so
// there are many. Each has the attributes of NVIDIA's one, so that selectors carry over.
func Slots(node, clique string) resourceslice.DriverResources {
	common := attributes{"id": {IntValue: new(int64(0))}}
	common.text("type", "channel")
	common.text("clique", clique)
	slots := make([]resourceapi.Device, SlotCount)
	for i := range slots {
		slots[i] = resourceapi.Device{Name: device.SlotName(i), Attributes: common}
	}
	return resourcesOf(node, resourceslice.Pool{Slices: []resourceslice.Slice{{Devices: slots}}})
}
