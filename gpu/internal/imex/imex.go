// Package imex runs NVIDIA's IMEX daemon, which brokers GPU memory between the nodes of an NVLink clique.
//
// A restart of it breaks every job that imports from the node. So a Supervisor in
// another pod runs it, and shares only a folder with the driver: one writes an order there, and the other a status.
package imex

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/driverfiles"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/filelock"
	"github.com/gpugraft/gpugraft/internal/recorddir"
)

const (
	// Program is the daemon's, and the name of its process.
	Program        = "nvidia-imex"
	controlProgram = "nvidia-imex-ctl"

	orderKey, statusKey = "order", "status"
	lockName            = "supervisor.lock"

	queryLimit = 3 * time.Second
	// retirement is how long a supervisor that was to be ended gets no job, in case that has failed.
	retirement = 30 * time.Second
	// messageSize is how much of a program's output goes into an error.
	messageSize = 400
)

// ErrEnded marks the error of a daemon that has exited, and is to be started again.
var ErrEnded = errors.New(Program + " has ended")

// Order describes the daemon. A supervisor of an earlier release may read it, so it only gains fields.
type Order struct {
	// Files is the staged tree with the program, and Version that of the driver.
	Files   string       `json:"files"`
	Version string       `json:"driverVersion"`
	Peers   device.Peers `json:"peers"`
	// Nodes are the device nodes that it opens.
	Nodes []kernel.Node `json:"nodes"`
}

// Replaces reports whether a daemon that runs by an earlier order has to start anew. It takes in only its peers' addresses later.
func (o Order) Replaces(earlier Order) bool {
	a, b := o.Peers, earlier.Peers
	return o.Version != earlier.Version || a.Clique != b.Clique || a.Index != b.Index || len(a.Addresses) != len(b.Addresses) || a.Addresses[a.Index] != b.Addresses[b.Index]
}

type status struct {
	// Order is what the daemon has been told.
	Order   Order     `json:"order"`
	Started time.Time `json:"started,omitzero"`
	// Failure is set between two runs, and says why the last one ended.
	Failure string `json:"failure,omitempty"`
}

// Folder is what the driver and the supervisor share. It has the same path on the node.
type Folder struct {
	Dir      string
	orders   recorddir.Dir[Order]
	statuses recorddir.Dir[status]
}

// FolderIn returns the one in a run folder. It does no I/O.
func FolderIn(runDir string) Folder {
	dir := filepath.Join(runDir, "imex")
	return Folder{dir, recorddir.New[Order](dir), recorddir.New[status](dir)}
}

func (f Folder) retiredPath() string { return filepath.Join(f.Dir, "retired") }

// Socket is that of the daemon's command service.
func (f Folder) Socket() string { return filepath.Join(f.Dir, "control.sock") }

// Order returns fs.ErrNotExist if there is none.
func (f Folder) Order() (Order, error) { return f.orders.Get(orderKey) }

// Place has the supervisor follow an order, or with no clique in it, end the daemon.
func (f Folder) Place(order Order) error {
	if order.Peers.Clique == "" {
		return f.orders.Delete(orderKey)
	}
	if standing, _ := f.Order(); reflect.DeepEqual(standing, order) {
		return nil
	}
	return f.orders.Put(orderKey, order)
}

// Retire calls end, which is to end the supervisor. Started fails from then until the next one runs.
func (f Folder) Retire(end func() error) error {
	if err := errors.Join(os.MkdirAll(f.Dir, 0o700), os.WriteFile(f.retiredPath(), []byte("\n"), 0o600)); err != nil {
		return err
	}
	return end()
}

// Started returns when the ordered daemon was, and whether it has been told of all its peers, or says why it does not run.
func (f Folder) Started() (at time.Time, knowsPeers bool, err error) {
	order, err := f.Order()
	now, _ := f.statuses.Get(statusKey)
	retired, retiredErr := os.Stat(f.retiredPath())
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = errors.New("the node has no place among its clique's IMEX daemons yet; if that lasts, check gpugraft-controller and computeDomains.maxNodesPerClique")
	case err != nil:
	case !filelock.Exclusive(filepath.Join(f.Dir, lockName)):
		err = errors.New("the IMEX supervisor does not run on this node; check the DaemonSet gpugraft-imex")
	case retiredErr == nil && time.Since(retired.ModTime()) < retirement:
		err = errors.New("this node's gpugraft-imex pod is being replaced")
	case order.Replaces(now.Order):
		err = errors.New(Program + " has not started yet")
	case now.Started.IsZero():
		err = fmt.Errorf("%w with %s", ErrEnded, now.Failure)
	}
	if err != nil {
		return time.Time{}, false, err
	}
	return now.Started, slices.Equal(order.Peers.Addresses, now.Order.Peers.Addresses), nil
}

// CheckFiles returns an error if a staged tree lacks the programs.
func CheckFiles(files string) error {
	for _, program := range []string{Program, controlProgram} {
		if _, err := os.Stat(filepath.Join(files, driverfiles.BinDir, program)); err != nil {
			return fmt.Errorf("this node's NVIDIA driver lacks %s; install the package nvidia-imex in exactly the driver's version", program)
		}
	}
	return nil
}

func command(ctx context.Context, files, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, filepath.Join(files, driverfiles.BinDir, program), args...)
	cmd.Env = append(os.Environ(), "LD_LIBRARY_PATH="+filepath.Join(files, driverfiles.LibDir))
	return cmd
}

// Query returns nil if the daemon behind a socket says that it is ready. It does not ask about the peers, which can hang.
func Query(ctx context.Context, files, socket string) error {
	ctx, cancel := context.WithTimeout(ctx, queryLimit)
	defer cancel()
	cmd := command(ctx, files, controlProgram, "-q", "--u="+socket)
	cmd.WaitDelay = time.Second
	output, err := cmd.CombinedOutput()
	answer := strings.TrimSpace(string(output))
	switch {
	case err == nil && slices.Contains(strings.Split(answer, "\n"), "READY"):
		return nil
	case ctx.Err() != nil:
		return fmt.Errorf("%s does not answer within %s", Program, queryLimit)
	case answer == "" && err != nil:
		return fmt.Errorf("run %s: %w", controlProgram, err)
	}
	return fmt.Errorf("%s is not ready: %s says %.*q", Program, controlProgram, messageSize, answer)
}
