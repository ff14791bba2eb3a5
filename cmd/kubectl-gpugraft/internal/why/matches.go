package why

import (
	"context"
	"fmt"
	"slices"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/dynamic-resource-allocation/cel"

	"github.com/gpugraft/gpugraft/cmd/kubectl-gpugraft/internal/cluster"
)

// request is an exact one or an alternative, with what the slices have for it.
type request struct {
	resourceapi.DeviceSubRequest
	class *resourceapi.DeviceClass

	// inClass is set once a device is, and models and profiles are those of all such devices.
	inClass          bool
	models, profiles map[string]bool
	// passed is the most selectors that a device has met, and failure the first error of one.
	passed  int
	failure error
	// short names a capacity of which a selected device has too little, and largest is the most that one has.
	short   resourceapi.QualifiedName
	largest resource.Quantity
	// matches counts the devices that would do, by node.
	matches map[string]int64
}

// requestsOf returns the alternatives of each request.
func requestsOf(claims []*resourceapi.ResourceClaim, classes classes) (all [][]*request) {
	for _, claim := range claims {
		for _, r := range claim.Spec.Devices.Requests {
			choices := r.FirstAvailable
			if e := r.Exactly; e != nil {
				choices = []resourceapi.DeviceSubRequest{{Name: r.Name, DeviceClassName: e.DeviceClassName, Selectors: e.Selectors, Count: e.Count, Capacity: e.Capacity}}
			}
			var alternatives []*request
			for _, choice := range choices {
				class, _ := classes.Get(choice.DeviceClassName) // A request with none matches nothing.
				alternatives = append(alternatives, &request{DeviceSubRequest: choice, class: class, models: map[string]bool{}, profiles: map[string]bool{}, matches: map[string]int64{}})
			}
			all = append(all, alternatives)
		}
	}
	return all
}

// passes returns how many of the selectors a device meets before the first that it does not.
func passes(ctx context.Context, programs *cel.Cache, selectors []resourceapi.DeviceSelector, d cel.Device) (int, error) {
	for i, selector := range selectors {
		if selector.CEL == nil {
			continue
		}
		program := programs.GetOrCompile(selector.CEL.Expression)
		if program.Error != nil {
			return i, program.Error
		}
		if ok, _, err := program.DeviceMatches(ctx, d); !ok {
			return i, err
		}
	}
	return len(selectors), nil
}

// try notes how far a device gets, and reports whether it would do.
func (r *request) try(ctx context.Context, c cluster.Cluster, programs *cel.Cache, driver, node string, d *resourceapi.Device) bool {
	if r.class == nil {
		return false
	}
	input := cel.Device{Driver: driver, AllowMultipleAllocations: d.AllowMultipleAllocations, Attributes: d.Attributes, Capacity: d.Capacity}
	if passed, _ := passes(ctx, programs, r.class.Spec.Selectors, input); passed < len(r.class.Spec.Selectors) {
		return false
	}
	r.inClass, r.models[c.Text(d, "productName")], r.profiles[c.Text(d, "profile")] = true, true, true
	passed, err := passes(ctx, programs, r.Selectors, input)
	if r.passed = max(r.passed, passed); r.failure == nil {
		r.failure = err
	}
	if passed < len(r.Selectors) {
		return false
	}
	if r.Capacity != nil {
		for name, wanted := range r.Capacity.Requests {
			if has := d.Capacity[name].Value; has.Cmp(wanted) < 0 {
				if r.short != name || has.Cmp(r.largest) > 0 {
					r.short, r.largest = name, has
				}
				return false
			}
		}
	}
	r.matches[node]++
	return true
}

// unmatched returns nil if some device would do.
func (r *request) unmatched() *Answer {
	switch {
	case r.class == nil:
		return because("no-class", "Correct the name. kubectl get deviceclasses lists them.", "The cluster has no DeviceClass named "+r.DeviceClassName)
	case r.failure != nil:
		return because("selector", "Correct it. If only some devices have an attribute, test first that it is there.", fmt.Sprintf("A selector of request %s fails: %v", r.Name, r.failure))
	case len(r.matches) > 0:
		return nil
	case !r.inClass:
		return because("not-offered", "See what kubectl gpugraft gpus lists. Nodes in device-plugin mode serve no claim.", "No node offers a device of the class "+r.DeviceClassName)
	case r.short != "":
		wanted := r.Capacity.Requests[r.short]
		return because("too-large", "Ask for less.", fmt.Sprintf("Request %s asks for %s of %s, and no device has more than %s", r.Name, &wanted, r.short, &r.largest))
	}
	expression := r.Selectors[r.passed].CEL.Expression
	reason := "No device of the class " + r.DeviceClassName + " matches the selector " + strings.Join(strings.Fields(expression), " ")
	if strings.Contains(expression, "productName") {
		return because("no-such-model", "The models are: "+some(known(r.models))+".", reason)
	}
	if profiles := known(r.profiles); strings.Contains(expression, "profile") && len(profiles) > 0 {
		return because("no-such-profile", "The profiles are: "+strings.Join(profiles, ", ")+".", reason)
	}
	return because("selector", "Compare it with the attributes in kubectl get resourceslices -o yaml.", reason)
}

func known(set map[string]bool) (names []string) {
	for name := range set {
		if name != "" {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}
