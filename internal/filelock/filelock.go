// Package filelock takes the locks that two instances share during a rollout.
// The kernel drops a lock when its process dies, so none goes stale.
package filelock

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/gofrs/flock"
	"golang.org/x/sync/semaphore"

	"github.com/gpugraft/gpugraft/internal/deadline"
)

const (
	firstRetry = 200 * time.Microsecond
	lastRetry  = 100 * time.Millisecond
)

// Acquire takes the exclusive lock at path, or gives up when ctx ends. It
// excludes other goroutines of this process as well.
func Acquire(ctx context.Context, path string) (release func(), err error) {
	return acquire(ctx, path, (*flock.Flock).TryLock)
}

// AcquireIn is Acquire for a file in a folder that it makes if that is missing.
func AcquireIn(ctx context.Context, dir string, mode fs.FileMode, name string) (release func(), err error) {
	path := filepath.Join(dir, name)
	if release, err = Acquire(ctx, path); !errors.Is(err, fs.ErrNotExist) {
		return release, err
	}
	if err := os.MkdirAll(dir, mode); err != nil {
		return nil, err
	}
	return Acquire(ctx, path)
}

// Queue is AcquireIn for callers that first take turns in this process. On a disk
// that hangs, only the first of them is then stuck in a system call.
func Queue(ctx context.Context, turn *semaphore.Weighted, dir string, mode fs.FileMode, name string) (release func(), err error) {
	if !turn.TryAcquire(1) && turn.Acquire(ctx, 1) != nil {
		return nil, gaveUp(ctx, filepath.Join(dir, name))
	}
	unlock, err := AcquireIn(ctx, dir, mode, name)
	if err != nil {
		turn.Release(1)
		return nil, err
	}
	return sync.OnceFunc(func() { unlock(); turn.Release(1) }), nil
}

func gaveUp(ctx context.Context, path string) error {
	return fmt.Errorf("wait for the lock %s: %w", path, context.Cause(ctx))
}

// Share is Acquire for holders that exclude only those of Acquire.
func Share(ctx context.Context, path string) (release func(), err error) {
	return acquire(ctx, path, (*flock.Flock).TryRLock)
}

// Shared reports whether anyone holds the lock at path. It makes no file.
func Shared(path string) bool { return refuses(path, (*flock.Flock).TryLock) }

// Exclusive is Shared for a holder from Acquire. Two callers do not see each other.
func Exclusive(path string) bool { return refuses(path, (*flock.Flock).TryRLock) }

func refuses(path string, try func(*flock.Flock) (bool, error)) bool {
	lock := flock.New(path, flock.SetFlag(os.O_RDONLY))
	defer lock.Close()
	free, err := try(lock)
	return err == nil && !free
}

func acquire(ctx context.Context, path string, try func(*flock.Flock) (bool, error)) (release func(), err error) {
	lock := flock.New(path)
	for retry := (backoff.ExponentialBackOff{InitialInterval: firstRetry, Multiplier: 1.5, MaxInterval: lastRetry}); ; {
		locked, err := try(lock)
		if err != nil {
			return nil, fmt.Errorf("lock %s: %w", path, err)
		}
		if locked {
			return func() { _ = lock.Close() }, nil
		}
		if !deadline.Sleep(ctx, retry.NextBackOff()) {
			return nil, gaveUp(ctx, path)
		}
	}
}
