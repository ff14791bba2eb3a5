//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/gpugraft/gpugraft/hack/lab"
)

const driverName = "gpu.nvidia.com"

// The scripts of test containers. A report is written in one piece, or not at all.
const (
	report   = `line=$(gpu-report) && echo "$line" >>/reports/$POD_UID.$NAME; `
	stay     = report + `trap 'exit 0' TERM; sleep 3600 & wait`
	stubborn = report + `exec sleep 3600` // As PID 1 it ignores SIGTERM.
	// gate holds a pod back until the test opens it.
	gate = `until [ -e /reports/$POD_UID.open ]; do sleep 0.2; done`
)

// container uses claims, each given as "name" or "name/request".
func container(name, script string, claims ...string) corev1.Container {
	c := corev1.Container{
		Name: name, Image: lab.WorkloadImage, ImagePullPolicy: corev1.PullNever, Command: []string{"sh", "-c", script},
		Env: []corev1.EnvVar{
			{Name: "NAME", Value: name},
			{Name: "POD_UID", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.uid"}}},
		},
		VolumeMounts: []corev1.VolumeMount{{Name: "reports", MountPath: "/reports"}},
	}
	for _, claim := range claims {
		claim, request, _ := strings.Cut(claim, "/")
		c.Resources.Claims = append(c.Resources.Claims, corev1.ResourceClaim{Name: claim, Request: request})
	}
	return c
}

// withLimit asks for GPUs as the device plugin's users do.
func withLimit(c corev1.Container, gpus int64) corev1.Container {
	return withResource(c, "nvidia.com/gpu", gpus)
}

// limitOrClaim asks for one GPU by a limit where the cluster can serve that.
func limitOrClaim(name, script string) corev1.Container {
	if node.since(36) {
		return withLimit(container(name, script), 1)
	}
	return container(name, script, "gpu")
}

// pod is a pod to be created. What its containers claim is taken for the name
// of a template if the test made one, and otherwise of a ResourceClaim.
func pod(name string, containers ...corev1.Container) *corev1.Pod {
	p := &corev1.Pod{Spec: corev1.PodSpec{
		Containers: containers, AutomountServiceAccountToken: new(false), TerminationGracePeriodSeconds: new(int64(2)),
		Volumes: []corev1.Volume{{Name: "reports", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: reportsDir}}}},
	}}
	p.Name = name
	return p
}

// guardByHand does what the guard policy does, where a pod is not guarded yet.
func guardByHand(p *corev1.Pod) *corev1.Pod {
	const name = "gpugraft-guard"
	if slices.ContainsFunc(p.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == name }) {
		return p
	}
	p.Spec.Volumes = append(p.Spec.Volumes, corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{DownwardAPI: &corev1.DownwardAPIVolumeSource{}}})
	for _, list := range [][]corev1.Container{p.Spec.InitContainers, p.Spec.Containers} {
		for i := range list {
			if len(list[i].Resources.Claims) > 0 {
				list[i].VolumeMounts = append(list[i].VolumeMounts, corev1.VolumeMount{Name: name, MountPath: "/proc/gpu-not-injected"})
			}
		}
	}
	return p
}

func withGrace(p *corev1.Pod, seconds int64) *corev1.Pod {
	p.Spec.TerminationGracePeriodSeconds = &seconds
	return p
}

func withInit(p *corev1.Pod, containers ...corev1.Container) *corev1.Pod {
	p.Spec.InitContainers = containers
	return p
}

func once(p *corev1.Pod) *corev1.Pod {
	p.Spec.RestartPolicy = corev1.RestartPolicyNever
	return p
}

func selectors(expressions ...string) []resourceapi.DeviceSelector {
	var list []resourceapi.DeviceSelector
	for _, expression := range expressions {
		list = append(list, resourceapi.DeviceSelector{CEL: &resourceapi.CELDeviceSelector{Expression: expression}})
	}
	return list
}

func request(name string, count int64, expressions ...string) resourceapi.DeviceRequest {
	return resourceapi.DeviceRequest{Name: name, Exactly: &resourceapi.ExactDeviceRequest{
		DeviceClassName: driverName, Count: count, Selectors: selectors(expressions...),
	}}
}

func devices(requests ...resourceapi.DeviceRequest) resourceapi.DeviceClaim {
	return resourceapi.DeviceClaim{Requests: requests}
}

func oneGPU(expressions ...string) resourceapi.DeviceClaim {
	return devices(request("gpu", 1, expressions...))
}

func hasUUID(uuid string) string {
	return fmt.Sprintf("device.attributes['%s'].uuid == '%s'", driverName, uuid)
}

func withConfig(claim resourceapi.DeviceClaim, parameters string) resourceapi.DeviceClaim {
	claim.Config = append(claim.Config, resourceapi.DeviceClaimConfiguration{DeviceConfiguration: resourceapi.DeviceConfiguration{
		Opaque: &resourceapi.OpaqueDeviceConfiguration{Driver: driverName, Parameters: runtime.RawExtension{Raw: []byte(parameters)}},
	}})
	return claim
}
