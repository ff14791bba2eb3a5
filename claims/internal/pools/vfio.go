package pools

import (
	"io/fs"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/deviceattribute"

	"github.com/gpugraft/gpugraft/claims/internal/offers"
	"github.com/gpugraft/gpugraft/internal/device"
)

// VFIOAttributes are those of a card that is passed through. None is from NVML, so they are the same under either driver.
func VFIOAttributes(gpu device.GPU, sysfs fs.ReadLinkFS) map[resourceapi.QualifiedName]resourceapi.DeviceAttribute {
	a := attributes{"iommuFDEnabled": {BoolValue: new(gpu.VFIO.IOMMUFD)}}
	a.text("type", "vfio")
	a.text("uuid", gpu.VFIO.UUID)
	a.text("vendorID", gpu.VFIO.VendorID)
	a.text("deviceID", gpu.VFIO.DeviceID)
	a.text("productName", gpu.VFIO.ProductName)
	a.place(gpu.PCIAddress, deviceattribute.WithFS(sysfs))
	return a
}

func describeVFIO(card offers.Card, offered offers.Device, sysfs fs.ReadLinkFS) resourceapi.Device {
	return resourceapi.Device{
		Name: offered.Name, Attributes: VFIOAttributes(card.GPU, sysfs), ConsumesCounters: consumption(card, offered),
		Capacity: map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{"addressableMemory": {Value: *bytes(card.VFIO.AddressableMemory)}},
	}
}
