package breakage

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/gpugraft/gpugraft/claims/internal/otherdrivers"
	"github.com/gpugraft/gpugraft/internal/doctor"
	"github.com/gpugraft/gpugraft/internal/paged"
)

const (
	// monitorClass gives a device only with admin access.
	monitorClass = "monitor.gpugraft.io"
	// minorCountingClaims is the first release in which a limit's key also counts claims.
	minorCountingClaims = 35
)

// gpuQuota is what a namespace's ResourceQuotas say.
type gpuQuota struct {
	// names has those that mean to bound GPUs.
	names []string
	// hard has the least amount of each key, among those with no scope. Only they count claims.
	hard map[string]float64
	// scoped has the least amount of GPUs of each that has a scope.
	scoped map[string]float64
	// idle has the keys for GPUs that Kubernetes accepts and never counts.
	idle  []string
	admin bool
}

// These match the parts of a selector that tie it to a driver.
var (
	driverExcluded = regexp.MustCompile(`device\.driver\s*!=\s*["']([^"']*)["']`)
	driverTested   = regexp.MustCompile(`device\.(driver|(attributes|capacity)\[["'][^"']*["'])`)
)

// noteClass keeps a class if its selectors name the driver, or no driver at all.
// It goes by their text, since the devices may not have been published yet.
func (f *finder) noteClass(class *resourceapi.DeviceClass) {
	text := withExpressions("", class.Spec.Selectors)
	for _, match := range driverExcluded.FindAllStringSubmatch(text, -1) {
		if match[1] == f.Driver {
			return
		}
	}
	text = driverExcluded.ReplaceAllString(text, "")
	named := strings.Contains(text, f.Driver) || strings.Contains(text, otherdrivers.OfficialDriver)
	anyDriver := !slices.ContainsFunc(driverTested.FindAllString(text, -1), func(test string) bool { return !strings.Contains(test, "resource.kubernetes.io") })
	if f.installed = f.installed || named; named || anyDriver {
		f.sources[class.Name] = *cmp.Or(class.Spec.ExtendedResourceName, new(""))
	}
}

// visitQuotas notes the namespaces that can have more GPUs than their quotas mean.
func (f *finder) visitQuotas(ctx context.Context, client kubernetes.Interface) error {
	if !f.installed {
		maps.Copy(f.sources, map[string]string{"gpu.nvidia.com": "nvidia.com/gpu", "mig.nvidia.com": "", monitorClass: ""})
	}
	quotas := map[string]*gpuQuota{}
	if err := paged.Each(ctx, "ResourceQuotas", client.CoreV1().ResourceQuotas("").List, func(q *corev1.ResourceQuota) {
		if quotas[q.Namespace] == nil {
			quotas[q.Namespace] = &gpuQuota{hard: map[string]float64{}, scoped: map[string]float64{}}
		}
		f.addQuota(quotas[q.Namespace], q)
	}); err != nil {
		return err // One that was not read may be the one that closes the way.
	}
	maps.DeleteFunc(quotas, func(_ string, quota *gpuQuota) bool { return len(quota.names) == 0 })
	if len(quotas) == 0 {
		return nil
	}
	label := resourceapi.DRAAdminNamespaceLabelKey
	if f.Minor < 34 {
		label = "resource.k8s.io/admin-access"
	}
	err := paged.Each(ctx, "Namespaces", paged.Selecting(client.CoreV1().Namespaces().List, label+"=true", ""), func(n *corev1.Namespace) {
		if quota := quotas[n.Name]; quota != nil {
			quota.admin = true
		}
	})
	for namespace, quota := range quotas {
		f.note(object{kind: "Namespace", name: namespace}, 0, f.quotaProblems(quota))
	}
	return err
}

func (f *finder) addQuota(sum *gpuQuota, quota *corev1.ResourceQuota) {
	scoped := len(quota.Spec.Scopes) > 0 || quota.Spec.ScopeSelector != nil && len(quota.Spec.ScopeSelector.MatchExpressions) > 0
	lower := func(amounts map[string]float64, key string, amount float64) {
		if known, ok := amounts[key]; !ok || amount < known {
			amounts[key] = amount
		}
	}
	for name, quantity := range quota.Spec.Hard {
		key, amount := string(name), quantity.AsApproximateFloat64()
		if !scoped {
			lower(sum.hard, key, amount)
		}
		class, ofClass := strings.CutSuffix(key, corev1.ResourceClaimsPerClass)
		limit, counted := strings.CutPrefix(key, corev1.DefaultResourceRequestsPrefix)
		limit = strings.TrimPrefix(limit, "limits.")
		if implicit, ok := strings.CutPrefix(limit, resourceapi.ResourceDeviceClassPrefix); ok {
			class = implicit
		}
		_, source := f.sources[class]
		if class == monitorClass || !source && !otherdrivers.IsGPUResource(limit) && !f.served[limit] {
			continue
		}
		sum.names = append(sum.names, quota.Name)
		if !ofClass && !counted {
			sum.idle = append(sum.idle, key)
		}
		if scoped {
			lower(sum.scoped, quota.Name, amount)
		}
	}
}

// bound returns how many devices of a class the namespace's claims can have.
func (f *finder) bound(quota *gpuQuota, class string) float64 {
	for _, key := range []string{"count/resourceclaims.resource.k8s.io", "pods", "count/pods"} {
		if amount, ok := quota.hard[key]; ok && amount == 0 {
			return 0
		}
	}
	keys := []string{class + corev1.ResourceClaimsPerClass}
	if f.ExtendedResources && f.Minor >= minorCountingClaims {
		keys = append(keys, corev1.ResourceImplicitExtendedClaimsPerClass+class, corev1.DefaultResourceRequestsPrefix+f.sources[class])
	}
	least := math.Inf(1)
	for _, key := range keys {
		if amount, ok := quota.hard[key]; ok {
			least = min(least, amount)
		}
	}
	return least
}

func (f *finder) quotaProblems(quota *gpuQuota) (problems []doctor.Result) {
	var (
		open  []string
		total float64
	)
	for class := range f.sources {
		if class == monitorClass && !quota.admin {
			continue
		}
		bound := f.bound(quota, class)
		if total += bound; math.IsInf(bound, 1) {
			open = append(open, class)
		}
	}
	if len(open) > 0 {
		// The many classes for single profiles have the longest names.
		slices.SortFunc(open, func(a, b string) int { return cmp.Or(cmp.Compare(len(a), len(b)), cmp.Compare(a, b)) })
		detail := fmt.Sprintf("its GPU quota (%s) does not bound claims of these DeviceClasses: %s", distinct(quota.names), strings.Join(open, ", "))
		if !f.installed {
			detail += ", as the chart will install them"
		}
		if len(quota.idle) > 0 {
			detail += "; Kubernetes counts nothing under " + distinct(quota.idle)
		}
		problems = append(problems, warning("quota", detail, "Set CLASS"+corev1.ResourceClaimsPerClass+" for each, in a ResourceQuota with no scope: see docs/quotas.md."))
	}
	for name, amount := range quota.scoped {
		if amount < total {
			problems = append(problems, warning("quota-scope", "its ResourceQuota "+name+" has a scope, so it counts no claim",
				"Bound the namespace's GPUs in a ResourceQuota with no scope: see docs/quotas.md."))
		}
	}
	return problems
}

func distinct(names []string) string {
	return strings.Join(slices.Compact(slices.Sorted(slices.Values(names))), ", ")
}
