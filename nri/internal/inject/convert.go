package inject

import (
	"cmp"
	"encoding/json"
	"path"
	"slices"
	"strings"

	"github.com/containerd/nri/pkg/api"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/nri/internal/containers"
)

// GuardPath is where a guarded container has a volume. No OCI runtime can mount
// there, so the container cannot start unless the plugin has taken the mount away.
const GuardPath = "/proc/gpu-not-injected"

func podOf(pod *api.PodSandbox) device.Pod {
	return device.Pod{Namespace: pod.GetNamespace(), Name: pod.GetName(), UID: pod.GetUid()}
}

func containerOf(pod *api.PodSandbox, ctr *api.Container) device.Container {
	container := device.Container{
		Pod: podOf(pod), Name: ctr.GetName(), ID: ctr.GetId(),
		Static: containers.IsStatic(pod.GetAnnotations()), Env: ctr.GetEnv(), DevVolumes: map[string]string{},
	}
	for _, mount := range ctr.GetMounts() {
		container.MountPoints = append(container.MountPoints, mount.GetDestination())
		if place := path.Join("/", mount.GetDestination()); mount.GetType() == "bind" && strings.HasPrefix(place+"/", "/dev/") {
			container.DevVolumes[place] = mount.GetSource()
		}
	}
	container.UserNamespace = slices.ContainsFunc(ctr.GetLinux().GetNamespaces(), func(n *api.LinuxNamespace) bool { return n.GetType() == "user" })
	container.Allocated = slices.Contains(container.MountPoints, device.AllocationGuardPath)
	container.Guarded = container.Allocated || slices.Contains(container.MountPoints, GuardPath)
	return container
}

// recordOf describes a container and what it is given, or would have been.
func recordOf(runtime audit.Runtime, pod *api.PodSandbox, ctr *api.Container, grant device.Grant) audit.Record {
	// Older runtimes name the image in an annotation only.
	annotations := ctr.GetAnnotations()
	image := cmp.Or(ctr.GetImage().GetName(), annotations["io.kubernetes.cri.image-name"], annotations["io.kubernetes.cri-o.ImageName"])
	record := audit.Record{
		Runtime:   runtime,
		Pod:       audit.Pod{Pod: podOf(pod), ServiceAccount: grant.ServiceAccount},
		Container: audit.Container{Name: ctr.GetName(), ID: ctr.GetId(), Image: image, ImageDigest: ctr.GetImage().GetDigest()},
		Devices:   grant.Devices,
	}
	for _, node := range grant.Edits.Devices {
		// All channels are 2,048, and the runtime hands each container's annotation to every plugin.
		if n := len(record.DeviceNodes); n > 0 && path.Dir(node.Path) == device.ChannelDir {
			if last := &record.DeviceNodes[n-1]; path.Dir(last.Path) == device.ChannelDir && node.Minor == last.Minor+int64(last.Further)+1 {
				last.Further++
				continue
			}
		}
		record.DeviceNodes = append(record.DeviceNodes, audit.DeviceNode{Path: node.Path, Major: node.Major, Minor: node.Minor})
	}
	for _, mount := range grant.Edits.Mounts {
		record.Mounts = append(record.Mounts, audit.Mount{Source: mount.Source, Destination: mount.Destination})
	}
	for _, variable := range grant.Edits.Env {
		record.Env = append(record.Env, variable.Name)
	}
	return record
}

// adjustmentOf turns edits into NRI's terms. A device brings its cgroup rule along.
func adjustmentOf(container device.Container, edits device.Edits, annotation containers.Annotation) (*api.ContainerAdjustment, error) {
	text, err := json.Marshal(annotation)
	if err != nil {
		return nil, err
	}
	adjustment := &api.ContainerAdjustment{Mounts: api.FromOCIMounts(edits.Mounts)}
	adjustment.AddAnnotation(containers.AnnotationKey, string(text))
	for _, node := range api.FromOCILinuxDevices(edits.Devices) {
		adjustment.AddDevice(node)
	}
	for _, variable := range edits.Env {
		setEnv(adjustment, container, variable)
	}
	return adjustment, nil
}

// liftGuard lets a guarded container start. The adjustment may be nil.
func liftGuard(container device.Container, adjustment *api.ContainerAdjustment) *api.ContainerAdjustment {
	for _, guard := range []string{GuardPath, device.AllocationGuardPath} {
		if slices.Contains(container.MountPoints, guard) {
			adjustment = cmp.Or(adjustment, &api.ContainerAdjustment{})
			adjustment.RemoveMount(guard)
		}
	}
	return adjustment
}
