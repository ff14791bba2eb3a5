package breakage

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/config"
	"github.com/gpugraft/gpugraft/claims/internal/otherdrivers"
	"github.com/gpugraft/gpugraft/internal/doctor"
	"github.com/gpugraft/gpugraft/internal/domain"
)

const (
	claimKind    = "ResourceClaim"
	templateKind = "ResourceClaimTemplate"
	vfioClass    = "vfio.gpu.nvidia.com"
)

// These match the names of classes and drivers, and the text of selectors.
var (
	computeDomain = regexp.MustCompile(`compute-domain[\w-]*\.nvidia\.com`)
	vfio          = regexp.MustCompile(`vfio\.gpu\.nvidia\.com|nvidia\.com["']\]\.type\s*==\s*["']vfio["']`)
)

func (f *finder) lacking(text string) []doctor.Result {
	switch {
	case computeDomain.MatchString(text) && !f.servesDomains:
		return []doctor.Result{failure("compute-domain", "gpugraft's compute domains are switched off", "Set the chart's computeDomains.enabled, as docs/compute-domains.md says.")}
	case vfio.MatchString(text) && !f.servesVFIO:
		return []doctor.Result{failure("vfio", "gpugraft's passthrough is switched off", "Set the chart's vfio.enabled, as docs/passthrough.md says.")}
	}
	return nil
}

func withExpressions(name string, selectors []resourceapi.DeviceSelector) string {
	for _, selector := range selectors {
		if selector.CEL != nil {
			name += " " + selector.CEL.Expression
		}
	}
	return name
}

func (f *finder) visitClass(class *resourceapi.DeviceClass) {
	f.servesDomains = f.servesDomains || domain.IsOwnClass(class)
	f.servesVFIO = f.servesVFIO || class.Name == vfioClass && class.Labels["app.kubernetes.io/name"] == "gpugraft"
	text := withExpressions(class.Name, class.Spec.Selectors)
	// NVIDIA's chart makes such classes whether or not anything uses them.
	problems := f.lacking(text)
	for i := range problems {
		problems[i].Status = doctor.Warn
	}
	if len(problems) > 0 {
		f.lackingClasses[class.Name] = text
	} else {
		f.noteClass(class)
		for _, block := range class.Spec.Config {
			problems = append(problems, f.configProblems(resourceapi.AllocationConfigSourceClass, nil, block.DeviceConfiguration)...)
		}
	}
	if strings.Contains(text, otherdrivers.OfficialDriver) || strings.Contains(text, f.Driver) {
		f.gpuClasses[class.Name] = true
		f.served[resourceapi.ResourceDeviceClassPrefix+class.Name] = true
		if name := class.Spec.ExtendedResourceName; name != nil {
			f.served[*name] = true
		}
	}
	f.note(objectOf("DeviceClass", class.ObjectMeta), 0, problems)
}

func (f *finder) visitClaim(kind string, meta metav1.ObjectMeta, devices resourceapi.DeviceClaim) {
	var problems []doctor.Result
	gpus := false
	ask := func(request, class string, selectors []resourceapi.DeviceSelector, capacity *resourceapi.CapacityRequirements) {
		if f.gpuClasses[class] {
			gpus, problems = true, append(problems, f.memoryProblems(request, capacity)...)
		}
		problems = append(problems, f.lacking(withExpressions(class+" "+f.lackingClasses[class], selectors))...)
	}
	for _, request := range devices.Requests {
		if exactly := request.Exactly; exactly != nil {
			ask(request.Name, exactly.DeviceClassName, exactly.Selectors, exactly.Capacity)
		}
		problems = append(problems, f.monitorProblems(request)...)
		for _, choice := range request.FirstAvailable {
			ask(request.Name+"/"+choice.Name, choice.DeviceClassName, choice.Selectors, choice.Capacity)
		}
	}
	for _, block := range devices.Config {
		problems = append(problems, f.configProblems(resourceapi.AllocationConfigSourceClaim, block.Requests, block.DeviceConfiguration)...)
	}
	if gpus || len(problems) > 0 {
		f.claims[objectOf(kind, meta)] = problems
	}
	if gpus && slices.ContainsFunc(devices.Requests, func(request resourceapi.DeviceRequest) bool { return !isAdmin(request) }) {
		f.holding[objectOf(kind, meta)] = true
	}
	// One that was made for a pod is reported with that pod.
	if owner := metav1.GetControllerOfNoCopy(&meta); owner == nil || owner.Kind != "Pod" {
		f.note(objectOf(kind, meta), 0, problems)
	}
}

func (f *finder) configProblems(source resourceapi.AllocationConfigSource, requests []string, block resourceapi.DeviceConfiguration) []doctor.Result {
	if block.Opaque == nil {
		return nil
	}
	var header metav1.TypeMeta
	_ = json.Unmarshal(block.Opaque.Parameters.Raw, &header) // Parse has the words for what is wrong.
	var stray []doctor.Result
	if block.Opaque.Driver != f.Driver {
		stray = f.strayProblems(block.Opaque.Driver, header)
	}
	if !slices.Contains([]string{f.Driver, otherdrivers.OfficialDriver}, block.Opaque.Driver) {
		return append(stray, f.lacking(block.Opaque.Driver)...)
	}
	if header.Kind == "VfioDeviceConfig" && !f.servesVFIO {
		return f.lacking(vfioClass)
	}
	_, err := config.Parse(allocation.Allocation{Config: []resourceapi.DeviceAllocationConfiguration{{Source: source, Requests: requests, DeviceConfiguration: block}}})
	if err != nil {
		return append(stray, failure("config", "gpugraft refuses "+err.Error(), "Correct that field: see docs/claims.md. "+makeAnew))
	}
	return stray
}
