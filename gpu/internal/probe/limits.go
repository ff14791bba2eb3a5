package probe

import (
	"errors"
	"fmt"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

func (lib library) memoryLimits(card nvml.Device, cgroup string) (nvml.MemoryLimits_v1, error) {
	return callWith(lib, "nvmlDeviceGetMemoryLimits_v1", card.GetMemoryLimits_v1, cgroup)
}

// hasMemoryLimits asks about this process's own cgroup file system. A module that has no cgroup controller refuses that.
func (lib library) hasMemoryLimits(card nvml.Device) bool {
	_, err := lib.memoryLimits(card, "/sys/fs/cgroup")
	return err == nil || errors.Is(err, nvml.ERROR_NOT_FOUND)
}

// limitMemory sets a hard limit, unless the cgroup has it, and reads it back. A soft limit would let MPS evict a client.
func (lib library) limitMemory(card nvml.Device, cgroup string, bytes uint64) error {
	if now, err := lib.memoryLimits(card, cgroup); err == nil && now.HardLimit == bytes {
		return nil
	}
	if err := lib.do("nvmlDeviceSetMemoryLimits_v1", func() nvml.Return { return card.SetMemoryLimits_v1(cgroup, 0, bytes) }); err != nil {
		return err
	}
	now, err := lib.memoryLimits(card, cgroup)
	if err == nil && now.HardLimit != bytes {
		err = fmt.Errorf("the NVIDIA driver was given a limit of %d bytes, and reads back %d", bytes, now.HardLimit)
	}
	return err
}
