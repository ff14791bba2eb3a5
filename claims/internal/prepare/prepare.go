// Package prepare reserves a claim's devices, has the hardware changed for it, and
// undoes that. It alone writes the claims' records, and knows nothing of the kubelet's types.
package prepare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/sirupsen/logrus"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/cache"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/config"
	"github.com/gpugraft/gpugraft/claims/internal/entitle"
	"github.com/gpugraft/gpugraft/claims/internal/hardware"
	"github.com/gpugraft/gpugraft/claims/internal/holders"
	"github.com/gpugraft/gpugraft/claims/internal/pools"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

// HardwareLimit bounds the waits of a change to the hardware that has begun. It
// is seen through even if its caller has gone, so that the next call finds it done.
const HardwareLimit = 2 * time.Minute

// Options configure a Preparer.
type Options struct {
	NodeName, HostRoot  string
	Sysfs               fs.ReadLinkFS
	Claims              allocation.Client
	Store               *store.Store
	GPUs                hardware.GPUs
	Holders             *holders.Holders
	Entitlements        *entitle.Entitlements
	AllowedExtraDevices []device.Extra
	Power               config.PowerPolicy
	// Withheld says why GPUs that work are not offered.
	Withheld *condition.Condition
	// Standing returns the partitions that are to exist with no claim, if this instance knows them.
	Standing func() ([]device.Device, bool)
	// Channels is nil where compute domains are off.
	Channels Channels
	// Prepared is told of each claim that has become so.
	Prepared func(*resourceapi.ResourceClaim)
	Log      logrus.FieldLogger
}

// Preparer is safe for concurrent use, also beside another instance's.
type Preparer struct {
	opts Options
	// failures holds each allocation's last one, checked when its settings were last found in place, and started when each container last did.
	failures, checked, started *cache.Expiring
}

// New does no I/O.
func New(opts Options) *Preparer {
	return &Preparer{opts, cache.NewExpiring(), cache.NewExpiring(), cache.NewExpiring()}
}

// Prepare makes one attempt at a claim: it writes the intent, changes the
// hardware, and writes the result. After an error all is as it was.
func (p *Preparer) Prepare(ctx context.Context, claim *resourceapi.ResourceClaim) (store.Claim, error) {
	planned, err := p.plan(ctx, claim)
	if err != nil {
		return store.Claim{}, err
	}
	results := allocation.Of(claim, p.opts.Claims.Driver).Results
	record, fresh, err := p.prepare(ctx, planned, func(d store.Device, card device.GPU) bool {
		return slices.ContainsFunc(results, func(result resourceapi.DeviceRequestAllocationResult) bool {
			return result.Request == d.Request && pools.Tolerates(allocation.RequestOf(claim, result).Tolerations, card)
		})
	})
	if fresh {
		p.opts.Prepared(claim)
	}
	return record, err
}

// tolerance reports whether the request behind a device takes a card that has a fault or is in quarantine.
type tolerance func(store.Device, device.GPU) bool

// prepare also reports whether this call has done any of the work.
func (p *Preparer) prepare(ctx context.Context, planned store.Claim, tolerates tolerance) (record store.Claim, fresh bool, err error) {
	if err := p.opts.Holders.WaitConnected(ctx); err != nil {
		// A holder is the better reason: its stop may be what keeps the NRI plugin away.
		return store.Claim{}, false, cmp.Or(p.checkHolders(planned), fmt.Errorf("containers would start without their GPU: %w", err))
	}
	record, err = p.reserve(ctx, planned, tolerates)
	if err == nil && (record.Pending || p.lostPartition(record) != nil) {
		record, err = p.complete(ctx, record)
	} else if err == nil && !record.PreparedAt.Equal(planned.PreparedAt) {
		return record, false, nil
	}
	if err != nil {
		return store.Claim{}, false, err
	}
	p.opts.Log.WithFields(logrus.Fields{"claim": record.String(), "devices": len(record.Devices)}).Info("Prepared a claim")
	return record, true, nil
}

// complete does the work on the hardware that a stored record still needs.
func (p *Preparer) complete(ctx context.Context, record store.Claim) (store.Claim, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), HardwareLimit)
	defer cancel()
	prepared, err := p.changeHardware(ctx, record)
	if err == nil {
		if err = p.markPrepared(ctx, prepared); err != nil && !p.opts.GPUs.Fits(record.Uses()) {
			err = p.backOff(record, err)
		}
	}
	if err != nil {
		p.rollBack(ctx, record)
	} else {
		p.noteChecked(prepared, time.Now())
	}
	return prepared, err
}

// reserve returns the record that stands for an allocation, which may be an earlier call's.
func (p *Preparer) reserve(ctx context.Context, planned store.Claim, tolerates tolerance) (store.Claim, error) {
	for {
		record, conflicting, err := p.tryReserve(ctx, planned, tolerates)
		if conflicting == nil {
			return record, err
		}
		if err := p.Evict(ctx, *conflicting); err != nil {
			if errors.Is(err, ErrStillAllocated) && contested(&planned, conflicting) == "" {
				return store.Claim{}, disagreement(&planned, conflicting)
			}
			return store.Claim{}, device.Transient(fmt.Errorf("%s is still prepared for the claim %s: %w", cmp.Or(contested(&planned, conflicting), "a share"), conflicting, err))
		}
	}
}

// tryReserve stores a record, unless its GPUs are taken. If another claim's record
// is all that stands in the way, it returns that record.
func (p *Preparer) tryReserve(ctx context.Context, planned store.Claim, tolerates tolerance) (record store.Claim, conflicting *store.Claim, err error) {
	unlock, err := p.opts.Store.Lock(ctx, planned.UID, device.Cards(planned.Holding())...)
	if err != nil {
		return store.Claim{}, nil, fmt.Errorf("lock the store: %w", err)
	}
	defer unlock()

	stored, err := p.opts.Store.Claims.Get(planned.UID)
	if err == nil && p.opts.Store.StandsFor(stored, planned.Allocation) &&
		slices.EqualFunc(stored.Devices, planned.Devices, func(a, b store.Device) bool { return a.CardUUID() == b.CardUUID() }) {
		return stored, nil, nil
	}
	p.opts.Store.NoteDamage(err)
	if err := p.admit(planned, tolerates); err != nil {
		return store.Claim{}, nil, err
	}
	conflicting, err = p.opts.Store.FindClaim(func(other *store.Claim) bool {
		return (contested(&planned, other) != "" || disagreement(&planned, other) != nil) && other.UID != planned.UID
	})
	// A new container becomes a holder and then reads its record, so in this order one of the two is seen.
	if err := p.checkHolders(planned); err != nil {
		return store.Claim{}, nil, err
	}
	if err != nil {
		return store.Claim{}, nil, fmt.Errorf("read the store: %w", err)
	} else if conflicting != nil {
		return store.Claim{}, conflicting, nil
	}
	// Most claims change nothing on the hardware, so there is no intent to write first.
	if !planned.HasSlot() && p.opts.GPUs.Fits(planned.Uses()) && p.checkProcesses(ctx, planned) == nil {
		planned.Pending = false
	}
	return planned, nil, p.opts.Store.Claims.Put(planned.UID, planned)
}

// changeHardware makes the hardware fit a record, and returns that with its partitions' identities.
func (p *Preparer) changeHardware(ctx context.Context, record store.Claim) (store.Claim, error) {
	if err := p.checkBackoff(record); err != nil {
		return store.Claim{}, err
	}
	// A process is the better reason why a leftover partition cannot be destroyed.
	leftovers := p.opts.GPUs.Release(ctx, record.Holding(), p.Demand)
	if err := cmp.Or(p.checkProcesses(ctx, record), leftovers); err != nil {
		return store.Claim{}, err
	}
	uses, err := p.opts.GPUs.Prepare(ctx, record.Uses())
	if errors.Is(err, device.ErrPartlyPrepared) {
		return store.Claim{}, p.backOff(record, err)
	} else if err != nil {
		return store.Claim{}, err
	}
	record.Devices, record.Pending = slices.Clone(record.Devices), false
	for i, use := range uses {
		record.Devices[i].Use = use
	}
	if err := p.checkNodes(record); err != nil {
		return store.Claim{}, p.backOff(record, err)
	}
	return record, p.confirmChannels(ctx, record)
}

// markPrepared replaces the record that reserved the devices, unless that has gone meanwhile.
func (p *Preparer) markPrepared(ctx context.Context, record store.Claim) error {
	unlock, err := p.opts.Store.Lock(ctx, record.UID)
	if err != nil {
		return fmt.Errorf("lock the store: %w", err)
	}
	defer unlock()
	if stored, err := p.opts.Store.Claims.Get(record.UID); err != nil || !p.opts.Store.StandsFor(stored, record.Allocation) ||
		!slices.EqualFunc(stored.Devices, record.Devices, func(a, b store.Device) bool { return a.Channel == b.Channel }) {
		return device.Transient(errors.New("its record was removed or damaged while it was being prepared"))
	}
	return p.opts.Store.Claims.Put(record.UID, record)
}

// rollBack leaves a claim that has running containers as it is.
func (p *Preparer) rollBack(ctx context.Context, record store.Claim) {
	_, err := p.Forget(ctx, record.UID, func(now store.Claim, err error) bool {
		return err == nil && now.Pending && now.Allocation == record.Allocation && !p.opts.Holders.Hold(record.UID)
	})
	if err = cmp.Or(err, p.release(ctx, record)); err != nil {
		p.opts.Log.WithError(err).WithField("claim", record.String()).Warn("Cannot undo a failed Prepare yet")
	}
}

// lostPartition returns the error of a prepared partition that is no longer there.
func (p *Preparer) lostPartition(record store.Claim) error {
	for _, prepared := range record.Devices {
		if err := hardware.CheckPartition(p.opts.GPUs, prepared.Device); err != nil {
			return err
		}
	}
	return nil
}

// Forget deletes a claim's record if, under the lock, the outcome of reading
// it satisfies stale. It reports whether it did.
func (p *Preparer) Forget(ctx context.Context, uid string, stale func(store.Claim, error) bool) (bool, error) {
	// No lock is needed to do nothing, and a read-only disk would refuse one.
	if p.opts.Store.Claims.Lacks(uid) {
		return false, nil
	}
	unlock, err := p.opts.Store.Lock(ctx, uid)
	if err != nil {
		return false, fmt.Errorf("lock the store: %w", err)
	}
	defer unlock()
	return p.opts.Store.Claims.DeleteIf(uid, func(record store.Claim, err error) bool {
		if !stale(record, err) {
			return false
		}
		p.opts.Store.NoteDamage(err)
		return true
	})
}

// EnsurePrepared returns the record of the allocation that a pod is entitled to. If
// the stored one is missing, damaged or of another allocation, or a partition has
// been destroyed, it prepares the claim again: the kubelet takes it for prepared,
// and would never ask. Where that takes long it goes on in the background.
func (p *Preparer) EnsurePrepared(ctx context.Context, pod store.Entitlement, uid string) (store.Claim, error) {
	entitled := pod.Claims[uid]
	if record, ok := p.opts.Store.Prepared(uid); ok && record.Allocation == entitled.Allocation && p.lostPartition(record) == nil {
		return record, nil
	}
	prepare := func(ctx context.Context) (store.Claim, error) {
		return p.prepareLimits(ctx, pod.Pod, entitled.Allocation)
	}
	if !entitled.FromKubelet {
		claim, err := p.opts.Claims.Get(ctx, pod.Pod.Namespace, entitled.Name)
		if err != nil {
			return store.Claim{}, err
		}
		if !p.opts.Claims.IsLive(claim, uid, entitled.Allocation) {
			return store.Claim{}, errors.New("it no longer has the allocation that was made for this pod; recreate the pod")
		}
		prepare = func(ctx context.Context) (store.Claim, error) { return p.Prepare(ctx, claim) }
	}
	record, err := deadline.Run(ctx, timeToSpare(ctx), prepare)
	if errors.Is(err, deadline.ErrAbandoned) {
		err = errors.New("its devices are being set up anew, for the kubelet's next attempt")
	}
	return record, err
}
