// Package mpsdaemon orders an MPS daemon from the supervisor for each claim that
// needs one, and makes the claim's containers its clients. The orders are its journal.
package mpsdaemon

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/edits"
	"github.com/gpugraft/gpugraft/gpu/internal/inventory"
	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/mps"
	"github.com/gpugraft/gpugraft/gpu/internal/reconcile"
	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	// daemonLimit is past the supervisor's own limits for a start and a stop.
	daemonLimit = 25 * time.Second
	// incidentAge is how long a failure is news. It bridges a restart of the driver.
	incidentAge = time.Minute
)

// Feature is a reconcile.Feature, Restorer and Editor.
type Feature struct {
	mps.Folder
	edits edits.Builder
	// off is set where there is no folder to share with a supervisor.
	off bool
}

// New does no I/O.
func New(runDir string, builder edits.Builder) *Feature {
	return &Feature{Folder: mps.FolderIn(runDir), edits: builder, off: runDir == ""}
}

// Restores reports whether a use has a daemon.
func (*Feature) Restores(use device.Use) bool { return use.MPS.Daemon != "" }

// Plan has a change for each daemon.
func (f *Feature) Plan(s *inventory.Snapshot, uses []reconcile.Use) (changes []reconcile.Change, err error) {
	served := map[string][]reconcile.Use{}
	for _, use := range uses {
		// Two shares of a claim may be of one device.
		if name := use.MPS.Daemon; name != "" && !slices.ContainsFunc(served[name], func(other reconcile.Use) bool { return other.Name == use.Name }) {
			served[name] = append(served[name], use)
		}
	}
	for name, uses := range served {
		if err := f.check(s, name, orderOf(s, uses)); err != nil {
			return nil, explain(err, uses)
		}
		changes = append(changes, reconcile.Change{Key: journal.DaemonKey(name), Apply: func(ctx context.Context) error { return explain(f.start(ctx, s, name, uses), uses) }})
	}
	return changes, nil
}

func orderOf(s *inventory.Snapshot, uses []reconcile.Use) mps.Order {
	order := mps.Order{Files: s.Tree.Dir, ThreadPercentage: uses[0].MPS.ThreadPercentage, MultiUser: uses[0].MPS.MultiUser}
	for _, use := range uses {
		order.Devices = append(order.Devices, mps.Device{Name: use.Name, UUID: use.UUID, MemoryLimit: use.MPS.MemoryLimit})
	}
	return order
}

func explain(err error, uses []reconcile.Use) error {
	if errors.Is(err, mps.ErrNoSupervisor) || errors.Is(err, mps.ErrFrozenSupervisor) || errors.Is(err, mps.ErrDropsLimits) {
		return device.Transient(err) // After a reboot its pod may be the later one to start, and an idle old one is soon replaced.
	} else if err != nil {
		return fmt.Errorf("start MPS on %s: %w", uses[0].Name, err)
	}
	return nil
}

func (f *Feature) check(s *inventory.Snapshot, name string, order mps.Order) error {
	var branch int
	if _, err := fmt.Sscanf(s.Tree.Version, "%d", &branch); err == nil && order.MultiUser && branch < mps.MultiUserBranch {
		return fmt.Errorf("multiUser needs the NVIDIA driver %d or later, and this node has %s; run the clients as one user, or upgrade the driver", mps.MultiUserBranch, s.Tree.Version)
	}
	return f.Accepts(name, order)
}

// start gives the daemon's server the device nodes that a container with the same uses needs for CUDA.
func (f *Feature) start(ctx context.Context, s *inventory.Snapshot, name string, uses []reconcile.Use) error {
	var devices []device.Device
	for _, use := range uses {
		devices = append(devices, use.Device)
	}
	nodes, err := f.edits.DeviceNodes(s, devices)
	if err != nil {
		return err
	}
	order := orderOf(s, uses)
	for _, node := range nodes {
		// Two partitions may be on one card.
		if node := (mps.Node{Path: node.Path, Major: node.Major, Minor: node.Minor}); !slices.Contains(order.Nodes, node) {
			order.Nodes = append(order.Nodes, node)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, daemonLimit)
	defer cancel()
	return f.Start(ctx, name, order)
}

// Applied lists the daemons that have been ordered.
func (f *Feature) Applied(*inventory.Snapshot, []journal.Key) (applied []reconcile.Applied, err error) {
	if f.off {
		return nil, nil
	}
	names, err := f.Orders.Keys()
	for _, name := range names {
		applied = append(applied, reconcile.Applied{
			Key: journal.DaemonKey(name),
			Near: func(use device.Use) bool {
				order, err := f.Orders.Get(name)
				return err != nil || slices.ContainsFunc(order.Devices, func(d mps.Device) bool { return device.CardOf(d.Name) == device.CardOf(use.Name) })
			},
			NeededBy: func(use device.Use) bool {
				return use.MPS.Daemon == name || use.Unknown && (strings.HasPrefix(name, use.MPS.Daemon) || strings.HasPrefix(name, use.Name+"-"))
			},
			Revert: func(ctx context.Context) error {
				ctx, cancel := context.WithTimeout(ctx, daemonLimit)
				defer cancel()
				return inventory.MayPass(f.Stop(ctx, name))
			},
		})
	}
	return applied, err
}

// Troubles returns what the clients of each daemon should be told, by the daemon's name.
func (f *Feature) Troubles() map[string]device.MPSTrouble {
	if f.off {
		return nil
	}
	troubles := map[string]device.MPSTrouble{}
	names, _ := f.Orders.Keys()
	for _, name := range names {
		if last := f.LastIncident(name); time.Since(last.Time) < incidentAge {
			troubles[name] = device.MPSTrouble{Message: last.Message, Time: last.Time.UTC()}
		} else if order, _ := f.Orders.Get(name); f.DropsLimits(order) {
			troubles[name] = device.MPSTrouble{Message: "its memory limit does not hold: " + mps.ErrDropsLimits.Error()}
		}
	}
	return troubles
}
