package inventory

import (
	"context"
	"os/exec"
	"path/filepath"

	"github.com/gpugraft/gpugraft/gpu/internal/driverfiles"
	"github.com/gpugraft/gpugraft/gpu/internal/health"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

// EditFaults has change write to the book of faults, and makes that known.
func (n *Node) EditFaults(change func(faults *health.Book, epoch string) error) error {
	err := change(n.opts.Faults, n.Cards.Snapshot().epoch(n.opts.HostRoot))
	n.Cards.noteFaults(err)
	return err
}

// RunAlone runs a program on the staged files, and returns its output. It is in a mount namespace
// whose /dev has no other card, and which furnish may add to. It fails if there can be none.
func (n NVML) RunAlone(s *Snapshot, card device.GPU, furnish func() error, args ...string) (string, error) {
	return deadline.Run(context.Background(), n.opts.Client.Timeout, func(ctx context.Context) (string, error) {
		view, cmd := n.viewOfOnly(s, card), exec.CommandContext(ctx, args[0], args[1:]...)
		cmd.Env = append(view.Env(), "PATH="+filepath.Join(s.Tree.Dir, driverfiles.BinDir))
		var output []byte
		err := n.opts.Client.Apart(view, func() (err error) {
			if err = furnish(); err == nil {
				output, err = cmd.CombinedOutput()
			}
			return err
		})
		return string(output), err
	})
}
