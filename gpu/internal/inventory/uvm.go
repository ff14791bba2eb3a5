package inventory

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/driverfiles"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
)

// uvmLoader loads nvidia_uvm where nothing else has. On a stock node the first CUDA
// program would, which it cannot do from inside a container.
type uvmLoader struct {
	opts *Options
	// with is the loading of the nvidia module under which nvidia_uvm was last there. If it goes
	// during that one, somebody is unloading the driver, and loading it again would stop them.
	with kernel.State
	// failure is the last try's, and stands until retry.
	failure error
	retry   time.Time
}

// read is kernel.Read, after loading the module if it is missing.
func (l *uvmLoader) read(ctx context.Context) (kernel.State, error) {
	state, err := kernel.Read(l.opts.HostRoot)
	if errors.Is(err, kernel.ErrNoUVM) && (state.Version != l.with.Version || state.Load() != l.with.Load()) {
		if time.Now().After(l.retry) {
			l.failure, l.retry = l.load(ctx, state), time.Now().Add(maxRetry)
		}
		if state, err = kernel.Read(l.opts.HostRoot); err != nil && l.failure != nil {
			err = fmt.Errorf("%w (gpugraft could not load it: %w)", err, l.failure)
		}
	}
	if err == nil {
		l.with = state
	}
	if !errors.Is(err, kernel.ErrNoUVM) {
		l.failure, l.retry = nil, time.Time{}
	}
	return state, err
}

func (l *uvmLoader) load(ctx context.Context, state kernel.State) error {
	files, err := driverfiles.Find(l.opts.HostRoot, l.opts.DriverRoot, state.Version)
	if err == nil {
		err = kernel.Modprobe(ctx, l.opts.HostRoot, files.Root, "nvidia-uvm")
	}
	if err == nil {
		l.opts.Log.WithField("root", files.Root).Info("Ran modprobe nvidia-uvm")
	}
	return err
}
