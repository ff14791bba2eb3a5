// Package otherdrivers finds the signs that other software offers the node's GPUs,
// or has handed some out. Each function returns the reason to hold back, or nil.
package otherdrivers

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpugraft/gpugraft/claims/internal/kubelet"
)

// OfficialDriver is the name of NVIDIA's DRA driver.
const OfficialDriver = "gpu.nvidia.com"

// DevicePluginDir does not follow the kubelet's root folder.
const DevicePluginDir = "/var/lib/kubelet/device-plugins"

const (
	// PollInterval is for a driver that has been seen. No event tells that the process behind a socket has died.
	PollInterval = 500 * time.Millisecond
	// grace keeps a driver that restarts from counting as gone.
	grace = 10 * time.Second
)

// Sighting remembers another driver for a while.
type Sighting struct {
	reason error
	at     time.Time
}

// Update takes what is seen now, and returns what counts.
func (s *Sighting) Update(reason error) error {
	if reason != nil {
		s.reason, s.at = reason, time.Now()
	} else if time.Since(s.at) > grace {
		s.reason = nil
	}
	return s.reason
}

// IsGPUResource reports whether a device plugin's resource is a GPU.
// It leaves out the network devices that also live under nvidia.com.
func IsGPUResource(name string) bool {
	return strings.HasPrefix(name, "nvidia.com/gpu") || strings.HasPrefix(name, "nvidia.com/mig-")
}

// DevicePlugin looks for the socket of NVIDIA's or GKE's device plugin, which
// is there seconds before the Node says so.
func DevicePlugin(ctx context.Context, dir string) error {
	for _, socket := range kubelet.Sockets(dir, "nvidia.sock", "nvidia-*.sock", "nvidiaGPU*.sock") {
		if !kubelet.IsDead(ctx, socket) {
			return fmt.Errorf("a device plugin serves this node, on the socket %s", filepath.Base(socket))
		}
	}
	return nil
}

// DRASockets lists the registration sockets, dead or alive, that a DRA driver
// of the given name has made. gpugraft names its own otherwise.
func DRASockets(registryDir, driver string) []string {
	return slices.DeleteFunc(kubelet.Sockets(registryDir, driver+".sock", driver+"-*reg.sock"), kubelet.IsOwnSocket)
}

// Allocatable looks at what the scheduler takes a device plugin to offer.
func Allocatable(node *corev1.Node) error {
	for _, name := range slices.Sorted(maps.Keys(node.Status.Allocatable)) {
		if amount := node.Status.Allocatable[name]; IsGPUResource(string(name)) && !amount.IsZero() {
			return fmt.Errorf("the Node offers %s %s from a device plugin", &amount, name)
		}
	}
	return nil
}

// DevicePluginPods returns the UIDs of the pods that got a GPU from a device plugin, which
// they keep when the plugin has gone. The kubelet's checkpoint also lists pods that have ended.
func DevicePluginPods(dir string) (uids []string) {
	var checkpoint struct {
		Data struct {
			PodDeviceEntries []struct{ PodUID, ResourceName string }
		}
	}
	// The kubelet, too, starts from nothing if it cannot read the file.
	if data, err := os.ReadFile(filepath.Join(dir, "kubelet_internal_checkpoint")); err == nil {
		_ = json.Unmarshal(data, &checkpoint)
	}
	for _, entry := range checkpoint.Data.PodDeviceEntries {
		if IsGPUResource(entry.ResourceName) {
			uids = append(uids, entry.PodUID)
		}
	}
	return uids
}

// DevicePluginUsers looks for one of those pods. living names those that have not ended, and returns "" for others.
func DevicePluginUsers(dir string, living func(uid string) string) error {
	var users []string
	for _, uid := range DevicePluginPods(dir) {
		if name := living(uid); name != "" {
			users = append(users, name)
		}
	}
	if len(users) == 0 {
		return nil
	}
	return fmt.Errorf("pod %s still has a GPU from a device plugin", slices.Min(users))
}
