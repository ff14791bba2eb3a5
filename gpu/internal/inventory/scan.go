package inventory

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Once scans, for a Node that does not Run.
func (sc *Scanner) Once(ctx context.Context) error {
	sc.cards.ReadBus()
	state, err := kernel.Read(sc.opts.HostRoot)
	if err != nil {
		return err
	}
	next, err := sc.scan(ctx, state, false)
	if err == nil {
		sc.cards.set(next)
	}
	return err
}

// scan is routine if nothing but the passing of time has asked for it.
func (sc *Scanner) scan(ctx context.Context, state kernel.State, routine bool) (*Snapshot, error) {
	tree, err := sc.files.stage(ctx, state, sc.cards.Snapshot())
	if err != nil {
		return nil, err
	}
	if tree.Unlabelled != nil {
		sc.unlabelled.Do(func() {
			sc.opts.Log.WithError(tree.Unlabelled).Warn("The driver's files keep their SELinux label, which confined containers may be unable to use")
		})
	}
	// A switch that hangs, or a folder that cannot be written, must not end the scans.
	waiting, cancel := context.WithTimeout(ctx, sc.opts.Client.Timeout/4)
	defer cancel()
	if over, err := sc.opts.Journal.LockScan(waiting); err == nil {
		defer over()
	}
	next := &Snapshot{Kernel: state, Tree: tree, began: time.Now(), minors: sc.cards.ReadMinors(), cards: map[string]description{}}
	next.NeedsDevChar = kernel.NeedsDevChar(sc.opts.HostRoot)
	stamps := sc.stamps(next)
	hidden := sc.unchangedSpared(next, stamps)
	report, view := probe.Report{CUDAVersion: sc.cards.Snapshot().Inventory.CUDAVersion}, sc.nvml.viewWithout(next, hidden)
	if len(hidden) == 0 || len(view.Hidden) < len(next.minors) {
		if report, err = sc.lister.list(ctx, view, routine); err != nil {
			return nil, err
		}
	}
	next.Inventory, next.failed = device.Inventory{DriverVersion: state.Version, CUDAVersion: report.CUDAVersion}, report.Failed
	var cards []probe.Card
	for _, card := range report.GPUs {
		if err := identify(&card.GPU, sc.opts.HostRoot); err != nil {
			next.failed = append(next.failed, fmt.Sprintf("GPU %d: %v", card.Index, err))
			continue
		}
		// Only the watch's process has NVML open, and so answers in the time that a container's start allows.
		card.MemoryLimits = card.MemoryLimits && sc.opts.Watch && kernel.HasMemoryController(sc.opts.HostRoot)
		if card.MIG != nil {
			sc.markOwn(card.GPU, next.began)
		}
		cards = append(cards, card)
		hidden = slices.DeleteFunc(hidden, func(other device.GPU) bool { return other.UUID == card.UUID })
	}
	awaitFabricManager(cards, sc.opts.HostRoot)
	answered := len(cards)
	cards = sc.addHidden(cards, hidden)
	groupByNVLink(cards)
	for i, card := range cards {
		next.cards[card.UUID] = description{Card: card, stamp: stamps[card.PCIAddress], carried: i >= answered}
	}
	for _, card := range slices.SortedFunc(slices.Values(cards), func(a, b probe.Card) int { return a.Index - b.Index }) {
		next.add(card.GPU)
	}
	if sc.opts.Watch {
		sc.cards.noteDisk(sc.opts.Faults.Scanned(cards[:answered], sc.lost(next), next.epoch(sc.opts.HostRoot), next.began))
	}
	return next, nil
}

// lost returns the cards that two scans in a row have missed. A fault can evict
// pods, so one that is missed for the first time stays in next as it was.
func (sc *Scanner) lost(next *Snapshot) (lost []device.GPU) {
	last := sc.cards.Snapshot()
	for _, card := range last.Inventory.Present() {
		_, found := next.Inventory.Card(card.Name)
		switch {
		case found || !last.Kernel.SameLoad(next.Kernel) || sc.opts.excluded(card) || sc.cards.bus.Load().passed(card):
		case slices.Contains(last.missed, card.UUID):
			lost = append(lost, card)
		default:
			next.add(card)
			next.missed = append(next.missed, card.UUID)
		}
	}
	return lost
}

// identify names a GPU. What NVML has left out of its identity comes from the kernel module.
func identify(gpu *device.GPU, hostRoot string) error {
	if gpu.UUID == "" || gpu.PCIAddress == "" || gpu.Minor == probe.NoMinor {
		cards := kernel.Cards(hostRoot)
		i := slices.IndexFunc(cards, func(card kernel.Card) bool {
			return card.UUID != "" && (card.UUID == gpu.UUID || card.PCIAddress == gpu.PCIAddress)
		})
		if i < 0 {
			return errors.New("neither NVML nor /proc/driver/nvidia/gpus gives its UUID, PCI address and minor number")
		}
		gpu.UUID, gpu.PCIAddress, gpu.Minor = cards[i].UUID, cards[i].PCIAddress, cards[i].Minor
	}
	gpu.Name = device.NameAt(gpu.PCIAddress)
	return nil
}

// markOwn tells gpugraft's instances from hand-made ones, in a scan that began at
// the given time. One whose entry was touched since may have come and gone.
func (sc *Scanner) markOwn(card device.GPU, began time.Time) {
	for i := range card.MIG.Instances {
		instance := &card.MIG.Instances[i]
		key := journal.Key{Device: card.At(instance.Placement).Name}
		entry, own, _ := sc.opts.Journal.Get(key)
		replaced := slices.ContainsFunc(instance.Parts, func(p device.Part) bool {
			return p.Slices != 0 || entry.UUID != "" && p.UUID != "" && p.UUID != entry.UUID
		})
		instance.Own = own && !replaced || sc.opts.Journal.Touched(key).After(began)
	}
}
