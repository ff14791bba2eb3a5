// Package inject answers the runtime's calls about containers. Each handler reads memory, or works under a deadline.
package inject

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"sync"
	"time"

	"github.com/containerd/nri/pkg/api"
	"github.com/sirupsen/logrus"
	"golang.org/x/sync/semaphore"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/eventreason"
	"github.com/gpugraft/gpugraft/internal/notify"
	"github.com/gpugraft/gpugraft/nri/internal/containers"
	"github.com/gpugraft/gpugraft/nri/internal/ledger"
)

// Together with ledger.WriteLimit, these stay well inside the runtime's 2 s.
const (
	resolveLimit = 600 * time.Millisecond
	confirmLimit = 300 * time.Millisecond
)

// ledgerDelay keeps the ledger's file out of the way of the reply. It is below replyTime, so a stop waits it out.
const ledgerDelay = 2 * time.Millisecond

const (
	// StuckLimit is far past every deadline, so that only a bug reaches it.
	StuckLimit = 8 * time.Second
	// replyTime is for the stub to send what a handler has returned.
	replyTime = 50 * time.Millisecond
)

// MaxLookups is the number of reads of the store that may be under way.
const MaxLookups = 16

// ErrStopping is the answer to an injection that comes too late.
var ErrStopping = errors.New("the driver is stopping")

var errMissed = errors.New("it claims a GPU, but was created while the driver was away and does not have it")

// Options are what the Sessions of a plugin share. Package nri documents the interfaces.
type Options struct {
	Resolver interface {
		Entitlement(container device.Container) (device.Entitlement, bool)
		Resolve(ctx context.Context, container device.Container) (device.Grant, error)
	}
	Cluster interface {
		Warn(pod device.Pod, reason, message string)
		BlocksToolkit(container device.Container) bool
	}
	RefusedHandlers *regexp.Regexp
	Audit           *audit.Log
	Queue           interface{ Add(record audit.Record) }
	Running         *containers.Running
	Sweeper         interface {
		Now()
		Soon()
	}
	BeforeStart func(ctx context.Context, containerID string, pid int, devices []device.Assignment) error
	Metrics     Metrics
	// Lookups has room for MaxLookups. It bounds the threads that a hung store keeps.
	Lookups *semaphore.Weighted
	// Stuck is called when a handler has not returned within StuckLimit.
	Stuck func()
	Log   logrus.FieldLogger
}

// Session receives the calls of one connection to the runtime.
type Session struct {
	*Options
	// Runtime is set before any call.
	Runtime audit.Runtime
	// Synchronized has room for one signal.
	Synchronized chan struct{}

	// creating is held for reading by each injection, so that Leave can wait for them.
	creating sync.RWMutex
	leaving  bool
}

// Leave lets the injections in progress be answered, and starts no more. One that
// was audited and never answered would be injected again by the next instance.
func (s *Session) Leave() {
	s.creating.Lock()
	s.leaving = true
	s.creating.Unlock()
	time.Sleep(replyTime)
}

// enter admits an injection, which must call s.creating.RUnlock. After Leave it
// fails, but only once the connection has had time to close: the runtime then
// asks the next instance, where an error would have failed the container.
func (s *Session) enter() error {
	s.creating.RLock()
	if !s.leaving {
		return nil
	}
	s.creating.RUnlock()
	time.Sleep(10 * replyTime)
	return ErrStopping
}

// CreateContainer gives a container all of its edits, or an error, or nothing
// if it claims no GPU.
func (s *Session) CreateContainer(ctx context.Context, pod *api.PodSandbox, ctr *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	defer s.watchdog().Stop()
	defer s.Sweeper.Soon()
	began := time.Now()
	adjustment, result, err := s.create(ctx, pod, ctr)
	s.Metrics.Answered(result, time.Since(began))
	return adjustment, nil, err
}

func (s *Session) create(ctx context.Context, pod *api.PodSandbox, ctr *api.Container) (*api.ContainerAdjustment, Outcome, error) {
	if annotation, ok := containers.ReadAnnotation(ctr.GetId(), ctr.GetAnnotations()); ok {
		s.Running.Add(containers.New(podOf(pod), annotation)) // The driver, or the other instance of a rollout, came first.
		return nil, None, nil
	}

	container := containerOf(pod, ctr)
	grant, err := s.resolve(ctx, container)
	if err == nil && len(grant.Devices) == 0 {
		return liftGuard(container, s.blockToolkit(container)), None, nil
	}
	if handler := pod.GetRuntimeHandler(); err == nil && s.RefusedHandlers != nil && s.RefusedHandlers.MatchString(handler) {
		err = fmt.Errorf("its runtime handler %s is a sandbox with a kernel of its own, like Kata or gVisor, which cannot be given a GPU this way; remove the pod's runtimeClassName", handler)
	}
	var adjustment *api.ContainerAdjustment
	if err == nil {
		if err := s.enter(); err != nil {
			return nil, Refused, err
		}
		defer s.creating.RUnlock()
		adjustment, err = s.inject(ctx, container, grant, recordOf(s.Runtime, pod, ctr, grant))
	}
	if err != nil {
		return nil, Refused, s.refuse(pod, ctr, grant.Entitlement, err)
	}
	if grant.Edits.Warning != "" {
		s.Cluster.Warn(container.Pod, eventreason.GPUSettingIgnored, fmt.Sprintf("Container %s: %s", container.Name, grant.Edits.Warning))
	}
	if grant.Edits.DriverTooOld != "" {
		s.Cluster.Warn(container.Pod, eventreason.GPUDriverTooOld, fmt.Sprintf("Container %s: %s", container.Name, grant.Edits.DriverTooOld))
	}
	return liftGuard(container, adjustment), Injected, nil
}

// resolve touches neither a disk nor the network for a container that is known
// to claim nothing.
func (s *Session) resolve(ctx context.Context, container device.Container) (device.Grant, error) {
	entitlement, known := s.Resolver.Entitlement(container)
	if known && len(entitlement.Devices) == 0 && !entitlement.Unmet {
		return device.Grant{}, nil
	}
	grant, err := s.lookUp(ctx, resolveLimit, func(ctx context.Context) (device.Grant, error) { return s.Resolver.Resolve(ctx, container) })
	if errors.Is(err, deadline.ErrAbandoned) {
		grant = device.Grant{Entitlement: entitlement}
	}
	return grant, err
}

// lookUp bounds the time and the threads that a hung store can take.
func (s *Session) lookUp(ctx context.Context, limit time.Duration, read func(context.Context) (device.Grant, error)) (device.Grant, error) {
	grant, err := deadline.Run(ctx, limit, func(ctx context.Context) (device.Grant, error) {
		if s.Lookups.Acquire(ctx, 1) != nil {
			return device.Grant{}, deadline.ErrAbandoned
		}
		defer s.Lookups.Release(1)
		return read(ctx)
	})
	if errors.Is(err, deadline.ErrAbandoned) {
		err = fmt.Errorf("look up its claims in the node's store: %w", err)
	}
	return grant, err
}

// inject writes the audit record, and only then returns the adjustment.
func (s *Session) inject(ctx context.Context, container device.Container, grant device.Grant, record audit.Record) (*api.ContainerAdjustment, error) {
	annotation := containers.AnnotationOf(record)
	adjustment, err := adjustmentOf(container, grant.Edits, annotation)
	if err != nil {
		return nil, err
	}
	s.Running.Add(containers.New(record.Pod.Pod, annotation))
	if grant.Confirm != nil {
		if _, err := s.lookUp(ctx, confirmLimit, func(context.Context) (device.Grant, error) { return grant, grant.Confirm() }); err != nil {
			s.Running.Remove(record.Container.ID)
			return nil, err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, ledger.WriteLimit)
	defer cancel()
	record.Event = audit.Inject
	if err := s.Audit.Append(ctx, record); err != nil {
		s.Running.Remove(record.Container.ID)
		return nil, fmt.Errorf("no GPU is given out without an audit record: %w", err)
	}
	s.Metrics.Injected()
	time.AfterFunc(ledgerDelay, func() { s.Queue.Add(record) })
	return adjustment, nil
}

// refuse returns the error that the pod's owner will read.
func (s *Session) refuse(pod *api.PodSandbox, ctr *api.Container, entitlement device.Entitlement, cause error) error {
	record := recordOf(s.Runtime, pod, ctr, device.Grant{Entitlement: entitlement})
	record.Reason = cause.Error()
	s.Audit.Refused(record)
	s.Metrics.Refused()
	err := fmt.Errorf("gpugraft refused container %s of pod %s: %w", ctr.GetName(), podOf(pod), cause)
	go s.Log.WithError(err).Warn("Refused a container") // The log's pipe may be on the stalled disk.
	return err
}

// StartContainer refuses a container that was created without its GPU, or that cannot be held
// to its share. CRI-O starts it all the same, and leaves it to the sweep or the watchdog.
func (s *Session) StartContainer(ctx context.Context, pod *api.PodSandbox, ctr *api.Container) error {
	defer s.watchdog().Stop()
	if annotation, ok := containers.ReadAnnotation(ctr.GetId(), ctr.GetAnnotations()); ok {
		if s.BeforeStart != nil {
			if err := s.BeforeStart(ctx, ctr.GetId(), int(ctr.GetPid()), annotation.Devices); err != nil {
				return s.refuse(pod, ctr, device.Entitlement{ServiceAccount: annotation.ServiceAccount, Devices: annotation.Devices}, err)
			}
		}
		record := annotation.Record(audit.Inject, s.Runtime, podOf(pod))
		record.StartAttempted = true
		s.Queue.Add(record)
		return nil
	}
	container := containerOf(pod, ctr)
	// A failed start is final under restartPolicy Never, so doubt is not enough.
	entitlement, _ := s.Resolver.Entitlement(container)
	if len(entitlement.Devices) == 0 {
		return nil
	}
	s.Sweeper.Now()
	return s.refuse(pod, ctr, entitlement, errMissed)
}

// PostStartContainer only enqueues, like the handlers for stop and removal.
func (s *Session) PostStartContainer(_ context.Context, pod *api.PodSandbox, ctr *api.Container) error {
	s.observe(audit.Start, pod, ctr)
	return nil
}

// StopContainer ends its hold on the devices.
func (s *Session) StopContainer(_ context.Context, pod *api.PodSandbox, ctr *api.Container) ([]*api.ContainerUpdate, error) {
	s.observe(audit.Stop, pod, ctr)
	return nil, nil
}

// RemoveContainer ends a container that was never started, and so never stopped.
// Any other has had its stop, which the ledger may be about to forget.
func (s *Session) RemoveContainer(_ context.Context, pod *api.PodSandbox, ctr *api.Container) error {
	if _, ok := s.Running.Find(podOf(pod), ctr.GetId()); ok {
		s.observe(audit.Stop, pod, ctr)
	}
	return nil
}

func (s *Session) observe(event audit.Event, pod *api.PodSandbox, ctr *api.Container) {
	defer s.Sweeper.Soon()
	annotation, injected := s.Running.Find(podOf(pod), ctr.GetId())
	privileged := containers.IsPrivileged(ctr.GetLinux().GetResources())
	switch {
	case injected && event == audit.Stop:
		s.Running.Remove(ctr.GetId())
	case !injected && privileged:
		annotation = s.describe(pod, ctr)
	case !injected:
		return
	}
	record := annotation.Record(event, s.Runtime, podOf(pod))
	record.Privileged = privileged
	record.StartedAt = containers.Time(ctr.GetStartedAt())
	if finished := containers.Time(ctr.GetFinishedAt()); event == audit.Stop && !finished.IsZero() {
		record.FinishedAt, record.ExitCode = finished, new(ctr.GetExitCode())
	}
	s.Queue.Add(record)
}

// ValidateContainerAdjustment accepts everything. Being asked is the point: a
// runtime fails the creation when a validator does not answer.
func (s *Session) ValidateContainerAdjustment(context.Context, *api.ValidateContainerAdjustmentRequest) error {
	return nil
}

// Synchronize only takes note. Repairs run afterwards, outside the runtime's lock.
func (s *Session) Synchronize(_ context.Context, pods []*api.PodSandbox, listed []*api.Container) ([]*api.ContainerUpdate, error) {
	defer s.watchdog().Stop()
	sandboxes := make(map[string]*api.PodSandbox, len(pods))
	for _, pod := range pods {
		sandboxes[pod.GetId()] = pod
	}
	running := map[string]containers.Container{}
	for _, ctr := range listed {
		if annotation, ok := containers.ReadAnnotation(ctr.GetId(), ctr.GetAnnotations()); ok && ctr.GetState() != api.ContainerState_CONTAINER_STOPPED {
			running[ctr.GetId()] = containers.New(podOf(sandboxes[ctr.GetPodSandboxId()]), annotation)
		}
	}
	s.Running.Reset(running)
	notify.Send(s.Synchronized)
	return nil, nil
}

func (s *Session) watchdog() *time.Timer { return time.AfterFunc(StuckLimit, s.Stuck) }

// describe returns a privileged container's annotation, or else one with no devices.
func (s *Session) describe(pod *api.PodSandbox, ctr *api.Container) containers.Annotation {
	if annotation, ok := containers.ReadAnnotation(ctr.GetId(), ctr.GetAnnotations()); ok {
		return annotation
	}
	entitlement, _ := s.Resolver.Entitlement(containerOf(pod, ctr))
	return containers.AnnotationOf(recordOf(s.Runtime, pod, ctr, device.Grant{Entitlement: device.Entitlement{ServiceAccount: entitlement.ServiceAccount}}))
}
