package sim

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"time"
)

// Some of NVML's return codes, for faults.
const (
	NotSupported          = 3
	NoPermission          = 4
	GPULost               = 15
	InUse                 = 19
	InsufficientResources = 23
	Unknown               = 999
)

// Fault is what an NVML function does in place of its work, in this order.
type Fault struct {
	Delay time.Duration
	Crash bool
	Error int
	// Corrupt is for cuLaunchKernel, which then succeeds and computes nothing. It ignores Times.
	Corrupt bool
	// Times limits the fault to that many calls. With 0 it stays.
	Times int
	// After lets a function that changes a card do its work first.
	After bool
}

// Inject sets a fault for a function, such as "nvmlInit_v2", or for its calls
// on one card and its instances, such as "nvmlDeviceGetUUID.gpu2". The zero Fault clears it.
//
// "*" stands for every NVML function but nvmlEventSetWait_v2 and nvmlErrorString.
// "set-timeslice" and "gpu-reset" are nvidia-smi's. "mps-daemon" and "mps-server" are the start of those, and "mps-limit" drops a memory limit.
func (k *Kernel) Inject(target string, fault Fault) error {
	text := fmt.Appendf(nil, "delay_ms=%d\nerror=%d\ntimes=%d\n", fault.Delay.Milliseconds(), fault.Error, fault.Times)
	for key, set := range map[string]bool{"corrupt": fault.Corrupt, "crash": fault.Crash, "after": fault.After} {
		if set {
			text = fmt.Append(text, key, "=1\n")
		}
	}
	if err := os.MkdirAll(filepath.Join(k.StateDir(), "faults"), 0o755); err != nil {
		return err
	}
	return k.replace("faults/"+target, string(text))
}

// Pending returns how many of a fault's Times are left. A call takes one as it begins.
func (k *Kernel) Pending(target string) int {
	values, _ := k.read("faults/" + target)
	times, _ := strconv.Atoi(values["times"])
	return times
}
