package resolve

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpugraft/gpugraft/claims/internal/otherdrivers"
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/internal/device"
)

// isGPULimit reports whether a limit stands for a GPU, under a device plugin or a DeviceClass.
func (r *Resolver) isGPULimit(name corev1.ResourceName) bool {
	class, implicit := strings.CutPrefix(string(name), resourceapi.ResourceDeviceClassPrefix)
	if implicit {
		return class == otherdrivers.OfficialDriver || strings.HasSuffix("."+class, ".mig.nvidia.com")
	}
	return otherdrivers.IsGPUResource(string(name)) || string(name) == r.ExtendedResourceName
}

// unallocatedLimit returns, from memory, a container's limit on GPUs that the scheduler made no claim
// for and the Node does not offer, or "". The kubelet drops such a limit, and starts the container.
func (r *Resolver) unallocatedLimit(container device.Container, fetched *corev1.Pod) corev1.ResourceName {
	pod, node := cmp.Or(fetched, r.Entitlements.Pods.Get(container.Pod)), r.Node.Get()
	if container.Static {
		pod = r.Entitlements.Pods.Mirror(container.Pod)
	}
	if pod == nil || container.Allocated {
		return ""
	}
	for _, name := range slices.Sorted(maps.Keys(pods.Limits(pod, container.Name))) {
		if r.isGPULimit(name) && !pods.HasClaimFor(pod, container.Name, name) && (r.DevicePlugin || node == nil || node.Status.Allocatable.Name(name, "").IsZero()) {
			return name
		}
	}
	return ""
}

// checkLimits refuses a container that would start without the GPU of its limit.
func (r *Resolver) checkLimits(container device.Container, fetched *corev1.Pod) error {
	name := r.unallocatedLimit(container, fetched)
	// A pod keeps what a device plugin gave it, after that plugin has gone.
	if name == "" || slices.Contains(otherdrivers.DevicePluginPods(r.HostRoot), container.Pod.UID) {
		return nil
	}
	if r.DevicePlugin {
		return fmt.Errorf("it has the limit %s, which the node did not offer when the kubelet admitted its pod; see the Node's allocatable resources, and recreate the pod", name)
	}
	if container.Static {
		return fmt.Errorf("it has the limit %s, but only the scheduler allocates GPUs, and a static pod never meets it; run it from a DaemonSet", name)
	}
	return fmt.Errorf("it has the limit %s, but no GPU was allocated for that, as when spec.nodeName skips the scheduler; "+
		"to pin a pod, give it the nodeSelector %s: %s instead", name, corev1.LabelHostname, r.hostname())
}

func (r *Resolver) hostname() string {
	if node := r.Node.Get(); node != nil && node.Labels[corev1.LabelHostname] != "" {
		return node.Labels[corev1.LabelHostname]
	}
	return r.NodeName
}
