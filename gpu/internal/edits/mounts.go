package edits

import (
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpugraft/gpugraft/gpu/internal/driverfiles"
	"github.com/gpugraft/gpugraft/internal/device"
)

// treeMounts are the places for the whole tree. The first is where CUDA images
// expect a driver that comes from the node.
var treeMounts = []string{"/usr/local/nvidia", "/opt/gpugraft/nvidia"}

// daemonSockets are in the driver's root, while their daemons run.
var daemonSockets = []string{"/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket"}

func treeMount(mountPoints []string) (string, error) {
	volumes := VolumesAt(mountPoints)
	var taken []string
	for _, place := range treeMounts {
		volume := volumes.Collision(place)
		if volume == "" {
			return place, nil
		}
		taken = append(taken, fmt.Sprintf("the volume mounted at %s collides with %s", volume, place))
	}
	return "", fmt.Errorf("%s, and the NVIDIA driver's files need one of those places; mount a volume elsewhere", strings.Join(taken, ", "))
}

// mounts binds only what the capabilities need, since each bind adds to a container's start.
func (r *request) mounts(tree string, useCompat bool) ([]specs.Mount, error) {
	mounts := []specs.Mount{Bind(r.Tree.Dir, tree, "ro")}
	volumes := VolumesAt(r.container.MountPoints)
	add := func(source, destination string) {
		if volumes.Collision(destination) == "" {
			mounts = append(mounts, Bind(source, destination, "ro"))
		}
	}
	for _, file := range r.Tree.Files.Files {
		if !r.has(file.Capability) {
			continue
		}
		source := path.Join(r.Tree.Dir, file.Path)
		for _, destination := range file.Exposed {
			// The image may have links there to its compat libraries. The runtime would follow them, and cover those.
			if !useCompat || file.Capability != device.Compute || path.Dir(destination) != driverfiles.MultiarchDir() {
				add(source, destination)
			}
		}
	}
	if r.has(device.Graphics) {
		profile, err := driverfiles.Profile(r.opts.StagingDir, r.minors())
		if err != nil {
			return nil, fmt.Errorf("write the profile that hides other GPUs from EGL and Vulkan: %w", err)
		}
		add(profile, driverfiles.ProfilePath)
	}
	for _, socket := range daemonSockets {
		if source := path.Join(r.Tree.Root, socket); r.hostHas(source, os.ModeSocket) {
			add(source, socket)
		}
	}
	// cuFile finds a file's disk through udev.
	if slices.Contains(r.options.ExtraDevices, device.GDS) && r.hostHas("/run/udev", os.ModeDir) {
		add("/run/udev", "/run/udev")
	}
	return mounts, nil
}

// hostHas reports whether the node has a file of the given kind, with no link on the way to it.
func (r *request) hostHas(name string, kind os.FileMode) bool {
	// The file is often absent, and one call tells that. Resolving takes one for each folder.
	direct := path.Join(r.opts.HostRoot, name)
	if info, err := os.Lstat(direct); err != nil || info.Mode().Type() != kind {
		return false
	}
	resolved, err := securejoin.SecureJoin(r.opts.HostRoot, name)
	return err == nil && resolved == direct
}

// Bind returns a bind mount. Its access is "ro" or "rw".
func Bind(source, destination, access string) specs.Mount {
	return specs.Mount{Source: source, Destination: destination, Type: "bind", Options: []string{"bind", access, "nosuid", "nodev", "rprivate"}}
}
