package prepare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/config"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/device"
)

// plan checks a claim against the hardware, and returns its pending record.
func (p *Preparer) plan(ctx context.Context, claim *resourceapi.ResourceClaim) (store.Claim, error) {
	allocated := allocation.Of(claim, p.opts.Claims.Driver)
	configs, err := config.Parse(allocated)
	if err == nil && len(allocated.Results) > 0 {
		err = p.checkSpec(claim, allocated)
	}
	if err != nil {
		return store.Claim{}, err
	}
	inventory, err := p.opts.GPUs.Inventory()
	if err != nil {
		return store.Claim{}, device.Transient(err)
	}
	record := store.Claim{
		Namespace: claim.Namespace, Name: claim.Name, UID: string(claim.UID),
		Allocation: allocated.Digest(), BootID: p.opts.Store.BootID, PreparedAt: time.Now().UTC(), Pending: true,
	}
	uses := make([]device.Use, len(allocated.Results))
	for i, result := range allocated.Results {
		if uses[i], err = p.planUse(inventory, result); err != nil {
			return store.Claim{}, err
		}
		if uses[i].Options, err = configs.Options(result, p.opts.AllowedExtraDevices); err != nil {
			return store.Claim{}, err
		}
		if uses[i].Power, err = configs.Power(result, uses[i], p.opts.Power); err != nil {
			return store.Claim{}, err
		}
	}
	// A claim that is allocated anew may meet its own old daemon.
	if err := configs.Share(uses, fmt.Sprintf("%s-%.6s", record.UID, record.Allocation)); err != nil {
		return store.Claim{}, err
	}
	for i, use := range uses {
		record.Devices = append(record.Devices, store.NewDevice(allocated.Results[i].Request, use, inventory))
	}
	if err := cmp.Or(disagreement(&record, &record), p.addMetadata(&record, claim, inventory)); err != nil {
		return store.Claim{}, err
	}
	if err := p.planSlots(ctx, &record, allocated); err != nil {
		return store.Claim{}, err
	}
	return record, nil
}

func (p *Preparer) planUse(inventory device.Inventory, result resourceapi.DeviceRequestAllocationResult) (device.Use, error) {
	card, _ := inventory.Holding(result.Device)
	found, ok := inventory.Device(result.Device)
	if !ok && allocation.IsAdmin(result) {
		if !card.VFIO.Rebound {
			card, _ = device.Inventory{GPUs: inventory.Lost}.Card(result.Device)
		}
		found, ok = card.Device(result.Device) // Monitoring has to start whatever the fault.
	} else if !ok && card.VFIO.Rebound {
		return device.Use{}, device.Transient(fmt.Errorf("%s has not come back from VFIO yet", card.Name))
	}
	if !ok || result.Pool != p.opts.NodeName {
		return device.Use{}, fmt.Errorf("status.allocation.devices.results: unknown device %q in pool %q for the request %s: node %s offers no such GPU; recreate the pod to have the claim allocated again",
			result.Device, result.Pool, result.Request, p.opts.NodeName)
	}
	use := device.Use{Device: found, AdminAccess: allocation.IsAdmin(result), ShareID: allocation.ShareID(result)}
	if use.IsVFIO() && use.AdminAccess {
		return device.Use{}, fmt.Errorf("%s can have one user alone, so the request %s cannot have adminAccess", use.Name, result.Request)
	}
	if use.Monitor && !use.AdminAccess {
		return device.Use{}, fmt.Errorf("%s shows every partition of its GPU, so the request %s needs adminAccess: true", use.Name, result.Request)
	}
	// Config may name a partition by the UUID that it is published with.
	if i := slices.IndexFunc(card.Existing(), func(existing device.Device) bool { return existing.Name == use.Name }); i >= 0 {
		use.UUID = card.Existing()[i].UUID
	}
	if use.ShareID != "" {
		use.Share = p.opts.Entitlements.ShareOf(result)
		if use.Shared = use.Share.Fraction(card.MemoryOf(found)) < 1; use.Shared {
			use.MPS.MemoryLimit = use.Share.MemoryBytes
		}
	}
	return use, nil
}

// disagreement reports a setting that two claims want differently, on a GPU that they share.
func disagreement(record, other *store.Claim) error {
	for _, ours := range record.Devices {
		if ours.TimeSlice == "" {
			continue
		}
		for _, theirs := range other.Devices {
			if ours.Name == theirs.Name && theirs.TimeSlice != "" && ours.TimeSlice != theirs.TimeSlice {
				return fmt.Errorf("sharing.timeSlicingConfig.interval: the request %s wants %s, but a share of the claim %s has set %s to %s; a GPU has one time slice, so ask for that or for none",
					ours.Request, ours.TimeSlice, other, ours.Name, theirs.TimeSlice)
			}
		}
	}
	return nil
}

// admit refuses a card that has been taken out of service since the claim was allocated.
func (p *Preparer) admit(planned store.Claim, tolerates tolerance) error {
	if p.opts.Holders.Hold(planned.UID) {
		return nil // Only its record has to be made anew.
	}
	if planned.HasSlot() && len(planned.Holding()) == 0 {
		return nil // The GPUs may well be another driver's.
	}
	if err := p.opts.Withheld.Err(); err != nil && !errors.Is(err, device.ErrOtherMode) {
		return device.Transient(err)
	}
	inventory, _ := p.opts.GPUs.Inventory()
	for _, wanted := range planned.Devices {
		card, _ := inventory.Holding(wanted.Name)
		if card.Resetting && !wanted.AdminAccess {
			return device.Transient(fmt.Errorf("%s is being reset", card.Name))
		}
		if trouble, ok := card.Trouble(); ok && !wanted.AdminAccess && !tolerates(wanted, card) {
			return fmt.Errorf("%s takes no new work (%s: %s); recreate the pod to have the claim allocated again", card.Name, trouble.Kind, trouble.Reason)
		}
		if card.Unready != "" && !wanted.AdminAccess && !wanted.IsVFIO() {
			return device.Transient(fmt.Errorf("CUDA cannot start on %s: %s", card.Name, card.Unready))
		}
	}
	return nil
}
