package preflight

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/containerd/nri/pkg/api"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/nri/internal/cri"
	"github.com/gpugraft/gpugraft/nri/internal/syncsize"
)

// width is the number of containers that are inspected at once.
const width = 8

// Obstacle is a pod that keeps a plugin from connecting.
type Obstacle struct {
	Pod  device.Pod
	Size int
	// Running holds the IDs of its containers that can be stopped.
	Running []string
}

func (o Obstacle) Error() string {
	return fmt.Sprintf("pod %s has %d KiB of environment, arguments and annotations, which NRI cannot send to a plugin that connects", o.Pod, o.Size>>10)
}

// Survey sizes up a runtime's state. It inspects each container once. One goroutine uses it.
type Survey struct {
	CRI   *cri.Client
	sizes map[string]int
}

type object struct {
	pod  device.Pod
	size int
}

// Obstacles returns the pods that have to go before a plugin can connect, the worst first.
func (s *Survey) Obstacles(ctx context.Context) ([]Obstacle, error) {
	listing, err := s.CRI.List(ctx)
	if err != nil {
		return nil, err
	}
	living := slices.DeleteFunc(listing.Containers, func(c cri.Container) bool { return c.State != cri.Created && c.State != cri.Running })
	slices.SortFunc(living, func(a, b cri.Container) int { return cmp.Compare(a.CreatedAt, b.CreatedAt) })
	containers, err := s.measure(ctx, living)
	if err != nil {
		return nil, err
	}
	var pods []object
	for _, sandbox := range listing.Sandboxes {
		meta := sandbox.GetMetadata()
		pods = append(pods, object{device.Pod{Namespace: meta.GetNamespace(), Name: meta.GetName(), UID: meta.GetUid()}, proto.Size(sandbox)})
	}
	found := obstacles(pods, containers)
	for i := range found {
		for _, container := range living {
			if container.Pod == found[i].Pod && container.State == cri.Running {
				found[i].Running = append(found[i].Running, container.ID)
			}
		}
	}
	return found, nil
}

func (s *Survey) measure(ctx context.Context, living []cri.Container) ([]object, error) {
	containers := make([]object, len(living))
	var group errgroup.Group
	group.SetLimit(width)
	for i, container := range living {
		if containers[i] = (object{container.Pod, s.sizes[container.ID]}); containers[i].size > 0 {
			continue
		}
		group.Go(func() error {
			// Any other error is about a container that has just gone, or that the runtime cannot describe to a plugin either.
			switch details, err := s.CRI.Inspect(ctx, container.ID); status.Code(err) {
			case codes.OK:
				containers[i].size = sizeOf(details.Spec)
			case codes.ResourceExhausted:
				containers[i].size = 2 * syncsize.MaxMessage
			case codes.Unavailable, codes.DeadlineExceeded, codes.Canceled:
				return err
			}
			return nil
		})
	}
	err := group.Wait()
	s.sizes = map[string]int{}
	for i, container := range living {
		s.sizes[container.ID] = containers[i].size
	}
	return containers, err
}

// sizeOf estimates a container's size in NRI's message.
func sizeOf(spec *specs.Spec) int {
	container := &api.Container{Annotations: spec.Annotations, Mounts: api.FromOCIMounts(spec.Mounts), Hooks: api.FromOCIHooks(spec.Hooks)}
	if process := spec.Process; process != nil {
		container.Args, container.Env = process.Args, process.Env
	}
	if linux := spec.Linux; linux != nil {
		container.Linux = &api.LinuxContainer{Devices: api.FromOCILinuxDevices(linux.Devices), Resources: api.FromOCILinuxResources(linux.Resources, nil)}
		if linux.Seccomp != nil {
			container.Linux.SeccompPolicy = api.FromOCILinuxSeccomp(linux.Seccomp)
		}
	}
	return proto.Size(container)
}

// obstacles takes pods away until the rest is safe. It begins in the namespace that
// has the most, so that many middling pods cannot put the blame on another tenant's large one.
func obstacles(pods, containers []object) (found []Obstacle) {
	sizes := func(objects []object) (list []int) {
		for _, o := range objects {
			list = append(list, o.size)
		}
		return list
	}
	for !syncsize.Safe(sizes(pods), sizes(containers)) {
		byPod, byNamespace := map[device.Pod]int{}, map[string]int{}
		for _, o := range slices.Concat(pods, containers) {
			byPod[o.pod] += o.size
			byNamespace[o.pod.Namespace] += o.size
		}
		worst := slices.MaxFunc(slices.Collect(maps.Keys(byPod)), func(a, b device.Pod) int {
			return cmp.Or(cmp.Compare(byNamespace[a.Namespace], byNamespace[b.Namespace]), cmp.Compare(byPod[a], byPod[b]), cmp.Compare(a.UID, b.UID))
		})
		found = append(found, Obstacle{Pod: worst, Size: byPod[worst]})
		isWorst := func(o object) bool { return o.pod == worst }
		pods, containers = slices.DeleteFunc(pods, isWorst), slices.DeleteFunc(containers, isWorst)
	}
	return found
}
