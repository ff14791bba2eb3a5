package prepare

import (
	"context"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

// releaseLimit is how long Unprepare waits for hardware that is in use or slow.
const releaseLimit = 20 * time.Second

// Unprepare deletes a claim's record. It succeeds with neither NVML, the runtime nor the API server.
// release, unless nil, undoes the claim's changes. What that leaves is collected later, and keeps the next claim from those devices until then.
func (p *Preparer) Unprepare(ctx context.Context, uid string) (removed bool, release func(context.Context), err error) {
	var record store.Claim
	removed, err = p.Forget(ctx, uid, func(stored store.Claim, _ error) bool { record = stored; return true })
	if !removed || p.opts.GPUs.Fits(record.Uses()) { // Then nothing has been changed on its cards.
		return removed, nil, err
	}
	return true, func(ctx context.Context) {
		err := deadline.Do(ctx, releaseLimit, func(ctx context.Context) error {
			return RetryTransient(ctx, func() error { return p.release(ctx, record) })
		})
		if err != nil {
			p.opts.Log.WithError(err).WithField("claim", record.String()).Warn("Cannot undo a claim's changes yet")
		}
	}, err
}

// release undoes what only a record that has gone needed. Only the leader knows
// the layouts, so where there are any another instance leaves it to that one.
func (p *Preparer) release(ctx context.Context, record store.Claim) error {
	if _, known := p.opts.Standing(); !known {
		return nil
	}
	return p.opts.GPUs.Release(ctx, record.Holding(), p.DemandWithLayouts)
}

// Demand lists what the node's claims need of the hardware. Where a record is
// unreadable, or a container has outlived it, that is everything on its devices.
func (p *Preparer) Demand() (uses []device.Use, err error) {
	type held struct{ claimUID, device string }
	recorded := map[held]bool{}
	unreadable, err := p.opts.Store.EachClaim(func(record *store.Claim) {
		for _, prepared := range record.Devices {
			uses, recorded[held{record.UID, prepared.Name}] = append(uses, prepared.Use), true
		}
	})
	if err != nil {
		return nil, err
	}
	guess := func(a device.Assignment) {
		uses = append(uses, device.Use{Device: device.Device{Name: a.Device}, AdminAccess: a.AdminAccess, MPS: device.MPS{Daemon: a.ClaimUID}, Unknown: true})
	}
	for _, holder := range slices.Concat(p.opts.Holders.All(), p.opts.Holders.OfSlots()) {
		if !recorded[held{holder.ClaimUID, holder.Device}] {
			guess(holder.Assignment)
		}
	}
	if len(unreadable) > 0 {
		for _, found := range p.opts.Entitlements.All() {
			for _, a := range found.WithSlots() {
				if unreadable[a.ClaimUID] != nil {
					guess(a)
				}
			}
		}
	}
	return uses, nil
}

// DemandWithLayouts also keeps the partitions that are to exist with no claim.
func (p *Preparer) DemandWithLayouts() ([]device.Use, error) {
	uses, err := p.Demand()
	standing, _ := p.opts.Standing()
	for _, partition := range standing {
		uses = append(uses, device.Use{Device: partition})
	}
	return uses, err
}
