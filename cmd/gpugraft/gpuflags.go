package main

import (
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/sirupsen/logrus"
	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	defaultStateDir = "/var/lib/gpugraft"
	defaultRunDir   = "/run/gpugraft"
	runDirUsage     = "folder on a tmpfs for the journal of changes to GPUs, and for MPS and IMEX; the same path here and on the node"
	helperUsage     = "path of gpugraft-helper, which runs NVML, the supervisors and the standby in less memory than this program; the image sets it"
)

// gpuFlags are the settings of every command that looks at the NVIDIA driver.
type gpuFlags struct {
	hostRoot, driverRoot, stateDir string
	nvmlTimeout                    time.Duration
}

func (f *gpuFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&f.hostRoot, "host-root", "/", "where this process sees the node's root, with its /proc, /sys and /run")
	flags.StringVar(&f.driverRoot, "driver-root", "", "the node's folder that holds the NVIDIA driver's files; searched for if empty")
	flags.StringVar(&f.stateDir, "state-dir", defaultStateDir, "folder for the store and the staged driver files; the same path here and on the node")
	flags.DurationVar(&f.nvmlTimeout, "nvml-timeout", 2*time.Minute, "how long NVML may take for a scan or a change")
}

func (f *gpuFlags) stagingDir() string { return filepath.Join(f.stateDir, "driver") }

// check returns an error unless ok.
func check(ok bool, format, value string) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, value)
}

func isName(name string) bool { return len(validation.IsDNS1123Subdomain(name)) == 0 }

func (f *gpuFlags) validate() error {
	return errors.Join(
		check(filepath.IsAbs(f.hostRoot), "--host-root must be an absolute path, not %q", f.hostRoot),
		check(f.driverRoot == "" || filepath.IsAbs(f.driverRoot), "--driver-root must be an absolute path, not %q", f.driverRoot),
		check(filepath.IsAbs(f.stateDir), "--state-dir must be an absolute path, not %q", f.stateDir),
		check(f.nvmlTimeout > 0, "--nvml-timeout must be above zero, not %s", f.nvmlTimeout.String()),
	)
}

func (f *gpuFlags) managerOptions(log logrus.FieldLogger) gpu.Options {
	return gpu.Options{
		HostRoot:     f.hostRoot,
		DriverRoot:   f.driverRoot,
		StagingDir:   f.stagingDir(),
		ProbeCommand: []string{"/proc/self/exe", probeName},
		ProbeTimeout: f.nvmlTimeout,
		Log:          log,
	}
}

func parseExtras(flag string, names []string) (extras []device.Extra, err error) {
	for _, name := range names {
		extra, ok := device.ParseName(name, device.Extras())
		if !ok {
			return nil, fmt.Errorf("%s takes %v, not %q", flag, device.Extras(), name)
		}
		extras = append(extras, extra)
	}
	return extras, nil
}
