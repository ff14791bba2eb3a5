// Package syncsize tells beforehand whether a plugin can connect to the runtime.
//
// The runtime sends a new plugin all pods and living containers, and splits them
// over several messages if they exceed one. NRI splits by count and not by size.
// Where a few objects are large it gives up, sends empty messages until its
// time-out, or indexes past the end of a list, which crashes the runtime.
package syncsize

import (
	"math/rand/v2"
	"slices"
)

const (
	// MaxMessage is ttrpc's limit.
	MaxMessage = 4 << 20
	// fewest is the number of objects below which NRI does not split.
	fewest = 8
	// slack bounds what an estimate of an object's size leaves out.
	slack = 2 << 10
	// trials is the number of orders that are tried. containerd's is random, and CRI-O's is by age.
	trials = 256
)

func sum(sizes []int) (total int) {
	for _, size := range sizes {
		total += size
	}
	return total
}

// arrives follows NRI's splitting for objects of the given sizes, in that order.
func arrives(pods, containers []int) bool {
	for p, c := len(pods), len(containers); ; {
		if p > len(pods) || c > len(containers) {
			return false
		}
		size := sum(pods[:p]) + sum(containers[:c])
		if size <= MaxMessage {
			pods, containers = pods[p:], containers[c:]
			if left := len(pods) + len(containers); left == 0 || p+c == 0 {
				return left == 0
			}
			p, c = min(p, len(pods)), min(c, len(containers))
			continue
		}
		if p+c <= fewest {
			return false
		}
		factor := min(0.9, float64(MaxMessage)/float64(size))
		if p, c = int(float64(p)*factor), int(float64(c)*factor); p+c < fewest {
			p, c = fewest/2, fewest/2
		}
	}
}

// Safe reports whether objects of about these sizes, oldest first, arrive in every order that is tried.
func Safe(pods, containers []int) bool {
	if sum(pods)+sum(containers)+slack*(len(pods)+len(containers)) <= MaxMessage {
		return true
	}
	random := rand.New(rand.NewPCG(0, 0)) // The same state always gets the same verdict.
	for trial := range trials {
		extra := random.IntN(slack)
		vary := func(sizes []int) []int {
			sizes = slices.Clone(sizes)
			for i := range sizes {
				sizes[i] += extra
			}
			switch trial % 4 {
			case 0:
			case 1:
				slices.Reverse(sizes)
			default:
				random.Shuffle(len(sizes), func(i, j int) { sizes[i], sizes[j] = sizes[j], sizes[i] })
			}
			return sizes
		}
		if !arrives(vary(pods), vary(containers)) {
			return false
		}
	}
	return true
}
