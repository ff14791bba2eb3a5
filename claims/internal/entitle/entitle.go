// Package entitle checks each pod that has claims as soon as it is bound to the node,
// so that the NRI plugin finds in memory what its containers are entitled to.
// The store keeps a copy, for containers that restart after the driver has
// while the API server is away. This package alone writes the pods' records.
package entitle

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/workqueue"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
	"github.com/gpugraft/gpugraft/internal/recorddir"
)

const workers = 4

// Options configure Entitlements.
type Options struct {
	Client   kubernetes.Interface
	Claims   allocation.Client
	Store    *store.Store
	NodeName string
	// KubeletDir and HostRoot are where this process sees that folder and the node's root.
	KubeletDir, HostRoot string
	Inventory            func() (device.Inventory, error)
	// Shares is the setting's count, for ShareOf.
	Shares int
	Log    logrus.FieldLogger
}

// Entitlements is safe for concurrent use.
type Entitlements struct {
	Pods *pods.Cache
	// Changes fires when a pod or an entitlement has changed.
	Changes notify.Signal

	opts  Options
	queue workqueue.TypedRateLimitingInterface[device.Pod]

	mu    sync.Mutex
	byUID map[string]Pod
}

// New does no I/O.
func New(opts Options) (e *Entitlements, err error) {
	e = &Entitlements{
		opts: opts, byUID: map[string]Pod{},
		queue: workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[device.Pod](100*time.Millisecond, 30*time.Second)),
	}
	e.Pods, err = pods.NewCache(opts.Client, opts.NodeName, func(id device.Pod) { e.queue.Add(id); e.Changes.Notify() })
	return e, err
}

// Run follows the node's pods until ctx ends.
func (e *Entitlements) Run(ctx context.Context) {
	// Stored records come first, as they beat an edited Pod, but a stalled disk
	// must not keep the Pods away: they are what lets other containers start.
	if err := deadline.Do(ctx, time.Second, func(context.Context) error { return e.Load() }); err != nil {
		e.opts.Log.WithError(err).Error("Cannot read the stored pods; checking them again")
	}
	for range workers {
		go e.work(ctx)
	}
	go func() { e.Pods.WaitSynced(ctx); e.Changes.Notify() }()
	e.Pods.Run(ctx)
	e.queue.ShutDownWithDrain()
	e.queue.ShutDown() // Only this ends its timer.
}

// Load takes the stored records into memory.
func (e *Entitlements) Load() error {
	uids, err := e.opts.Store.Pods.Keys()
	for _, uid := range uids {
		if stored, ok := e.Read(uid); ok {
			e.queue.Add(stored.Pod) // It may have been deleted in the meantime.
		}
	}
	return err
}

func (e *Entitlements) work(ctx context.Context) {
	for {
		id, closed := e.queue.Get()
		if closed {
			return
		}
		if err := e.sync(ctx, id); err != nil && ctx.Err() == nil {
			e.opts.Log.WithError(err).WithField("pod", id.String()).Debug("Cannot check a pod yet")
			e.queue.AddRateLimited(id)
		} else {
			e.queue.Forget(id)
		}
		e.queue.Done(id)
	}
}

// sync gives a pod its entitlement, or takes that away if the pod is gone.
func (e *Entitlements) sync(ctx context.Context, id device.Pod) error {
	ctx, cancel := context.WithTimeout(ctx, allocation.APITimeout)
	defer cancel()
	_, checked := e.Cached(id.UID)
	if pod := e.Pods.Get(id); pod != nil {
		if !checked && pods.HasClaims(pod) {
			if _, err := e.Ensure(ctx, pod); err != nil {
				return err
			}
		}
		return e.unblockLimits(ctx, pod)
	}
	if !checked {
		return nil
	}
	if !e.Pods.Synced() {
		return errors.New("the node's pods have not been listed")
	}
	if _, err := e.Pods.Fetch(ctx, id); !errors.Is(err, pods.ErrGone) {
		return errors.Join(err, errors.New("the pod is not in the cache, but may exist"))
	}
	e.mu.Lock()
	delete(e.byUID, id.UID)
	e.mu.Unlock()
	e.Changes.Notify()
	return e.opts.Store.Pods.Delete(id.UID)
}

// CheckAll does the workers' first round itself, for a caller that must see it
// done. It leaves failures to them.
func (e *Entitlements) CheckAll(ctx context.Context) {
	for _, pod := range e.Pods.All() {
		_ = e.sync(ctx, pods.Identify(pod))
	}
}

// Settled reports whether no pod waits for its check.
func (e *Entitlements) Settled() bool { return e.queue.Len() == 0 }

// Cached does no I/O.
func (e *Entitlements) Cached(uid string) (Pod, bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	found, ok := e.byUID[uid]
	return found, ok
}

// All returns those in memory.
func (e *Entitlements) All() []Pod {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Values(e.byUID))
}

// Live leaves the pods that have finished or gone out of All.
func (e *Entitlements) Live() []Pod {
	return slices.DeleteFunc(e.All(), func(found Pod) bool { return !pods.Live(e.Pods.Get(found.Pod)) })
}

// Read looks in memory and then in the store, where the other instance or an
// earlier one may have left the record.
func (e *Entitlements) Read(uid string) (Pod, bool) {
	if found, ok := e.Cached(uid); ok {
		return found, true
	}
	stored, err := e.opts.Store.Pods.Get(uid)
	if err != nil {
		e.opts.Store.NoteDamage(err)
		return Pod{}, false
	}
	return e.remember(Pod{Entitlement: stored}), true
}

// remember returns the entitlement that stands: the first one wins.
func (e *Entitlements) remember(candidate Pod) Pod {
	e.mu.Lock()
	defer e.mu.Unlock()
	if first, ok := e.byUID[candidate.Pod.UID]; ok {
		return first
	}
	e.byUID[candidate.Pod.UID] = candidate
	e.Changes.Notify()
	return candidate
}

// Ensure returns a pod's entitlement, and checks the pod if it has none.
func (e *Entitlements) Ensure(ctx context.Context, pod *corev1.Pod) (Pod, error) {
	if found, ok := e.Read(string(pod.UID)); ok {
		return found, nil
	}
	checked, err := e.checkPod(ctx, pod)
	if err != nil {
		return Pod{}, err
	}
	found := e.remember(Pod{Entitlement: checked, ReportOnly: pods.Finished(pod)})
	e.keep(found)
	return found, nil
}

// keep stores an entitlement that is new in memory.
func (e *Entitlements) keep(found Pod) {
	if err := e.save(found); err != nil { // The one in memory serves until a restart, and Repair tries again.
		e.opts.Log.WithError(err).WithField("pod", found.Pod.String()).Warn("Cannot store what a pod is entitled to")
	}
	e.queue.Add(found.Pod) // It may have been deleted during the check.
}

func (e *Entitlements) save(found Pod) error {
	if found.ReportOnly {
		return nil
	}
	return e.opts.Store.Pods.Put(found.Pod.UID, found.Entitlement)
}

// Repair writes records back from memory, and clears away those of pods that have gone.
func (e *Entitlements) Repair() error {
	records := e.opts.Store.Pods
	var unsaved error
	for _, found := range e.All() {
		if _, err := records.Get(found.Pod.UID); err != nil && !errors.Is(err, recorddir.ErrNewer) && e.Pods.Get(found.Pod) != nil {
			e.opts.Store.NoteDamage(err)
			unsaved = cmp.Or(e.save(found), unsaved)
		}
	}
	uids, err := records.Keys()
	for _, uid := range uids {
		switch stored, readErr := records.Get(uid); {
		case errors.Is(readErr, recorddir.ErrDamaged):
			e.opts.Store.NoteDamage(readErr)
			err = errors.Join(err, records.Delete(uid))
		case errors.Is(readErr, recorddir.ErrNewer):
			err = errors.Join(err, readErr)
		case readErr == nil && e.Pods.Get(stored.Pod) == nil:
			e.remember(Pod{Entitlement: stored})
			e.queue.Add(stored.Pod)
		}
	}
	return errors.Join(err, unsaved)
}
