package conn

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/fsnotify/fsnotify"

	"github.com/gpugraft/gpugraft/internal/deadline"
)

// newFor is how long a socket counts as that of a runtime which has just started.
const newFor = time.Second

func noAnswer(cause error) error {
	return fmt.Errorf("the container runtime's NRI socket does not answer; NRI is on by default from containerd 2.0 and CRI-O 1.30, and must be switched on in containerd 1.7: %w", cause)
}

// awaitSocket returns true as soon as the runtime has its socket, and false if ctx ends first.
// Its timer is for a folder that is missing, and for a node with no inotify instance to spare.
func (c *Connector) awaitSocket(ctx context.Context) bool {
	var events chan fsnotify.Event
	watcher, err := fsnotify.NewWatcher()
	if err == nil {
		events = watcher.Events
		defer func() { go watcher.Close() }() // That takes the kernel several milliseconds.
	}
	for retry := deadline.Backoff(time.Millisecond, lastRetry); ctx.Err() == nil; {
		if events != nil {
			_ = watcher.Add(filepath.Dir(c.opts.Socket))
		}
		err := probe(ctx, c.opts.Socket)
		if err == nil {
			return true
		}
		c.disconnected(ctx, noAnswer(err))
		select {
		case <-events:
			retry.Reset() // The file appears an instant before the socket is bound to it.
		case <-time.After(retry.NextBackOff()):
		case <-ctx.Done():
		}
	}
	return false
}

// probe returns nil if a process has the socket. It asks for the wrong type, which only a
// living socket objects to: the runtime would log a connection that did not register as an error.
func probe(ctx context.Context, socket string) error {
	connection, err := new(net.Dialer).DialContext(ctx, "unixgram", socket)
	if err == nil {
		return connection.Close()
	}
	if errors.Is(err, syscall.EPROTOTYPE) {
		return nil
	}
	if failed, ok := errors.AsType[*net.OpError](err); ok {
		return fmt.Errorf("%s: %w", socket, failed.Err)
	}
	return err
}

// dial waits out the instant between a socket's bind and its listen.
func dial(ctx context.Context, socket string) (net.Conn, error) {
	return backoff.Retry(ctx, func() (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", socket) },
		backoff.WithBackOff(backoff.NewConstantBackOff(time.Millisecond)), backoff.WithMaxTries(10))
}

func isNew(socket string) bool {
	info, err := os.Stat(socket)
	return err == nil && time.Since(info.ModTime()).Abs() < newFor
}
