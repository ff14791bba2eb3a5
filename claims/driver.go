package claims

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/config"
	"github.com/gpugraft/gpugraft/claims/internal/deviceplugin"
	"github.com/gpugraft/gpugraft/claims/internal/dra"
	"github.com/gpugraft/gpugraft/claims/internal/entitle"
	"github.com/gpugraft/gpugraft/claims/internal/events"
	"github.com/gpugraft/gpugraft/claims/internal/hardware"
	"github.com/gpugraft/gpugraft/claims/internal/holders"
	"github.com/gpugraft/gpugraft/claims/internal/leader"
	"github.com/gpugraft/gpugraft/claims/internal/member"
	"github.com/gpugraft/gpugraft/claims/internal/node"
	"github.com/gpugraft/gpugraft/claims/internal/nodelabels"
	"github.com/gpugraft/gpugraft/claims/internal/pluginconfig"
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/claims/internal/prepare"
	"github.com/gpugraft/gpugraft/claims/internal/publish"
	"github.com/gpugraft/gpugraft/claims/internal/repair"
	"github.com/gpugraft/gpugraft/claims/internal/report"
	"github.com/gpugraft/gpugraft/claims/internal/resolve"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/claims/internal/upkeep"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
	"github.com/gpugraft/gpugraft/internal/status"
	"github.com/gpugraft/gpugraft/internal/usage"
)

// Runtime is what the driver needs from the NRI plugin.
type Runtime interface {
	// WaitConnected returns nil once new containers will reach the plugin.
	WaitConnected(ctx context.Context) error
	// Holders lists the living containers that were given a device. It is
	// complete only while the plugin is connected.
	Holders() []device.Holder
}

// GPUs is what the driver needs from the hardware. No method may wait for NVML.
// Partitions, settings and health need the further methods of a *gpu.Manager.
type GPUs interface {
	Inventory() (device.Inventory, error)
	// Changed fires when Inventory has a new answer, the first included.
	Changed() <-chan struct{}
	Edits(uuids []string, container device.Container, options ...device.Options) (device.Edits, error)
}

// Auditor is the audit log.
type Auditor interface {
	Append(ctx context.Context, record audit.Record) error
}

// PowerPolicy is what claims may do about power and clocks. Allowed has any of powerLimitWatts and
// gpuClockMHz, whose ranges Watts and ClockMHz narrow. The zero value allows neither.
type PowerPolicy = config.PowerPolicy

// Options configure a Driver.
type Options struct {
	DriverName string
	NodeName   string
	// BootID differs after each reboot of the node.
	BootID string
	// InstanceID is the UID of the driver's pod. Without one, the second instance
	// of a rollout waits for the first to exit before it registers.
	InstanceID string
	// DaemonSet, as NAMESPACE/NAME, tells a first start how many others there are, so that they can spread out.
	DaemonSet string
	// KubeletDir has the same path here and on the node.
	KubeletDir string
	// StateDir holds the store.
	StateDir string
	// HostRoot is where this process sees the node's root.
	HostRoot string
	// Sysfs is the node's /sys.
	Sysfs  fs.ReadLinkFS
	Client kubernetes.Interface
	GPUs   GPUs

	// AllowedExtraDevices may be asked for by any claim.
	AllowedExtraDevices []device.Extra
	Power               PowerPolicy
	// BlockToolkit is for BlocksToolkit, which spares the ToolkitNamespaces.
	BlockToolkit      bool
	ToolkitNamespaces []string
	Offering          Offering
	DevicePlugin      DevicePlugin
	Domains           Domains
	// NodeLabels gives the Node GPU Feature Discovery's labels. WritableRoot is where this process can write to the node's root, for Node Feature Discovery.
	NodeLabels   bool
	WritableRoot string
	// ExtendedResourceName is a limit that asks for a GPU, beside those under nvidia.com.
	ExtendedResourceName string
	// ReportHealth tells the kubelet of the devices' health, and ReportStatus writes each claim's status.devices.
	ReportHealth, ReportStatus bool
	// ResetGPUs resets each GPU whose fault needs that, and gives the Node a condition while one needs a reboot.
	ResetGPUs bool
	// MaxPause is how long the GPU Operator's label can pause the health watch while containers have GPUs.
	MaxPause time.Duration
	// Enforcement needs a Runtime with the methods PID and Kill, as a *nri.Plugin has.
	Enforcement Enforcement
	// DCGMNames serves the usage metrics under dcgm-exporter's names too.
	DCGMNames bool
	// Audit, unless nil, takes the records of the GPUs' faults and quarantines, and of pods' reservations and usage.
	Audit Auditor

	Log     logrus.FieldLogger
	Metrics prometheus.Registerer
}

// Driver is the DRA driver of one node. It is safe for concurrent use.
type Driver struct {
	store    *store.Store
	events   *events.Recorder
	withheld *condition.Condition
	state    *state.State
	preparer *prepare.Preparer
	resolver *resolve.Resolver
	repairer *repair.Repairer
	slices   *publish.Publisher
	statuses *report.StatusWriter
	history  *report.History
	keeper   *upkeep.Keeper
	view     report.View
	plugin   dra.Plugin
	instance *leader.Instance
	meter    *usage.Meter
	// member is nil with no compute domains, and watchdog with no enforcement.
	member   *member.Member
	watchdog *usage.Watchdog
}

// New returns a Driver. It does no I/O.
func New(opts Options) (*Driver, error) {
	settings, err := opts.Offering.parse()
	if err != nil {
		return nil, err
	}
	settings.Enforced = opts.Enforcement.on()
	var (
		log, gpus     = opts.Log, hardware.Of(opts.GPUs)
		api           = allocation.NewClient(opts.Client, opts.DriverName)
		holding       = holders.New()
		sameName      = condition.New(nil)
		otherChannels = condition.New(nil)
		d             = &Driver{store: store.New(opts.StateDir, opts.BootID), events: events.New(opts.Client, opts.NodeName), withheld: condition.New(nil)}
	)
	d.store.OnDamage = report.Damage(opts.Metrics, d.events, log)
	entitlements, err := entitle.New(entitle.Options{
		Client: opts.Client, Claims: api, Store: d.store, NodeName: opts.NodeName, KubeletDir: filepath.Join(opts.HostRoot, opts.KubeletDir), Shares: settings.Shares.Count, Log: log,
		HostRoot: opts.HostRoot, Inventory: gpus.Inventory,
	})
	if err != nil {
		return nil, err
	}
	watch := node.NewWatch(opts.Client, opts.NodeName)
	d.state = &state.State{Node: watch, Entitlements: entitlements, Holders: holding, GPUs: gpus, Store: d.store, MaxPause: opts.MaxPause, Excluded: settings.Excluded}
	var (
		devicePlugin *deviceplugin.Server
		configs      pluginconfig.Source
	)
	if mode := opts.DevicePlugin; mode.Dir != "" {
		devicePlugin, configs = deviceplugin.New(mode.Dir, watch.Get, log), pluginconfig.Source{Dir: mode.ConfigDir, Default: mode.DefaultConfig, MIGStrategy: mode.MIGStrategy}
	}
	d.slices = publish.New(publish.Options{
		Client: opts.Client, DriverName: opts.DriverName, NodeName: opts.NodeName, InstanceID: opts.InstanceID, HostRoot: opts.HostRoot, KubeletDir: opts.KubeletDir,
		Sysfs: opts.Sysfs, Settings: settings, State: d.state, Withheld: d.withheld, SameName: sameName, Events: d.events, Log: log,
		DevicePlugin: devicePlugin, Configs: configs,
	})
	d.statuses = report.NewStatusWriter(opts.ReportStatus && devicePlugin == nil, opts.Client, api, d.store, opts.NodeName, log)
	var channels prepare.Channels
	if opts.Domains.Namespace != "" {
		if err := d.join(opts, otherChannels); err != nil {
			return nil, err
		}
		channels = d.member
	}
	d.preparer = prepare.New(prepare.Options{
		NodeName: opts.NodeName, HostRoot: opts.HostRoot, Sysfs: opts.Sysfs, Claims: api, Store: d.store, GPUs: gpus, Holders: holding, Entitlements: entitlements, Withheld: d.withheld,
		AllowedExtraDevices: opts.AllowedExtraDevices, Power: opts.Power, Standing: d.slices.Standing, Channels: channels, Prepared: d.statuses.Add, Log: log,
	})
	d.resolver = &resolve.Resolver{
		Entitlements: entitlements, Store: d.store, Node: watch, GPUs: gpus, Preparer: d.preparer, NodeName: opts.NodeName, HostRoot: opts.HostRoot,
		ExtendedResourceName: opts.ExtendedResourceName, BlockToolkit: opts.BlockToolkit, ToolkitNamespaces: opts.ToolkitNamespaces, DevicePlugin: devicePlugin != nil,
	}
	d.repairer = &repair.Repairer{Store: d.store, Entitlements: entitlements, Holders: holding, Preparer: d.preparer, Log: log}
	d.history = report.NewHistory(opts.StateDir, d.state, d.events, opts.Audit, log)
	d.view = report.View{State: d.state, Store: d.store, NodeName: opts.NodeName, Offered: d.slices.Offered}
	if opts.Metrics != nil {
		d.view.Register(opts.Metrics, d.withheld)
	}
	d.plugin = dra.Plugin{
		DriverName: opts.DriverName, NodeName: opts.NodeName, Preparer: d.preparer, State: d.state, Events: d.events, Durations: dra.NewDurations(opts.Metrics), Log: log,
	}
	keeper := &upkeep.Keeper{
		State: d.state, Store: d.store, Preparer: d.preparer, Publisher: d.slices, History: d.history, Client: opts.Client, InstanceID: opts.InstanceID, Events: d.events, Log: log,
	}
	d.keeper = keeper
	workers := []func(context.Context){
		d.slices.Run, keeper.KeepHardware, d.repairer.Run, d.history.Run, (&report.Warner{State: d.state, Events: d.events, Log: log}).Run,
		keeper.Replacing(upkeep.Supervisor{Name: "MPS", Revision: pods.MPSRevision, Retire: func(_ context.Context, end func() error) error { return gpus.RetireSupervisor(end) }}),
	}
	if d.member != nil {
		workers = append(workers, d.member.Run, d.member.Publish, keeper.Replacing(upkeep.Supervisor{Name: "IMEX", Revision: pods.IMEXRevision, Retire: d.member.Retire}))
	}
	if opts.ResetGPUs {
		workers = append(workers, keeper.KeepResetting, report.RebootCondition{State: d.state, Client: opts.Client, Log: log}.Run)
	}
	workers = append(workers, d.measure(opts)...)
	if devicePlugin != nil {
		workers = append(workers,
			func(ctx context.Context) { devicePlugin.Run(ctx, &d.instance.Changes) },
			func(ctx context.Context) { go keeper.PrepareLimits(ctx, opts.HostRoot, &d.instance.Changes) }, // NVML must not hold up the exit.
		)
	}
	if opts.NodeLabels {
		workers = append(workers, (&nodelabels.Labeller{
			Client: opts.Client, State: d.state, Publisher: d.slices, Sysfs: opts.Sysfs, WritableRoot: opts.WritableRoot, DaemonSet: opts.DaemonSet, Events: d.events, Log: log,
		}).Run)
	}
	d.instance = leader.New(leader.Options{
		Client: opts.Client, HostRoot: opts.HostRoot, KubeletDir: opts.KubeletDir, InstanceID: opts.InstanceID, DaemonSet: opts.DaemonSet, ReportHealth: opts.ReportHealth,
		Plugin: d.plugin, DevicePlugin: devicePlugin, Publisher: d.slices, State: d.state, SameName: sameName, Workers: workers, Log: log,
		OffersSlots: d.member != nil, OtherChannelDriver: otherChannels,
	})
	return d, nil
}

// Run serves the kubelet until ctx ends or a socket fails. Call it once.
func (d *Driver) Run(ctx context.Context, runtime Runtime) error {
	defer d.events.Start()()
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	d.state.Holders.Attach(ctx, runtime)
	d.instance.AwaitSlot(ctx)
	tasks.Go(func() { d.state.Run(ctx) })
	tasks.Go(func() { d.statuses.Run(ctx) })
	return d.instance.Run(ctx)
}

// Ready says why the driver cannot serve claims, or returns nil.
func (d *Driver) Ready() error {
	if !d.state.Entitlements.Pods.Synced() {
		return errors.New("the API server has not listed this node's pods yet")
	}
	if d.state.Node.Get() == nil {
		return fmt.Errorf("the API server has not listed the Node %s yet", d.view.NodeName)
	}
	return cmp.Or(d.slices.Ready(), d.instance.Ready(), d.store.Ready())
}

// WaitTurn returns once this instance can serve containers, or is the only one.
// Any plugin can refuse a container, so a new instance that is slow or broken must
// stay out of the way of an old one that works.
func (d *Driver) WaitTurn(ctx context.Context) {
	ctx, done := context.WithCancel(ctx)
	defer done()
	notify.Loop(ctx, 0, func() time.Duration {
		if _, err := d.state.GPUs.Inventory(); err == nil && d.state.Entitlements.Pods.Synced() || d.instance.Leads() {
			done()
		}
		return 0
	}, &d.state.Changes, &d.instance.Changes)
}

// Terminating reports whether a pod is being deleted, and when its grace ends.
// For one that is gone already, that time is zero. It waits for the first list
// of pods for as long as ctx allows.
func (d *Driver) Terminating(ctx context.Context, id device.Pod) (deadline time.Time, ok bool) {
	synced := d.state.Entitlements.Pods.WaitSynced(ctx)
	switch pod := d.state.Entitlements.Pods.Get(id); {
	case pod == nil:
		return time.Time{}, synced
	case pod.DeletionTimestamp != nil:
		return pod.DeletionTimestamp.Time, true
	}
	return time.Time{}, false
}

// Entitlement returns what a container's claims give it, from memory alone.
// It reports false where that is not known yet.
func (d *Driver) Entitlement(container device.Container) (device.Entitlement, bool) {
	return d.resolver.Entitlement(container)
}

// Resolve returns the devices and edits of a container that is being created.
// A grant with no devices leaves the container alone. An error refuses it, and
// comes with as much of the entitlement as is known.
func (d *Driver) Resolve(ctx context.Context, container device.Container) (device.Grant, error) {
	return d.resolver.Resolve(ctx, container)
}

// BlocksToolkit reports, from memory alone, whether a container that gets no GPU
// here must be kept from getting one from a container toolkit.
func (d *Driver) BlocksToolkit(container device.Container) bool {
	return d.resolver.BlocksToolkit(container)
}

// Warn puts a warning Event on a pod, in the background.
func (d *Driver) Warn(pod device.Pod, reason, message string) {
	d.events.OnPod(pod, corev1.EventTypeWarning, reason, message)
}

// Cordoned reports whether the node takes no new pods, as before a driver upgrade.
func (d *Driver) Cordoned() bool { return d.state.Node.Cordoned() }

// InMaintenance reports whether the NVIDIA driver should be let go of: the node is cordoned and its tenants have
// gone, or the GPU Operator has paused its own clients of that driver. With tenants, that lasts for MaxPause at most.
func (d *Driver) InMaintenance() bool { return d.state.Pause().Reason != "" }

// Idle reports whether no pod or container on the node has a GPU.
func (d *Driver) Idle() bool { return d.state.Idle() }

// Excludes reports whether the operator has left a GPU out.
func (d *Driver) Excludes(gpu device.GPU) bool { return d.state.Excludes(gpu) }

// NoticeTroubles has a change of a GPU's quarantine or fault recorded even if it is undone at once. It does no I/O.
func (d *Driver) NoticeTroubles() { d.history.Notice() }

// Reset resets a GPU, and returns once that has passed its self-test. While anything holds it, the error names that.
func (d *Driver) Reset(ctx context.Context, gpu device.GPU) error {
	if _, decided := d.slices.Offered(); !decided {
		return errors.New("this instance of the driver does not lead yet; try again when it is ready and alone on the node")
	}
	return d.keeper.Reset(ctx, gpu)
}

// Status joins the inventory, the store and the living containers. It needs
// neither NVML nor the API server, and comes as far as it can even with an error.
func (d *Driver) Status() (status.Node, error) {
	node, err := d.view.Status()
	if d.member != nil {
		node.IMEX = d.member.Status()
	}
	return node, err
}
