// Package leader decides when and how this instance meets the kubelet.
//
// One instance leads: it holds a file lock, and runs the workers that publish and
// repair. A second one, during a rollout, takes over when the first exits.
// Until then it registers under a name of its own, and only once its NRI plugin is
// connected, because the kubelet prefers the newest plugin. For the same reason
// none registers beside NVIDIA's driver under the same name.
package leader

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
	"k8s.io/client-go/kubernetes"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/checkpoint"
	"github.com/gpugraft/gpugraft/claims/internal/deviceplugin"
	"github.com/gpugraft/gpugraft/claims/internal/dra"
	"github.com/gpugraft/gpugraft/claims/internal/entitle"
	"github.com/gpugraft/gpugraft/claims/internal/kubelet"
	"github.com/gpugraft/gpugraft/claims/internal/otherdrivers"
	"github.com/gpugraft/gpugraft/claims/internal/publish"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/filelock"
	"github.com/gpugraft/gpugraft/internal/notify"
)

// The first kubelets that take two instances of one driver, and that keep a connection open to each.
const (
	minorWithRollingUpdate = 33
	minorWithConnection    = 34
)

// deadSocketInterval is for another instance's sockets. No event tells that their process has died.
const deadSocketInterval = 5 * time.Second

// Options configure an Instance. Package claims documents them.
type Options struct {
	Client                                      kubernetes.Interface
	HostRoot, KubeletDir, InstanceID, DaemonSet string
	ReportHealth                                bool
	Plugin                                      dra.Plugin
	// DevicePlugin is nil in DRA mode.
	DevicePlugin *deviceplugin.Server
	Publisher    *publish.Publisher
	State        *state.State
	// SameName is set while the leader has lately seen another driver of this one's name.
	SameName *condition.Condition
	// OffersSlots is set where compute domains are on. OtherChannelDriver is then SameName for the name of their driver.
	OffersSlots        bool
	OtherChannelDriver *condition.Condition
	// Workers run while this instance leads.
	Workers []func(context.Context)
	Log     logrus.FieldLogger
}

// Instance is one process of the driver.
type Instance struct {
	// Changes fires when it takes the lead, and when the kubelet's sockets change.
	Changes notify.Signal

	opts                   Options
	pluginDir, registryDir string
	link                   kubelet.Link
	// standby is set while a second instance could serve, but must not register.
	leading, standby atomic.Bool
	// sockets keeps the removal of a killed leader's from taking the new ones, which have the same names.
	sockets sync.Mutex
}

// New does no I/O.
func New(opts Options) *Instance {
	return &Instance{opts: opts, pluginDir: filepath.Join(opts.KubeletDir, "plugins", opts.Plugin.DriverName), registryDir: kubelet.RegistryDir(opts.KubeletDir)}
}

func (i *Instance) lockPath() string { return filepath.Join(i.pluginDir, "leader.lock") }

// Leads reports whether this instance has the leader's lock.
func (i *Instance) Leads() bool { return i.leading.Load() }

// Ready says why the kubelet would not call this instance, or returns nil.
func (i *Instance) Ready() error {
	if i.standby.Load() {
		return nil // Unless this instance is ready, the other is never told to go.
	}
	if i.opts.DevicePlugin != nil {
		return cmp.Or(i.opts.SameName.Err(), i.opts.DevicePlugin.Ready())
	}
	return cmp.Or(i.opts.SameName.Err(), i.link.Err(i.opts.State.Node.KubeletMinor() >= minorWithConnection))
}

// Run returns when parent ends or a socket fails.
func (i *Instance) Run(parent context.Context) error {
	if err := os.MkdirAll(i.pluginDir, 0o750); err != nil {
		return fmt.Errorf("make the kubelet plugin's folder: %w", err)
	}
	ctx, fail := context.WithCancelCause(parent)
	i.opts.Plugin.Fail = fail
	i.Changes.OnChange(i.opts.Publisher.Wake)
	go i.Changes.WatchFolders(ctx, i.registryDir, filepath.Join(i.opts.HostRoot, checkpoint.Dir))
	following, elected := context.WithCancel(ctx)
	defer elected()
	resign := func() {}
	var tasks sync.WaitGroup
	tasks.Go(func() {
		release, err := filelock.Acquire(ctx, i.lockPath())
		if err != nil {
			fail(err)
			return
		}
		resign = release
		i.leading.Store(true)
		i.Changes.Notify()
		elected()
	})
	if helper := i.follow(ctx, following); ctx.Err() != nil {
		helper.Stop()
	} else {
		i.lead(ctx, helper)
	}
	tasks.Wait()
	resign() // Last, since the next leader may take this one's socket names.
	if parent.Err() != nil {
		return nil
	}
	return context.Cause(ctx)
}

// follow returns when following ends, with this instance's plugin if it has started one.
func (i *Instance) follow(ctx, following context.Context) (helper *registration) {
	defer i.standby.Store(false)
	deadline.Sleep(following, 2*notify.Burst) // An instance that is alone has the lock by then.
	node := i.opts.State.Node
	notify.Loop(following, notify.Burst, func() time.Duration {
		switch helper = i.intact(helper); {
		case helper != nil || node.Get() == nil || !i.opts.State.Holders.Connected(ctx):
		case i.opts.DevicePlugin == nil && node.KubeletMinor() >= minorWithRollingUpdate && i.opts.InstanceID != "" && len(otherdrivers.DRASockets(i.registryDir, i.opts.Plugin.DriverName)) == 0:
			i.standby.Store(false)
			helper = i.register(ctx, i.opts.InstanceID)
		case !i.standby.Swap(true):
			i.opts.Log.Info("Waiting for the other instance to exit before registering with the kubelet")
		}
		return 0
	}, &i.Changes, &i.opts.State.Changes)
	return helper
}

// lead does the work that only one instance may do, until ctx ends.
func (i *Instance) lead(ctx context.Context, helper *registration) {
	var (
		tasks                   sync.WaitGroup
		monitors, channels      *registration
		sameName, otherChannels otherdrivers.Sighting
		// The store is read in the background, as its disk may hang.
		claimsPrepared, monitorsPrepared, slotsPrepared atomic.Bool
	)
	defer func() { helper.Stop(); monitors.Stop(); channels.Stop(); tasks.Wait() }()
	go func() {
		claims, monitors, slots := i.opts.State.Store.HasClaims()
		claimsPrepared.Store(claims)
		monitorsPrepared.Store(monitors)
		slotsPrepared.Store(slots)
		i.Changes.Notify()
		if slots && !i.opts.OffersSlots {
			i.awaitNoSlots(ctx)
			slotsPrepared.Store(false)
			i.Changes.Notify()
		}
	}()

	lookForSameName := func() bool { return i.lookFor(ctx, i.opts.Plugin.DriverName, &sameName, i.opts.SameName) }
	lookForChannels := func() bool { return i.lookFor(ctx, device.ChannelDriver, &otherChannels, i.opts.OtherChannelDriver) }
	if lookForSameName(); i.opts.OffersSlots {
		lookForChannels()
	}
	for _, worker := range i.opts.Workers {
		tasks.Go(func() { worker(ctx) })
	}
	tasks.Go(func() {
		notify.Loop(ctx, time.Second, func() time.Duration { return i.removeDeadSockets(ctx) }, &i.Changes)
	})
	notify.Loop(ctx, 2*notify.Burst, func() (again time.Duration) {
		helper, monitors, channels = i.intact(helper), i.intact(monitors), i.intact(channels)
		if lookForSameName() {
			helper.Stop()
			helper, again = nil, otherdrivers.PollInterval
		} else if helper == nil && (claimsPrepared.Load() || i.needsDRAPlugin()) {
			// Leaders share one name. A 1.32 kubelet that saw one socket go and
			// another come could handle the two out of order, and forget both.
			helper = i.register(ctx, "")
		}
		if monitors == nil && ctx.Err() == nil && (monitorsPrepared.Load() || i.NeedsMonitorPlugin()) {
			// A claim with devices of both names is prepared in whole by whichever call comes first.
			monitors = i.start(ctx, allocation.MonitorDriver, "", kubeletplugin.HealthService(false))
		}
		switch {
		// A pod with a slot could not terminate without the plugin, even after compute domains were switched off.
		case !i.opts.OffersSlots && !slotsPrepared.Load() && !slices.ContainsFunc(i.opts.State.Entitlements.All(), entitle.Pod.HasSlot):
			channels.Stop()
			channels = nil
		case lookForChannels():
			channels.Stop()
			channels, again = nil, otherdrivers.PollInterval
		case channels == nil && ctx.Err() == nil:
			channels = i.start(ctx, device.ChannelDriver, "", kubeletplugin.HealthService(false))
		}
		return again
	}, &i.Changes, &i.opts.Publisher.Changes, &i.opts.State.Entitlements.Changes)
}

// needsDRAPlugin is true in device-plugin mode too while a pod has a claim, since that could not terminate otherwise.
func (i *Instance) needsDRAPlugin() bool {
	return i.opts.DevicePlugin == nil || slices.ContainsFunc(i.opts.State.Entitlements.All(), func(found entitle.Pod) bool { return found.HasClaim(true) })
}

// NeedsMonitorPlugin reports whether the kubelet may have to prepare or unprepare a monitor.
func (i *Instance) NeedsMonitorPlugin() bool {
	return i.opts.Publisher.OffersMonitors() || slices.ContainsFunc(i.opts.State.Entitlements.All(), func(found entitle.Pod) bool {
		return slices.ContainsFunc(found.Assignments(), func(a device.Assignment) bool { return device.IsMonitor(a.Device) })
	})
}

// awaitNoSlots returns once the store has no record of one, or when ctx ends.
func (i *Instance) awaitNoSlots(ctx context.Context) {
	ctx, done := context.WithCancel(ctx)
	defer done()
	notify.Loop(ctx, notify.Burst, func() time.Duration {
		if _, _, slots := i.opts.State.Store.HasClaims(); !slots {
			done()
		}
		return 0
	}, &i.opts.State.Store.Changes)
}

// lookFor sets found while another driver has a name. It counts a dead socket too, and
// removes it: the kubelet has to be done with that one before this instance registers.
func (i *Instance) lookFor(ctx context.Context, name string, sighting *otherdrivers.Sighting, found *condition.Condition) bool {
	var seen error
	if sockets := otherdrivers.DRASockets(i.registryDir, name); len(sockets) > 0 {
		seen = fmt.Errorf("another DRA driver named %s serves this node, on the socket %s", name, filepath.Base(sockets[0]))
		kubelet.RemoveDead(ctx, sockets)
	}
	found.Set(sighting.Update(seen))
	return found.Err() != nil
}
