package inventory

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/gpu/internal/driverfiles"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

// RunAlone runs a program on the staged files, and has its output in the error. It is in a mount
// namespace whose /dev has no other card, and which furnish may add to. It fails if there can be none.
func (n NVML) RunAlone(s *Snapshot, card device.GPU, furnish func() error, args ...string) error {
	return deadline.Do(context.Background(), n.opts.Client.Timeout, func(ctx context.Context) error {
		view, cmd := n.viewOfOnly(s, card), exec.CommandContext(ctx, args[0], args[1:]...)
		cmd.Env = append(view.Env(), "PATH="+filepath.Join(s.Tree.Dir, driverfiles.BinDir))
		return n.opts.Client.Apart(view, func() error {
			if err := furnish(); err != nil {
				return err
			}
			output, err := cmd.CombinedOutput()
			if err != nil && len(output) > 0 {
				err = fmt.Errorf("%w: %.400s", err, strings.Join(strings.Fields(string(output)), " "))
			}
			return err
		})
	})
}

// SMIAlone is RunAlone for nvidia-smi, which can then ask nvidia-persistenced to let go of the card, or to take it.
func (n NVML) SMIAlone(s *Snapshot, card device.GPU, args ...string) error {
	addPersistenced := func() error {
		const own = "/var/run/nvidia-persistenced"
		dir, err := os.Open(filepath.Join(n.opts.HostRoot, s.Tree.Root, "run/nvidia-persistenced"))
		if errors.Is(err, os.ErrNotExist) {
			return nil
		} else if err != nil {
			return err
		}
		defer dir.Close()
		if err := errors.Join(unix.Mount("tmpfs", filepath.Dir(own), "tmpfs", 0, "mode=755"), os.Mkdir(own, 0o755)); err != nil {
			return fmt.Errorf("make %s: %w", own, err)
		}
		return unix.Mount(fmt.Sprint("/proc/self/fd/", dir.Fd()), own, "", unix.MS_BIND, "")
	}
	program := filepath.Join(s.Tree.Dir, driverfiles.BinDir, "nvidia-smi")
	if err := n.RunAlone(s, card, addPersistenced, slices.Concat([]string{program}, args, []string{"-i", card.UUID})...); err != nil {
		return fmt.Errorf("nvidia-smi %s: %w", strings.Join(args, " "), err)
	}
	return nil
}

// Holders returns a *device.HeldError if a process has a card open. It passes over this process's children,
// and over nvidia-persistenced, of which it tells.
func (n NVML) Holders(s *Snapshot, card device.GPU) (persistent bool, err error) {
	processes, _ := n.Processes(card.Whole())
	processes = append(processes, kernel.Node{Major: s.Kernel.Major, Minor: int64(n.cards.Minor(card))}.Holders(n.opts.HostRoot)...)
	processes = slices.DeleteFunc(processes, func(p device.Process) bool {
		daemon := p.Command == "nvidia-persiste" // The kernel keeps 15 bytes of a name.
		persistent = persistent || daemon
		return daemon || p.Command == "" // The context of a process that has exited is itself a reason for a reset.
	})
	if len(processes) == 0 {
		return persistent, nil
	}
	slices.SortFunc(processes, func(a, b device.Process) int { return a.PID - b.PID })
	return persistent, &device.HeldError{Processes: slices.Compact(processes)}
}
