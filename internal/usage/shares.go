package usage

import (
	"cmp"
	"slices"

	"github.com/gpugraft/gpugraft/internal/device"
)

// limitOf returns the memory that some assignments of one device have been promised. It reports
// false if any has no such bound, as a counted share that names no memory has none.
func limitOf(assignments []device.Assignment) (bytes int64, bounded bool) {
	for i, a := range assignments {
		if a.AdminAccess || a.Share.MemoryBytes == 0 {
			return 0, false
		}
		if !slices.ContainsFunc(assignments[:i], sameShare(a)) {
			bytes += a.Share.MemoryBytes
		}
	}
	return bytes, len(assignments) > 0
}

func sameShare(a device.Assignment) func(device.Assignment) bool {
	return func(b device.Assignment) bool {
		return a.ClaimUID == b.ClaimUID && a.Device == b.Device && a.ShareID == b.ShareID
	}
}

// account is the containers that draw on the same shares of a device. NVML does not say under
// which claim a process allocates, so a container with two claims there joins their accounts.
type account struct {
	// charges has the one that uses the most first.
	charges     []Charge
	assignments []device.Assignment
	used, limit int64
}

// accountsOf leaves out those with no limit, and those whose use is not known.
func accountsOf(charges []Charge) (accounts []account) {
	for _, c := range charges {
		joined := account{charges: []Charge{c}, assignments: slices.Clone(c.Assignments)}
		accounts = append(slices.DeleteFunc(accounts, func(other account) bool {
			linked := slices.ContainsFunc(c.Assignments, func(a device.Assignment) bool { return slices.ContainsFunc(other.assignments, sameShare(a)) })
			if linked {
				joined.charges, joined.assignments = append(joined.charges, other.charges...), append(joined.assignments, other.assignments...)
			}
			return linked
		}), account{})
		accounts[len(accounts)-1] = joined
	}
	var bounded []account
	for _, a := range accounts {
		slices.SortStableFunc(a.charges, func(x, y Charge) int {
			return cmp.Compare(y.Readings[device.MemoryUsed], x.Readings[device.MemoryUsed])
		})
		used := sumOf(a.charges, device.MemoryUsed)
		if limit, ok := limitOf(a.assignments); ok && used != nil {
			a.used, a.limit = int64(*used), limit
			bounded = append(bounded, a)
		}
	}
	return bounded
}

// claim returns the assignment by which the account goes. It stays the same while its containers come and go.
func (a account) claim() device.Assignment {
	return slices.MinFunc(a.assignments, func(x, y device.Assignment) int {
		return cmp.Or(cmp.Compare(x.ClaimUID, y.ClaimUID), cmp.Compare(x.ShareID, y.ShareID))
	})
}
