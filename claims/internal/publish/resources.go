package publish

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"k8s.io/dynamic-resource-allocation/deviceattribute"

	"github.com/gpugraft/gpugraft/claims/internal/checkpoint"
	"github.com/gpugraft/gpugraft/claims/internal/features"
	"github.com/gpugraft/gpugraft/claims/internal/offers"
	"github.com/gpugraft/gpugraft/claims/internal/pluginconfig"
	"github.com/gpugraft/gpugraft/claims/internal/pools"
	"github.com/gpugraft/gpugraft/claims/internal/resources"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/internal/eventreason"
)

// decideResources is decide for device-plugin mode. reason, unless nil, is why the GPUs are withheld.
func (p *Publisher) decideResources(ctx context.Context, now state.Snapshot, reason error) (err error) {
	if !p.noSlices {
		// An instance in DRA mode leaves its slices to the next.
		if err = p.gpus.Withdraw(ctx, p.opts.SameName.Err() != nil); errors.Is(err, pools.ErrNoDRA) {
			err = nil
		}
		p.noSlices = err == nil
	}
	var offered []resources.Resource
	switch reason = cmp.Or(reason, err); {
	case len(now.Inventory.All()) == 0:
	case reason != nil:
		p.setDecision(withdrawn)
	default:
		offered, reason = p.resources(now)
	}
	p.withhold(reason)
	p.opts.DevicePlugin.Offer(offered)
	return err
}

func (p *Publisher) resources(now state.Snapshot) ([]resources.Resource, error) {
	config, err := p.loadConfig(now)
	if err != nil {
		return nil, err
	}
	// A device plugin's list is fixed in advance, so its partitions come from layouts. It marks a bad GPU, as a taint does.
	basis := offers.State{Inventory: now.Inventory, Settings: p.settings(), Features: features.Set{Taints: true}, Held: Held(now)}
	for name := range basis.Held {
		basis.Held[name] = offers.Holding{} // Replicas are no shares of the scheduler's.
	}
	cards := basis.Decide()
	for i, card := range cards {
		if config.MIGStrategy == pluginconfig.None && card.InMIGMode() && !card.Excluded {
			cards[i].Devices, cards[i].Shortfall = nil, "it is in MIG mode, and offers nothing: the MIG strategy is none"
		}
	}
	if next := (&decision{cards: cards, config: config}); !reflect.DeepEqual(p.decided.Load(), next) {
		p.warnShortfalls(cards)
		p.setDecision(next)
	}
	held, err := checkpoint.Read(p.opts.HostRoot)
	if err != nil {
		return nil, err
	}
	held = slices.DeleteFunc(held, func(entry checkpoint.Entry) bool { return !entry.Own() || p.living(entry.PodUID) == "" })
	return resources.State{Cards: cards, Config: config, Held: held, NUMANode: p.numaNode}.Decide()
}

// loadConfig stays with the last config that could be read, so that a bad edit does not take every node's GPUs away.
func (p *Publisher) loadConfig(now state.Snapshot) (pluginconfig.Config, error) {
	config, problem := p.opts.Configs.Load(now.Node.Labels)
	switch {
	case problem == nil:
		if p.config = &config; len(config.Ignored) > 0 {
			problem = fmt.Errorf("the device plugin's config has what gpugraft ignores: %.900q", strings.Join(config.Ignored, ", "))
		}
	case p.config == nil:
		return config, problem
	default:
		problem = fmt.Errorf("the config that was read before stays in force until the driver restarts: %w", problem)
	}
	if p.badConfig.Set(problem) && problem != nil {
		p.opts.Log.WithError(problem).Warn("The device plugin's config is not applied in whole")
		p.opts.Events.WarnNode(eventreason.ConfigIgnored, problem)
	}
	return *p.config, nil
}

func (p *Publisher) numaNode(pciAddress string) int64 {
	if found, err := deviceattribute.GetNUMANodeAttributeByPCIBusID(pciAddress, deviceattribute.ScalarAttribute, deviceattribute.WithFS(p.opts.Sysfs)); err == nil && found.Value.IntValue != nil {
		return *found.Value.IntValue
	}
	return resources.NoNUMANode
}
