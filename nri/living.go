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
}

func newLiving() *living { return &living{byID: map[string]tenant{}} }

func newTenant(pod device.Pod, m mark) tenant { return tenant{pod, m, time.Now()} }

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

func (l *living) holders() []device.Holder {
	l.mu.Lock()
	defer l.mu.Unlock()
	var holders []device.Holder
	for id, t := range l.byID {
		var nodes []string
		for _, node := range t.mark.DeviceNodes {
			nodes = append(nodes, node.Path)
		}
		for _, assignment := range t.mark.Devices {
			holders = append(holders, device.Holder{Container: device.Container{Pod: t.pod, Name: t.mark.Container.Name, ID: id}, Assignment: assignment, Nodes: nodes})
		}
	}
	return holders
}
