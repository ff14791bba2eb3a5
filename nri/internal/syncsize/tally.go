package syncsize

import (
	"maps"
	"slices"
	"sync"

	"github.com/containerd/nri/pkg/api"
	"google.golang.org/protobuf/proto"
)

// Tally follows the sizes of a runtime's pods and living containers through NRI's events. It is safe for concurrent use.
type Tally struct {
	mu sync.Mutex
	// Both are by ID.
	pods, containers map[string]entry
	added            int
}

type entry struct {
	sandbox      string
	serial, size int
}

// NewTally returns an empty one.
func NewTally() *Tally { return &Tally{pods: map[string]entry{}, containers: map[string]entry{}} }

func (t *Tally) add(to map[string]entry, id, sandbox string, size int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.added++
	to[id] = entry{sandbox, t.added, size}
}

// AddPod takes a new sandbox.
func (t *Tally) AddPod(pod *api.PodSandbox) { t.add(t.pods, pod.GetId(), pod.GetId(), proto.Size(pod)) }

// AddContainer takes a new container, and what this plugin adds to it, which may be nil.
func (t *Tally) AddContainer(ctr *api.Container, adjustment *api.ContainerAdjustment) {
	t.add(t.containers, ctr.GetId(), ctr.GetPodSandboxId(), proto.Size(ctr)+proto.Size(adjustment))
}

// RemovePod also forgets those of its containers whose creation a later plugin has refused.
func (t *Tally) RemovePod(pod *api.PodSandbox) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.pods, pod.GetId())
	maps.DeleteFunc(t.containers, func(_ string, e entry) bool { return e.sandbox == pod.GetId() })
}

// RemoveContainer forgets one that has stopped. CRI-O's word for a pod's infra container may bear any ID, so the sandbox must agree.
func (t *Tally) RemoveContainer(ctr *api.Container) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.containers[ctr.GetId()].sandbox == ctr.GetPodSandboxId() {
		delete(t.containers, ctr.GetId())
	}
}

// Safe reports whether the runtime can send them all to a plugin that connects.
func (t *Tally) Safe() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return Safe(oldestFirst(t.pods), oldestFirst(t.containers))
}

func oldestFirst(entries map[string]entry) (sizes []int) {
	for _, e := range slices.SortedFunc(maps.Values(entries), func(a, b entry) int { return a.serial - b.serial }) {
		sizes = append(sizes, e.size)
	}
	return sizes
}
