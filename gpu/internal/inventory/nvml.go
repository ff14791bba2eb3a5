package inventory

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpugraft/gpugraft/gpu/internal/driverfiles"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

// NVML asks about cards and changes them, through processes that stay off the spared ones.
type NVML struct {
	opts  *Options
	cards *Cards
}

// MayPass takes an error of NVML's for transient, unless it says otherwise.
func MayPass(err error) error {
	if err == nil || errors.Is(err, probe.ErrUnsupported) || errors.Is(err, probe.ErrNoRoom) {
		return err
	}
	return device.Transient(err)
}

// Ask sends a request about a card.
func (n NVML) Ask(s *Snapshot, card device.GPU, request probe.Request) (probe.Reply, error) {
	request.GPU = card.UUID
	viewOf := n.viewOf
	if request.Op.OnInstances() {
		viewOf = n.viewOfOnly // Its new child starts the sooner for that.
	}
	reply, err := n.opts.Client.Call(func() probe.View { return viewOf(s, card) }, request)
	if request.Op == probe.SetMIGMode {
		n.opts.Client.Retire() // The card has been bound anew, which only a new child knows.
	}
	return reply, MayPass(err)
}

// Rebound is for a card that has changed drivers, which only a new child knows.
func (n NVML) Rebound() {
	n.cards.ReadMinors()
	n.opts.Client.Retire()
}

// SMI runs a subcommand of nvidia-smi on a card, and returns its output.
func (n NVML) SMI(s *Snapshot, card device.GPU, subcommand string, args ...string) (string, error) {
	return deadline.Run(context.Background(), n.opts.Client.Timeout, func(ctx context.Context) (string, error) {
		view := n.viewOf(s, card)
		cmd := exec.CommandContext(ctx, filepath.Join(s.Tree.Dir, driverfiles.BinDir, "nvidia-smi"), append([]string{subcommand, "-i", card.UUID}, args...)...)
		cmd.Env = view.Env()
		var (
			output []byte
			err    error
		)
		n.opts.Client.Within(view, func() { output, err = cmd.CombinedOutput() })
		// Its statuses for an option that it does not know, and for one that the card does not have.
		if status := cmd.ProcessState.ExitCode(); status == 2 || status == 3 || errors.Is(err, fs.ErrNotExist) {
			err = fmt.Errorf("%w (%w)", probe.ErrUnsupported, err)
		}
		if err != nil {
			err = fmt.Errorf("nvidia-smi %s: %w: %.300s", subcommand, err, strings.Join(strings.Fields(string(output)), " "))
		}
		return string(output), MayPass(err)
	})
}

// Processes lists the compute processes that are on a device, or on any that overlaps it.
func (n NVML) Processes(d device.Device) ([]device.Process, error) {
	s := n.cards.Snapshot()
	card, err := s.CardOf(d)
	if err != nil {
		return nil, err
	}
	reply, err := n.Ask(s, card, probe.Request{Op: probe.ListProcesses})
	if errors.Is(err, probe.ErrUnsupported) {
		return nil, nil
	}
	var processes []device.Process
	for _, p := range reply.Processes {
		// A partition that is newer than the last scan is a live claim's, and so not in the way.
		inTheWay := d.IsWhole() || p.InstanceID == probe.NoInstance || slices.ContainsFunc(card.Existing(), func(on device.Device) bool {
			return on.Partition.InstanceID == p.InstanceID && on.Partition.ComputeID == p.ComputeID && on.Overlaps(d)
		})
		if inTheWay {
			processes = append(processes, kernel.Process(n.opts.HostRoot, p.PID))
		}
	}
	return processes, err
}

// spared returns the cards that no process of gpugraft's may keep open, since a reset or a
// switch would find them in use: those in quarantine, left out, or being switched by either instance.
func (n NVML) spared() []device.GPU {
	switching := n.opts.Journal.Switching()
	inventory, _ := n.cards.Inventory()
	return slices.DeleteFunc(inventory.All(), func(card device.GPU) bool {
		return card.Quarantine.Kind == "" && !slices.Contains(switching, card.Name) && !n.opts.excluded(card)
	})
}

func among(cards []device.GPU, uuid string) bool {
	return slices.ContainsFunc(cards, func(card device.GPU) bool { return card.UUID == uuid })
}

// viewWithout hides some cards. The last minor of one that is not bound may be another's by now.
func (n NVML) viewWithout(s *Snapshot, cards []device.GPU) probe.View {
	view, now := probe.View{Library: s.library()}, n.cards.minors.Load()
	for _, card := range cards {
		if minor, listed := now.of[card.PCIAddress]; listed {
			view.Hidden = append(view.Hidden, minor)
		}
	}
	slices.Sort(view.Hidden)
	return view
}

// viewOf is for work on a card. A spared one gets a process of its own, which sees no other and soon ends.
func (n NVML) viewOf(s *Snapshot, card device.GPU) probe.View {
	spared := n.spared()
	if !among(spared, card.UUID) {
		return n.viewWithout(s, spared)
	}
	return n.viewOfOnly(s, card)
}

func (n NVML) viewOfOnly(s *Snapshot, card device.GPU) probe.View {
	others := maps.Clone(n.cards.minors.Load().of)
	delete(others, card.PCIAddress)
	return probe.View{Library: s.library(), Hidden: slices.Sorted(maps.Values(others))}
}
