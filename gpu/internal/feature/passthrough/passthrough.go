// Package passthrough gives a container a card through VFIO, and where that is allowed takes the card from NVIDIA's module first.
package passthrough

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/gpu/internal/edits"
	"github.com/gpugraft/gpugraft/gpu/internal/inventory"
	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/gpu/internal/reconcile"
	"github.com/gpugraft/gpugraft/gpu/internal/selinux"
	"github.com/gpugraft/gpugraft/gpu/internal/vfio"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Feature is a reconcile.Feature and a reconcile.Editor.
type Feature struct {
	Node    *inventory.Node
	Journal journal.Journal
	Edits   edits.Builder
	// Setups keeps what a card loses when it leaves NVIDIA's module.
	Setups           *reconcile.Reconciler
	HostRoot, RunDir string
	// Command starts a process that calls vfio.Rebind, and Limit is how long that may take.
	Command []string
	Limit   time.Duration
	Log     logrus.FieldLogger
}

// Serves is true for the devices that are passed through.
func (*Feature) Serves(d device.Device) bool { return d.IsVFIO() }

func (f *Feature) functionAt(address string) vfio.Function {
	return vfio.Function{HostRoot: f.HostRoot, Address: address}
}

// Plan has a change for each card, which for one that is bound already only checks it.
func (f *Feature) Plan(_ *inventory.Snapshot, uses []reconcile.Use) (changes []reconcile.Change, err error) {
	for _, use := range uses {
		changes = append(changes, reconcile.Change{Key: journal.DriverKey(device.CardOf(use.Name)), Apply: func(ctx context.Context) error {
			if err := f.take(ctx, use.Device); err != nil {
				return fmt.Errorf("pass %s through: %w", device.CardOf(use.Name), err)
			}
			_, err := f.nodes(*use.Use)
			return err
		}})
	}
	return changes, nil
}

// Applied lists the cards that gpugraft has rebound.
func (f *Feature) Applied(_ *inventory.Snapshot, keys []journal.Key) (applied []reconcile.Applied, err error) {
	for _, key := range keys {
		if key == journal.DriverKey(key.Device) {
			applied = append(applied, reconcile.Applied{
				Key: key, Near: key.OnCardOf,
				NeededBy: func(use device.Use) bool { return key.OnCardOf(use) && use.IsVFIO() },
				Revert: f.Journal.IfStands(key, func(ctx context.Context, entry journal.Entry) error {
					if err := f.giveBack(ctx, key, entry); err != nil {
						return fmt.Errorf("give %s back to the NVIDIA driver: %w", key.Device, err)
					}
					return nil
				}),
			})
		}
	}
	return applied, nil
}

// nodes looks at sysfs anew each time, since a card can be rebound by hand under a claim.
func (f *Feature) nodes(use device.Use) ([]kernel.Node, error) {
	function := f.functionAt(use.PCIAddress)
	if !function.IsGPU() || !function.OnVFIO() {
		return nil, fmt.Errorf("the GPU at %s is no longer bound to a VFIO driver; recreate the pod", use.PCIAddress)
	}
	if unsafe := function.Unsafe(false); unsafe != "" {
		return nil, fmt.Errorf("the GPU at %s cannot be passed through: %s", use.PCIAddress, unsafe)
	}
	return function.Nodes(use.VFIO)
}

// Edit gives device nodes, and not mounts of the node's, since KubeVirt changes their owner.
func (f *Feature) Edit(built *device.Edits, uses []device.Use, container device.Container) error {
	for _, use := range uses {
		nodes, err := f.nodes(use)
		if err != nil {
			return err
		}
		devices, err := f.Edits.Devices(slices.DeleteFunc(nodes, func(node kernel.Node) bool {
			return slices.ContainsFunc(built.Devices, func(d specs.LinuxDevice) bool { return d.Path == node.Path })
		}), container)
		if err != nil {
			return err
		}
		built.Devices = append(built.Devices, devices...)
		if !slices.ContainsFunc(built.Mounts, func(m specs.Mount) bool { return m.Destination == use.VFIO.MetadataPath }) {
			file, err := f.writeMetadata(use)
			if err != nil {
				return fmt.Errorf("write the metadata of %s: %w", use.Name, err)
			}
			built.Mounts = append(built.Mounts, edits.Bind(file, use.VFIO.MetadataPath, "ro"))
		}
		if !slices.Contains(built.Env, device.NoToolkitDevices) {
			built.Env = append(built.Env, device.NoToolkitDevices)
		}
	}
	return nil
}

// writeMetadata keeps one file for each card, which has one claim at a time.
func (f *Feature) writeMetadata(use device.Use) (string, error) {
	path := filepath.Join(f.RunDir, "vfio", use.Name+".json")
	return path, selinux.WriteReadOnly(path, use.VFIO.Metadata, 0o700)
}
