package imex

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/filelock"
	"github.com/gpugraft/gpugraft/internal/notify"
)

const (
	firstRestart = 500 * time.Millisecond
	lastRestart  = 15 * time.Second
	// signalInterval is past the 5 s within which the daemon drops a second SIGUSR1.
	signalInterval = 6 * time.Second
)

type supervisor struct {
	Folder
	log     logrus.FieldLogger
	changes notify.Signal

	// running is nil between two runs, and restartAt is when the next may begin.
	running   *daemon
	restartAt time.Time
	restarts  *backoff.ExponentialBackOff
}

// Supervise runs the daemon that has been ordered, until ctx ends.
func Supervise(ctx context.Context, f Folder, log logrus.FieldLogger) error {
	release, err := filelock.AcquireIn(ctx, f.Dir, 0o700, lockName)
	if err != nil {
		return err
	}
	defer release()
	if err := errors.Join(f.statuses.Delete(statusKey), os.RemoveAll(f.retiredPath())); err != nil {
		return err
	}
	signal.Ignore(syscall.SIGUSR1) // The daemon inherits that, so the signal cannot end one that is slow to handle it.
	s, failure := &supervisor{Folder: f, log: log, restarts: deadline.Backoff(firstRestart, lastRestart)}, condition.New(nil)
	go s.changes.WatchFolders(ctx, f.Dir)
	notify.Loop(ctx, 0, func() time.Duration {
		again, err := s.pass(ctx)
		if failure.Set(err) && err != nil {
			log.WithError(err).Error("Cannot follow the order for the IMEX daemon")
		}
		if err != nil {
			return firstRestart
		}
		return again
	}, &s.changes)
	if s.running != nil {
		s.running.stop()
	}
	return nil
}

func (s *supervisor) pass(ctx context.Context) (again time.Duration, err error) {
	order, err := s.Order()
	withdrawn := errors.Is(err, fs.ErrNotExist)
	if err != nil && !withdrawn {
		return 0, err // A damaged order leaves the daemon alone.
	}
	if s.running != nil && (withdrawn || order.Replaces(s.running.Order)) {
		s.running.stop()
		s.log.Info("Stopped the IMEX daemon")
		s.running, s.restartAt = nil, time.Time{}
	}
	switch {
	case withdrawn:
		return 0, s.statuses.Delete(statusKey)
	case s.running == nil && time.Now().Before(s.restartAt):
		return max(time.Until(s.restartAt), time.Millisecond), nil
	case s.running == nil:
		s.running = start(ctx, s.Folder, order, s.log, s.changes.Notify)
		s.log.WithFields(logrus.Fields{"clique": order.Peers.Clique, "index": order.Peers.Index}).Info("Starting the IMEX daemon")
	}
	if cause := s.running.ended(); cause != nil {
		s.log.WithError(cause).Error("The IMEX daemon has ended")
		if time.Since(s.running.Started) > lastRestart {
			s.restarts.Reset()
		}
		pause := s.restarts.NextBackOff()
		s.running, s.restartAt = nil, time.Now().Add(pause)
		return pause, s.statuses.Put(statusKey, status{Order: order, Failure: cause.Error()})
	}
	if again, err = s.follow(order); err != nil {
		return 0, err
	}
	if reported, _ := s.statuses.Get(statusKey); !reported.Started.Equal(s.running.Started) || !slices.Equal(reported.Order.Peers.Addresses, s.running.Order.Peers.Addresses) {
		err = s.statuses.Put(statusKey, s.running.status)
	}
	return again, err
}

// follow passes on what has changed in the order of a daemon that runs. Peers that change in quick succession share one signal.
func (s *supervisor) follow(order Order) (again time.Duration, err error) {
	if err := makeNodes(order); err != nil || slices.Equal(order.Peers.Addresses, s.running.Order.Peers.Addresses) {
		return 0, err
	}
	if left := signalInterval - time.Since(s.running.signalled); left > 0 {
		return left, nil
	}
	s.log.WithField("peers", order.Peers.Addresses).Info("Telling the IMEX daemon of its peers")
	return 0, s.running.reconnect(order.Peers)
}
