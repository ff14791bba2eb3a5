// Package publish decides what the node offers, and keeps its ResourceSlices or its device plugin so.
package publish

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"reflect"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"
	"k8s.io/dynamic-resource-allocation/resourceslice"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/deviceplugin"
	"github.com/gpugraft/gpugraft/claims/internal/events"
	"github.com/gpugraft/gpugraft/claims/internal/features"
	"github.com/gpugraft/gpugraft/claims/internal/offers"
	"github.com/gpugraft/gpugraft/claims/internal/otherdrivers"
	"github.com/gpugraft/gpugraft/claims/internal/pluginconfig"
	"github.com/gpugraft/gpugraft/claims/internal/pools"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/eventreason"
	"github.com/gpugraft/gpugraft/internal/notify"
)

const (
	// The pauses between calls to an API server that fails them.
	firstRetry, lastRetry = time.Second, 8 * time.Second
	farewellLimit         = 2 * time.Second
	// unavailableGrace keeps a reload of the NVIDIA driver from raising an Event.
	unavailableGrace = 3 * time.Second
)

// Options configure a Publisher. Package claims documents them.
type Options struct {
	Client                                                 kubernetes.Interface
	DriverName, NodeName, InstanceID, HostRoot, KubeletDir string
	Sysfs                                                  fs.ReadLinkFS
	Settings                                               offers.Settings
	State                                                  *state.State
	// DevicePlugin is nil in DRA mode. Otherwise it offers the GPUs, as Configs say.
	DevicePlugin *deviceplugin.Server
	Configs      pluginconfig.Source
	// Withheld is set to why GPUs that work are not offered. SameName is one reason.
	Withheld, SameName *condition.Condition
	Events             *events.Recorder
	Log                logrus.FieldLogger
}

// Publisher offers all of the node's GPUs or none, since a device plugin does not say which ones it means.
// Its exported methods are safe for concurrent use.
type Publisher struct {
	// Changes fires for each new decision.
	Changes notify.Signal

	opts Options
	// undecided is set from taking the lead until the slices have been seen to.
	undecided atomic.Bool
	// decided is nil until this instance leads, and has looked at the GPUs.
	decided atomic.Pointer[decision]
	wake    notify.Signal

	// monitors is nil until there has been one to publish. The kubelet clears away those of an earlier instance.
	gpus, monitors *pools.Publisher
	otherDriver    otherdrivers.Sighting
	// unavailableAt is since when the inventory has had an error, and available whether it has ever had none.
	unavailableAt time.Time
	available     bool

	// features were detected under the kubelet version detectedAt. rejected asks for another look.
	features   features.Set
	detected   bool
	detectedAt string
	rejected   atomic.Bool

	// noSlices is set once device-plugin mode has seen to that. config is the last that could be read.
	noSlices bool
	config   *pluginconfig.Config

	// These hold what has been said, so that it is said once.
	failure, badAnnotation, badConfig, unavailable *condition.Condition
	shortfalls                                     map[string]string
}

// New does no I/O.
func New(opts Options) *Publisher {
	p := &Publisher{opts: opts, failure: condition.New(nil), badAnnotation: condition.New(nil), badConfig: condition.New(nil), unavailable: condition.New(nil), shortfalls: map[string]string{}}
	p.gpus = p.newPublisher(opts.DriverName)
	return p
}

// Ready says why the GPUs are not offered, or returns nil.
func (p *Publisher) Ready() error {
	if p.undecided.Load() && p.opts.DevicePlugin == nil {
		return errors.New("the node's ResourceSlices have not been checked yet")
	}
	return p.opts.Withheld.Err()
}

// Wake asks for a look at the other drivers' sockets, and at the kubelet's list of what device plugins have given out.
func (p *Publisher) Wake() { p.wake.Notify() }

// Run is the leader's, and returns when ctx ends.
func (p *Publisher) Run(ctx context.Context) {
	defer p.farewell(ctx)
	p.undecided.Store(true)
	if !p.opts.State.Entitlements.Pods.WaitSynced(ctx) {
		return
	}
	p.opts.State.Entitlements.CheckAll(ctx) // Only its claims tell that a pod has a GPU from NVIDIA's driver.
	if p.opts.DevicePlugin != nil {
		// The kubelet admits a pod without asking, and its containers would fail at their guard.
		if p.opts.State.Holders.WaitConnected(ctx) != nil {
			return
		}
	}
	if p.opts.Configs.Dir != "" {
		go p.wake.WatchFolders(ctx, p.opts.Configs.Dir)
	}
	var (
		retry = deadline.Backoff(firstRetry, lastRetry)
		last  state.Snapshot
		due   time.Time
	)
	notify.Loop(ctx, notify.Burst/5, func() time.Duration {
		now := p.opts.State.Snapshot()
		if now.Node == nil || !now.Scanned {
			return 0
		}
		// After a failure, only news of the Node or the GPUs is worth an early call.
		if left := time.Until(due); left > 0 && now.Node == last.Node && reflect.DeepEqual(now.Inventory, last.Inventory) {
			return left
		}
		if last, due = now, (time.Time{}); p.decide(ctx, now) != nil {
			pause := retry.NextBackOff()
			due = time.Now().Add(pause)
			return pause
		}
		retry.Reset()
		deadline.Sleep(ctx, notify.Burst)
		if p.opts.Withheld.Err() != nil || now.InventoryErr != nil && p.unavailable.Err() == nil {
			return otherdrivers.PollInterval
		}
		return 0
	}, &p.opts.State.Changes, &p.opts.SameName.Changes, &p.wake)
}

func (p *Publisher) decide(ctx context.Context, now state.Snapshot) error {
	defer p.undecided.Store(false)
	node, inventory := now.Node, now.Inventory
	p.warnUnavailable(now.InventoryErr) // Readiness has that already.
	sameName := p.opts.SameName.Err()
	reason := sameName
	empty := len(inventory.All()) == 0
	if !empty {
		reason = cmp.Or(reason, p.leaving(node), p.survey(ctx, now))
	}
	if p.opts.DevicePlugin != nil {
		return p.decideResources(ctx, now, reason)
	}
	var err error
	if reason != nil || empty {
		p.withhold(reason)
		if !empty {
			p.setDecision(withdrawn) // No layout stands, so that whoever takes over finds the GPUs as they were.
		}
		err = errors.Join(p.gpus.Withdraw(ctx, sameName != nil), p.publishMonitors(ctx, node, &resourceslice.DriverResources{}))
	} else {
		var next *decision
		if next, err = p.redecide(ctx, now); err == nil {
			p.setDecision(next)
			err = p.gpus.Publish(ctx, node, &next.resources)
		}
		if err == nil {
			err = p.publishMonitors(ctx, node, &next.monitors)
		}
		if errors.Is(err, pools.ErrNoDRA) || errors.Is(err, pools.ErrOtherDriversSlices) {
			p.withhold(err)
			return err
		}
		p.withhold(nil)
	}
	if p.failure.Set(err) && err != nil && ctx.Err() == nil {
		p.opts.Log.WithError(err).Error("Cannot update the node's ResourceSlices")
	}
	return err
}

func (p *Publisher) publishMonitors(ctx context.Context, node *corev1.Node, resources *resourceslice.DriverResources) error {
	if len(resources.Pools) == 0 {
		if p.monitors == nil {
			return nil
		}
		return p.monitors.Withdraw(ctx, false)
	}
	if p.monitors == nil {
		p.monitors = p.newPublisher(allocation.MonitorDriver)
	}
	return p.monitors.Publish(ctx, node, resources)
}

func (p *Publisher) newPublisher(driver string) *pools.Publisher {
	return &pools.Publisher{Client: p.opts.Client, Driver: driver, Node: p.opts.NodeName, Log: p.opts.Log, Rejected: func() { p.rejected.Store(true); p.wake.Notify() }}
}

// warnUnavailable puts an Event on the Node once the NVIDIA driver has been unusable for a while.
func (p *Publisher) warnUnavailable(reason error) {
	if reason == nil {
		p.available, p.unavailableAt = true, time.Time{}
	} else if p.unavailableAt = cmp.Or(p.unavailableAt, time.Now()); p.available && time.Since(p.unavailableAt) < unavailableGrace {
		return
	}
	if p.unavailable.Set(reason) && reason != nil {
		p.opts.Events.WarnNode(eventreason.GPUsUnavailable, reason)
	}
}

// withhold states why the GPUs are not offered, or that they are.
func (p *Publisher) withhold(reason error) {
	if reason != nil {
		reason = fmt.Errorf("gpugraft offers no GPU: %w", reason)
	}
	switch news := p.opts.Withheld.Set(reason); {
	case news && reason != nil:
		p.opts.Log.WithError(reason).Warn("Withholding the GPUs")
		p.opts.Events.WarnNode(eventreason.GPUsWithheld, reason)
	case news:
		p.opts.Log.Info("No longer withholding the GPUs")
	}
}

// leaving notices that the node is being handed to something else. The kubelet
// would leave the slices standing for 30 s after this pod's end.
func (p *Publisher) leaving(node *corev1.Node) error {
	own := p.opts.State.Entitlements.Pods.ByUID(p.opts.InstanceID)
	if own == nil || labels.SelectorFromSet(own.Spec.NodeSelector).Matches(labels.Set(node.Labels)) {
		return nil
	}
	return errors.New("the node's labels no longer match its pod's nodeSelector")
}

// farewell covers the case where the signal to stop outruns the Node's watch.
func (p *Publisher) farewell(ctx context.Context) {
	p.gpus.Stop()
	if p.monitors != nil {
		p.monitors.Stop()
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), farewellLimit)
	defer cancel()
	if p.opts.DevicePlugin == nil && p.Left(ctx) {
		// NVIDIA's driver may be the one that takes over.
		if err := p.gpus.Withdraw(ctx, true); err != nil {
			p.opts.Log.WithError(err).Error("Cannot withdraw the GPUs")
		}
	}
}

// Left asks the API server whether the node has been handed to something else.
func (p *Publisher) Left(ctx context.Context) bool {
	node, err := p.opts.Client.CoreV1().Nodes().Get(ctx, p.opts.NodeName, metav1.GetOptions{})
	return err == nil && p.leaving(node) != nil
}
