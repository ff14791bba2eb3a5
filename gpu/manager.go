package gpu

import (
	"cmp"
	"context"
	"path/filepath"
	"slices"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/gpu/internal/edits"
	"github.com/gpugraft/gpugraft/gpu/internal/feature/channel"
	"github.com/gpugraft/gpugraft/gpu/internal/feature/migmode"
	"github.com/gpugraft/gpugraft/gpu/internal/feature/mpsdaemon"
	"github.com/gpugraft/gpugraft/gpu/internal/feature/partition"
	"github.com/gpugraft/gpugraft/gpu/internal/feature/passthrough"
	"github.com/gpugraft/gpugraft/gpu/internal/feature/power"
	"github.com/gpugraft/gpugraft/gpu/internal/feature/setting"
	"github.com/gpugraft/gpugraft/gpu/internal/health"
	"github.com/gpugraft/gpugraft/gpu/internal/imex"
	"github.com/gpugraft/gpugraft/gpu/internal/inventory"
	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/gpu/internal/reconcile"
	"github.com/gpugraft/gpugraft/gpu/internal/reset"
	"github.com/gpugraft/gpugraft/gpu/internal/vfio"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
)

// DefaultScanInterval is for NVML, which may take seconds to wake idle GPUs.
const DefaultScanInterval = time.Minute

// Options configure a Manager.
type Options struct {
	// HostRoot is where this process sees the node's root, with /proc and /sys.
	HostRoot string
	// DriverRoot is the node's folder with the driver's files. If it is empty
	// the usual places are searched.
	DriverRoot string
	// StagingDir takes the copies of those files. It has the same path here
	// and on the node.
	StagingDir string
	// ProbeCommand starts a process that calls Probe with its last argument.
	ProbeCommand []string
	// ProbeTimeout is how long that process may take.
	ProbeTimeout time.Duration
	// ScanInterval is the time between scans while the kernel's files show no
	// change. Zero means DefaultScanInterval.
	ScanInterval time.Duration
	// Paused, unless nil, can put those scans and the health watch off. Both hold the kernel module.
	Paused func() bool
	// Idle, unless nil, reports that no pod has a GPU. The kernel's files are then read less often.
	Idle func() bool
	// RunDir takes the journal of what has been changed on the GPUs, and the folders
	// of MPS. It must be empty after a reboot, and have the same path here and on
	// the node. Without one, nothing is changed.
	RunDir string
	// Recorded has Run keep its last scan in RunDir, and GrantRecorded read it there.
	Recorded bool
	// SwitchMIGMode lets Prepare switch the cards that need no reset for that.
	SwitchMIGMode bool
	Health        HealthOptions
	IMEX          IMEXOptions
	VFIO          VFIOOptions
	Log           logrus.FieldLogger
}

// HealthOptions configure the checks of the GPUs' health.
type HealthOptions struct {
	// Watch keeps NVML open, for its events, and lets faults be raised. It holds
	// the kernel module for as long as Options.Paused is false.
	Watch bool
	// Dir keeps faults and quarantines across restarts.
	Dir string
	// IgnoredXIDs are no faults, like those that need no more than an application's restart.
	IgnoredXIDs []uint64
	// QuietTime clears a fault that NVML shows no sign of. Zero means never.
	QuietTime time.Duration
	// SelfTestCommand starts a process that calls SelfTest. Without one, no GPU can be reset.
	SelfTestCommand []string
	// Spared, unless nil, names the GPUs that are not to be kept open.
	Spared func(device.GPU) bool
}

// VFIOOptions configure passthrough.
type VFIOOptions struct {
	// Enabled lists the cards that are bound to a VFIO driver, and Rebind lets Prepare bind the others to one.
	Enabled, Rebind bool
	// RebindCommand starts a process that calls Rebind with its further arguments. Cards that were rebound earlier need it too.
	RebindCommand []string
}

// Manager keeps track of the node's GPUs, and changes them. It is safe for concurrent use.
type Manager struct {
	node       *inventory.Node
	mps        *mpsdaemon.Feature
	channels   *channel.Feature
	reconciler *reconcile.Reconciler
	resetter   reset.Resetter
	edits      edits.Builder
	// folders are those that the other instance and the supervisors write to.
	folders []string
}

// NewManager returns a Manager that knows of no GPU until Run has looked.
func NewManager(opts Options) *Manager {
	changes := journal.New(opts.RunDir)
	var recordDir string
	if opts.Recorded && opts.RunDir != "" {
		recordDir = filepath.Join(opts.RunDir, "gpus")
	}
	var bus *vfio.Bus
	if opts.VFIO.Enabled {
		bus = &vfio.Bus{HostRoot: opts.HostRoot}
	}
	node := inventory.New(inventory.Options{
		RecordDir: recordDir, Bus: bus, Rebind: opts.VFIO.Rebind,
		HostRoot: opts.HostRoot, DriverRoot: opts.DriverRoot, StagingDir: opts.StagingDir, ScanInterval: cmp.Or(opts.ScanInterval, DefaultScanInterval),
		Watch: opts.Health.Watch, Paused: opts.Paused, Idle: opts.Idle, Excluded: opts.Health.Spared, Journal: changes, Log: opts.Log,
		Client: &probe.Client{Command: opts.ProbeCommand, Timeout: opts.ProbeTimeout, Log: opts.Log},
		Faults: health.NewBook(opts.Health.Dir, health.Rules{IgnoredXIDs: opts.Health.IgnoredXIDs, QuietTime: opts.Health.QuietTime, NoFaults: !opts.Health.Watch}),
	})
	builder := edits.Builder{Cards: node.Cards, HostRoot: opts.HostRoot, StagingDir: opts.StagingDir, Log: opts.Log}
	m := &Manager{node: node, edits: builder, mps: mpsdaemon.New(opts.RunDir, builder)}
	m.channels = &channel.Feature{Folder: imex.FolderIn(opts.RunDir), HostSocket: opts.IMEX.HostSocket, Edits: builder, Journal: changes}
	passing := &passthrough.Feature{
		Node: node, Journal: changes, Edits: builder, HostRoot: opts.HostRoot, RunDir: opts.RunDir, Command: opts.VFIO.RebindCommand, Limit: opts.ProbeTimeout / 4, Log: opts.Log,
	}
	// Features are applied in this order, and reverted in the opposite one.
	m.reconciler = reconcile.New(node.Cards, changes,
		&migmode.Feature{Node: node, Journal: changes, MaySwitch: opts.SwitchMIGMode, HostRoot: opts.HostRoot, Log: opts.Log},
		partition.Feature{NVML: node.NVML, Journal: changes, Log: opts.Log},
		setting.Feature{NVML: node.NVML, Journal: changes},
		power.Feature{NVML: node.NVML, Journal: changes},
		m.mps,
		m.channels,
		passing,
	)
	passing.Setups = m.reconciler
	m.resetter = reset.Resetter{Node: node, Journal: changes, Reconciler: m.reconciler, HostRoot: opts.HostRoot, SelfTest: opts.Health.SelfTestCommand}
	if opts.RunDir != "" {
		m.folders = append(changes.Folders(), m.mps.Folders()...)
	}
	if opts.IMEX.Enabled && opts.RunDir != "" {
		m.folders = append(m.folders, m.channels.Folder.Dir)
	}
	if opts.Health.Dir != "" {
		m.folders = append(m.folders, opts.Health.Dir)
	}
	return m
}

// Run follows the driver until ctx ends.
func (m *Manager) Run(ctx context.Context) {
	var files notify.Signal
	files.OnChange(m.Recheck)
	go files.WatchFolders(ctx, m.folders...)
	m.node.Run(ctx)
}

// Scan looks at the driver once, for a Manager that does not Run.
func (m *Manager) Scan(ctx context.Context) error { return m.node.Scanner.Once(ctx) }

// Recheck has the functions in the Options asked again at once, and not only at the next look at the kernel's files.
func (m *Manager) Recheck() {
	m.node.Scanner.Recheck()
	m.node.Cards.Changes.Notify()
}

// Inventory returns the GPUs, or the reason why none can be offered. A node
// with no NVIDIA hardware has an empty inventory and no error.
func (m *Manager) Inventory() (device.Inventory, error) { return m.node.Cards.Inventory() }

// Changed tells one reader when Inventory has a new answer, the first included.
func (m *Manager) Changed() <-chan struct{} { return m.node.Cards.InventoryChanged }

// OnChange calls subscriber, which must not block, whenever Inventory, Unwatched,
// MPSTroubles, IMEX or Collect may have a new outcome.
func (m *Manager) OnChange(subscriber func()) (stop func()) {
	return m.node.Cards.Changes.OnChange(subscriber)
}

// Unwatched says why a fault of a GPU would go unnoticed at present, or returns nil. It answers from memory.
func (m *Manager) Unwatched(card device.GPU) error { return m.node.Watcher.Unwatched(card) }

// SyncFaults takes in at once the faults and quarantines that the other instance has noted.
func (m *Manager) SyncFaults() { m.node.Cards.SyncFaults() }

// Quarantine keeps new work off a GPU until Clear is called, across restarts and reboots.
// It begins to let go of the GPU, so that it can be reset.
func (m *Manager) Quarantine(gpu device.GPU, reason string) error {
	return m.node.Quarantine(gpu, reason)
}

// Clear ends a GPU's quarantine and its fault.
func (m *Manager) Clear(gpu device.GPU) error { return m.node.Clear(gpu) }

// Reset resets a GPU, gives it back its MIG mode, hand-made partitions and settings, runs the self-test on it, and ends
// its fault. While it is in use, the error is a *device.HeldError. If the reset or the test fails, the GPU has a
// fault that needs a reboot. ctx bounds the wait for another reset: one that has begun is seen through.
func (m *Manager) Reset(ctx context.Context, gpu device.GPU, request device.ResetRequest) error {
	return m.resetter.Reset(ctx, gpu, request)
}

// Processes lists the compute processes that are on a device, or on any that overlaps it.
func (m *Manager) Processes(d device.Device) ([]device.Process, error) {
	if d.IsVFIO() {
		return vfio.Function{HostRoot: m.edits.HostRoot, Address: d.PCIAddress}.Holders(), nil
	}
	return m.node.NVML.Processes(d)
}

// Sample measures a card, and its processes' utilisation from since on. It waits for 2 s at most,
// and fails at once for a card that is let go of, or whose last call is still overdue.
func (m *Manager) Sample(card device.GPU, detail device.Detail, since time.Time) (device.Sample, error) {
	return m.node.Sampler.Sample(card, detail, since)
}

// LimitMemory has the kernel limit what a container can take of a card with MemoryLimits, and reads
// that back. pid is one of the container's processes. The limit goes with the container's cgroup.
func (m *Manager) LimitMemory(card device.GPU, containerID string, pid int, bytes int64) error {
	return m.node.NVML.LimitMemory(card, containerID, pid, bytes)
}

// Fits reports whether it is certain, without NVML, that Release and Prepare have nothing to do for some uses.
func (m *Manager) Fits(uses []device.Use) bool { return m.reconciler.Fits(uses) }

// Prepare makes the hardware fit some uses, and returns them with the identities
// of their partitions. It can be repeated. After an error, Release undoes what it has done.
//
// The uses must be in every Demand from before the call, or they could be undone
// under it. ctx bounds the waits for locks: a change that has begun is seen through.
func (m *Manager) Prepare(ctx context.Context, uses []device.Use) ([]device.Use, error) {
	return m.reconciler.Prepare(ctx, uses)
}

// CanDrift reports, with no I/O, whether Restore has anything to look at for a use.
func (m *Manager) CanDrift(use device.Use) bool { return m.reconciler.CanDrift(use) }

// Restore puts back the settings and daemons of prepared uses, which a reset, a reload
// of the driver or another tool may have taken away. It makes no partition anew.
func (m *Manager) Restore(ctx context.Context, prepared device.Demand) error {
	return m.reconciler.Restore(ctx, prepared)
}

// Release undoes the changes around some devices that no use in demand needs.
// That serves both after a claim has gone, and to clear the way for the next.
// With no NVIDIA driver it leaves them to Collect.
func (m *Manager) Release(ctx context.Context, around []device.Use, demand device.Demand) error {
	return m.reconciler.Release(ctx, around, demand)
}

// Collect undoes every change that no use in demand needs. One goroutine calls it, again and again.
func (m *Manager) Collect(ctx context.Context, demand device.Demand) error {
	return m.reconciler.Collect(ctx, demand)
}

// Edits returns all that a container needs to use the GPUs with the given UUIDs,
// with today's device numbers, and with all that any of the options ask for. It
// never calls NVML, but looks at a few of the node's files, and may write some.
func (m *Manager) Edits(uuids []string, container device.Container, options ...device.Options) (device.Edits, error) {
	var uses []device.Use
	for _, uuid := range uuids {
		uses = append(uses, device.Use{Device: device.Device{UUID: uuid}})
	}
	return m.edits.Build(uses, container, options...)
}

// Grant is Edits for prepared uses of any kind of device.
func (m *Manager) Grant(uses []device.Use, container device.Container) (built device.Edits, err error) {
	// A channel or a card that is passed through brings none of the driver's files. The container's GPUs may be another driver's.
	if onCards := slices.DeleteFunc(slices.Clone(uses), func(use device.Use) bool { return !use.OnNVIDIADriver() }); len(onCards) > 0 || len(uses) == 0 {
		if built, err = m.edits.Build(onCards, container); err != nil {
			return device.Edits{}, err
		}
	}
	return m.reconciler.Edit(built, uses, container)
}

// GrantRecorded is Grant for a Manager that does not Run. It goes by another's last
// scan, and fails unless the devices and the driver's files are still what that saw.
func (m *Manager) GrantRecorded(uses []device.Use, container device.Container) (device.Edits, error) {
	// Sysfs alone tells of a card that is passed through, on a node that may have no NVIDIA driver.
	if len(uses) == 0 || slices.ContainsFunc(uses, func(use device.Use) bool { return !use.IsVFIO() }) {
		if err := m.node.Cards.Recall(uses); err != nil {
			return device.Edits{}, err
		}
	}
	return m.Grant(uses, container)
}

// PartitionNodes returns the paths of the nodes that give a prepared partition. Its error
// is device.ErrPartitionLost if they would now give another, or none. It never calls NVML.
func (m *Manager) PartitionNodes(d device.Device) (paths []string, err error) {
	nodes, err := m.node.Cards.PartitionNodes(m.node.Cards.Snapshot(), d)
	for _, node := range nodes {
		paths = append(paths, node.Path)
	}
	return paths, err
}

// RetireSupervisor calls end if the supervisor has no daemon, and starts none until the next one runs.
func (m *Manager) RetireSupervisor(end func() error) error { return m.mps.Retire(end) }

// MPSTroubles returns what the clients of each MPS daemon should be told, by the daemon's name.
func (m *Manager) MPSTroubles() map[string]device.MPSTrouble { return m.mps.Troubles() }
