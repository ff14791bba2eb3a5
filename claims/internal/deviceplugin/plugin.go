package deviceplugin

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"reflect"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpugraft/gpugraft/claims/internal/resources"
	"github.com/gpugraft/gpugraft/internal/notify"
)

// plugin answers the kubelet's calls about one resource.
type plugin struct {
	pluginapi.UnimplementedDevicePluginServer
	socket string
	server *grpc.Server

	resource atomic.Pointer[resources.Resource]
	offers   notify.Signal
	// watchers counts the kubelet's streams, and watched is told when one begins or ends.
	watchers atomic.Int64
	watched  *notify.Signal

	// These belong to the Server's loop. missedSince is since when the Node has lacked the healthy devices.
	registeredAt, missedSince time.Time
}

// options leave PreStartContainer out: with it, no container could restart while the driver is away.
func options() *pluginapi.DevicePluginOptions {
	return &pluginapi.DevicePluginOptions{GetPreferredAllocationAvailable: true}
}

func listen(ctx context.Context, socket string, resource resources.Resource, watched *notify.Signal) (*plugin, error) {
	if err := os.Remove(socket); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", socket)
	if err != nil {
		return nil, err
	}
	p := &plugin{socket: socket, server: grpc.NewServer(), watched: watched}
	p.offer(resource)
	pluginapi.RegisterDevicePluginServer(p.server, p)
	go func() { _ = p.server.Serve(listener) }() // Its end removes the socket, which has the plugin started anew.
	return p, nil
}

func (p *plugin) offer(resource resources.Resource) {
	if !reflect.DeepEqual(p.resource.Load(), &resource) {
		p.resource.Store(&resource)
		p.offers.Notify()
	}
}

func (*plugin) GetDevicePluginOptions(context.Context, *pluginapi.Empty) (*pluginapi.DevicePluginOptions, error) {
	return options(), nil
}

// ListAndWatch sends only news, as the kubelet writes its checkpoint for each message.
func (p *plugin) ListAndWatch(_ *pluginapi.Empty, stream grpc.ServerStreamingServer[pluginapi.ListAndWatchResponse]) error {
	defer p.watched.Notify()
	defer p.watchers.Add(-1)
	p.watchers.Add(1)
	p.watched.Notify()
	var sent *resources.Resource
	notify.Loop(stream.Context(), 0, func() time.Duration {
		if now := p.resource.Load(); now != sent {
			sent = now
			_ = stream.Send(listOf(now.Devices)) // A failure ends the stream's context.
		}
		return 0
	}, &p.offers)
	return nil
}

func listOf(devices []resources.Device) *pluginapi.ListAndWatchResponse {
	list := &pluginapi.ListAndWatchResponse{}
	for _, d := range devices {
		listed := &pluginapi.Device{ID: d.ID, Health: pluginapi.Unhealthy}
		if d.Healthy {
			listed.Health = pluginapi.Healthy
		}
		if d.NUMANode != resources.NoNUMANode {
			listed.Topology = &pluginapi.TopologyInfo{Nodes: []*pluginapi.NUMANode{{ID: d.NUMANode}}}
		}
		list.Devices = append(list.Devices, listed)
	}
	return list
}

func (p *plugin) GetPreferredAllocation(_ context.Context, request *pluginapi.PreferredAllocationRequest) (*pluginapi.PreferredAllocationResponse, error) {
	response := &pluginapi.PreferredAllocationResponse{}
	for _, c := range request.GetContainerRequests() {
		ids := p.resource.Load().Prefer(c.GetAvailableDeviceIDs(), c.GetMustIncludeDeviceIDs(), int(c.GetAllocationSize()))
		response.ContainerResponses = append(response.ContainerResponses, &pluginapi.ContainerPreferredAllocationResponse{DeviceIDs: ids})
	}
	return response, nil
}

// Allocate prepares nothing: it is not told which pod asks, and an error would fail that pod for good.
func (p *plugin) Allocate(_ context.Context, request *pluginapi.AllocateRequest) (*pluginapi.AllocateResponse, error) {
	response := &pluginapi.AllocateResponse{}
	for _, c := range request.GetContainerRequests() {
		answer, err := p.resource.Load().Allocate(c.GetDevicesIds())
		if err != nil {
			return nil, err
		}
		response.ContainerResponses = append(response.ContainerResponses, answer)
	}
	return response, nil
}
