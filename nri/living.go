package nri

import (
	"maps"
	"sync"
	"time"

	"github.com/gpugraft/gpugraft/internal/device"
)

// living holds the injected containers that have not stopped, by ID.
type living struct {
	mu   sync.Mutex
	byID map[string]tenant
}

type tenant struct {
	pod   device.Pod
	mark  mark
	since time.Time
	// holders has one entry for each device.
	holders []device.Holder
}

func newLiving() *living { return &living{byID: map[string]tenant{}} }

func newTenant(pod device.Pod, m mark) tenant {
	t := tenant{pod: pod, mark: m, since: time.Now()}
	var nodes []string
	for _, node := range m.DeviceNodes {
		nodes = append(nodes, node.Path)
	}
	for _, assignment := range m.Devices {
		t.holders = append(t.holders, device.Holder{Container: device.Container{Pod: pod, Name: m.Container.Name, ID: m.Container.ID}, Assignment: assignment, Nodes: nodes})
	}
	return t
}

func (l *living) reset(byID map[string]tenant) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.byID = byID
}

func (l *living) add(t tenant) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.byID[t.mark.Container.ID] = t
}

// find returns a container's mark, if the container belongs to the pod. An ID
// alone proves nothing: CRI-O also announces the stop of a pod's infra container,
// and takes its ID and its mark from annotations that the pod's author can set.
func (l *living) find(pod device.Pod, id string) (mark, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	t, ok := l.byID[id]
	return t.mark, ok && t.pod == pod
}

func (l *living) remove(id string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.byID, id)
}

// prune makes up for a stop that the runtime never announced, which would
// otherwise keep a GPU taken for ever.
func (l *living) prune(dead func(tenant) bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	maps.DeleteFunc(l.byID, func(_ string, t tenant) bool { return dead(t) })
}

func (l *living) holders(matches func(*device.Holder) bool) (found []device.Holder) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, t := range l.byID {
		for i := range t.holders {
			if matches(&t.holders[i]) {
				found = append(found, t.holders[i])
			}
		}
	}
	return found
}
