// Package inventory knows the node's GPUs and their faults. The Scanner and the
// Watcher write that into Cards, which everything else reads.
package inventory

import (
	"context"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/gpu/internal/health"
	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/gpu/internal/vfio"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Options configure a Node. Package gpu documents them. The functions may be nil.
type Options struct {
	HostRoot, DriverRoot, StagingDir string
	// RecordDir, unless empty, has the last scan, for the standby.
	RecordDir    string
	ScanInterval time.Duration
	Watch        bool
	Paused, Idle func() bool
	Excluded     func(device.GPU) bool

	// Bus is nil where passthrough is off. Rebind lets it have the cards of NVIDIA's module too.
	Bus    *vfio.Bus
	Rebind bool

	Client  *probe.Client
	Journal journal.Journal
	Faults  *health.Book
	Log     logrus.FieldLogger
}

func (o *Options) paused() bool                  { return o.Paused != nil && o.Paused() }
func (o *Options) excluded(card device.GPU) bool { return o.Excluded != nil && o.Excluded(card) }

// Node has the parts of one node's inventory. All are safe for concurrent use.
type Node struct {
	opts    *Options
	Cards   *Cards
	NVML    NVML
	Scanner *Scanner
	Watcher *Watcher
	Sampler *Sampler
}

// New does no I/O.
func New(opts Options) *Node {
	n := &Node{opts: &opts, Cards: newCards(&opts)}
	n.NVML = NVML{n.opts, n.Cards}
	n.Scanner = &Scanner{
		opts: n.opts, cards: n.Cards, nvml: n.NVML, files: stager{opts: n.opts}, lister: lister{client: opts.Client, cards: n.Cards},
		rescan: make(chan struct{}, 1), recheck: make(chan struct{}, 1),
	}
	n.Watcher = &Watcher{opts: n.opts, cards: n.Cards, nvml: n.NVML, scanner: n.Scanner}
	n.Sampler = &Sampler{opts: n.opts, nvml: n.NVML, watcher: n.Watcher}
	return n
}

// Run returns when ctx ends.
func (n *Node) Run(ctx context.Context) {
	defer n.opts.Client.Retire()
	var tasks sync.WaitGroup
	defer tasks.Wait()
	if n.opts.Watch {
		tasks.Go(func() { n.Watcher.run(ctx) })
	}
	n.Scanner.run(ctx)
}

// EditFaults has change write to the book of faults, and makes that known.
func (n *Node) EditFaults(change func(faults *health.Book, epoch string) error) error {
	err := change(n.opts.Faults, n.Cards.Snapshot().epoch(n.opts.HostRoot))
	n.Cards.noteFaults(err)
	return err
}

// Quarantine also begins to let go of the GPU.
func (n *Node) Quarantine(gpu device.GPU, reason string) error {
	defer n.opts.Client.Retire()
	return n.EditFaults(func(faults *health.Book, epoch string) error { return faults.Quarantine(gpu, reason, epoch) })
}

// Clear ends a GPU's quarantine and its fault.
func (n *Node) Clear(gpu device.GPU) error {
	err := n.opts.Faults.Clear(gpu)
	n.Watcher.lastXIDs.Delete(gpu.UUID)
	n.Cards.noteFaults(err)
	n.Scanner.Rescan()
	return err
}

// LetGoLimit is how long either instance's processes may take to leave a card.
const LetGoLimit = 5 * time.Second

// LetGo waits until this instance no longer has a card open, which has just become a spared one.
func (n *Node) LetGo(ctx context.Context, card device.GPU) {
	n.Cards.Changes.Notify()
	n.opts.Client.LetGo(ctx, n.Cards.Minor(card))
}
