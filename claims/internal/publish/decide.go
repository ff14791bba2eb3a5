package publish

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/dynamic-resource-allocation/resourceslice"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/entitle"
	"github.com/gpugraft/gpugraft/claims/internal/features"
	"github.com/gpugraft/gpugraft/claims/internal/offers"
	"github.com/gpugraft/gpugraft/claims/internal/pluginconfig"
	"github.com/gpugraft/gpugraft/claims/internal/pools"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/eventreason"
)

// The first kubelets whose scheduler shares GPUs soundly, and that show devices' health with no feature gate.
const (
	minorWithSoundShares = 35
	minorWithHealth      = 36
)

// decision is what the leader has last decided to offer. It is never modified.
type decision struct {
	state     offers.State
	cards     []offers.Card
	resources resourceslice.DriverResources
	// monitors go under a driver name of their own.
	monitors resourceslice.DriverResources
	// config is the device plugin's, or in DRA mode one that has the same effect on a limit.
	config pluginconfig.Config
}

// withdrawn offers nothing.
var withdrawn = &decision{}

func (p *Publisher) setDecision(next *decision) {
	if p.decided.Swap(next) != next {
		p.Changes.Notify()
	}
}

// Offered returns what each card offers. It reports false until this instance leads, and has decided.
func (p *Publisher) Offered() ([]offers.Card, bool) {
	decided := p.decided.Load()
	return cmp.Or(decided, withdrawn).cards, decided != nil
}

// Description is what a Node's labels say of its offer.
type Description struct {
	Cards  []offers.Card
	Config pluginconfig.Config
}

// Description reports false while this instance has no offer to describe.
func (p *Publisher) Description() (Description, bool) {
	decided := cmp.Or(p.decided.Load(), withdrawn)
	return Description{decided.cards, decided.config}, decided != withdrawn
}

// OffersMonitors reports whether any monitor is published.
func (p *Publisher) OffersMonitors() bool {
	return len(cmp.Or(p.decided.Load(), withdrawn).monitors.Pools) > 0
}

// Standing returns the partitions of layouts, and false where this instance cannot know them.
func (p *Publisher) Standing() (partitions []device.Device, known bool) {
	cards, decided := p.Offered()
	for _, card := range cards {
		partitions = append(partitions, card.Standing...)
	}
	return partitions, decided || len(p.opts.Settings.Layouts) == 0
}

// Held says how each device of the node's pods and containers is held.
func Held(now state.Snapshot) map[string]offers.Holding {
	held := map[string]offers.Holding{}
	for _, a := range entitle.InUse(now.Pods, now.Holders) {
		held[a.Device] = held[a.Device].With(a)
	}
	return held
}

// redecide returns the last decision for as long as nothing that it depends on has changed.
func (p *Publisher) redecide(ctx context.Context, now state.Snapshot) (*decision, error) {
	if err := p.detect(ctx, now.Node); err != nil {
		return nil, err
	}
	basis := offers.State{Inventory: now.Inventory, Settings: p.settings(), Features: p.features, Held: Held(now)}
	last := p.decided.Load()
	if last != nil && reflect.DeepEqual(last.state, basis) {
		return last, nil
	}
	next := &decision{state: basis, cards: basis.Decide()}
	if count := basis.Settings.Shares.Count; count > 0 && basis.Features.Shares {
		next.config = pluginconfig.Config{Sharing: pluginconfig.TimeSlicing, Replicas: map[string]int{pluginconfig.GPU: count}}
	}
	if last != nil && reflect.DeepEqual(last.cards, next.cards) && last.state.Features == basis.Features &&
		last.state.Inventory.DriverVersion == now.Inventory.DriverVersion {
		next.resources, next.monitors = last.resources, last.monitors // Working them out reads sysfs.
	} else {
		next.resources = pools.For(p.opts.NodeName, basis, next.cards, p.opts.Sysfs)
		next.monitors = pools.Monitors(p.opts.NodeName, p.opts.DriverName, basis, next.cards, p.opts.Sysfs)
	}
	p.warnShortfalls(next.cards)
	return next, nil
}

// settings adds the GPUs that the Node's annotation leaves out.
func (p *Publisher) settings() offers.Settings {
	settings := p.opts.Settings
	var badAnnotation error
	settings.Excluded, badAnnotation = p.opts.State.Exclusions()
	if p.badAnnotation.Set(badAnnotation) && badAnnotation != nil {
		p.opts.Log.WithError(badAnnotation).Warn("A GPU cannot be left out")
		p.opts.Events.WarnNode(eventreason.BadAnnotation, badAnnotation)
	}
	return settings
}

func (p *Publisher) warnShortfalls(cards []offers.Card) {
	for _, card := range cards {
		if card.Shortfall != "" && card.Shortfall != p.shortfalls[card.Name] {
			p.opts.Log.WithField("device", card.Name).WithField("reason", card.Shortfall).Warn("A GPU offers less than it could")
			p.opts.Events.WarnNode(eventreason.GPUNotOffered, fmt.Errorf("%s: %s", card.Name, card.Shortfall))
		}
		p.shortfalls[card.Name] = card.Shortfall
	}
}

// detect asks the API server once, and again after an upgrade or a slice that it has not kept.
func (p *Publisher) detect(ctx context.Context, node *corev1.Node) error {
	if p.rejected.Swap(false) || p.detectedAt != node.Status.NodeInfo.KubeletVersion {
		p.detected = false
	}
	if p.detected {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, allocation.APITimeout)
	defer cancel()
	found, err := features.Detect(ctx, p.opts.Client, p.opts.DriverName, p.opts.NodeName)
	if apierrors.IsNotFound(err) {
		return pools.ErrNoDRA
	} else if err != nil {
		return errors.Join(errors.New("cannot tell which features the API server has"), err)
	}
	// Control planes are upgraded before nodes, so the scheduler is at least as new as the kubelet.
	found.SharesSkipCounters = !p.opts.State.Node.KubeletAtLeast(features.SharesUseCountersSince)
	p.features, p.detected, p.detectedAt = found, true, node.Status.NodeInfo.KubeletVersion
	for lack, lacking := range map[string]bool{
		"The cluster has no partitionable devices (feature gate DRAPartitionableDevices), so MIG partitions come from layouts": found.Counters == features.NoCounters,
		"The cluster has no device taints (feature gate DRADeviceTaints), so unhealthy GPUs are withdrawn":                     !found.Taints,
		"The cluster has no consumable capacity (feature gate DRAConsumableCapacity), so devices are not offered in shares":    !found.Shares && p.opts.Settings.Shares != offers.Shares{},
		"Pods show their GPUs' health in their status from Kubernetes 1.36; here only Events tell of it":                       p.opts.State.Node.KubeletMinor() < minorWithHealth,
	} {
		if lacking {
			p.opts.Log.Info(lack)
		}
	}
	if found.Shares && p.opts.Settings.Shares != (offers.Shares{}) && p.opts.State.Node.KubeletMinor() < minorWithSoundShares {
		p.opts.Log.Warn("Kubernetes 1.34's scheduler passes over a node's other GPUs once the first is full; upgrade it, or switch shares off")
	}
	return nil
}
