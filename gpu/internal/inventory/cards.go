package inventory

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
)

// Cards holds what is known of the GPUs. No method waits for NVML.
type Cards struct {
	// InventoryChanged tells one reader when Inventory has a new answer.
	InventoryChanged chan struct{}
	// Changes fires then too, and for whatever else may have changed about the GPUs.
	Changes notify.Signal

	opts *Options
	// withFaults is the current snapshot, with the faults in its inventory.
	current, withFaults atomic.Pointer[Snapshot]
	minors              atomic.Pointer[minors]
	bus                 atomic.Pointer[bus]
	busTurn             sync.Mutex
	// unsaved is the last error of the faults' disk, and unrecorded that of the standby's record.
	unsaved, unrecorded *condition.Condition
	// mu orders the changes of withFaults and minors.
	mu sync.Mutex
}

func newCards(opts *Options) *Cards {
	c := &Cards{InventoryChanged: make(chan struct{}, 1), opts: opts, unsaved: condition.New(nil), unrecorded: condition.New(nil)}
	c.minors.Store(&minors{})
	c.bus.Store(&bus{})
	c.current.Store(&Snapshot{Err: errors.New("waiting for NVML to list the GPUs")})
	c.withFaults.Store(c.current.Load())
	return c
}

// Snapshot returns the last scan's.
func (c *Cards) Snapshot() *Snapshot { return c.current.Load() }

// Inventory returns the GPUs with their faults.
func (c *Cards) Inventory() (device.Inventory, error) {
	s := c.withFaults.Load()
	return s.Inventory, s.Err
}

// set takes a new snapshot, and logs it if it is news.
func (c *Cards) set(next *Snapshot) {
	c.save(next) // No claim is prepared for a GPU that the standby does not know.
	last := c.current.Swap(next)
	defer c.publish()
	if !last.Kernel.SameLoad(next.Kernel) || len(last.Inventory.Present()) != len(next.Inventory.Present()) || !maps.Equal(last.minors, next.minors) {
		c.opts.Client.Retire() // It would not know the cards that were bound since its start.
		defer c.Changes.Notify()
	}
	if last.summary() == next.summary() {
		return
	}
	switch {
	case next.Err != nil:
		c.opts.Log.WithError(next.Err).Warn("No GPU can be offered")
	case next.Tree.Dir == "" && c.bus.Load().allPassed():
		c.opts.Log.Info("This node's GPUs are all bound to VFIO")
	case next.Tree.Dir == "":
		c.opts.Log.Info("This node has no NVIDIA GPU")
	default:
		c.opts.Log.WithFields(logrus.Fields{"gpus": len(next.Inventory.Present()), "driver": next.Kernel.Version, "files": next.Tree.Dir}).
			Info("Found the GPUs")
	}
	for _, reason := range next.failed {
		c.opts.Log.WithField("reason", reason).Warn("A GPU is not offered")
	}
}

// publish brings Inventory up to date, and tells the readers if that is news.
func (c *Cards) publish() {
	c.mu.Lock()
	defer c.mu.Unlock()
	next := *c.current.Load()
	if bus := *c.bus.Load(); next.Err == nil && (next.Tree.Dir != "" || len(bus) > 0) {
		next.Inventory = c.opts.Faults.Annotate(bus.overlay(next.Inventory, c.opts.Rebind))
	}
	if last := c.withFaults.Swap(&next); last.summary() != next.summary() || !reflect.DeepEqual(last.Inventory, next.Inventory) {
		logTroubles(c.opts.Log, last.Inventory, next.Inventory)
		notify.Send(c.InventoryChanged)
		c.Changes.Notify()
	}
}

// SyncFaults takes in the faults and quarantines that the other instance has noted.
func (c *Cards) SyncFaults() { c.noteFaults(c.opts.Faults.Sync()) }

// noteFaults follows each use of the book of faults, and takes its error.
func (c *Cards) noteFaults(err error) {
	c.noteDisk(err)
	c.publish()
}

func (c *Cards) noteDisk(err error) {
	if c.unsaved.Set(err) && err != nil {
		c.opts.Log.WithError(err).Error("Cannot keep the GPUs' faults on disk")
	}
}

// logTroubles tells of the faults that have come and gone between two inventories.
func logTroubles(log logrus.FieldLogger, last, next device.Inventory) {
	before := map[string]device.Fault{}
	for _, card := range last.All() {
		before[card.UUID], _ = card.Trouble()
	}
	for _, card := range next.All() {
		log := log.WithFields(logrus.Fields{"device": card.Name, "uuid": card.UUID})
		if trouble, ok := card.Trouble(); ok && trouble != before[card.UUID] {
			log.WithFields(logrus.Fields{"kind": trouble.Kind, "reason": trouble.Reason}).Warn("A GPU takes no new work")
		} else if !ok && before[card.UUID].Kind != "" {
			log.Info("A GPU takes work again")
		}
	}
}

// Switched reports whether an instance has switched the card's MIG mode since the
// boot, so that the last scan's mode and minor may be out of date.
func (c *Cards) Switched(card device.GPU) bool { return !c.switchedAt(card).IsZero() }

func (c *Cards) switchedAt(card device.GPU) time.Time {
	if card.MIG == nil || !card.MIG.Switchable {
		return time.Time{}
	}
	return c.opts.Journal.Touched(journal.ModeKey(card.Name))
}

// PartitionNodes returns the nodes that give a prepared partition, or device.ErrPartitionLost.
func (c *Cards) PartitionNodes(s *Snapshot, d device.Device) ([]kernel.Node, error) {
	card, err := c.Live(s, d)
	if err != nil {
		return nil, err
	}
	nodes, err := s.Kernel.PartitionNodes(c.opts.HostRoot, card.Minor, d.Partition.InstanceID, d.Partition.ComputeID)
	since, owns := c.opts.Journal.OwnsIDs(d)
	// Only a scan sees a partition that another tool has made under the same IDs.
	replaced := s.began.After(since) && !slices.Contains(s.missed, card.UUID) && !s.cards[card.UUID].carried &&
		slices.ContainsFunc(card.Existing(), func(now device.Device) bool {
			return now.Partition.InstanceID == d.Partition.InstanceID && now.Partition.ComputeID == d.Partition.ComputeID &&
				(now.Name != d.Name || now.UUID != "" && now.UUID != d.UUID)
		})
	if errors.Is(err, fs.ErrNotExist) || !owns || replaced {
		return nil, fmt.Errorf("%s (%s): %w", d.Name, d.UUID, device.ErrPartitionLost)
	}
	return nodes, err
}
