//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/api/metadata"
	"k8s.io/dynamic-resource-allocation/api/metadata/v1alpha1"
	"k8s.io/dynamic-resource-allocation/devicemetadata"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/deadline"
)

const (
	vfioEnabled, rebindAllowed = "--set=vfio.enabled=true", "--set=vfio.enabled=true,vfio.rebind=true"
	forKubeVirt                = `{"apiVersion":"resource.nvidia.com/v1beta1","kind":"VfioDeviceConfig","iommu":{"backendPolicy":"LegacyOnly","enableAPIDevice":true}}`
)

func hasAddress(gpus ...sim.GPU) string {
	var addresses []string
	for _, gpu := range gpus {
		addresses = append(addresses, "'"+gpu.PCIAddress+"'")
	}
	return "device.attributes['resource.kubernetes.io'].pciBusID in [" + strings.Join(addresses, ",") + "]"
}

func forVM(count int64, expressions ...string) resourceapi.DeviceClaim {
	r := request("gpu", count, expressions...)
	r.Exactly.DeviceClassName = "vfio.gpu.nvidia.com"
	return withConfig(devices(r), forKubeVirt)
}

// withIOMMU has the simulated kernel move cards between drivers, until the test's pods have gone.
func (s scenario) withIOMMU(kernel *sim.Kernel) {
	if node.VM {
		s.t.Skip("a guest has the kernel's own VFIO, with --iommu")
	}
	require.NoError(s.t, kernel.EnableIOMMU())
	s.untilUndone(func(ctx context.Context) { assert.NoError(s.t, kernel.ServePCI(ctx)) })
}

// untilUndone runs f until the driver has undone all that the test's pods have needed.
func (s scenario) untilUndone(f func(context.Context)) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { f(ctx) })
	s.undo(func(ctx context.Context) error {
		defer running.Wait()
		defer cancel()
		return errors.Join(s.clear(ctx), lab.Poll(ctx, patience, untouched))
	})
}

// addressesIn reads a container's metadata file with Kubernetes' decoder, and in the one version that KubeVirt knows.
func (s scenario) addressesIn(p *corev1.Pod, path string) (addresses []string) {
	text, status := s.exec(p, "main", "cat "+path)
	require.Zero(s.t, status, text)
	var file, older v1alpha1.DeviceMetadata
	require.NoError(s.t, devicemetadata.DecodeMetadataFromStream(json.NewDecoder(strings.NewReader(text)), &file))
	require.NoError(s.t, json.Unmarshal([]byte(strings.Split(text, "\n")[1]), &older))
	require.Equal(s.t, "metadata.resource.k8s.io/v1alpha1", older.APIVersion)
	require.Equal(s.t, file.Requests, older.Requests)
	require.Equal(s.t, "gpu", file.Requests[0].Name)
	for _, d := range file.Requests[0].Devices {
		addresses = append(addresses, *d.Attributes["resource.kubernetes.io/pciBusID"].StringValue)
	}
	return addresses
}

func TestBoundGPUsArePassedThroughWithTheirMetadata(t *testing.T) {
	s := begin(t)
	s.undo(reinstall)
	kernel := s.useGPUs("H100:5")
	s.withIOMMU(kernel)
	gpus := kernel.GPUs
	for _, gpu := range gpus[:4] {
		require.NoError(t, kernel.Bind(gpu.PCIAddress, sim.VFIO))
	}
	require.NoError(t, kernel.AddAudio(3, "0000:1e:00.1"))
	s.upgrade("--wait", vfioEnabled)
	s.offered(driverName, 4)
	s.diagnosis(inDriverPod, "vfio fail: 0000:1e:00.1 too, which is bound to snd_hda_intel", "nvml ok: 1 GPU")
	s.event(lab.NodeName, "it is not offered for passthrough: its IOMMU group")

	s.claim("pair", forVM(2, hasAddress(gpus[0], gpus[1])))
	pair := container("main", stay, "pair")
	pair.SecurityContext = &corev1.SecurityContext{RunAsUser: new(int64(107))}
	p := s.start(pod("pair", pair))
	s.gpus(p, "main")
	assert.Equal(t, []string{gpus[0].PCIAddress, gpus[1].PCIAddress}, s.addressesIn(p, metadata.ResourceClaimFilePath(driverName, "pair", "gpu")))
	s.prints(p, "main", "ls /dev/vfio; echo $NVIDIA_VISIBLE_DEVICES; ls /usr/local/nvidia 2>/dev/null; true", "10\n11\nvfio\nvoid\n")

	claim := forVM(1)
	if node.since(33) {
		claim.Requests[0] = resourceapi.DeviceRequest{Name: "gpu", FirstAvailable: []resourceapi.DeviceSubRequest{{Name: "any", DeviceClassName: "vfio.gpu.nvidia.com"}}}
	}
	s.template("vm", claim)
	vm, _ := s.run("vm", "vm")
	assert.Equal(t, []string{gpus[2].PCIAddress}, s.addressesIn(vm, metadata.ResourceClaimTemplateFilePath(driverName, "vm", "gpu")))
	s.says("GH100 [H100 SXM5 80GB] (VFIO)", "status")

	t.Log("the last virtual machine outlives its claim")
	release := s.linger(p)
	s.forceDelete(p)
	s.template("next", forVM(1, hasAddress(gpus[0])))
	next := s.start(pod("next", container("main", stay, "next")))
	s.event("next", "is still held by container main of pod "+s.namespace+"/pair")
	assert.Empty(t, s.records(next, audit.Inject))
	release()
	s.gpus(next, "main")

	t.Log("the group's minor changes, and the standby serves the restart")
	restore := s.removeDriver()
	require.NoError(t, kernel.Bind(gpus[2].PCIAddress, sim.VFIO))
	s.crash(vm, "main")
	reports := s.reports(vm, "main", 2)
	assert.Equal(t, reports[0].GPUs, reports[1].GPUs)
	assert.NotEqual(t, reports[0].Nodes, reports[1].Nodes)
	restore()
	require.NoError(t, kernel.Bind(gpus[2].PCIAddress, sim.NVIDIA))
	s.crash(vm, "main")
	s.event("vm", "no longer bound to a VFIO driver")
}

func TestOneGPUGoesToAVMToAContainerOrToPartitionsButNeverToTwo(t *testing.T) {
	need(t, partitionable, "partitionable devices")
	s := begin(t)
	s.undo(reinstall)
	kernel := s.useGPUs("H100:2")
	s.withIOMMU(kernel)
	card := kernel.GPUs[0]
	s.upgrade("--wait", rebindAllowed, "--set=mig.switchMode=true")
	s.template("vm", forVM(1, hasAddress(card)))
	s.template("whole", oneGPU(hasAddress(card)))
	s.template("part", devices(partition("gpu", "1g.10gb", hasAddress(card))))
	s.template("other", oneGPU(hasAddress(kernel.GPUs[1])))
	neighbour := s.start(pod("neighbour", container("main", report+"exec cuda-check --hold 600", "other")))

	holder, _ := s.run("first", "part")
	for i, next := range []string{"vm", "whole", "vm"} {
		scheduled := s.unschedulable(pod(fmt.Sprint(next, "-", i), container("main", stay, next)))
		s.delete(holder)
		holder = scheduled()
		require.Len(t, s.gpus(holder, "main"), 1)
		assert.Equal(t, map[string]string{"vm": sim.VFIO, "whole": sim.NVIDIA}[next], kernel.Driver(card.PCIAddress))
	}
	s.killDriver()
	s.says("NVIDIA H100 80GB HBM3 (VFIO) "+card.UUID, "status")
	s.crash(holder, "main")
	s.reports(holder, "main", 2)
	s.delete(holder)
	s.eventually(untouched)
	assert.Equal(t, sim.NVIDIA, kernel.Driver(card.PCIAddress))
	assert.NotContains(t, s.ask("status"), "fault")
	assert.Empty(t, s.records(neighbour, audit.Stop))
}

// followBindings keeps the simulated module in step with the guest's own PCI drivers.
func (s scenario) followBindings(ctx context.Context, kernel *sim.Kernel) {
	for deadline.Sleep(ctx, time.Second) {
		bound, err := node.Run(ctx, "ls", "/sys/bus/pci/drivers/"+lab.HostDriver)
		for i := 0; err == nil && i < len(kernel.GPUs); i++ {
			assert.NoError(s.t, kernel.Attach(i, strings.Contains(bound, kernel.GPUs[i].PCIAddress)))
		}
	}
}

func TestPodOpensItsDeviceAndNotItsNeighboursThroughTheKernelsVFIO(t *testing.T) {
	if opts, err := node.Options(); err != nil || !opts.IOMMU {
		t.Skip("it needs a guest with an IOMMU: --vm --iommu --gpus H100:2")
	}
	s := begin(t)
	s.undo(reinstall)
	kernel := s.kernel()
	s.untilUndone(func(ctx context.Context) { s.followBindings(ctx, kernel) })
	sysfs := func(address, link string) string {
		return s.onNode(`basename "$(readlink /sys/bus/pci/devices/$1/$2)"`, address, link)
	}
	s.upgrade("--wait", rebindAllowed, "--set=extraArgs={--nvml-timeout=10m}")
	var vms []*corev1.Pod
	for i, gpu := range kernel.GPUs {
		name := fmt.Sprint("vm-", i)
		s.template(name, forVM(1, hasAddress(gpu)))
		vms = append(vms, s.start(pod(name, container("main", stay, name))))
	}
	for i, gpu := range kernel.GPUs {
		s.gpus(vms[i], "main")
		s.prints(vms[i], "main", "vfio-check /dev/vfio/[0-9]* "+gpu.PCIAddress, "1234:11e8\n")
	}
	const companion = "0000:02:00.1"
	assert.Equal(t, sim.VFIO, sysfs(companion, "driver"))
	neighbour := kernel.GPUs[1].PCIAddress
	numbers := s.onNode(`stat --format='%Hr %Lr' /dev/vfio/$1`, sysfs(neighbour, "iommu_group"))
	output, _ := s.exec(vms[0], "main", "mknod /dev/theirs c "+numbers+"; vfio-check /dev/theirs "+neighbour+" 2>&1; vfio-check /dev/vfio/[0-9]* "+neighbour+" 2>&1")
	assert.Equal(t, "open the group: Operation not permitted\nget the device: No such device\n", output)

	require.NoError(t, s.clear(t.Context()))
	s.eventually(untouched)
	for _, address := range []string{kernel.GPUs[0].PCIAddress, neighbour, companion} {
		assert.Equal(t, lab.HostDriver, sysfs(address, "driver"), address)
	}
	s.offered(driverName, 4)

	t.Log("an administrator binds both cards but not the companion, on a node with no NVIDIA driver")
	rebind := func(driver string) {
		s.onNode(`for card in $2 $3; do cd /sys/bus/pci/devices/$card; echo $1 >driver_override; echo $card >driver/unbind; echo $card >/sys/bus/pci/drivers_probe; done`,
			driver, kernel.GPUs[0].PCIAddress, neighbour)
	}
	rebind(sim.VFIO)
	s.onNode("mount -t tmpfs tmpfs /proc/driver")
	s.offered(driverName, 1)
	s.diagnosis(inDriverPod, "kernel-modules skipped: all bound to VFIO", "vfio fail: "+companion+" too, which is bound to "+lab.HostDriver)
	vm, _ := s.run("bound", "vm-0")
	s.prints(vm, "main", "vfio-check /dev/vfio/[0-9]* "+kernel.GPUs[0].PCIAddress, "1234:11e8\n")
	require.NoError(t, s.clear(t.Context()))
	assert.Equal(t, sim.VFIO, sysfs(kernel.GPUs[0].PCIAddress, "driver"))
	s.onNode("umount /proc/driver")
	rebind(lab.HostDriver)
	s.offered(driverName, 4)
}
