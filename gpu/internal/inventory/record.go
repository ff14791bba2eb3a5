package inventory

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/driverfiles"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/recorddir"
)

const (
	recordKey = "inventory"
	// firstLook is how long after a partition was made Prepare has looked at its files, which /proc dates by that.
	firstLook = time.Second
)

// record is the last good scan, for the standby. It is on a tmpfs, so none outlasts the boot.
type record struct {
	Began        time.Time         `json:"began"`
	Modules      string            `json:"modules"`
	Inventory    device.Inventory  `json:"inventory"`
	Files        driverfiles.Files `json:"files"`
	Tree         string            `json:"tree"`
	NeedsDevChar bool              `json:"needsDevChar,omitempty"`
	Minors       map[string]int    `json:"minors"`
	// Unseen holds the UUIDs of the cards that are described as an earlier scan saw them.
	Unseen []string `json:"unseen,omitempty"`
}

func (c *Cards) records() recorddir.Dir[record] { return recorddir.New[record](c.opts.RecordDir) }

// save leaves the last record in place of a failed scan. Recall finds out for itself whether that still holds.
func (c *Cards) save(s *Snapshot) {
	if c.opts.RecordDir == "" || s.Err != nil || s.Tree.Dir == "" {
		return
	}
	next := record{
		Began: s.began, Modules: s.Kernel.Fingerprint(), Inventory: s.Inventory, Files: s.Tree.Files, Tree: s.Tree.Dir,
		NeedsDevChar: s.NeedsDevChar, Minors: s.minors, Unseen: slices.Clone(s.missed),
	}
	for uuid, card := range s.cards {
		if card.carried {
			next.Unseen = append(next.Unseen, uuid)
		}
	}
	if err := c.records().Put(recordKey, next); c.unrecorded.Set(err) && err != nil {
		c.opts.Log.WithError(err).Warn("Cannot record the GPUs for the standby")
	}
}

// Recall makes another process's last scan the snapshot, if the modules, the driver's files and
// the devices of the uses are still what that saw. It reads the kernel's files, and never calls NVML.
func (c *Cards) Recall(uses []device.Use) error {
	stored, err := c.records().Get(recordKey)
	if errors.Is(err, fs.ErrNotExist) {
		return errors.New("the driver has not recorded this node's GPUs")
	} else if err != nil {
		return err
	}
	state, err := kernel.Read(c.opts.HostRoot)
	if err != nil {
		return err
	}
	if state.Fingerprint() != stored.Modules {
		return errors.New("the NVIDIA kernel modules have changed since the driver listed the GPUs")
	}
	for _, file := range stored.Files.Files {
		if _, err := os.Stat(filepath.Join(stored.Tree, file.Path)); err != nil {
			return fmt.Errorf("the staged driver files are not whole: %w", err)
		}
	}
	s := &Snapshot{
		Kernel: state, Inventory: stored.Inventory, Tree: driverfiles.Tree{Files: stored.Files, Dir: stored.Tree}, NeedsDevChar: stored.NeedsDevChar,
		began: stored.Began, missed: stored.Unseen, minors: stored.Minors,
	}
	bound, _ := c.readCards()
	for _, use := range uses {
		if err := c.checkUnchanged(s, use, bound); err != nil {
			return err
		}
	}
	c.current.Store(s)
	return nil
}

// checkUnchanged looks for what only the next scan would show. The edits check the rest.
func (c *Cards) checkUnchanged(s *Snapshot, use device.Use, bound []kernel.Card) error {
	card, err := c.Live(s, use.Device)
	if err != nil {
		return nil
	}
	if slices.ContainsFunc(bound, func(now kernel.Card) bool {
		return now.PCIAddress == card.PCIAddress && now.UUID != "" && now.UUID != card.UUID
	}) {
		return fmt.Errorf("another GPU has taken the place of %s", card.UUID)
	}
	if !use.IsPartition() {
		if !use.AdminAccess && kernel.HasPartitions(c.opts.HostRoot, card.Minor) {
			return fmt.Errorf("%s is no longer available whole: it has partitions", card.UUID)
		}
		return nil
	}
	seen, _ := c.opts.Journal.OwnsIDs(use.Device)
	if seen = seen.Add(firstLook); s.began.After(seen) && !slices.Contains(s.missed, card.UUID) {
		seen = s.began
	}
	if kernel.PartitionTime(c.opts.HostRoot, card.Minor, use.Partition.InstanceID, use.Partition.ComputeID).After(seen) {
		return fmt.Errorf("another partition may have taken the place of %s (%s)", use.Name, use.UUID)
	}
	return nil
}
