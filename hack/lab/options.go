package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"time"
)

// Options are those of `hack/lab.sh up`.
type Options struct {
	GPUs, Runtime, Kubernetes string
	// DriverVersion, unless empty, is that of the simulated driver.
	DriverVersion             string
	Crun, Toolkit, DriverRoot string
	BinDirs, Set              []string
	NoInstall                 bool
	// NoDRA leaves DRA off, as it is by default before 1.34.
	NoDRA bool
	// VM makes the nodes guests. The last NodesWithoutGPUs of the Nodes have no NVIDIA card or driver.
	VM, KVM, SELinux, IOMMU bool
	Nodes, NodesWithoutGPUs int
}

func (o *Options) normalize() error {
	if _, ok := runtimes[o.Runtime]; !ok {
		return fmt.Errorf("--runtime must be containerd or crio, not %q", o.Runtime)
	}
	if !regexp.MustCompile(`^(\d{3}(\.\d{1,3}){1,2})?$`).MatchString(o.DriverVersion) {
		return fmt.Errorf("--driver-version must be such as 580.82, not %q", o.DriverVersion)
	}
	flags := map[*string]string{&o.DriverRoot: "--driver-root", &o.Crun: "--crun", &o.Toolkit: "--toolkit"}
	for i := range o.BinDirs {
		flags[&o.BinDirs[i]] = "--bin-dir"
	}
	for path, flag := range flags {
		if *path == "" {
			continue
		}
		info, err := os.Stat(*path)
		if err == nil && info.IsDir() != (flag == "--driver-root" || flag == "--bin-dir") {
			err = fmt.Errorf("%s is the wrong kind of file", *path)
		}
		if err == nil {
			*path, err = filepath.Abs(*path)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", flag, err)
		}
	}
	return o.checkGuests()
}

func (o *Options) checkGuests() error {
	switch {
	case o.Nodes < 1 || o.Nodes > MaxNodes:
		return fmt.Errorf("--nodes must be from 1 to %d, not %d", MaxNodes, o.Nodes)
	case o.NodesWithoutGPUs < 0 || o.NodesWithoutGPUs >= o.Nodes:
		return fmt.Errorf("--nodes-without-gpus must be from 0 to %d, as the first of the %d nodes has GPUs", o.Nodes-1, o.Nodes)
	case !o.VM && (o.Nodes > 1 || o.SELinux || o.IOMMU):
		return errors.New("--nodes, --selinux and --iommu need --vm")
	case !o.VM:
		o.KVM = false
		return nil
	case o.Runtime != "containerd" || o.Crun != "" || o.Toolkit != "":
		return errors.New("--vm does not go with --runtime, --crun or --toolkit: a guest has containerd, with runc and the handler crun")
	}
	o.KVM = o.KVM && hasKVM()
	return checkGuestPrograms()
}

// limit returns how long a step may take that has the usual limit on the host's own kernel.
func (o Options) limit(usual time.Duration) time.Duration {
	if o.VM {
		return guestLimit
	}
	return usual
}
