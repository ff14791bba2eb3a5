package gpu

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/doctor"
)

const (
	// stagingLimit is for a copy of about 1 GiB on a slow disk.
	stagingLimit = 2 * time.Minute
	// No diagnosis takes this long, so an older scratch folder is that of one that was killed.
	scratchLifetime = time.Hour
)

// checkStaging stages the files as the driver would, on the same disk but in a
// scratch folder. Links to the driver's own trees save the copy where it has one.
func (d *Diagnosis) checkStaging(ctx context.Context) doctor.Outcome {
	const remedy = "Set the chart's node.stateDir to a folder on a disk that is writable, allows exec and has room for the driver's libraries."
	dir := doctor.Nearest(d.opts.StagingDir)
	var disk unix.Statfs_t
	if unix.Statfs(dir, &disk) == nil && disk.Flags&unix.ST_NOEXEC != 0 {
		return doctor.Failed(dir+" is mounted noexec, so no library can be loaded from it", remedy)
	}
	scratch, err := d.makeScratch(dir)
	if err != nil {
		return doctor.FailedWith(err, remedy)
	}
	if files := d.files.Load(); files != nil {
		tree, err := files.Stage(ctx, scratch)
		if err != nil {
			return doctor.FailedWith(err, remedy)
		}
		if _, err := os.Readlink(tree.Dir); err != nil {
			return doctor.Passed("a trial copy of the driver's files fits in " + dir)
		}
	}
	return doctor.Passed("the driver's files are staged in " + d.opts.StagingDir)
}

func (d *Diagnosis) makeScratch(dir string) (string, error) {
	left, _ := filepath.Glob(filepath.Join(dir, doctor.ScratchPrefix+"*"))
	for _, old := range left {
		if info, err := os.Lstat(old); err == nil && time.Since(info.ModTime()) > scratchLifetime {
			_ = os.RemoveAll(old)
		}
	}
	scratch, err := os.MkdirTemp(dir, doctor.ScratchPrefix)
	if err != nil {
		return "", err
	}
	d.scratch.Store(&scratch)
	trees, _ := filepath.Glob(filepath.Join(d.opts.StagingDir, *d.version.Load()+"-*"))
	for _, tree := range trees {
		if err := os.Symlink(tree, filepath.Join(scratch, filepath.Base(tree))); err != nil {
			return "", err
		}
	}
	return scratch, nil
}

// Close removes what the checks have made.
func (d *Diagnosis) Close() error {
	if scratch := d.scratch.Load(); scratch != nil {
		return os.RemoveAll(*scratch)
	}
	return nil
}

func (d *Diagnosis) checkNVML(ctx context.Context) doctor.Outcome {
	log, heard := logrus.New(), &reasonHook{}
	log.SetOutput(io.Discard)
	log.AddHook(heard)
	// It gets only what a scan needs, and no other folder in which it could write.
	manager := NewManager(Options{
		HostRoot: d.opts.HostRoot, DriverRoot: d.opts.DriverRoot, StagingDir: *d.scratch.Load(),
		ProbeCommand: d.opts.ProbeCommand, ProbeTimeout: d.opts.ProbeTimeout, Log: log,
	})
	if err := manager.Scan(ctx); err != nil {
		return doctor.FailedWith(err, stuckDriver)
	}
	d.trial.Store(manager)
	inventory, _ := manager.Inventory()
	listed := inventory.Present()
	var absent []string
	for _, card := range kernel.Cards(d.opts.HostRoot) {
		if !slices.ContainsFunc(listed, func(gpu device.GPU) bool { return strings.EqualFold(gpu.PCIAddress, card.PCIAddress) }) {
			absent = append(absent, "the card at "+card.PCIAddress+" cannot be offered")
		}
	}
	if len(absent) == 0 && len(listed) == 0 {
		absent = []string{"NVML lists no GPU"}
	}
	if len(absent) > 0 {
		return doctor.Failed(strings.Join(slices.Concat(absent, heard.all()), "; "), "See `nvidia-smi` and `dmesg` on the node. A GPU that has fallen off the bus needs a reboot, and service if it does so again.")
	}
	// The others are the fabric-manager check's.
	for _, card := range listed {
		if card.Unready != "" && manager.node.Cards.Snapshot().FabricKnown(card) {
			return doctor.Failed("CUDA cannot start on "+card.Name+": "+card.Unready, "Run `systemctl status nvidia-fabricmanager` on the node. Its version must be exactly the driver's.")
		}
	}
	return doctor.Passed("NVML lists " + doctor.Count(len(listed), "GPU"))
}

// reasonHook collects why GPUs are left out, which a Manager only logs.
type reasonHook struct {
	mu      sync.Mutex
	reasons []string
}

func (*reasonHook) Levels() []logrus.Level { return []logrus.Level{logrus.WarnLevel} }

func (h *reasonHook) Fire(entry *logrus.Entry) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if reason, ok := entry.Data["reason"]; ok {
		h.reasons = append(h.reasons, fmt.Sprint(reason))
	}
	return nil
}

func (h *reasonHook) all() []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.reasons)
}
