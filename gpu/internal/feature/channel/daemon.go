package channel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/imex"
	"github.com/gpugraft/gpugraft/gpu/internal/inventory"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/internal/device"
)

// namesVersion is the first of the driver whose daemon takes host names in its nodes file.
var namesVersion = []int{570, 158, 1}

// check says why a node cannot have the daemon at all.
func (f *Feature) check(s *inventory.Snapshot) (channels kernel.Channels, err error) {
	if s.Err != nil {
		return channels, device.Transient(s.Err)
	}
	if channels, err = kernel.ReadChannels(f.Edits.HostRoot); err != nil {
		return channels, err
	}
	version := make([]int, len(namesVersion))
	_, _ = fmt.Sscanf(s.Kernel.Version, "%d.%d.%d", &version[0], &version[1], &version[2]) // Some have only two parts.
	if f.HostSocket == "" && slices.Compare(version, namesVersion) < 0 {
		return channels, fmt.Errorf("gpugraft runs %s from the NVIDIA driver 570.158.01, and this node has %s; upgrade it, or set computeDomains.imexMode=hostManaged", imex.Program, s.Kernel.Version)
	}
	return channels, imex.CheckFiles(s.Tree.Dir)
}

// State asks the daemon, which takes milliseconds unless that hangs.
func (f *Feature) State(ctx context.Context) (state device.IMEX) {
	s := f.Edits.Cards.Snapshot()
	channels, err := f.check(s)
	if state.Channels, state.Err = channels.Count, err; f.HostSocket == "" {
		order, _ := f.Folder.Order()
		state.Peers = order.Peers
	}
	if err != nil {
		return state
	}
	if f.HostSocket != "" {
		if err = imex.Query(ctx, s.Tree.Dir, filepath.Join(f.Edits.HostRoot, f.HostSocket)); err != nil {
			err = fmt.Errorf("%w; the node's nvidia-imex.service must run with IMEX_CMD_ENABLED=1 and IMEX_CMD_UNIX_DOMAIN_PATH=%s", err, f.HostSocket)
		}
	} else if state.Started, _, err = f.started(s); err == nil {
		err = imex.Query(ctx, s.Tree.Dir, f.Folder.Socket())
	}
	if err != nil {
		state.Err = device.Transient(err)
	}
	return state
}

// started is Folder.Started for a daemon that suits the node as it is now.
func (f *Feature) started(s *inventory.Snapshot) (at time.Time, knowsPeers bool, err error) {
	at, knowsPeers, err = f.Folder.Started()
	if errors.Is(err, imex.ErrEnded) {
		if _, running := kernel.FindProcess(f.Edits.HostRoot, imex.Program); running {
			err = fmt.Errorf("%w; the node has another, and the kernel allows one: stop its nvidia-imex.service or NVIDIA's daemon pod, or set computeDomains.imexMode=hostManaged", err)
		}
	}
	order, _ := f.Folder.Order()
	if clique, _ := s.Inventory.Clique(); err == nil && (clique != order.Peers.Clique || s.Kernel.Version != order.Version) {
		err = fmt.Errorf("%s runs for the clique %s and the driver %s, and the node now has %s and %s; it is replaced when the node's last pod with a channel has gone",
			imex.Program, order.Peers.Clique, order.Version, cmp.Or(clique, "none"), s.Kernel.Version)
	}
	return at, knowsPeers, err
}

// Keep orders the daemon for some peers, or none. While a channel is in demand, one that runs only learns of its peers' addresses.
func (f *Feature) Keep(ctx context.Context, peers device.Peers, demand device.Demand) error {
	var order imex.Order
	s := f.Edits.Cards.Snapshot()
	if _, err := f.check(s); err == nil && f.HostSocket == "" && peers.Clique != "" {
		if order, err = f.orderFor(s, peers); err != nil {
			return err
		}
	}
	standing, err := f.Folder.Order()
	if err != nil || !order.Replaces(standing) {
		return f.Folder.Place(order)
	}
	return f.whileIdle(ctx, demand, func() error { return f.Folder.Place(order) })
}

func (f *Feature) orderFor(s *inventory.Snapshot, peers device.Peers) (imex.Order, error) {
	var cards []device.Device
	for _, card := range s.Inventory.GPUs {
		cards = append(cards, card.Whole())
	}
	devices, devicesErr := f.Edits.DeviceNodes(s, cards)
	management, err := s.Kernel.IMEXNode(f.Edits.HostRoot)
	order := imex.Order{Files: s.Tree.Dir, Version: s.Kernel.Version, Peers: peers, Nodes: []kernel.Node{management}}
	for _, d := range devices {
		order.Nodes = append(order.Nodes, kernel.Node{Path: d.Path, Major: d.Major, Minor: d.Minor})
	}
	return order, cmp.Or(devicesErr, err)
}

// Retire calls end, which is to end the supervisor, unless a channel is in demand.
func (f *Feature) Retire(ctx context.Context, demand device.Demand, end func() error) error {
	return f.whileIdle(ctx, demand, func() error { return f.Folder.Retire(end) })
}

func (f *Feature) whileIdle(ctx context.Context, demand device.Demand, do func() error) error {
	unlock, err := f.Journal.Lock(ctx, key)
	if err != nil {
		return err
	}
	defer unlock()
	if uses, err := demand(); err != nil || slices.ContainsFunc(uses, device.Use.IsSlot) {
		return err
	}
	return do()
}
