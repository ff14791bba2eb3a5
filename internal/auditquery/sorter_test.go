package auditquery

import (
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestItemsAreSortedAcrossMemoryAndDisk(t *testing.T) {
	s := &sorter{batchRoom: 5 * itemSize, packedRoom: 2000}
	defer s.close()
	for _, n := range rand.Perm(1000) {
		require.NoError(t, s.add(item{Time: hour(n / 10), Seq: uint64(n), Data: fmt.Append(nil, n)}))
	}
	require.NotNil(t, s.file)
	require.Greater(t, len(s.packed), mergeWidth)
	next := 0
	require.NoError(t, s.drain(func(it item) error {
		require.Equal(t, fmt.Sprint(next), string(it.Data))
		next++
		return nil
	}))
	assert.Equal(t, 1000, next)
}

func TestOnlyLargeInputNeedsATemporaryFolder(t *testing.T) {
	t.Setenv("TMPDIR", filepath.Join(t.TempDir(), "absent"))
	assert.NoError(t, (&sorter{packedRoom: 1000}).add(item{}))
	assert.ErrorContains(t, (&sorter{}).add(item{}), "set TMPDIR")
}
