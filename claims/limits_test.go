package claims

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/claims/internal/checkpoint"
	"github.com/gpugraft/gpugraft/claims/recorded"
	"github.com/gpugraft/gpugraft/internal/device"
)

func inDevicePluginMode(c *cluster) { c.opts.HostRoot, c.opts.DevicePlugin.Dir = c.dir, c.dir }

// allocate writes the kubelet's checkpoint, from each "pod=gpu".
func (c *cluster) allocate(answer string, allocations ...string) {
	var entries checkpoint.Entries
	for _, allocation := range allocations {
		pod, gpu, _ := strings.Cut(allocation, "=")
		entries = append(entries, checkpoint.Entry{
			PodUID: "uid-" + pod, ContainerName: "main", ResourceName: "nvidia.com/gpu", DeviceIDs: map[string][]string{"-1": {"GPU-" + gpu}}, AllocResp: []byte(answer),
		})
	}
	text, err := json.Marshal(map[string]map[string]checkpoint.Entries{"Data": {"PodDeviceEntries": entries}})
	require.NoError(c.t, err)
	require.NoError(c.t, os.MkdirAll(filepath.Dir(c.checkpointFile()), 0o700))
	require.NoError(c.t, os.WriteFile(c.checkpointFile(), text, 0o600))
}

func (c *cluster) checkpointFile() string {
	return filepath.Join(c.dir, checkpoint.Dir, "kubelet_internal_checkpoint")
}

func allocatedContainer(pod, name string) device.Container {
	container := containerOf(pod, name)
	container.Allocated, container.Guarded = true, true
	return container
}

// standbyGives returns the standby's answer for a container, as a device's name or an error's text.
func (c *cluster) standbyGives(container device.Container) string {
	grant, err := recorded.New(recorded.Options{
		BootID: c.opts.BootID, StateDir: c.dir, HostRoot: c.dir, Grant: func([]device.Use, device.Container) (device.Edits, error) { return device.Edits{}, nil },
	}).Resolve(c.t.Context(), container)
	if err != nil {
		return err.Error()
	}
	require.Len(c.t, grant.Devices, 1)
	return grant.Devices[0].Device
}

func TestOnlyTheKubeletsPresentAllocationGrantsADevice(t *testing.T) {
	c := newCluster(t, inDevicePluginMode)
	c.addPod(newPod("a"))
	main := allocatedContainer("a", "main")
	c.refuses(main, "allocated none of gpugraft's devices")
	c.allocate("another plugin's answer", "a=gpu0")
	c.refuses(main, "allocated none of gpugraft's devices")

	c.allocate(device.AllocationGuardPath, "a=gpu0")
	assert.Contains(t, c.standbyGives(main), "has to wait for the driver")
	c.gets(main, "gpu0")
	assert.Equal(t, "gpu0", c.standbyGives(main))
	c.gets(containerOf("a", "plain"))
	c.refuses(allocatedContainer("a", "plain"), "the kubelet has allocated it no GPU")
	assert.Contains(t, c.standbyGives(allocatedContainer("a", "plain")), "the kubelet has allocated it no GPU")

	c.allocate(device.AllocationGuardPath, "a=gpu1") // As for a static pod that is admitted anew.
	assert.Contains(t, c.standbyGives(main), "has not seen the kubelet's allocation")
	c.gets(main, "gpu1")
	assert.Equal(t, "gpu1", c.standbyGives(main))

	c.allocate(device.AllocationGuardPath)
	c.refuses(containerOf("a", "main"), "allocated none of gpugraft's devices")
	require.NoError(t, os.WriteFile(c.checkpointFile(), []byte("{"), 0o600))
	c.refuses(main, "read the kubelet's checkpoint")
	assert.Contains(t, c.standbyGives(main), "read the kubelet's checkpoint")
}

func TestLimitWaitsForAClaimOrAContainerThatHasItsGPU(t *testing.T) {
	c := newCluster(t, inDevicePluginMode)
	c.runPod("claimant", "gpu0")
	for _, name := range []string{"a", "b", "c"} {
		c.addPod(newPod(name))
	}
	c.allocate(device.AllocationGuardPath, "a=gpu0", "b=gpu1")
	c.refuses(allocatedContainer("a", "main"), "gpu0 is still prepared for the claim team/claimant")
	c.gets(allocatedContainer("b", "main"), "gpu1")
	assert.ErrorContains(t, c.tryPrepare(c.putClaim(newClaim("late", []string{"gpu=gpu1"}))), "gpu1 is still prepared for the claim team/b")

	c.allocate(device.AllocationGuardPath, "c=gpu1") // After a force deletion.
	c.set(func() {
		c.holders = []device.Holder{{Container: containerOf("b", "main"), Assignment: device.Assignment{Claim: "b", ClaimUID: "uid-b", Device: "gpu1"}}}
	})
	c.refuses(allocatedContainer("c", "main"), "still held by container main of pod team/b")
	c.set(func() { c.holders = nil })
	c.gets(allocatedContainer("c", "main"), "gpu1")

	c.deletePod("c")
	c.repair()
	assert.NoFileExists(t, c.claimFile("c"), "though the checkpoint still has the pod")
}

func TestLimitIsServedAfterARestartWithNoAPIServer(t *testing.T) {
	c := newCluster(t, inDevicePluginMode)
	c.addPod(newPod("a"))
	c.allocate(device.AllocationGuardPath, "a=gpu2")
	c.gets(allocatedContainer("a", "main"), "gpu2")
	c.set(func() { c.apiDown = true })
	c.reboot()
	c.gets(allocatedContainer("a", "main"), "gpu2")
}
