package recorddir

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type note struct{ Text string }

func texts(t *testing.T, m *Mirror[note]) (all []string) {
	t.Helper()
	unreadable, err := m.Each(func(n *note) { all = append(all, n.Text) })
	require.NoError(t, err)
	for key, err := range unreadable {
		require.ErrorIs(t, err, ErrDamaged)
		all = append(all, "damaged "+key)
	}
	return all
}

func TestMirrorSeesEachChangeOfAnotherWriterAtOnce(t *testing.T) {
	path := filepath.Join(t.TempDir(), "notes")
	writer, m := New[note](path), NewMirror(NewMemoized[note](path))
	assert.Empty(t, texts(t, m))
	for _, step := range []struct {
		change func() error
		want   []string
	}{
		{func() error { return writer.Put("a", note{"1"}) }, []string{"1"}},
		{func() error { return writer.Put("b", note{"2"}) }, []string{"1", "2"}},
		{func() error { return writer.Put("a", note{"3"}) }, []string{"3", "2"}},
		{func() error { return os.Truncate(filepath.Join(path, "b.json"), 5) }, []string{"3", "damaged b"}},
		{func() error { return nil }, []string{"3", "damaged b"}},
		{func() error { return writer.Delete("b") }, []string{"3"}},
		{func() error { return os.Rename(path, path+".old") }, nil},
		{func() error { return writer.Put("c", note{"4"}) }, []string{"4"}},
		{func() error { _ = os.RemoveAll(path); return writer.Put("d", note{"5"}) }, []string{"5"}},
	} {
		require.NoError(t, step.change())
		assert.ElementsMatch(t, step.want, texts(t, m))
	}
}

func TestMirrorReadsOnlyWhatHasChangedUntilEventsAreLost(t *testing.T) {
	path := t.TempDir()
	dir := New[note](path)
	m := NewMirror(dir)
	require.NoError(t, dir.Put("a", note{"1"}))
	var seen []*note
	look := func() {
		_, err := m.Each(func(n *note) { seen = append(seen, n) })
		require.NoError(t, err)
	}
	look()
	look()
	assert.Same(t, seen[0], seen[1])

	limit, err := os.ReadFile("/proc/sys/fs/inotify/max_queued_events")
	require.NoError(t, err)
	events, _ := strconv.Atoi(strings.TrimSpace(string(limit)))
	for i := range events + 1 {
		name := filepath.Join(path, fmt.Sprint(i%2)) // Equal events in a row would be merged.
		if i < 2 {
			require.NoError(t, os.WriteFile(name, nil, 0o600))
		}
		require.NoError(t, os.Chmod(name, 0o600))
	}
	require.NoError(t, dir.Put("a", note{"2"}))
	assert.Equal(t, []string{"2"}, texts(t, m))
}
