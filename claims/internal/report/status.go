package report

import (
	"cmp"
	"slices"

	"github.com/gpugraft/gpugraft/claims/internal/hardware"
	"github.com/gpugraft/gpugraft/claims/internal/offers"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/status"
)

// View shows the node to gpugraft status and to Prometheus.
type View struct {
	State    *state.State
	Store    *store.Store
	NodeName string
	// Offered reports false unless this instance leads.
	Offered func() ([]offers.Card, bool)
}

// Status comes as far as it can even with an error.
func (v View) Status() (status.Node, error) {
	now := v.State.Snapshot()
	var records []store.Claim
	_, err := v.Store.EachClaim(func(record *store.Claim) { records = append(records, *record) })
	slices.SortFunc(records, func(a, b store.Claim) int { return cmp.Compare(a.UID, b.UID) })
	cards, leading := v.Offered()
	node := status.Node{Node: v.NodeName, DriverVersion: now.Inventory.DriverVersion, Leading: leading, GPUs: []status.GPU{}}
	node.WatchPaused = now.Pause.Reason
	for _, card := range now.Inventory.All() {
		_, troubled := card.Trouble()
		gpu := status.GPU{
			Name: card.Name, Index: card.Index, UUID: card.UUID, PCIAddress: card.PCIAddress, ProductName: card.ProductName,
			MIGEnabled: card.InMIGMode(), Healthy: !troubled, Fault: card.Fault, Quarantine: card.Quarantine, Excluded: v.State.Excludes(card),
			Unready: card.Unready, VFIO: card.VFIO.Bound, RecoveryAction: card.RecoveryAction,
		}
		if reason := now.Unwatched[card.Name]; reason != nil {
			gpu.Unwatched = reason.Error()
		}
		for _, offered := range cards {
			if offered.UUID == card.UUID {
				gpu.Offered, gpu.Shortfall = len(offered.Devices), offered.Shortfall
			}
		}
		for _, existing := range card.Existing() {
			handMade := slices.ContainsFunc(card.MIG.HandMade(), func(i device.Instance) bool { return i.Placement == existing.Partition.Placement })
			gpu.Partitions = append(gpu.Partitions, status.Partition{Name: existing.Name, UUID: existing.UUID, Profile: existing.Partition.ProfileName(), HandMade: handMade})
		}
		v.addClaims(&gpu, records, slices.Clone(now.Holders))
		node.GPUs = append(node.GPUs, gpu)
	}
	return node, err
}

func (v View) addClaims(gpu *status.GPU, records []store.Claim, holders []device.Holder) {
	// add lists a partition that is newer than the last scan too, or that has gone since.
	add := func(partition status.Partition, claim status.Claim) {
		if partition.Profile == "" {
			gpu.Claims = append(gpu.Claims, claim)
			return
		}
		i := slices.IndexFunc(gpu.Partitions, func(p status.Partition) bool { return p.Name == partition.Name })
		if i < 0 {
			i, gpu.Partitions = len(gpu.Partitions), append(gpu.Partitions, partition)
		}
		gpu.Partitions[i].Claims, gpu.Partitions[i].Lost = append(gpu.Partitions[i].Claims, claim), partition.Lost
	}
	holders = slices.DeleteFunc(holders, func(h device.Holder) bool { return device.CardOf(h.Device) != gpu.Name })
	slices.SortFunc(holders, func(a, b device.Holder) int { return cmp.Compare(a.Container.String(), b.Container.String()) })
	take := func(claimUID, request, name string) (containers []status.Container) {
		holders = slices.DeleteFunc(holders, func(h device.Holder) bool {
			match := h.ClaimUID == claimUID && h.Request == request && h.Device == name
			if match {
				containers = append(containers, status.Container{Pod: h.Container.Pod.Name, Name: h.Container.Name, ID: h.Container.ID})
			}
			return match
		})
		return containers
	}
	for _, record := range records {
		for _, use := range record.Devices {
			if use.CardUUID() != gpu.UUID && (!use.IsVFIO() || device.CardOf(use.Name) != gpu.Name) {
				continue
			}
			claim := status.Claim{
				Namespace: record.Namespace, Name: record.Name, Request: use.Request, State: record.State(), AdminAccess: use.AdminAccess,
				Shared: use.Shared, TimeSlice: use.TimeSlice, MPS: use.MPS.Daemon != "", Power: use.Power, Containers: take(record.UID, use.Request, use.Name),
			}
			add(status.Partition{Name: use.Name, UUID: use.UUID, Profile: use.Partition.ProfileName(), Lost: !record.Pending && hardware.CheckPartition(v.State.GPUs, use.Device) != nil}, claim)
		}
	}
	for len(holders) > 0 {
		h := holders[0]
		add(status.Partition{Name: h.Device, UUID: h.UUID, Profile: h.Profile}, status.Claim{
			Namespace: h.Container.Pod.Namespace, Name: h.Claim, Request: h.Request, State: "gone", AdminAccess: h.AdminAccess,
			Containers: take(h.ClaimUID, h.Request, h.Device),
		})
	}
}
