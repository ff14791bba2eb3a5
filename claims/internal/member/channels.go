package member

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/domain"
)

// Find returns the channel that a claim in a namespace is to have. Only the controller's record counts: the config merely points to it.
func (m *Member) Find(ctx context.Context, namespace string, config domain.Config) (device.Channel, error) {
	inventory, err := m.opts.State.GPUs.Inventory()
	if err != nil {
		return device.Channel{}, device.Transient(err)
	}
	clique, err := inventory.Clique()
	if err == nil && clique != "" {
		err = m.opts.IMEX.IMEX(ctx).Err
	}
	if err != nil {
		return device.Channel{}, err
	}
	channel, err := m.lookUp(ctx, namespace, config)
	if clique == "" {
		channel.Number, channel.All = 0, false // As with NVIDIA's driver, one manifest serves nodes with and without a clique.
	}
	return channel, err
}

func (m *Member) lookUp(ctx context.Context, namespace string, config domain.Config) (device.Channel, error) {
	ctx, cancel := context.WithTimeout(ctx, allocation.APITimeout)
	defer cancel()
	stored, err := domain.Fetch(ctx, m.records, domain.AssignmentsName)
	if err != nil {
		return device.Channel{}, device.Transient(err)
	}
	assigned, err := domain.Decode[domain.Assignments](stored)
	if err != nil {
		return device.Channel{}, err
	}
	i := slices.IndexFunc(assigned.Channels, func(a domain.Assignment) bool {
		return a.Namespace == namespace && a.DomainUID == config.DomainID && a.Ref == config.ChannelRef && !a.Retiring
	})
	// The words are the same for another namespace's domain and for none, so they tell a tenant nothing.
	if i < 0 {
		return device.Channel{}, fmt.Errorf("no ComputeDomain in the namespace %s has a channel under the domainID %.40q and the channelRef %.80q; "+
			"use the template of a domain in that namespace, and see whether kubectl describe computedomain names a problem", namespace, config.DomainID, config.ChannelRef)
	}
	channel := assigned.Channels[i].Channel
	if config.AllocationMode == domain.All && !channel.All {
		return device.Channel{}, fmt.Errorf("allocationMode All would open every tenant's channel; it needs the ComputeDomain %s to ask for it, and the namespace %s in the chart's computeDomains.allChannelsNamespaces",
			channel.Domain, namespace)
	}
	channel.All = config.AllocationMode == domain.All
	return channel, nil
}

// Confirm is for a claim whose pending record is in the store. The node first reports the channel and then reads its
// assignment, where the controller first retires that and then reads the reports. So one of the two sees the other.
func (m *Member) Confirm(ctx context.Context, record store.Claim) error {
	for _, own := range slices.Compact(heldBy(&record)) {
		if slices.ContainsFunc(m.held(nil), func(a domain.Assignment) bool {
			return a.Number == own.Number && (a.DomainUID != own.DomainUID || a.Ref != own.Ref)
		}) {
			return device.Transient(fmt.Errorf("another domain's claim or container still has %s on this node", own.Channel))
		}
		limited, cancel := context.WithTimeout(ctx, allocation.APITimeout)
		err := m.report(limited, func(report *domain.Report) { report.PreparedAt = time.Now().UTC() })
		if cancel(); err != nil {
			return device.Transient(err)
		}
		if now, err := m.lookUp(ctx, own.Namespace, domain.Config{DomainID: own.DomainUID, ChannelRef: own.Ref}); err != nil {
			return err
		} else if now.Number != own.Number {
			return device.Transient(fmt.Errorf("the ComputeDomain %s has been given another channel meanwhile", own.Domain))
		}
	}
	return nil
}

func heldBy(record *store.Claim) (held []domain.Assignment) {
	for _, d := range record.Devices {
		if d.Channel.Number != 0 {
			held = append(held, domain.Assignment{Namespace: record.Namespace, Channel: d.Channel})
		}
	}
	return held
}

// held lists the channels of the node's records and containers. Where a record cannot be read, those that were reported stay.
func (m *Member) held(reported []domain.Assignment) (held []domain.Assignment) {
	unreadable, err := m.opts.State.Store.EachClaim(func(record *store.Claim) { held = append(held, heldBy(record)...) })
	if err != nil || len(unreadable) > 0 {
		held = append(held, reported...)
	}
	// A new container becomes a holder and then reads its record, so in this order one of the two is seen.
	for _, holder := range m.opts.State.Holders.OfSlots() {
		if holder.Channel.Number != 0 {
			held = append(held, domain.Assignment{Namespace: holder.Container.Pod.Namespace, Channel: holder.Channel})
		}
	}
	for i := range held {
		held[i].All = false
	}
	slices.SortFunc(held, func(a, b domain.Assignment) int {
		return cmp.Or(a.Number-b.Number, cmp.Compare(a.DomainUID, b.DomainUID), cmp.Compare(a.Ref, b.Ref))
	})
	return slices.Compact(held)
}

func (m *Member) reportName() string { return domain.ReportPrefix + m.opts.NodeName }

// report changes the node's report, with the channels that it holds by the time that it has read the old one.
func (m *Member) report(ctx context.Context, change func(*domain.Report)) error {
	node := m.opts.State.Node.Get()
	if node == nil {
		return errors.New("the API server has not listed the Node yet")
	}
	owner := metav1.OwnerReference{APIVersion: corev1.SchemeGroupVersion.String(), Kind: "Node", Name: node.Name, UID: node.UID}
	for {
		stored, err := domain.Fetch(ctx, m.records, m.reportName())
		if err != nil {
			return err
		}
		report, _ := domain.Decode[domain.Report](stored) // The node knows all that a damaged one had.
		report.Held = m.held(report.Held)
		change(&report)
		if err := domain.Store(ctx, m.records, m.reportName(), stored, report, owner); !domain.IsStale(err) {
			return err
		}
	}
}
