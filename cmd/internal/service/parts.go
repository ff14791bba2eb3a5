// Package service has what the driver and the standby do alike as processes.
package service

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// StopLimit is how long each part may take to stop.
const StopLimit = 3 * time.Second

// Run runs the parts until ctx ends or one of them returns. It then stops
// them one by one, in the order given, and gives up on any that takes over limit.
func Run(ctx context.Context, limit time.Duration, parts ...func(context.Context) error) error {
	ctx, end := context.WithCancel(ctx)
	defer end()
	var stops []func() error
	for _, part := range parts {
		partCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
		done := make(chan error, 1)
		go func() {
			done <- part(partCtx)
			end()
		}()
		stops = append(stops, func() error {
			cancel()
			select {
			case err := <-done:
				return err
			case <-time.After(limit):
				return fmt.Errorf("a part of gpugraft did not stop within %s", limit)
			}
		})
	}
	<-ctx.Done()
	var err error
	for _, stop := range stops {
		err = errors.Join(err, stop())
	}
	return err
}
