// Package hardware says what the DRA driver needs from package gpu, and makes do with less.
package hardware

import (
	"context"
	"errors"
	"time"

	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
)

// Of finds GPUs by a type assertion, so a changed signature would switch MIG and MPS off in silence.
var _ GPUs = (*gpu.Manager)(nil)

// Basic is documented in package claims.
type Basic interface {
	Inventory() (device.Inventory, error)
	Changed() <-chan struct{}
	Edits(uuids []string, container device.Container, options ...device.Options) (device.Edits, error)
}

// GPUs adds partitions, settings and health. *gpu.Manager documents the methods.
type GPUs interface {
	Basic
	notify.Source
	Prepare(ctx context.Context, uses []device.Use) ([]device.Use, error)
	Restore(ctx context.Context, prepared device.Demand) error
	Release(ctx context.Context, around []device.Use, demand device.Demand) error
	Collect(ctx context.Context, demand device.Demand) error
	Reset(ctx context.Context, card device.GPU, request device.ResetRequest) error
	Processes(d device.Device) ([]device.Process, error)
	Sample(card device.GPU, detail device.Detail, since time.Time) (device.Sample, error)
	LimitMemory(card device.GPU, containerID string, pid int, bytes int64) error
	// The others never wait for NVML.
	RetireSupervisor(end func() error) error
	MPSTroubles() map[string]device.MPSTrouble
	Fits(uses []device.Use) bool
	CanDrift(use device.Use) bool
	Grant(uses []device.Use, container device.Container) (device.Edits, error)
	PartitionNodes(d device.Device) ([]string, error)
	Unwatched(card device.GPU) error
	SyncFaults()
	Recheck()
}

// Of returns gpus with all that they can do.
func Of(gpus Basic) GPUs {
	if full, ok := gpus.(GPUs); ok {
		return full
	}
	return WholeOnly{gpus}
}

// CheckPartition returns an error only for a prepared partition that is no longer there.
func CheckPartition(gpus GPUs, prepared device.Device) error {
	if prepared.IsPartition() {
		if _, err := gpus.PartitionNodes(prepared); errors.Is(err, device.ErrPartitionLost) {
			return err
		}
	}
	return nil
}

// WholeOnly gives whole GPUs as they are.
type WholeOnly struct{ Basic }

var errWholeOnly = errors.New("this node's GPUs can only be given whole, with no settings")

//revive:disable:exported These implement GPUs.

func (WholeOnly) Prepare(_ context.Context, uses []device.Use) ([]device.Use, error) {
	for _, use := range uses {
		if !use.IsWhole() || use.MPS.Daemon != "" || use.Power != (device.PowerSettings{}) || use.TimeSlice != "" && use.TimeSlice != device.TimeSlices()[0] {
			return nil, errWholeOnly
		}
	}
	return uses, nil
}

func (WholeOnly) OnChange(func()) (stop func())                              { return func() {} }
func (WholeOnly) Restore(context.Context, device.Demand) error               { return nil }
func (WholeOnly) Release(context.Context, []device.Use, device.Demand) error { return nil }
func (WholeOnly) Collect(context.Context, device.Demand) error               { return nil }
func (WholeOnly) Processes(device.Device) ([]device.Process, error)          { return nil, nil }
func (WholeOnly) RetireSupervisor(end func() error) error                    { return end() }
func (WholeOnly) MPSTroubles() map[string]device.MPSTrouble                  { return nil }
func (WholeOnly) Fits([]device.Use) bool                                     { return false }
func (WholeOnly) CanDrift(device.Use) bool                                   { return false }
func (WholeOnly) PartitionNodes(device.Device) ([]string, error)             { return nil, errWholeOnly }
func (WholeOnly) Unwatched(device.GPU) error                                 { return nil }
func (WholeOnly) SyncFaults()                                                {}
func (WholeOnly) Recheck()                                                   {}

func (WholeOnly) LimitMemory(device.GPU, string, int, int64) error { return errWholeOnly }

func (WholeOnly) Reset(context.Context, device.GPU, device.ResetRequest) error { return errWholeOnly }

func (WholeOnly) Sample(device.GPU, device.Detail, time.Time) (device.Sample, error) {
	return device.Sample{}, errWholeOnly
}

func (w WholeOnly) Grant(uses []device.Use, container device.Container) (device.Edits, error) {
	var (
		uuids   []string
		options device.Options
	)
	for _, use := range uses {
		uuids, options = append(uuids, use.UUID), options.With(use.Options)
	}
	return w.Edits(uuids, container, options)
}
