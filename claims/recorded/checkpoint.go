package recorded

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"

	"github.com/gpugraft/gpugraft/internal/device"
)

// checkpointedClaim is the part of the kubelet's ClaimInfoState that has been the same from Kubernetes 1.32 to 1.37.
type checkpointedClaim struct {
	PodUIDs     map[string]struct{}
	DriverState map[string]struct{ Devices []checkpointedDevice }
}

type checkpointedDevice struct{ DeviceName string }

// kubeletHasClaim reports whether the kubelet's checkpoint gives a pod a claim of the driver. The kubelet starts a later
// pod of a prepared claim without asking the driver, so the store may not know it. This only ever leads to a refusal.
func kubeletHasClaim(kubeletDir, driver, podUID string) bool {
	file, _ := os.ReadFile(filepath.Join(kubeletDir, "dra_manager_state"))
	var (
		outer struct{ Data string }
		data  struct{ ClaimInfoStateList []checkpointedClaim }
	)
	if !bytes.Contains(file, []byte(podUID)) || json.Unmarshal(file, &outer) != nil || json.Unmarshal([]byte(outer.Data), &data) != nil {
		return false
	}
	return slices.ContainsFunc(data.ClaimInfoStateList, func(claim checkpointedClaim) bool {
		_, used := claim.PodUIDs[podUID]
		state, named := claim.DriverState[driver]
		return used && (named && !slices.ContainsFunc(state.Devices, func(d checkpointedDevice) bool { return device.IsForeign(d.DeviceName) }) ||
			slices.ContainsFunc(claim.DriverState[device.ChannelDriver].Devices, func(d checkpointedDevice) bool { return device.IsSlot(d.DeviceName) }))
	})
}
