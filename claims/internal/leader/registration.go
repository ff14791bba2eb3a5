package leader

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"k8s.io/dynamic-resource-allocation/kubeletplugin"

	"github.com/gpugraft/gpugraft/claims/internal/kubelet"
)

// registration is a driver name that this instance serves. A nil one serves nothing.
type registration struct {
	helper  *kubeletplugin.Helper
	sockets []string
}

func (r *registration) Stop() {
	if r != nil {
		r.helper.Stop()
	}
}

// intact returns nil in place of a registration that has lost a socket, and that the kubelet would never call again.
func (i *Instance) intact(r *registration) *registration {
	if r == nil {
		return nil
	}
	for _, socket := range r.sockets {
		if _, err := os.Stat(socket); errors.Is(err, fs.ErrNotExist) {
			i.opts.Log.WithField("socket", socket).Warn("A socket for the kubelet has been removed, so it is made anew")
			r.Stop()
			return nil
		}
	}
	return r
}

func (i *Instance) register(ctx context.Context, instance string) *registration {
	i.link.Reset()
	return i.start(ctx, i.opts.Plugin.DriverName, instance,
		kubeletplugin.HealthService(i.opts.ReportHealth), kubeletplugin.GRPCInterceptor(i.link.Intercept), kubeletplugin.PluginListener(i.link.Listen))
}

// start serves a driver name. A failure ends the instance.
func (i *Instance) start(ctx context.Context, name, instance string, options ...kubeletplugin.Option) *registration {
	plugin := i.opts.Plugin
	plugin.RegisteredAs = name
	registrationSocket, serviceSocket := kubelet.SocketNames(name, instance)
	i.sockets.Lock()
	defer i.sockets.Unlock()
	helper, err := kubeletplugin.Start(ctx, plugin, append(options,
		kubeletplugin.DriverName(name),
		kubeletplugin.NodeName(plugin.NodeName),
		kubeletplugin.KubeClient(i.opts.Client),
		kubeletplugin.RegistrarDirectoryPath(i.registryDir),
		kubeletplugin.RegistrarSocketFilename(registrationSocket),
		kubeletplugin.PluginDataDirectoryPath(i.pluginDir),
		kubeletplugin.PluginSocket(serviceSocket),
		kubeletplugin.Serialize(false), // The store has a lock for each GPU.
	)...)
	if err != nil {
		plugin.Fail(fmt.Errorf("start the kubelet plugin: %w", err))
		return nil
	}
	return &registration{helper, []string{filepath.Join(i.registryDir, registrationSocket), filepath.Join(i.pluginDir, serviceSocket)}}
}

func (i *Instance) removeDeadSockets(ctx context.Context) (again time.Duration) {
	i.sockets.Lock()
	defer i.sockets.Unlock()
	sockets := slices.Concat(kubelet.Sockets(i.registryDir, kubelet.RegistrationSockets), kubelet.Sockets(i.pluginDir, kubelet.ServiceSockets))
	kubelet.RemoveDead(ctx, sockets)
	if len(sockets) > 2 { // This instance's own, unless it serves monitors or channels too.
		return deadSocketInterval
	}
	return 0
}
