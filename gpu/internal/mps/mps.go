// Package mps runs NVIDIA's MPS control daemons, one for each config block of a claim.
//
// They have to outlast the driver's process, so a Supervisor in another pod runs
// them. The two share only a folder: the driver writes an order there and later
// deletes it, and the supervisor keeps a status beside it for as long as the daemon lives.
package mps

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/filelock"
	"github.com/gpugraft/gpugraft/internal/recorddir"
)

const (
	pollInterval = 25 * time.Millisecond
	// retirement is how long a supervisor that was to be ended gets no daemon, in case that has failed.
	retirement = 30 * time.Second
)

// ErrNoSupervisor means that nobody takes orders.
var ErrNoSupervisor = errors.New("the MPS supervisor does not run on this node; check the DaemonSet gpugraft-mps, which the chart's mps.enabled installs")

// ErrDropsLimits means that the supervisor is of a release that cannot set a memory limit, and does not say so.
var ErrDropsLimits = errors.New("this node's MPS pod is of an earlier release, which drops memory limits; " +
	"it is replaced when the node's last MPS claim has gone, or delete it, which ends their clients")

// Incident is a failure that a daemon's clients have felt.
type Incident struct {
	Message string    `json:"message"`
	Time    time.Time `json:"time"`
}

type status struct {
	Ready bool `json:"ready"`
	// Failure says why the last start or run ended.
	Failure string `json:"failure,omitempty"`
	// Order is the one that this is about. The first release's supervisor leaves it out.
	Order *Order `json:"order,omitempty"`
	// Incident is the last one. It stays when the daemon or its server runs again.
	Incident Incident `json:"incident,omitzero"`
}

// Folder is what the driver and the supervisor share. It has the same path on the node.
type Folder struct {
	dir      string
	Orders   recorddir.Dir[Order]
	statuses recorddir.Dir[status]
}

// FolderIn returns the one in a run folder. It does no I/O.
func FolderIn(runDir string) Folder {
	dir := filepath.Join(runDir, "mps")
	return Folder{dir: dir, Orders: recorddir.New[Order](filepath.Join(dir, "orders")), statuses: recorddir.New[status](filepath.Join(dir, "status"))}
}

func (f Folder) lockPath() string        { return filepath.Join(f.dir, "supervisor.lock") }
func (f Folder) limitsLockPath() string  { return filepath.Join(f.dir, "limits.lock") }
func (f Folder) retiredPath() string     { return filepath.Join(f.dir, "retired") }
func (f Folder) home(name string) string { return filepath.Join(f.dir, "daemons", name) }

// Folders returns those in which orders and statuses change.
func (f Folder) Folders() []string {
	return []string{filepath.Join(f.dir, "orders"), filepath.Join(f.dir, "status")}
}

// PipeDir returns the folder through which clients reach a daemon.
func (f Folder) PipeDir(name string) string { return filepath.Join(f.home(name), "pipe") }

// ShmDir returns what a daemon has as /dev/shm, and its clients must too.
func (f Folder) ShmDir(name string) string { return filepath.Join(f.home(name), "shm") }

// Supervised reports whether a supervisor runs.
func (f Folder) Supervised() bool { return filelock.Exclusive(f.lockPath()) }

// DropsLimits reports whether an order's memory limits would be lost on the supervisor that runs.
// One that sets them holds a second lock, which unlike a mark cannot outlast it.
func (f Folder) DropsLimits(order Order) bool {
	return order.limitsMemory() && !filelock.Exclusive(f.limitsLockPath()) && f.Supervised()
}

// LastIncident returns a daemon's, which is zero if there has been none.
func (f Folder) LastIncident(name string) Incident {
	now, _ := f.statuses.Get(name)
	return now.Incident
}

// errStarting is Check's answer until the first start has ended.
var errStarting = errors.New("the MPS daemon has not started yet")

// Check says why a daemon would not serve a new client, or returns nil. It waits for at most answerLimit.
func (f Folder) Check(name string) error { return f.checkFor(name, nil) }

// checkFor does not take the daemon that a new order replaces for that order's.
func (f Folder) checkFor(name string, order *Order) error {
	if !f.Supervised() {
		return ErrNoSupervisor
	}
	switch now, _ := f.statuses.Get(name); {
	case order != nil && now.Order != nil && order.replaces(*now.Order):
	case now.Ready:
		return f.pingDaemon(name)
	case now.Failure != "":
		return errors.New(now.Failure)
	}
	return errStarting
}

// Accepts says why Start would not even place an order, or returns nil. A partition that is yet to be made has no UUID in it.
func (f Folder) Accepts(name string, order Order) error {
	if !f.Supervised() {
		return ErrNoSupervisor
	}
	if err := order.check(); err != nil {
		return err
	}
	// Nothing is ordered, so that such a supervisor can be retired. A daemon that it has already keeps its clients.
	standing, _ := f.Orders.Get(name)
	if f.DropsLimits(order) && !slices.EqualFunc(standing.Devices, order.Devices, func(has, wanted Device) bool {
		wanted.UUID = cmp.Or(wanted.UUID, has.UUID)
		return has == wanted
	}) {
		return ErrDropsLimits
	}
	return nil
}

// Start orders a daemon, and waits until it serves or has failed.
func (f Folder) Start(ctx context.Context, name string, order Order) error {
	if err := f.Accepts(name, order); err != nil {
		return err
	}
	if standing, err := f.Orders.Get(name); err != nil || !reflect.DeepEqual(order, standing) {
		if err := f.Orders.Put(name, order); err != nil {
			return err
		}
	}
	// Retire writes and then reads too, so one of the two sees the other.
	if info, err := os.Stat(f.retiredPath()); err == nil && time.Since(info.ModTime()) < retirement {
		return fmt.Errorf("its pod is being replaced: %w", ErrNoSupervisor)
	}
	return f.await(ctx, func() (bool, error) {
		err := f.checkFor(name, &order)
		return !errors.Is(err, errStarting) && !errors.Is(err, errSilent), err
	})
}

// await returns the last error of look, unless the supervisor turns out to be frozen meanwhile.
func (f Folder) await(ctx context.Context, look func() (done bool, err error)) error {
	for pinged := time.Now(); ; {
		done, err := look()
		if done || !deadline.Sleep(ctx, pollInterval) {
			return err
		}
		if time.Since(pinged) > time.Second {
			if err := f.pingSupervisor(ctx); errors.Is(err, ErrFrozenSupervisor) {
				return err
			}
			pinged = time.Now()
		}
	}
}

// Retire calls end unless there is an order.
func (f Folder) Retire(end func() error) error {
	if names, err := f.Orders.Keys(); len(names) > 0 || err != nil {
		return err
	}
	if err := errors.Join(os.MkdirAll(f.dir, 0o700), os.WriteFile(f.retiredPath(), []byte("\n"), 0o600)); err != nil {
		return err
	}
	if names, err := f.Orders.Keys(); len(names) > 0 || err != nil {
		return errors.Join(err, os.Remove(f.retiredPath()))
	}
	return end()
}

// Stop takes an order back, and waits until its daemon has gone. Daemons die with their supervisor.
func (f Folder) Stop(ctx context.Context, name string) error {
	if err := f.Orders.Delete(name); err != nil {
		return err
	}
	return f.await(ctx, func() (bool, error) {
		if _, err := f.statuses.Get(name); errors.Is(err, fs.ErrNotExist) || !f.Supervised() {
			return true, nil
		}
		return false, fmt.Errorf("the MPS daemon %s has not exited yet", name)
	})
}
