package prepare

import (
	"context"
	"errors"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/config"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/domain"
)

// Channels is documented by package member.
type Channels interface {
	Find(ctx context.Context, namespace string, config domain.Config) (device.Channel, error)
	Confirm(ctx context.Context, record store.Claim) error
}

var errNoDomains = errors.New("compute domains are switched off on this node; set the chart's computeDomains.enabled")

// planSlots adds a claim's slots to its record, each with its channel.
func (p *Preparer) planSlots(ctx context.Context, record *store.Claim, allocated allocation.Allocation) error {
	for _, result := range allocated.Slots {
		if p.opts.Channels == nil {
			return errNoDomains
		}
		wanted, err := config.ForSlot(allocated, result.Request)
		if err != nil {
			return err
		}
		channel, err := p.opts.Channels.Find(ctx, record.Namespace, wanted)
		if err != nil {
			return err
		}
		record.Devices = append(record.Devices, store.Device{Request: result.Request, Use: device.Use{Device: device.Device{Name: result.Device}, Channel: channel}})
	}
	return nil
}

func (p *Preparer) confirmChannels(ctx context.Context, record store.Claim) error {
	switch {
	case !record.HasSlot():
		return nil
	case p.opts.Channels == nil:
		return errNoDomains
	}
	return p.opts.Channels.Confirm(ctx, record)
}
