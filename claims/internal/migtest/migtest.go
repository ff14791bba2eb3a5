// Package migtest has cards for the tests of what is offered.
package migtest

import (
	"fmt"

	"github.com/gpugraft/gpugraft/internal/device"
)

// A100 returns the profiles of an A100 40GB.
func A100() []device.Profile {
	profile := func(name string, id, limit, compute, width, decoders, media int, starts ...int) device.Profile {
		return device.Profile{
			Name: name, ID: id, Limit: limit, Width: width, Starts: starts, MemoryBytes: uint64(width) * 4864 << 20, ComputeSlices: compute,
			Multiprocessors: 14 * compute, CopyEngines: compute, Decoders: decoders, JPEGEngines: media, OFAEngines: media,
		}
	}
	return []device.Profile{
		profile("1g.5gb", 19, 7, 1, 1, 0, 0, 0, 1, 2, 3, 4, 5, 6),
		profile("2g.10gb", 14, 3, 2, 2, 1, 0, 0, 2, 4),
		profile("3g.20gb", 9, 2, 3, 4, 2, 0, 0, 4),
		profile("4g.20gb", 5, 1, 4, 4, 2, 0, 0),
		profile("7g.40gb", 0, 1, 7, 8, 5, 1, 0),
		profile("1g.5gb+me", 20, 1, 1, 1, 1, 1, 0, 1, 2, 3, 4, 5, 6),
		profile("1g.10gb", 15, 4, 1, 2, 1, 0, 0, 2, 4, 6),
	}
}

// Node returns an inventory of empty A100s in MIG mode.
func Node(count int) device.Inventory {
	inventory := device.Inventory{DriverVersion: "550.163.01", CUDAVersion: 12040}
	for i := range count {
		inventory.Partitioned = append(inventory.Partitioned, device.GPU{
			Name: fmt.Sprintf("gpu-0000-%02x-00-0", 0x10+i), PCIAddress: fmt.Sprintf("0000:%02x:00.0", 0x10+i), Index: i, Minor: i,
			UUID:        fmt.Sprintf("GPU-%08x-0000-0000-0000-000000000000", i),
			ProductName: "NVIDIA A100-SXM4-40GB", Brand: "Nvidia", Architecture: "Ampere", ComputeCapability: "8.0", AddressingMode: "HMM",
			MemoryBytes: 40 << 30, MIG: &device.MIG{Enabled: true, Profiles: A100()},
		})
	}
	return inventory
}
