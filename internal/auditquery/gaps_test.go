package auditquery

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestGapsInTheSequence(t *testing.T) {
	for name, c := range map[string]struct {
		inOrderOfTime []uint64
		want          []string
	}{
		"rotated":          {[]uint64{7, 8, 9}, nil},
		"clock set back":   {[]uint64{1, 2, 5, 3, 6, 4}, nil},
		"holes":            {[]uint64{1, 4, 5, 7}, []string{"missing 2 after 1", "missing 1 after 5"}},
		"files deleted":    {[]uint64{1, 2, 3, 1, 3}, []string{"restart 0 after 3", "missing 1 after 1"}},
		"rotated, deleted": {[]uint64{8, 9, 2, 3}, []string{"restart 0 after 9"}},
		"power loss":       {[]uint64{1, 2, 3, 3, 4}, []string{"restart 0 after 3"}},
	} {
		var s sequences
		for i, seq := range c.inOrderOfTime {
			s.add("n", seq, hour(i))
			s.add("other", uint64(i+1), hour(i))
		}
		var got []string
		for _, gap := range s.report(Filter{}).Gaps {
			got = append(got, fmt.Sprint(gap.Kind, " ", gap.Count, " after ", gap.After.Seq))
		}
		assert.Equal(t, c.want, got, name)
		assert.Empty(t, s.report(Filter{Since: hour(10)}).Gaps, name)
	}
}
