package pods

import (
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// The cache keeps what it has found out about a pod under these annotations. It drops an author's own.
const (
	labellerAnnotation = "gpugraft.io/gpu-feature-discovery"
	folderAnnotation   = "gpugraft.io/feature-folder"
)

// RunsGPUFeatureDiscovery is for a cached pod.
func RunsGPUFeatureDiscovery(pod *corev1.Pod) bool { return pod.Annotations[labellerAnnotation] != "" }

// FeatureFolder returns the node's folder from which a cached pod of Node Feature Discovery reads labels, or "".
func FeatureFolder(pod *corev1.Pod) string { return pod.Annotations[folderAnnotation] }

// labellerAnnotations wants a hostPath of either program, which an ordinary tenant cannot have.
func labellerAnnotations(pod *corev1.Pod) map[string]string {
	runs := func(program string) bool {
		return slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool {
			return strings.HasPrefix(c.Name, program) || len(c.Command) > 0 && path.Base(c.Command[0]) == program
		})
	}
	for _, volume := range pod.Spec.Volumes {
		switch {
		case volume.HostPath == nil:
		case runs("gpu-feature-discovery"):
			return map[string]string{labellerAnnotation: "true"}
		case runs("nfd-worker") && path.Base(volume.HostPath.Path) == "features.d":
			return map[string]string{folderAnnotation: volume.HostPath.Path}
		}
	}
	return nil
}
