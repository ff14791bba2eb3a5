package syncsize

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOnlyWhatNRICanSplitIsSafe(t *testing.T) {
	const small = 3 << 10
	of := func(count, size int) []int { return slices.Repeat([]int{size}, count) }
	for name, c := range map[string]struct {
		pods, containers []int
		want             bool
	}{
		"nothing":                          {nil, nil, true},
		"one message":                      {of(3, small), append(of(2, small), of(3, 1200<<10)...), true},
		"a full node":                      {of(250, small), of(250, 33<<10), true},
		"ten pods of a megabyte":           {of(11, small), append(of(3, small), of(8, 992<<10)...), true},
		"fewer pods than a message holds":  {of(3, small), append(of(2, small), of(8, 1200<<10)...), false},
		"four containers exceed a message": {of(8, small), append(of(7, small), of(20, 1200<<10)...), false},
		"no pod's turn ever comes":         {of(3, small), of(300, 100<<10), false},
		"no container's turn ever comes":   {of(100, 250<<10), of(2, small), false},
		"one that fits in no message":      {of(50, small), append(of(50, small), MaxMessage), false},
	} {
		assert.Equal(t, c.want, Safe(c.pods, c.containers), name)
	}
}
