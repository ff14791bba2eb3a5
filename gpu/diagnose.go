package gpu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/driverfiles"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/internal/doctor"
)

const stuckDriver = "See `dmesg` on the node for Xid errors. If nvidia-smi hangs there too, drain the node and reboot it."

// Diagnosis checks the NVIDIA driver, from its modules up to NVML.
type Diagnosis struct {
	opts Options
	host doctor.Host

	// Each check leaves these for the next.
	version atomic.Pointer[string]
	files   atomic.Pointer[driverfiles.Files]
	scratch atomic.Pointer[string]
	trial   atomic.Pointer[Manager]
}

// NewDiagnosis does no I/O. StagingDir and RunDir are where this process sees those folders.
func NewDiagnosis(opts Options) *Diagnosis {
	return &Diagnosis{opts: opts, host: doctor.Host(opts.HostRoot)}
}

// Checks are to be run once, and followed by Close.
func (d *Diagnosis) Checks() []doctor.Check {
	checks := []doctor.Check{
		{Name: "kernel-modules", IfStuck: stuckDriver, Run: d.checkModules},
		{Name: "fabric-manager", IfStuck: stuckDriver, Run: d.checkFabricManager},
		{Name: "driver-root", Needs: "kernel-modules", IfStuck: doctor.StuckDisk, Run: d.checkRoot},
		{Name: "staging", Needs: "driver-root", Limit: stagingLimit, IfStuck: doctor.StuckDisk, Run: d.checkStaging},
		// The scan's own limit comes first, so that its child is killed.
		{Name: "nvml", Needs: "staging", Limit: d.opts.ProbeTimeout + 5*time.Second, IfStuck: stuckDriver, Run: d.checkNVML},
	}
	if d.opts.VFIO.Enabled {
		checks = append(checks, doctor.Check{Name: "vfio", IfStuck: stuckDriver, Run: d.checkVFIO})
	}
	if d.opts.IMEX.Enabled {
		checks = append(checks, doctor.Check{Name: "imex", Needs: "nvml", IfStuck: stuckDriver, Run: d.checkIMEX})
	}
	return checks
}

// Part has the kernel's files. Its command line is left out, as it may hold credentials.
func (d *Diagnosis) Part() doctor.Part {
	return doctor.Part{Name: "kernel", Gather: func(context.Context) ([]doctor.File, error) {
		return doctor.ReadFiles(d.host, "/etc/os-release", "/proc/version", "/proc/devices", "/proc/modules",
			"/proc/driver/nvidia/version", "/proc/driver/nvidia/params", "/proc/driver/nvidia/gpus/*/information")
	}}
}

func (d *Diagnosis) checkModules(context.Context) doctor.Outcome {
	if _, err := os.Stat(d.host.Path("/proc/devices")); err != nil {
		return doctor.FailedWith(err, "Set --host-root to where this process sees the node's root, with its /proc and /sys.")
	}
	state, err := kernel.Read(d.opts.HostRoot)
	switch {
	case errors.Is(err, kernel.ErrNotLoaded) && !kernel.HasGPU(d.opts.HostRoot):
		return doctor.Skip("this node has no NVIDIA GPU")
	case d.allOnVFIO():
		return doctor.Skip("this node's GPUs are all bound to VFIO")
	case errors.Is(err, kernel.ErrNotLoaded) && len(d.host.Glob("/sys/module/nouveau")) > 0:
		return doctor.Failed("the nouveau module is loaded, and NVIDIA's is not", "Add `blacklist nouveau` to a file in /etc/modprobe.d, rebuild the initramfs, install the NVIDIA driver and reboot.")
	case errors.Is(err, kernel.ErrNotLoaded):
		return doctor.Failed("the node has an NVIDIA GPU, but "+kernel.ErrNotLoaded.Error(),
			"Install the NVIDIA driver, or wait for its container. If it is installed, run `modprobe -a nvidia nvidia-uvm` and see `dmesg`: it may be built for another kernel, or unsigned under Secure Boot.")
	case err != nil:
		return doctor.FailedWith(err, "Run `modprobe -a nvidia nvidia-uvm` on the node, and see `dmesg` if that fails.")
	}
	d.version.Store(&state.Version)
	return doctor.Passed("nvidia " + state.Version + " and nvidia_uvm are loaded")
}

func (d *Diagnosis) checkFabricManager(context.Context) doctor.Outcome {
	switches := kernel.Switches(d.opts.HostRoot)
	if switches == 0 {
		return doctor.Skip("this node has no NVSwitch")
	}
	if pid, running := kernel.FabricManager(d.opts.HostRoot); running {
		return doctor.Passed("it runs as process " + pid)
	}
	return doctor.Failed(fmt.Sprintf("nv-fabricmanager is not running, so CUDA cannot start on this node's GPUs (NVSwitches: %d)", switches),
		"Install Fabric Manager in exactly the driver's version, and run `systemctl enable --now nvidia-fabricmanager`. If it exits, /var/log/fabricmanager.log says why.")
}

func (d *Diagnosis) checkRoot(context.Context) doctor.Outcome {
	version := *d.version.Load()
	files, err := driverfiles.Find(d.opts.HostRoot, d.opts.DriverRoot, version)
	if err == nil {
		d.files.Store(&files)
		return doctor.Passed(fmt.Sprintf("%s has %d files of version %s", files.Root, len(files.Files), version))
	}
	remedy := "Install the driver's libraries, or set the chart's node.driverRoot to the folder that has them."
	_, upgraded := errors.AsType[driverfiles.OtherVersionError](err)
	if upgraded {
		remedy = "The packages and the loaded module differ. Drain the node, then reboot it or reload the modules."
	}
	if _, staged := driverfiles.Staged(d.opts.StagingDir, version); staged && (upgraded || d.opts.DriverRoot == "") {
		return doctor.Warned("only the staged copy serves: "+err.Error(), remedy)
	}
	return doctor.FailedWith(err, remedy)
}
