package pods

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
)

// Use is a container's reference to a ResourceClaim in the pod's namespace.
type Use struct {
	Container string
	Claim     string
	// Request is empty where the container takes the whole claim.
	Request string
	// MustOwn is set for a claim that was made from a template for this pod.
	MustOwn bool
}

// Takes reports whether the use covers an allocation result's request, which
// reads "parent/sub" under firstAvailable.
func (u Use) Takes(request string) bool {
	return u.Request == "" || u.Request == resourceclaim.BaseRequestRef(request)
}

// Uses lists the references of a pod's containers by the kubelet's rules, which
// are in GetResources of its DRA manager. Ephemeral containers have none.
func Uses(pod *corev1.Pod) ([]Use, error) {
	var uses []Use
	for _, container := range containers(pod) {
		for _, podClaim := range pod.Spec.ResourceClaims {
			for _, ref := range container.Resources.Claims {
				if ref.Name != podClaim.Name {
					continue
				}
				name, mustOwn, err := resourceclaim.Name(pod, &podClaim)
				if err != nil {
					return nil, err
				}
				if name != nil {
					uses = append(uses, Use{Container: container.Name, Claim: *name, Request: ref.Request, MustOwn: mustOwn})
				}
			}
		}
		uses = append(uses, extendedUses(pod, container)...)
	}
	return uses, nil
}

// extendedUses covers limits such as nvidia.com/gpu, for which the scheduler makes a claim.
func extendedUses(pod *corev1.Pod, container corev1.Container) []Use {
	status := pod.Status.ExtendedResourceClaimStatus
	if status == nil {
		return nil
	}
	var uses []Use
	for _, mapping := range status.RequestMappings {
		amount := container.Resources.Requests[corev1.ResourceName(mapping.ResourceName)]
		if mapping.ContainerName == container.Name && !amount.IsZero() {
			uses = append(uses, Use{Container: container.Name, Claim: status.ResourceClaimName, Request: mapping.RequestName})
		}
	}
	return uses
}

// NamesClaim reports whether the named container refers to any driver's claim.
func NamesClaim(pod *corev1.Pod, name string) bool {
	return slices.ContainsFunc(containers(pod), func(c corev1.Container) bool { return c.Name == name && claims(pod, c) })
}

// Limits returns the named container's limits that are above zero.
func Limits(pod *corev1.Pod, name string) corev1.ResourceList {
	limits := corev1.ResourceList{}
	for _, container := range containers(pod) {
		for resource, amount := range container.Resources.Limits {
			if container.Name == name && !amount.IsZero() {
				limits[resource] = amount
			}
		}
	}
	return limits
}

// CountLimits returns how many limits above zero a pod's containers have for some resources.
func CountLimits(pod *corev1.Pod, counts func(resource string) bool) (n int) {
	for _, container := range containers(pod) {
		for resource, amount := range container.Resources.Limits {
			if counts(string(resource)) && !amount.IsZero() {
				n++
			}
		}
	}
	return n
}

// HasClaimFor reports whether the scheduler has made a claim for a container's limit.
func HasClaimFor(pod *corev1.Pod, container string, limit corev1.ResourceName) bool {
	status := pod.Status.ExtendedResourceClaimStatus
	return status != nil && slices.ContainsFunc(status.RequestMappings, func(mapping corev1.ContainerExtendedResourceRequest) bool {
		return mapping.ContainerName == container && mapping.ResourceName == string(limit)
	})
}

// HasClaims reports whether any container refers to any driver's claim.
func HasClaims(pod *corev1.Pod) bool {
	return slices.ContainsFunc(containers(pod), func(c corev1.Container) bool { return claims(pod, c) })
}

func claims(pod *corev1.Pod, container corev1.Container) bool {
	return len(container.Resources.Claims) > 0 || len(extendedUses(pod, container)) > 0
}

// Finished reports whether a pod will never start another container.
func Finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// Live reports whether a pod, which may be nil, exists and has not finished.
func Live(pod *corev1.Pod) bool { return pod != nil && !Finished(pod) }

func containers(pod *corev1.Pod) []corev1.Container {
	return slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
}
