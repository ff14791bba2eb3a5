package lab

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// RuncFront is the name under which the lab's program calls RunRunc.
const RuncFront = "runc-front"

// RunRunc stands between CRI-O and runc or crun, and does what containerd has settings
// for: it mounts the simulated kernel's state, and asks for nothing that takes
// CAP_SYS_RESOURCE on a machine where root lacks it.
func RunRunc(args []string) error {
	for i := 1; i < len(args); i++ {
		var err error
		switch args[i-1] {
		case "--bundle":
			err = rewrite(filepath.Join(args[i], "config.json"), func(spec *specs.Spec) {
				spec.Mounts = append(spec.Mounts, simStateMount)
				adaptProcess(spec.Process)
			})
		case "--process":
			err = rewrite(args[i], adaptProcess)
		}
		if err != nil {
			return err
		}
	}
	opts, err := (&Lab{Dir: home}).Options()
	if err != nil {
		return err
	}
	return unix.Exec(opts.ociRuntime(), append([]string{opts.ociRuntime()}, args...), os.Environ())
}

// ociRuntime leaves crun where it is, since it may find its libraries by its own path.
func (o Options) ociRuntime() string {
	if o.Toolkit != "" {
		return toolkitFront
	}
	return cmp.Or(o.Crun, home+"/bin/runc")
}

func adaptProcess(process *specs.Process) {
	if held, _ := unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_SYS_RESOURCE, 0, 0, 0); held != 0 {
		return
	}
	process.OOMScoreAdj = nil
	if c := process.Capabilities; c != nil {
		for _, set := range []*[]string{&c.Bounding, &c.Effective, &c.Permitted, &c.Inheritable, &c.Ambient} {
			*set = slices.DeleteFunc(*set, func(name string) bool { return name == "CAP_SYS_RESOURCE" })
		}
	}
}

func rewrite[T specs.Spec | specs.Process](path string, edit func(*T)) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var value T
	if err := json.Unmarshal(data, &value); err != nil {
		return err
	}
	edit(&value)
	if data, err = json.Marshal(value); err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o644)
}
