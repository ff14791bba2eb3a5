package breakage

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpugraft/gpugraft/claims/internal/otherdrivers"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/doctor"
)

const (
	useAClaim = "Give the container a claim: see deploy/examples/one-gpu.yaml."
	useShares = "Set the chart's shares, which serves nvidia.com/gpu.shared from Kubernetes 1.36, or use a claim that asks for a share: see docs/sharing.md."
)

// namedAfterModel matches the resources of device plugins that name a GPU after
// its model or its passthrough. Network cards live under nvidia.com too.
var namedAfterModel = regexp.MustCompile(`(?i)^nvidia\.com/([pv]gpu|grid|nvidia|tesla|rtx|(g[abhpv]|ad|tu|[abhlptv])\d+)`)

// demand is how a pod asks for NVIDIA's devices.
type demand struct {
	// ownClaim is for one from a template, and namedClaim for one that other pods may use too.
	limit, ownClaim, namedClaim bool
	// holds is whether any of its claims would take a GPU from others.
	holds bool
}

func (d demand) gpus() bool { return d.limit || d.ownClaim || d.namedClaim }

func (f *finder) podProblems(pod *corev1.Pod) []doctor.Result {
	problems, wants := f.claimProblems(pod)
	if wants.gpus() {
		problems = append(problems, failure(claimRule, "it has a claim for NVIDIA's devices, and a node in device-plugin mode offers none to claims", "Keep a node pool in DRA mode for it, or give it a limit."))
	}
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		limited := false
		for name, amount := range container.Resources.Limits {
			if name := string(name); !amount.IsZero() && (otherdrivers.IsGPUResource(name) || namedAfterModel.MatchString(name) || f.served[name]) {
				limited = true
				problems = append(problems, f.limitProblems(container.Name, name)...)
			}
		}
		if wants.limit = wants.limit || limited; !limited && len(container.Resources.Claims) == 0 && asksToolkit(container) {
			problems = append(problems, failure("visible-devices",
				fmt.Sprintf("the container %s asks for GPUs by %s alone, which only the toolkit heeds", container.Name, device.NoToolkitDevices.Name),
				useAClaim+" A monitor takes one with admin access: see docs/migration.md."))
		}
	}
	return slices.Concat(problems, f.runtimeProblems(pod.Spec.RuntimeClassName, wants.gpus()), annotationProblems(pod.Annotations), selectorProblems(pod.Spec),
		pinProblems(pod, wants), f.placementProblems(pod, wants))
}

// claimProblems returns those of the pod's claims, and which kinds of them ask for NVIDIA's devices.
func (f *finder) claimProblems(pod *corev1.Pod) (problems []doctor.Result, wants demand) {
	for _, use := range pod.Spec.ResourceClaims {
		var source object
		if use.ResourceClaimName != nil {
			source = object{claimKind, pod.Namespace, *use.ResourceClaimName}
		} else if use.ResourceClaimTemplateName != nil {
			source = object{templateKind, pod.Namespace, *use.ResourceClaimTemplateName}
		}
		inherited, known := f.claims[source]
		holds := f.holding[source]
		// The template may have gone or been mended since it was copied.
		for _, status := range pod.Status.ResourceClaimStatuses {
			if status.Name == use.Name && status.ResourceClaimName != nil {
				made := object{claimKind, pod.Namespace, *status.ResourceClaimName}
				if own, ok := f.claims[made]; ok {
					inherited, known, holds = own, true, f.holding[made]
				}
			}
		}
		wants.holds = wants.holds || holds
		wants.ownClaim = wants.ownClaim || known && source.kind == templateKind
		wants.namedClaim = wants.namedClaim || known && source.kind == claimKind
		for _, problem := range inherited {
			problem.Detail = fmt.Sprintf("it uses the %s %s: %s", source.kind, source.name, problem.Detail)
			problems = append(problems, problem)
		}
	}
	return problems, wants
}

func (f *finder) limitProblems(container, resource string) []doctor.Result {
	limit := fmt.Sprintf("the container %s has the limit %s", container, resource)
	whole, partition := resource == "nvidia.com/gpu", strings.HasPrefix(resource, "nvidia.com/mig-") && !strings.HasSuffix(resource, ".shared")
	switch {
	case !f.served[resource] && strings.HasSuffix(resource, ".shared") && (resource == "nvidia.com/gpu.shared" || strings.HasPrefix(resource, "nvidia.com/mig-")):
		return []doctor.Result{failure("other-resource", limit+", for which there is no DeviceClass", useShares)}
	case !whole && !partition && !f.served[resource]:
		return []doctor.Result{failure("other-resource", limit+", which only another device plugin offers", "Use a claim that selects the model or asks for sharing: see docs/claims.md.")}
	case !f.ExtendedResources:
		return []doctor.Result{failure("limit", limit+", and this cluster lacks DRA extended resources", "Upgrade to Kubernetes 1.36 first. Or else: "+useAClaim)}
	case partition && !f.served[resource]:
		return []doctor.Result{warning("limit", limit+", for which there is no DeviceClass yet", "See that a DeviceClass selects that profile and has that extendedResourceName, or use a claim.")}
	}
	return nil
}

// asksToolkit goes by the last entry, as the runtime does.
func asksToolkit(container corev1.Container) bool {
	for _, variable := range slices.Backward(container.Env) {
		if variable.Name == device.NoToolkitDevices.Name {
			return variable.ValueFrom != nil || !slices.Contains([]string{"", "none", device.NoToolkitDevices.Value}, variable.Value)
		}
	}
	return false
}

func (f *finder) runtimeProblems(class *string, gpus bool) []doctor.Result {
	if class == nil {
		return nil
	}
	switch handler := cmp.Or(f.handlers[*class], *class); {
	case gpus && f.RefusedHandlers != nil && f.RefusedHandlers.MatchString(handler):
		return []doctor.Result{failure("sandbox", "it wants GPUs under the runtime handler "+handler+", to which NRI cannot give any",
			"Run it under runc or crun, or keep its nodes on NVIDIA's plugin.")}
	case strings.HasPrefix(handler, "nvidia"):
		return []doctor.Result{failure("runtime-class", "its RuntimeClass "+*class+" stops working when the toolkit goes",
			"Delete that RuntimeClass and set the chart's runtimeClass.create, which supplies one named nvidia for the default handler. Or drop runtimeClassName.")}
	}
	return nil
}

func annotationProblems(annotations map[string]string) (problems []doctor.Result) {
	for key, value := range annotations {
		if domain, _, _ := strings.Cut(key, "/"); strings.HasSuffix(domain, "cdi.k8s.io") && strings.Contains(value, "nvidia.com/") {
			problems = append(problems, failure("cdi", "the annotation "+key+" names a CDI device, and gpugraft writes no CDI files", useAClaim))
		}
	}
	return problems
}

func selectorProblems(spec corev1.PodSpec) (problems []doctor.Result) {
	labels := slices.Collect(maps.Keys(spec.NodeSelector))
	if spec.Affinity != nil && spec.Affinity.NodeAffinity != nil {
		var terms []corev1.NodeSelectorTerm
		if required := spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution; required != nil {
			terms = slices.Clone(required.NodeSelectorTerms)
		}
		for _, preferred := range spec.Affinity.NodeAffinity.PreferredDuringSchedulingIgnoredDuringExecution {
			terms = append(terms, preferred.Preference)
		}
		for _, term := range terms {
			for _, expression := range term.MatchExpressions {
				labels = append(labels, expression.Key)
			}
		}
	}
	for _, label := range labels {
		if strings.HasPrefix(label, "nvidia.com/vgpu.") {
			problems = append(problems, warning("selector", "it selects nodes by "+label+", which GPU Feature Discovery sets and gpugraft does not",
				"Keep that running on its own: see docs/labels.md."))
		}
	}
	return problems
}
