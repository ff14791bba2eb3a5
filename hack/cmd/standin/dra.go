package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/dynamic-resource-allocation/deviceattribute"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	"k8s.io/dynamic-resource-allocation/resourceslice"
)

// draDriver prepares whatever it is asked to, and remembers each pod's device.
type draDriver struct {
	name string

	mu    sync.Mutex
	byPod map[types.UID]string
}

func runGPUDriver(ctx context.Context, count int) error {
	return runNVIDIAs(ctx, "gpu.nvidia.com", "gpu", count)
}

func runChannelDriver(ctx context.Context, count int) error {
	return runNVIDIAs(ctx, "compute-domain.nvidia.com", "channel", count)
}

func runNVIDIAs(ctx context.Context, name, kind string, count int) error {
	var devices []resourceapi.Device
	for i := range count {
		devices = append(devices, resourceapi.Device{Name: fmt.Sprint(kind, "-", i), Attributes: map[resourceapi.QualifiedName]resourceapi.DeviceAttribute{
			"type": {StringValue: &kind},
		}})
	}
	return (&draDriver{name: name, byPod: map[types.UID]string{}}).serve(ctx, devices)
}

// runNICDriver works like DRANET: under its name, with no CDI, and as NRI plugin 00.
func runNICDriver(ctx context.Context, pcieRoots []string) error {
	var devices []resourceapi.Device
	for i, root := range pcieRoots {
		devices = append(devices, resourceapi.Device{Name: fmt.Sprint("uverbs", i), Attributes: map[resourceapi.QualifiedName]resourceapi.DeviceAttribute{
			"rdma": {BoolValue: new(true)}, deviceattribute.StandardDeviceAttributePCIeRoot: {StringValue: &root},
		}})
	}
	driver := &draDriver{name: "dra.net", byPod: map[types.UID]string{}}
	plugin, err := stub.New(driver, stub.WithPluginName("nic"), stub.WithPluginIdx("00"), stub.WithSocketPath("/run/nri/nri.sock"))
	if err == nil {
		err = plugin.Start(ctx)
	}
	if err != nil {
		return err
	}
	return driver.serve(ctx, devices)
}

func (d *draDriver) serve(ctx context.Context, devices []resourceapi.Device) error {
	config, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err != nil {
		return err
	}
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Join(kubeletplugin.KubeletPluginsDir, d.name), 0o750); err != nil {
		return err
	}
	node := os.Getenv("NODE_NAME")
	helper, err := kubeletplugin.Start(ctx, d, kubeletplugin.DriverName(d.name), kubeletplugin.NodeName(node), kubeletplugin.KubeClient(client), kubeletplugin.HealthService(false))
	if err != nil {
		return err
	}
	defer helper.Stop()
	err = helper.PublishResources(ctx, resourceslice.DriverResources{Pools: map[string]resourceslice.Pool{node: {Slices: []resourceslice.Slice{{Devices: devices}}}}})
	if err == nil {
		<-ctx.Done()
	}
	return err
}

func (d *draDriver) PrepareResourceClaims(_ context.Context, claims []*resourceapi.ResourceClaim) (map[types.UID]kubeletplugin.PrepareResult, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	results := map[types.UID]kubeletplugin.PrepareResult{}
	for _, claim := range claims {
		results[claim.UID] = kubeletplugin.PrepareResult{}
		for _, result := range claim.Status.Allocation.Devices.Results {
			if result.Driver == d.name {
				d.byPod[claim.Status.ReservedFor[0].UID] = result.Device
			}
		}
	}
	return results, nil
}

func (*draDriver) UnprepareResourceClaims(_ context.Context, claims []kubeletplugin.NamespacedObject) (map[types.UID]error, error) {
	results := map[types.UID]error{}
	for _, claim := range claims {
		results[claim.UID] = nil
	}
	return results, nil
}

func (*draDriver) HandleError(_ context.Context, err error, msg string) {
	fmt.Fprintln(os.Stderr, msg, err)
}

func (*draDriver) WatchHealthStatus(context.Context, chan<- kubeletplugin.DeviceHealthReport) error {
	return kubeletplugin.ErrHealthNotSupported
}

// CreateContainer gives a pod's containers its device, with /dev/zero behind it.
func (d *draDriver) CreateContainer(_ context.Context, pod *api.PodSandbox, _ *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	adjustment := &api.ContainerAdjustment{}
	if device, ok := d.byPod[types.UID(pod.GetUid())]; ok {
		adjustment.AddDevice(&api.LinuxDevice{Path: "/dev/infiniband/" + device, Type: "c", Major: 1, Minor: 5})
		adjustment.AddEnv("NIC", device)
	}
	return adjustment, nil, nil
}
