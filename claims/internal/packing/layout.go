package packing

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gpugraft/gpugraft/internal/device"
)

// Place finds room for the named profiles, once for each time that they are named,
// around the instances that stay. If not all fit there it returns the most that do.
// It fails for a layout that would not fit the empty card either.
func Place(names []string, mig *device.MIG, staying []device.Instance) ([]device.Placement, error) {
	var wanted []device.Profile
	for _, name := range names {
		profile, ok := mig.Profile(name)
		if !ok {
			var known []string
			for _, profile := range mig.Profiles {
				known = append(known, profile.Name)
			}
			return nil, fmt.Errorf("it has no profile %s, only %v", name, known)
		}
		wanted = append(wanted, profile)
	}
	slices.SortStableFunc(wanted, func(a, b device.Profile) int {
		return cmp.Or(cmp.Compare(b.Width, a.Width), cmp.Compare(b.ComputeSlices, a.ComputeSlices), cmp.Compare(a.Name, b.Name))
	})
	s := search{budget: NewBudget(mig.Profiles), ranked: map[string][]device.Placement{}}
	for _, profile := range wanted {
		s.ranked[profile.Name] = ranked(profile, mig.Profiles)
	}
	left := s.budget.Total
	if len(s.best(wanted, left, 0)) < len(wanted) {
		return nil, fmt.Errorf("%v do not fit on it together", names)
	}
	for _, instance := range staying {
		left, _ = left.Less(s.budget.Cost(instance.Placement))
	}
	return s.best(wanted, left, 0), nil
}

type search struct {
	budget Budget
	ranked map[string][]device.Placement
}

// best places as many as it can. The first tries its placements from the given
// rank on, so that equal profiles are not tried in every order.
func (s search) best(wanted []device.Profile, left Counters, rank int) (best []device.Placement) {
	if len(wanted) == 0 {
		return nil
	}
	name, rest := wanted[0].Name, wanted[1:]
	for i, placement := range s.ranked[name][rank:] {
		after, fits := left.Less(s.budget.Cost(placement))
		if !fits {
			continue
		}
		next := 0
		if len(rest) > 0 && rest[0].Name == name {
			next = rank + i + 1
		}
		if with := append([]device.Placement{placement}, s.best(rest, after, next)...); len(with) > len(best) {
			best = with
		}
		if len(best) == len(wanted) {
			return best
		}
	}
	others := slices.DeleteFunc(slices.Clone(rest), func(p device.Profile) bool { return p.Name == name })
	if without := s.best(others, left, 0); len(without) > len(best) {
		return without
	}
	return best
}
