// Package otherdrivers finds the signs that other software offers the node's GPUs,
// or has handed some out. Each function returns the reason to hold back, or nil.
package otherdrivers

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpugraft/gpugraft/claims/internal/checkpoint"
	"github.com/gpugraft/gpugraft/claims/internal/kubelet"
	"github.com/gpugraft/gpugraft/internal/device"
)

// OfficialDriver is the name of NVIDIA's DRA driver.
const OfficialDriver = "gpu.nvidia.com"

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
func DevicePlugin(ctx context.Context, hostRoot string) error {
	for _, socket := range kubelet.Sockets(filepath.Join(hostRoot, checkpoint.Dir), "nvidia.sock", "nvidia-*.sock", "nvidiaGPU*.sock") {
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
func DevicePluginPods(hostRoot string) (uids []string) {
	for _, entry := range gpuEntries(hostRoot) {
		uids = append(uids, entry.PodUID)
	}
	return uids
}

func gpuEntries(hostRoot string) checkpoint.Entries {
	entries, _ := checkpoint.Read(hostRoot) // The kubelet, too, starts from nothing if it cannot read the file.
	return slices.DeleteFunc(entries, func(entry checkpoint.Entry) bool { return !IsGPUResource(entry.ResourceName) })
}

// DevicePluginUsers looks for one of those pods, of another plugin and of gpugraft's.
// living names those that have not ended, and returns "" for others.
func DevicePluginUsers(hostRoot string, living func(uid string) string) (foreign, own error) {
	for _, entry := range gpuEntries(hostRoot) {
		if name := living(entry.PodUID); name != "" && entry.Own() {
			own = device.Mark(fmt.Errorf("pod %s still has a GPU from device-plugin mode", name), device.ErrOtherMode)
		} else if name != "" {
			foreign = fmt.Errorf("pod %s still has a GPU from a device plugin", name)
		}
	}
	return foreign, own
}
