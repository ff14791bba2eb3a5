package prepare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/entitle"
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

// processesLimit is how long Prepare waits for NVML's list of processes.
const processesLimit = 2 * time.Second

// ErrStillAllocated is why Evict leaves a record.
var ErrStillAllocated = errors.New("the API server says that it is still allocated")

// contested returns a device of b's that a cannot be prepared beside, or "".
func contested(a, b *store.Claim) string {
	for i := range b.Devices {
		for j := range a.Devices {
			if theirs := &b.Devices[i]; theirs.Conflicts(a.Devices[j].Use) {
				return theirs.Name
			}
		}
	}
	return ""
}

// heldError passes when a container exits.
type heldError struct {
	error
	containerID string
}

func stillHeld(what string, holder device.Holder) error {
	return device.Transient(heldError{fmt.Errorf("%s is still held by %s (ID %.13s) through the claim %s; it is free once that container has exited",
		what, holder.Container, holder.Container.ID, holder.Claim), holder.Container.ID})
}

// checkHolders refuses a device that another claim's container still has. After a
// force deletion the scheduler takes it for free, and only the runtime knows better.
func (p *Preparer) checkHolders(record store.Claim) error {
	inventory, _ := p.opts.GPUs.Inventory()
	wanted := record.Uses()
	cards := device.Cards(wanted)
	running := p.opts.Holders.Hold(record.UID) // Then its shares have been let in, and only its record is made anew.
	for _, holder := range p.opts.Holders.Where(func(h *device.Holder) bool {
		return slices.Contains(cards, device.CardOf(h.Device)) && h.ClaimUID != record.UID
	}) {
		theirs, known := inventory.Device(holder.Device)
		shared := holder.ShareID != "" && running || p.leavesRoom(holder)
		if known && slices.ContainsFunc(wanted, device.Use{Device: theirs, AdminAccess: holder.AdminAccess, Shared: shared}.Conflicts) {
			return stillHeld(holder.Device, holder)
		}
	}
	if running {
		return nil
	}
	return p.checkRoom(record, inventory)
}

// checkNodes refuses a partition that has got the IDs of one that was destroyed
// under a living container. That one's device nodes would now open this one.
func (p *Preparer) checkNodes(record store.Claim) error {
	for _, prepared := range record.Devices {
		if !prepared.IsPartition() || prepared.AdminAccess {
			continue
		}
		nodes, err := p.opts.GPUs.PartitionNodes(prepared.Device)
		if err != nil {
			return device.Transient(err)
		}
		// A container that was given this very partition has them by right, as under a fellow share.
		having := p.opts.Holders.Where(func(h *device.Holder) bool { return slices.Contains(h.Nodes, nodes[len(nodes)-1]) })
		for _, holder := range having {
			if !holder.AdminAccess && !slices.ContainsFunc(having, func(h device.Holder) bool { return h.Container.ID == holder.Container.ID && h.Device == prepared.Name }) {
				return stillHeld("the instance ID of "+prepared.Name+", which a destroyed partition had,", holder)
			}
		}
	}
	return nil
}

// checkProcesses refuses a device on which a container has left a compute process.
// The node's own programs are no tenants, and neither is admin access. If NVML
// cannot tell, the runtime's word that no container holds the device has to do.
func (p *Preparer) checkProcesses(ctx context.Context, record store.Claim) error {
	exclusive := slices.DeleteFunc(record.Holding(), func(use device.Use) bool { return use.Shared })
	if !record.Pending || len(exclusive) == 0 || p.opts.Holders.Hold(record.UID) {
		return nil
	}
	for _, wanted := range exclusive {
		processes, err := deadline.Run(ctx, processesLimit, func(context.Context) ([]device.Process, error) { return p.opts.GPUs.Processes(wanted.Device) })
		if err != nil {
			p.opts.Log.WithError(err).WithField("claim", record.String()).Warn("Cannot look for leftover processes")
			return nil
		}
		for _, process := range processes {
			admin := len(p.opts.Holders.Where(func(h *device.Holder) bool { return h.AdminAccess && h.Container.ID == process.ContainerID })) > 0
			switch {
			case process.Command == "":
				return device.Transient(fmt.Errorf("%s still has the context of process %d, which has exited; if that lasts, reset the GPU", wanted.Name, process.PID))
			case process.ContainerID != "" && !admin:
				return device.Transient(fmt.Errorf("%s still has an earlier tenant's process %d (%q, container %.13s); it is free once that has exited",
					wanted.Name, process.PID, process.Command, process.ContainerID))
			}
		}
	}
	return nil
}

// Evict deletes a record whose allocation no longer exists, or says why it
// stays. An API server that cannot be reached proves nothing.
func (p *Preparer) Evict(ctx context.Context, record store.Claim) error {
	if allocated, err := p.isAllocated(ctx, record); err != nil {
		return err
	} else if allocated {
		return ErrStillAllocated
	}
	removed, err := p.Forget(ctx, record.UID, func(now store.Claim, err error) bool {
		return err == nil && now.PreparedAt.Equal(record.PreparedAt)
	})
	if removed {
		p.opts.Log.WithField("claim", record.String()).Info("Removed the record of an allocation that no longer exists")
	}
	return err
}

func (p *Preparer) isAllocated(ctx context.Context, record store.Claim) (bool, error) {
	if record.FromKubelet {
		return p.kubeletHas(ctx, record)
	}
	claim, err := p.opts.Claims.Get(ctx, record.Namespace, record.Name)
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	return err == nil && p.opts.Claims.IsLive(claim, record.UID, record.Allocation), err
}

// leavesRoom reports whether a holder's use lets others have shares of the device, if they fit.
func (p *Preparer) leavesRoom(holder device.Holder) bool {
	if holder.ShareID == "" || holder.Share != (device.Share{}) {
		return holder.ShareID != ""
	}
	// The first release noted that only in the claim's record.
	record, _ := p.opts.Store.Claims.Get(holder.ClaimUID)
	return slices.ContainsFunc(record.Devices, func(prepared store.Device) bool { return prepared.ShareID == holder.ShareID && prepared.Shared })
}

// checkRoom refuses a share that fits only because the scheduler no longer counts one whose container lingers.
func (p *Preparer) checkRoom(record store.Claim, inventory device.Inventory) error {
	for _, wanted := range record.Holding() {
		lingering := p.opts.Holders.Where(func(h *device.Holder) bool {
			return wanted.Shared && h.Device == wanted.Name && h.ClaimUID != record.UID && !h.AdminAccess && !pods.Live(p.opts.Entitlements.Pods.Get(h.Container.Pod))
		})
		if len(lingering) == 0 {
			continue
		}
		var shares []device.Share
		for _, use := range record.Holding() {
			if use.Name == wanted.Name {
				shares = append(shares, use.Share)
			}
		}
		for _, a := range entitle.InUse(p.opts.Entitlements.Live(), p.opts.Holders.All()) {
			if a.Device == wanted.Name && a.ClaimUID != record.UID {
				shares = append(shares, a.Share)
			}
		}
		if card, _ := inventory.Card(wanted.Name); !device.SharesFit(shares, card.MemoryOf(wanted.Device)) {
			return stillHeld(fmt.Sprint("a part of ", wanted.Name), lingering[0])
		}
	}
	return nil
}

// Unclaimed returns a *device.HeldError while a claim has any part of a card. Admin access does not count.
func (p *Preparer) Unclaimed(ctx context.Context, card device.GPU) error {
	ctx, cancel := context.WithTimeout(ctx, allocation.APITimeout)
	defer cancel()
	// Passing through the lock waits out a claim that is being reserved.
	unlock, err := p.opts.Store.Lock(ctx, card.UUID, card.Name)
	if err != nil {
		return device.Transient(fmt.Errorf("lock the store: %w", err))
	}
	unlock()
	held, onCard := &device.HeldError{}, func(use device.Use) bool { return !use.AdminAccess && device.CardOf(use.Name) == card.Name }
	_, err = p.opts.Store.EachClaim(func(record *store.Claim) {
		if slices.ContainsFunc(record.Uses(), onCard) {
			held.Claims = append(held.Claims, record.String())
		}
	})
	uses, demandErr := p.Demand()
	switch err = cmp.Or(err, demandErr); {
	case err != nil:
		return device.Transient(fmt.Errorf("read the store: %w", err))
	case len(held.Claims) > 0:
		slices.Sort(held.Claims)
		return held
	case slices.ContainsFunc(uses, onCard):
		return device.Transient(errors.New("a container has it, whose claim has no record that can be read"))
	}
	return nil
}
