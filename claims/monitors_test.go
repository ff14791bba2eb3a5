package claims

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/hardware"
	"github.com/gpugraft/gpugraft/internal/device"
)

// withMonitors is hardware that takes any use as it is.
type withMonitors struct{ hardware.WholeOnly }

func (withMonitors) Fits([]device.Use) bool { return true }

func TestClaimWithAMonitorIsPreparedUnderBothDriverNames(t *testing.T) {
	c := newCluster(t, func(c *cluster) { c.opts.GPUs = withMonitors{hardware.WholeOnly{Basic: c}} })
	claim := newClaim("all", []string{"all=gpu0", "all=gpu1-monitor"}, "exporter")
	results := claim.Status.Allocation.Devices.Results
	results[0].AdminAccess, results[1].AdminAccess, results[1].Driver = new(true), new(true), allocation.MonitorDriver
	c.putClaim(claim)
	require.False(t, c.instance.NeedsMonitorPlugin())
	for driver, name := range map[string]string{testDriver: "gpu0", allocation.MonitorDriver: "gpu1-monitor"} {
		prepared, err := c.registeredAs(driver).PrepareResourceClaims(t.Context(), []*resourceapi.ResourceClaim{claim})
		require.NoError(t, err)
		assert.Equal(t, kubeletplugin.PrepareResult{Devices: []kubeletplugin.Device{{Requests: []string{"all"}, PoolName: testNode, DeviceName: name}}}, prepared[claim.UID])
	}
	c.addPod(newPod("exporter", "all"))
	c.gets(containerOf("exporter", "main"), "gpu0", "gpu1")
	assert.True(t, c.instance.NeedsMonitorPlugin())
	_, monitors, _ := c.store.HasClaims()
	assert.True(t, monitors)
}
