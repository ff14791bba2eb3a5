// Package edits works out the device nodes, mounts and variables that give GPUs to a container.
package edits

import (
	"fmt"
	"os"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/gpu/internal/compat"
	"github.com/gpugraft/gpugraft/gpu/internal/driverfiles"
	"github.com/gpugraft/gpugraft/gpu/internal/inventory"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	modesetMinor = 254

	// compatLibs is where CUDA images keep their forward-compatibility libraries.
	compatLibs = "/usr/local/cuda/compat"
)

// Builder never calls NVML, but looks at a few of the node's files, and may write some.
type Builder struct {
	Cards                *inventory.Cards
	HostRoot, StagingDir string
	Log                  logrus.FieldLogger
}

// request is one container's wish, and the state of the driver that serves it.
type request struct {
	*inventory.Snapshot
	opts Builder
	uses []device.Use
	// gpus are the cards of the uses, and caps the nodes that give parts of them.
	gpus      []device.GPU
	caps      []kernel.Node
	container device.Container
	options   device.Options
	// gone names the devices of admin access whose GPU does not answer.
	gone []string
}

// Build returns the edits for some uses, with all that any of the options ask for.
func (b Builder) Build(uses []device.Use, container device.Container, options ...device.Options) (edits device.Edits, err error) {
	r := request{Snapshot: b.Cards.Snapshot(), opts: b, container: container, uses: uses}
	if r.Err != nil {
		return device.Edits{}, r.Err
	}
	var unknownCapability string
	r.options.Capabilities, unknownCapability = capabilitiesOf(container)
	for _, more := range options {
		r.options = r.options.With(more)
	}
	for _, use := range uses {
		if err := r.addUse(use); err != nil {
			return device.Edits{}, err
		}
	}
	// Two requests may name one GPU, and NRI rejects a repeated path.
	slices.SortFunc(r.gpus, func(a, b device.GPU) int { return strings.Compare(a.UUID, b.UUID) })
	slices.SortFunc(r.caps, func(a, b kernel.Node) int { return int(a.Minor - b.Minor) })
	r.gpus, r.caps = slices.Compact(r.gpus), slices.Compact(r.caps)

	forward, unreadable := r.forwardCompatibility()
	tree, err := treeMount(container.MountPoints)
	if err == nil {
		edits.Devices, err = r.deviceNodes()
	}
	if err == nil {
		edits.Mounts, err = r.mounts(tree, forward.Use)
	}
	if err != nil {
		return device.Edits{}, err
	}
	edits.Env, edits.DriverTooOld = r.environment(tree+"/"+driverfiles.LibDir, forward.Use), forward.TooOld
	edits.Warn(unknownCapability)
	edits.Warn(unreadable)
	if len(r.gone) > 0 {
		edits.Warn(fmt.Sprint("it starts without ", strings.Join(r.gone, ", "), ", as that GPU does not answer"))
	}
	return edits, nil
}

// DeviceNodes returns those that CUDA needs for some devices.
func (b Builder) DeviceNodes(s *inventory.Snapshot, devices []device.Device) ([]specs.LinuxDevice, error) {
	r := request{Snapshot: s, opts: b}
	for _, d := range devices {
		if err := r.addUse(device.Use{Device: d}); err != nil {
			return nil, err
		}
	}
	return r.deviceNodes()
}

// forwardCompatibility leaves the choice to the image's variables, unless the options have made it.
func (r *request) forwardCompatibility() (verdict compat.Verdict, warning string) {
	if r.options.CUDACompat || r.options.NoCUDACompat {
		return compat.Verdict{Use: r.options.CUDACompat}, ""
	}
	verdict, err := compat.Decide(r.container, r.Inventory, r.gpus)
	if err != nil {
		warning = err.Error()
	}
	return verdict, warning
}

func (r *request) addUse(use device.Use) error {
	card, err := r.opts.Cards.Live(r.Snapshot, use.Device)
	if err != nil && use.AdminAccess {
		r.gone = append(r.gone, use.Name) // Monitoring has to start whatever the fault.
		return nil
	} else if err != nil {
		return err
	}
	r.gpus, r.options = append(r.gpus, card), r.options.With(use.Options)
	var caps []kernel.Node
	switch partitioned := card.InMIGMode(); {
	case use.IsPartition():
		caps, err = r.opts.Cards.PartitionNodes(r.Snapshot, use.Device)
	case use.AdminAccess && (use.Monitor && card.MIG != nil || partitioned):
		caps = make([]kernel.Node, 1)
		caps[0], err = r.Kernel.MonitorNode(r.opts.HostRoot)
	case partitioned && !r.opts.Cards.Switched(card):
		err = fmt.Errorf("%s is no longer available whole: it is in MIG mode; recreate the pod", card.UUID)
	}
	r.caps = append(r.caps, caps...)
	return err
}

// capabilitiesOf only warns of a name that it does not know: the variable is
// often set by an image that its user cannot change.
func capabilitiesOf(container device.Container) (known []device.Capability, warning string) {
	const variable = "NVIDIA_DRIVER_CAPABILITIES"
	text, _ := container.Getenv(variable)
	known, unknown := device.ParseCapabilities(text)
	if unknown = slices.DeleteFunc(unknown, func(name string) bool { return strings.EqualFold(name, "compat32") }); len(unknown) > 0 {
		warning = fmt.Sprintf("%s names %.40q, which is ignored; the capabilities are %v", variable, unknown[0], device.Capabilities())
	}
	return known, warning
}

func (r *request) has(capability device.Capability) bool {
	asked := func(c device.Capability) bool { return slices.Contains(r.options.Capabilities, c) }
	return capability == device.Compute || capability == device.Utility || asked(capability) || asked(device.All) ||
		capability == device.Graphics && asked(device.Display)
}

func (r *request) minors() (minors []int) {
	for _, gpu := range r.gpus {
		minors = append(minors, gpu.Minor)
	}
	return minors
}

func (r *request) deviceNodes() ([]specs.LinuxDevice, error) {
	nodes := slices.Insert(r.Kernel.CUDANodes(r.minors()...), len(r.gpus), r.caps...)
	if r.has(device.Display) {
		nodes = append(nodes, kernel.Node{Path: "/dev/nvidia-modeset", Major: r.Kernel.Major, Minor: modesetMinor})
	}
	// The runtime would make them inside a volume at /dev/dri.
	if r.has(device.Graphics) && !slices.ContainsFunc(VolumesAt(r.container.MountPoints), func(volume string) bool { return within(volume, "/dev/dri") }) {
		for _, gpu := range r.gpus {
			// These belong to the whole card, so a partition does not bring them.
			if slices.ContainsFunc(r.uses, func(use device.Use) bool { return use.UUID == gpu.UUID }) {
				nodes = append(nodes, kernel.DRMNodes(r.opts.HostRoot, gpu.PCIAddress)...)
			}
		}
	}
	for _, extra := range r.options.ExtraDevices {
		more, err := kernel.ExtraNodes(r.opts.HostRoot, extra)
		if err != nil {
			return nil, err
		}
		nodes = append(nodes, more...)
	}
	return r.devices(nodes)
}

// Devices returns what gives a container some nodes that are on no GPU.
func (b Builder) Devices(nodes []kernel.Node, container device.Container) ([]specs.LinuxDevice, error) {
	r := request{Snapshot: b.Cards.Snapshot(), opts: b, container: container}
	return r.devices(nodes)
}

func (r *request) devices(nodes []kernel.Node) (devices []specs.LinuxDevice, err error) {
	for _, node := range nodes {
		if err := r.checkVisible(node); err != nil {
			return nil, err
		}
		if r.container.UserNamespace {
			if err := node.EnsureOnHost(r.opts.HostRoot); err != nil {
				return nil, fmt.Errorf("a pod with hostUsers: false takes its device nodes from the host: %w", err)
			}
		}
		// The container has its GPU either way, and only runc's systemd cgroups are at risk.
		if r.NeedsDevChar {
			if err := node.EnsureInDevChar(r.opts.HostRoot); err != nil {
				r.opts.Log.WithError(err).WithField("node", node.Path).Warn("A device has no file in /dev/char, so `systemctl daemon-reload` may take it from its containers")
			}
		}
		// NRI cannot add a group to the container, so any user may open the node.
		devices = append(devices, specs.LinuxDevice{Path: node.Path, Type: "c", Major: node.Major, Minor: node.Minor, FileMode: new(os.FileMode(0o666))})
	}
	return devices, nil
}

func (r *request) environment(libs string, useCompat bool) []device.EnvVar {
	// LD_LIBRARY_PATH beats an image's stale ld.so.cache. An empty element
	// would mean the working directory.
	libraryPath, _ := r.container.Getenv("LD_LIBRARY_PATH")
	if libraryPath == "" {
		libraryPath = libs
	} else if !slices.Contains(strings.Split(libraryPath, ":"), libs) {
		libraryPath = strings.TrimSuffix(libraryPath, ":") + ":" + libs
	}
	if useCompat {
		libraryPath = compatLibs + ":" + libraryPath
	}
	env := []device.EnvVar{device.NoToolkitDevices, {Name: "LD_LIBRARY_PATH", Value: libraryPath}}
	// Triton would ask `ldconfig -p`, which does not list the driver.
	if _, set := r.container.Getenv("TRITON_LIBCUDA_PATH"); !set {
		env = append(env, device.EnvVar{Name: "TRITON_LIBCUDA_PATH", Value: libs})
	}
	return env
}
