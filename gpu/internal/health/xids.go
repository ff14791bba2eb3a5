package health

import "slices"

// The classes follow the immediate action that NVIDIA's Xid catalog gives for an H100.
// An XID that is in none is a fault which may clear by time.
var (
	// applicationXIDs need only a restart of the program that caused them.
	applicationXIDs = []uint64{
		8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89,
		ContainedXID, 96, 97, 98, 99, 100, 101, 102, 103, 104, 105,
	}
	// informationalXIDs need nothing. 45 is the cleanup after another error, or after a kill.
	informationalXIDs = []uint64{14, 37, 38, 43, 44, 45, 63, 66, 67, 92, 106, 107, 108, 137, 141, 157}
	// resetXIDs leave the GPU unfit until it is reset.
	resetXIDs = []uint64{46, 62, 64, offTheBusXID, 95, 109, 110, 119, 120, 136, 140, 143, 156, 158}
)

const offTheBusXID = 79

// ContainedXID is an uncorrectable memory error that has ended only the program which met it.
const ContainedXID = 94

func (r Rules) ignores(xid uint64) bool {
	return slices.Contains(applicationXIDs, xid) || slices.Contains(informationalXIDs, xid) || slices.Contains(r.IgnoredXIDs, xid)
}
