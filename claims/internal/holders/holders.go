// Package holders asks the NRI plugin which running containers have a device.
package holders

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
	"github.com/gpugraft/gpugraft/internal/usage"
)

// Runtime is documented in package claims.
type Runtime interface {
	WaitConnected(ctx context.Context) error
	Holders() []device.Holder
}

// filter is a Runtime that spares a Prepare the copy of a crowded node's holders.
type filter interface {
	HoldersWhere(matches func(*device.Holder) bool) []device.Holder
}

// Holders has none until it is attached. It is safe for concurrent use.
type Holders struct {
	// Changes fires when a holder comes or goes, and when the plugin connects.
	Changes  notify.Signal
	runtime  Runtime
	attached chan struct{}
}

// New returns Holders that are not attached.
func New() *Holders { return &Holders{attached: make(chan struct{})} }

// Attach is called once. It polls a Runtime that does not tell of its changes, until ctx ends.
func (h *Holders) Attach(ctx context.Context, runtime Runtime) {
	h.runtime = runtime
	close(h.attached)
	if source, ok := runtime.(notify.Source); ok {
		context.AfterFunc(ctx, source.OnChange(h.Changes.Notify))
	} else {
		go notify.Loop(ctx, 0, func() time.Duration { h.Changes.Notify(); return time.Second })
	}
}

// WaitConnected returns nil once new containers will reach the plugin, and the holders are complete.
func (h *Holders) WaitConnected(ctx context.Context) error {
	select {
	case <-h.attached:
		return h.runtime.WaitConnected(ctx)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Connected is WaitConnected with next to no wait.
func (h *Holders) Connected(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	<-h.attached
	return h.runtime.WaitConnected(ctx) == nil
}

// Where returns those of devices on GPUs that match.
func (h *Holders) Where(matches func(*device.Holder) bool) []device.Holder {
	return h.where(func(holder *device.Holder) bool { return !holder.IsSlot() && matches(holder) })
}

// OfSlots returns those of IMEX channels.
func (h *Holders) OfSlots() []device.Holder { return h.where((*device.Holder).IsSlot) }

func (h *Holders) where(matches func(*device.Holder) bool) []device.Holder {
	select {
	case <-h.attached:
	default:
		return nil
	}
	if runtime, ok := h.runtime.(filter); ok {
		return runtime.HoldersWhere(matches)
	}
	return slices.DeleteFunc(h.runtime.Holders(), func(holder device.Holder) bool { return !matches(&holder) })
}

// All returns one for each device on a GPU of each container.
func (h *Holders) All() []device.Holder { return h.Where(func(*device.Holder) bool { return true }) }

// Hold reports whether a living container has a device of the claim.
func (h *Holders) Hold(claimUID string) bool {
	return len(h.where(func(holder *device.Holder) bool { return holder.ClaimUID == claimUID })) > 0
}

// PID implements usage.Runtime, if the Runtime does.
func (h *Holders) PID(ctx context.Context, containerID string) (int, error) {
	if runtime, ok := h.runtime.(usage.Runtime); ok {
		return runtime.PID(ctx, containerID)
	}
	return 0, errors.ErrUnsupported
}

// Kill is like PID.
func (h *Holders) Kill(ctx context.Context, containerID string) error {
	if runtime, ok := h.runtime.(usage.Runtime); ok {
		return runtime.Kill(ctx, containerID)
	}
	return errors.ErrUnsupported
}
