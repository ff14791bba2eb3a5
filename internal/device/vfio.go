package device

import "strings"

const vfioSuffix = "-vfio"

// VFIO describes a card as a PCI device that a virtual machine can have. It is zero where passthrough is off.
type VFIO struct {
	// UUID derives from the PCI address, as that of NVIDIA's DRA driver does. It is not the GPU's own.
	UUID string `json:"uuid"`
	// VendorID and DeviceID are such as "0x10de", and ProductName is from the PCI ID database.
	VendorID          string `json:"vendorID"`
	DeviceID          string `json:"deviceID"`
	ProductName       string `json:"productName"`
	AddressableMemory int64  `json:"addressableMemory"`
	IOMMUFD           bool   `json:"iommuFD,omitempty"`
	// Bound is set while NVIDIA's module does not have the card, and Rebound if that is gpugraft's doing.
	Bound   bool `json:"bound,omitempty"`
	Rebound bool `json:"rebound,omitempty"`
	// Unsafe, unless empty, says why the card cannot be passed through.
	Unsafe string `json:"unsafe,omitempty"`
}

// VFIOUse is what a claim asks of a card that is passed through.
type VFIOUse struct {
	PreferIOMMUFD bool `json:"preferIOMMUFD,omitempty"`
	APIDevice     bool `json:"apiDevice,omitempty"`
	// Metadata is the text of the file that the container has at MetadataPath.
	Metadata     string `json:"metadata"`
	MetadataPath string `json:"metadataPath"`
}

// VFIOProfile stands for a card that is passed through, where devices are counted by their profile.
const VFIOProfile = "vfio"

// IsVFIO reports whether a named device is a card that is passed through.
func IsVFIO(device string) bool { return strings.HasSuffix(device, vfioSuffix) }

// IsVFIO reports whether the device is a card that is passed through.
func (d Device) IsVFIO() bool { return IsVFIO(d.Name) }

// AsVFIO returns the card as a device to pass through.
func (g GPU) AsVFIO() Device {
	return Device{Name: g.Name + vfioSuffix, UUID: g.VFIO.UUID, PCIAddress: g.PCIAddress}
}
