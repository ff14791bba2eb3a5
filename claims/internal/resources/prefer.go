package resources

import (
	"cmp"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
)

// Prefer returns size of the available devices, the required ones among them. It returns fewer if there are no more.
func (r Resource) Prefer(available, required []string, size int) []string {
	chosen, free := slices.Clone(required), sets.New(available...).Delete(required...)
	for len(chosen) < size {
		groups := r.groups(free, chosen)
		if len(groups) == 0 {
			break
		}
		next := slices.MinFunc(groups, r.order(size-len(chosen))).free[0]
		chosen = append(chosen, next)
		free.Delete(next)
	}
	return chosen
}

// group is the replicas of a device, or where there are none, devices that are neighbours.
type group struct {
	free []string
	// chosen counts those that this container has so far.
	chosen int
}

// groups returns those that have a free device, in the resource's order.
func (r Resource) groups(free sets.Set[string], chosen []string) (groups []group) {
	places := map[string]int{}
	for _, d := range r.Devices {
		key := d.Neighbours
		if r.Sharing.Replicas > 0 {
			key = uuidOf(d.ID)
		}
		if _, ok := places[key]; !ok {
			places[key], groups = len(groups), append(groups, group{})
		}
		if g := &groups[places[key]]; free.Has(d.ID) {
			g.free = append(g.free, d.ID)
		} else if slices.Contains(chosen, d.ID) {
			g.chosen++
		}
	}
	return slices.DeleteFunc(groups, func(g group) bool { return len(g.free) == 0 })
}

// order puts the group to take from first.
func (r Resource) order(needed int) func(a, b group) int {
	return func(a, b group) int {
		smaller := cmp.Compare(len(a.free), len(b.free))
		switch {
		case r.Sharing.Replicas > 0 && r.Pack:
			return smaller
		case r.Sharing.Replicas > 0:
			return cmp.Or(cmp.Compare(a.chosen, b.chosen), -smaller)
		}
		// The smallest group that is large enough leaves the larger ones whole.
		return cmp.Or(cmp.Compare(b.chosen, a.chosen), cmp.Compare(min(len(b.free), needed), min(len(a.free), needed)), smaller)
	}
}
