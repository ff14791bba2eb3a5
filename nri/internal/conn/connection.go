// Package conn keeps a plugin connected to the runtime, but connects only when that does no harm.
package conn

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/containerd/nri/pkg/stub"
	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/notify"
	"github.com/gpugraft/gpugraft/nri/internal/inject"
	"github.com/gpugraft/gpugraft/nri/internal/syncsize"
)

const (
	// pluginName is the standby's too, so that either meets a pod's demand for gpugraft.
	pluginName = "gpugraft"

	firstRetry = 20 * time.Millisecond
	lastRetry  = 500 * time.Millisecond
	// lastSyncRetry is the longest pause after synchronisations that failed.
	lastSyncRetry = 10 * time.Minute
	// registerLimit is past the runtime's own limits for registration. The stub
	// has none, and waits for ever if the runtime dies at the wrong moment.
	registerLimit = 15 * time.Second
)

var (
	errNotSynchronized = errors.New("the container runtime closed the NRI connection before it had sent its containers; " +
		"see its journal, and restart the driver to try again at once")
)

// Options configure a Connector.
type Options struct {
	Socket string
	Role   Role
	// Preflight returns nil once connecting would neither crash the runtime nor hold it up.
	Preflight func(context.Context) error
	Sessions  *inject.Options
	// Connected is set to why the plugin is not.
	Connected *condition.Condition
	Log       logrus.FieldLogger
}

// Connector makes one connection after the other.
type Connector struct {
	opts Options
	// tally is that of the last connection, or nil if the runtime may have served without this plugin since.
	tally *syncsize.Tally
}

// New does no I/O.
func New(opts Options) *Connector { return &Connector{opts: opts} }

// Run connects again and again, with back-off, until ctx ends.
func (c *Connector) Run(ctx context.Context) {
	// A synchronisation that fails may have crashed the runtime.
	failedSync := backoff.ExponentialBackOff{InitialInterval: lastRetry, Multiplier: 4, MaxInterval: lastSyncRetry}
	for retry := deadline.Backoff(firstRetry, lastRetry); c.awaitSocket(ctx); {
		if err := c.preflight(ctx); err != nil {
			c.disconnected(ctx, err)
			deadline.Sleep(ctx, lastRetry)
			continue
		}
		began := time.Now()
		served, err := c.connect(ctx)
		c.disconnected(ctx, err)
		pause := retry
		switch {
		case served:
			if failedSync.Reset(); time.Since(began) > lastRetry {
				retry.Reset()
			}
		case errors.Is(err, errNotSynchronized):
			pause = &failedSync
		}
		deadline.Sleep(ctx, pause.NextBackOff())
	}
}

// preflight has nothing to ask of a runtime that has just restarted: that has no container which
// the last connection did not see, and no stop under way. The kubelet could use any delay to create one.
func (c *Connector) preflight(ctx context.Context) error {
	if c.tally != nil && isNew(c.opts.Socket) && c.tally.Safe() {
		return nil
	}
	c.tally = nil
	return c.opts.Preflight(ctx)
}

func (c *Connector) disconnected(ctx context.Context, reason error) {
	if c.opts.Connected.Set(reason) && ctx.Err() == nil {
		c.opts.Log.WithError(reason).Warn("Not connected to the container runtime")
	}
}

// connect serves one connection to its end. It reports whether that got as far
// as synchronising, and why it ended. A stub cannot reconnect, so each has its own.
func (c *Connector) connect(ctx context.Context) (served bool, err error) {
	connection, err := dial(ctx, c.opts.Socket)
	if err != nil {
		return false, noAnswer(err)
	}
	defer connection.Close()
	c.tally = nil

	s, closed := newSession(c.opts.Sessions, c.opts.Role), make(chan struct{}, 1)
	s.stub, err = stub.New(s, s.place(), s.failurePolicy(),
		stub.WithLogger(stubLogger{c.opts.Log}),
		stub.WithPluginName(pluginName),
		stub.WithConnection(connection),
		stub.WithOnClose(func() { notify.Send(closed) }),
	)
	if err == nil {
		// The stub serves under the context that it starts with.
		err = deadline.Do(ctx, registerLimit, func(context.Context) error { return s.stub.Start(context.WithoutCancel(ctx)) })
	}
	if err != nil {
		return false, fmt.Errorf("register with the container runtime over NRI: %w", err)
	}
	defer s.stub.Stop()

	c.opts.Connected.Set(errors.New("registered over NRI, and waiting for the runtime to synchronise, which it does once no container is being stopped"))
	for {
		select {
		case <-s.Synchronized:
			served, c.tally = true, s.tally
			c.opts.Connected.Set(nil)
			s.Sweeper.Now()
			c.opts.Log.WithFields(logrus.Fields{"runtime": s.Runtime.Name, "version": s.Runtime.Version, "nri": nriVersionOf(s.Runtime, s.stub.RuntimeNRIVersion())}).
				Info("Connected to the container runtime")
		case <-closed:
			if !served && len(s.Synchronized) == 0 {
				return false, errNotSynchronized
			}
			return true, errors.New("the container runtime closed the NRI connection")
		case <-ctx.Done():
			s.Leave()
			return served, inject.ErrStopping
		}
	}
}

// stubLogger demotes the stub's account of each step.
type stubLogger struct{ log logrus.FieldLogger }

func (l stubLogger) Debugf(_ context.Context, format string, args ...any) {
	l.log.Debugf(format, args...)
}

func (l stubLogger) Infof(_ context.Context, format string, args ...any) {
	l.log.Debugf(format, args...)
}

func (l stubLogger) Warnf(_ context.Context, format string, args ...any) {
	l.log.Warnf(format, args...)
}

func (l stubLogger) Errorf(_ context.Context, format string, args ...any) {
	l.log.Errorf(format, args...)
}
