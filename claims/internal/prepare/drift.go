package prepare

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/cache"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	// freshFor is how long a check of a claim's settings spares a container another.
	freshFor = 5 * time.Second
	// usableFor is how long it serves where NVML is too slow for another. It outlasts the kubelet's back-off.
	usableFor = 10 * time.Minute
)

func (p *Preparer) canDrift(record store.Claim) bool {
	return slices.ContainsFunc(record.Devices, func(d store.Device) bool { return p.opts.GPUs.CanDrift(d.Use) })
}

// noteChecked takes the time from which a claim's settings and daemons were found in place.
func (p *Preparer) noteChecked(record store.Claim, at time.Time) {
	if p.canDrift(record) {
		p.checked.Set(record.UID+record.Allocation, at, usableFor)
	}
}

func timeIn(times *cache.Expiring, key string) time.Time {
	found, _ := times.Get(key)
	at, _ := found.(time.Time)
	return at
}

// Restore puts back a prepared claim's settings and daemons. It is seen through even if its caller has gone.
func (p *Preparer) Restore(ctx context.Context, record store.Claim) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), HardwareLimit)
	defer cancel()
	return p.opts.GPUs.Restore(ctx, func() ([]device.Use, error) {
		now, _ := p.opts.Store.Prepared(record.UID)
		return now.Holding(), nil
	})
}

// EnsureRestored returns nil if a container that starts now has its claim's settings and daemons.
// Where that takes too long to find out, it goes on in the background for the kubelet's next attempt.
func (p *Preparer) EnsureRestored(ctx context.Context, record store.Claim, container device.Container) error {
	if !p.canDrift(record) {
		return nil
	}
	// Only a check that is newer than the container's last start can have seen what ended that run.
	start := record.UID + container.Pod.UID + container.Name
	checkedWithin := func(age time.Duration) bool {
		at := timeIn(p.checked, record.UID+record.Allocation)
		return at.After(timeIn(p.started, start)) && time.Since(at) < age
	}
	if began := time.Now(); !checkedWithin(freshFor) {
		err := deadline.Do(ctx, timeToSpare(ctx), func(ctx context.Context) error {
			if err := p.Restore(ctx, record); err != nil {
				p.noteChecked(record, time.Time{})
				return err
			}
			p.noteChecked(record, began)
			return nil
		})
		if slow := errors.Is(err, deadline.ErrAbandoned); slow && !checkedWithin(usableFor) {
			return errors.New("its settings are being checked, for the kubelet's next attempt")
		} else if !slow && err != nil {
			return err
		}
	}
	p.started.Set(start, time.Now(), usableFor)
	return nil
}

// timeToSpare leaves a caller the time to answer.
func timeToSpare(ctx context.Context) time.Duration {
	if end, ok := ctx.Deadline(); ok {
		return time.Until(end) * 3 / 4
	}
	return allocation.APITimeout
}
