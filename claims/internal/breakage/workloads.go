package breakage

import (
	"cmp"
	"maps"
	"slices"

	"github.com/gpugraft/gpugraft/internal/doctor"
)

// claimRule is the one problem that only device-plugin mode has.
const claimRule = "claim"

// onlyUnderDRA reports whether device-plugin mode is free of a problem, or has claimRule in its place.
func onlyUnderDRA(problem doctor.Result) bool {
	if problem.Name == "other-resource" {
		return problem.Remedy == useShares
	}
	return !slices.Contains([]string{claimRule, "visible-devices", "runtime-class", "sandbox", "cdi", "selector", "compute-domain", "vfio"}, problem.Name)
}

// workloads has the problems of one mode.
type workloads map[object]*doctor.Workload

// add adds to what is known of an owner, whose pods mostly repeat its template.
func (found workloads) add(owner object, pods int, problems []doctor.Result) {
	if len(problems) == 0 {
		return
	}
	if found[owner] == nil {
		found[owner] = &doctor.Workload{Kind: owner.kind, Namespace: owner.namespace, Name: owner.name}
	}
	workload := found[owner]
	workload.Pods += pods
	for _, problem := range problems {
		if !slices.Contains(workload.Problems, problem) {
			workload.Problems = append(workload.Problems, problem)
		}
	}
}

func (found workloads) sorted() (all []doctor.Workload) {
	for _, key := range slices.SortedFunc(maps.Keys(found), func(a, b object) int {
		return cmp.Or(cmp.Compare(a.namespace, b.namespace), cmp.Compare(a.name, b.name), cmp.Compare(a.kind, b.kind))
	}) {
		workload := *found[key]
		slices.SortFunc(workload.Problems, func(a, b doctor.Result) int {
			return cmp.Or(cmp.Compare(a.Status, b.Status), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Detail, b.Detail))
		})
		all = append(all, workload)
	}
	return all
}
