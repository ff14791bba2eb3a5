package probe

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// discover lists the GPUs. A GPU that does not answer costs only itself.
func (lib library) discover() (Report, error) {
	count, err := call(lib, "nvmlDeviceGetCount_v2", lib.DeviceGetCount)
	if err != nil {
		return Report{}, err
	}
	var report Report
	report.CUDAVersion, _ = call(lib, "nvmlSystemGetCudaDriverVersion", lib.SystemGetCudaDriverVersion)
	failures := make([]error, count)
	report.GPUs, _ = gather(count, func(index int) ([]Card, error) {
		var card Card
		handle, err := callWith(lib, "nvmlDeviceGetHandleByIndex_v2", lib.DeviceGetHandleByIndex, index)
		if err == nil {
			card, err = lib.describe(handle)
			card.Index = index
		}
		if failures[index] = err; err != nil {
			return nil, nil
		}
		return []Card{card}, nil
	})
	for index, err := range failures {
		if err != nil {
			report.Failed = append(report.Failed, fmt.Sprintf("GPU %d: %v", index, err))
		}
	}
	return report, nil
}

func pciAddress(pci nvml.PciInfo) string {
	return fmt.Sprintf("%04x:%02x:%02x.0", pci.Domain, pci.Bus, pci.Device)
}

func (lib library) describe(handle nvml.Device) (card Card, err error) {
	var uuidErr, minorErr error
	card.UUID, uuidErr = call(lib, "nvmlDeviceGetUUID", handle.GetUUID)
	if card.Minor, minorErr = call(lib, "nvmlDeviceGetMinorNumber", handle.GetMinorNumber); minorErr != nil {
		card.Minor = NoMinor
	}
	pci, pciErr := call(lib, "nvmlDeviceGetPciInfo_v3", handle.GetPciInfo)
	if pciErr == nil {
		card.PCIAddress = pciAddress(pci)
	}
	mode, modeErr := lib.migMode(handle)
	if lib.isLost(handle) {
		return Card{}, nvml.ERROR_GPU_IS_LOST
	}
	for _, err := range []error{uuidErr, minorErr, pciErr, modeErr} {
		if err != nil && !lacking(err) {
			return Card{}, err
		}
	}
	card.MIGCapable, card.MemoryLimits = modeErr == nil, lib.hasMemoryLimits(handle)
	switchable := lib.addOptional(handle, &card)
	if enabled := mode == nvml.DEVICE_MIG_ENABLE; enabled || switchable && modeErr == nil {
		// A whole GPU can do without. Partitions that were left out would be offered as free.
		if card.MIG, err = lib.describeMIG(handle, card.MemoryBytes, enabled, switchable); err != nil && enabled {
			return Card{}, err
		}
	}
	card.Symptoms, card.Links = lib.symptoms(handle), lib.links(handle)
	// MIG mode shuts a card's NVLinks down, and suspends its joining of the fabric wherever that has got to.
	if card.FabricKnown = switchable; switchable && mode != nvml.DEVICE_MIG_ENABLE {
		card.Clique, card.Unready, card.FabricKnown = lib.fabric(handle)
	}
	return card, nil
}

// fabric returns a card's clique, or says why CUDA cannot start on it yet. NVML lists it all the same.
func (lib library) fabric(handle nvml.Device) (clique, unready string, known bool) {
	info, err := call(lib, "nvmlDeviceGetGpuFabricInfo", handle.GetGpuFabricInfo)
	switch status := nvml.Return(info.Status); {
	case err != nil:
		return "", "", errors.Is(err, nvml.ERROR_NOT_SUPPORTED)
	case info.State == nvml.GPU_FABRIC_STATE_NOT_STARTED, info.State == nvml.GPU_FABRIC_STATE_IN_PROGRESS:
		return "", "it has not joined the NVSwitch fabric yet; if that lasts, check nvidia-fabricmanager on the node", true
	// The module's status is NOT_SUPPORTED for a card that it keeps out of the fabric, and that works alone.
	case info.State == nvml.GPU_FABRIC_STATE_COMPLETED && status != nvml.SUCCESS && status != nvml.ERROR_NOT_SUPPORTED:
		return "", fmt.Sprintf("it has failed to join the NVSwitch fabric (%v); see /var/log/fabricmanager.log on the node", status), true
	// A fabric that ends at the node has no UUID.
	case info.State == nvml.GPU_FABRIC_STATE_COMPLETED && status == nvml.SUCCESS && info.ClusterUuid != [16]uint8{}:
		id := info.ClusterUuid
		return fmt.Sprintf("%x-%x-%x-%x-%x.%d", id[:4], id[4:6], id[6:8], id[8:10], id[10:], info.CliqueId), "", true
	}
	return "", "", true
}

// addOptional fills in what a GPU can be used without. Any of these calls may
// be unsupported, and its field then stays zero. It reports whether the card is
// Hopper or later.
func (lib library) addOptional(handle nvml.Device, gpu *Card) (hopper bool) {
	gpu.ProductName, _ = call(lib, "nvmlDeviceGetName", handle.GetName)
	memory, _ := call(lib, "nvmlDeviceGetMemoryInfo", handle.GetMemoryInfo)
	gpu.MemoryBytes = memory.Total
	gpu.ComputeCapability, _ = call(lib, "nvmlDeviceGetCudaComputeCapability", func() (string, nvml.Return) {
		major, minor, status := handle.GetCudaComputeCapability()
		hopper = status == nvml.SUCCESS && major >= 9
		return fmt.Sprintf("%d.%d", major, minor), status
	})
	if brand, err := call(lib, "nvmlDeviceGetBrand", handle.GetBrand); err == nil {
		gpu.Brand = nameOf(brands, brand)
	}
	if architecture, err := call(lib, "nvmlDeviceGetArchitecture", handle.GetArchitecture); err == nil {
		gpu.Architecture = nameOf(architectures, architecture)
	}
	if mode, err := call(lib, "nvmlDeviceGetAddressingMode", handle.GetAddressingMode); err == nil {
		gpu.AddressingMode = nameOf(addressingModes, nvml.DeviceAddressingModeType(mode.Value))
	}
	return hopper
}

func (lib library) symptoms(handle nvml.Device) (s Symptoms) {
	s.ECCErrors, _ = call(lib, "nvmlDeviceGetTotalEccErrors", func() (uint64, nvml.Return) {
		return handle.GetTotalEccErrors(nvml.MEMORY_ERROR_TYPE_UNCORRECTED, nvml.VOLATILE_ECC)
	})
	s.RemapFailed, _ = call(lib, "nvmlDeviceGetRemappedRows", func() (bool, nvml.Return) {
		_, _, _, failed, status := handle.GetRemappedRows()
		return failed, status
	})
	fields := []nvml.FieldValue{{FieldId: nvml.FI_DEV_GET_GPU_RECOVERY_ACTION}}
	if lib.do("nvmlDeviceGetFieldValues", func() nvml.Return { return handle.GetFieldValues(fields) }) == nil && nvml.Return(fields[0].NvmlReturn) == nvml.SUCCESS {
		switch nvml.DeviceGpuRecoveryAction(binary.NativeEndian.Uint32(fields[0].Value[:])) {
		case nvml.GPU_RECOVERY_ACTION_NONE, nvml.GPU_RECOVERY_ACTION_DRAIN_P2P, nvml.GPU_RECOVERY_ACTION_RECOVER_IMEX_DOMAIN:
		case nvml.GPU_RECOVERY_ACTION_GPU_RESET, nvml.GPU_RECOVERY_ACTION_DRAIN_AND_RESET:
			s.NeedsReset = true
		default: // A reset of the bus, too, is left to a reboot: other cards may be on it.
			s.NeedsReset, s.NeedsReboot = true, true
		}
	}
	return s
}

func (lib library) links(handle nvml.Device) []string {
	ends, _ := gather(nvml.NVLINK_MAX_LINKS, func(link int) ([]string, error) {
		if state, _ := callWith(lib, "nvmlDeviceGetNvLinkState", handle.GetNvLinkState, link); state != nvml.FEATURE_ENABLED {
			return nil, nil
		}
		// In a VM a switch has no PCI address.
		switch kind, _ := callWith(lib, "nvmlDeviceGetNvLinkRemoteDeviceType", handle.GetNvLinkRemoteDeviceType, link); kind {
		case nvml.NVLINK_DEVICE_TYPE_SWITCH:
			return []string{NVSwitch}, nil
		case nvml.NVLINK_DEVICE_TYPE_GPU:
			if pci, err := callWith(lib, "nvmlDeviceGetNvLinkRemotePciInfo_v2", handle.GetNvLinkRemotePciInfo, link); err == nil {
				return []string{pciAddress(pci)}, nil
			}
		}
		return nil, nil
	})
	return ends
}
