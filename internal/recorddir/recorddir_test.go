package recorddir

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type sample struct {
	Name   string `json:"name"`
	Note   string `json:"note,omitempty"`
	Nested struct {
		Count int `json:"count"`
	} `json:"nested"`
}

func sealed(body string) []byte {
	return fmt.Appendf(nil, `{"sha256":%q,"record":%s}`, checksum([]byte(body)), body)
}

func withFile(t *testing.T, data []byte) (Dir[sample], string) {
	t.Helper()
	dir := t.TempDir()
	path := filepath.Join(dir, "key.json")
	require.NoError(t, os.WriteFile(path, data, 0o600))
	return New[sample](dir), path
}

func TestRecordsAreWrittenListedAndDeleted(t *testing.T) {
	dir := New[sample](filepath.Join(t.TempDir(), "new"))
	_, err := dir.Get("a")
	require.ErrorIs(t, err, fs.ErrNotExist)
	require.NoError(t, dir.Delete("a"))

	want := sample{Name: "<é>\n"}
	require.NoError(t, dir.Put("a", want))
	require.NoError(t, dir.Put("b", sample{}))
	require.NoError(t, dir.Delete("b"))
	got, err := dir.Get("a")
	require.NoError(t, err)
	assert.Equal(t, want, got)
	keys, err := dir.Keys()
	require.NoError(t, err)
	assert.Equal(t, []string{"a"}, keys)
}

func TestDeleteIfGoesByWhatItReads(t *testing.T) {
	dir, path := withFile(t, sealed(`{"version":1,"name":"kept"}`))
	damaged := func(_ sample, err error) bool { return errors.Is(err, ErrDamaged) }
	deleted, err := dir.DeleteIf("key", damaged)
	require.NoError(t, err)
	assert.False(t, deleted)
	assert.False(t, dir.Lacks("key"))

	require.NoError(t, os.Truncate(path, 5))
	assert.False(t, dir.Lacks("key"), "a damaged record is still there")
	deleted, err = dir.DeleteIf("key", damaged)
	require.NoError(t, err)
	assert.True(t, deleted)
	assert.True(t, dir.Lacks("key"))
	assert.False(t, dir.Lacks("../key"), "a bad key is for Get to refuse")
}

func TestNoFlippedBitOrTruncationChangesARecordUnnoticed(t *testing.T) {
	want := sample{Name: "gpu-0"}
	file, err := encode(want, nil)
	require.NoError(t, err)
	check := func(spoiled []byte) {
		if got, _, err := decode[sample](spoiled); err == nil {
			assert.Equal(t, want, got, "%q", spoiled)
		} else {
			assert.ErrorIs(t, err, ErrDamaged, "%q", spoiled)
		}
	}
	for i := range file {
		check(file[:i])
		for bit := range 8 {
			flipped := bytes.Clone(file)
			flipped[i] ^= 1 << bit
			check(flipped)
		}
	}
	check(make([]byte, len(file)))
}

func TestS2FieldsOfANewerReleaseSurviveARewrite(t *testing.T) {
	dir, path := withFile(t, sealed(`{"version":1,"name":"old","note":"gone","future":[1],"nested":{"count":2,"later":true}}`))
	record, err := dir.Get("key")
	require.NoError(t, err)
	record.Name, record.Note = "new", ""
	require.NoError(t, dir.Put("key", record))

	file, err := os.ReadFile(path)
	require.NoError(t, err)
	_, stored, err := decode[sample](file)
	require.NoError(t, err)
	assert.JSONEq(t, `{"version":1,"name":"new","future":[1],"nested":{"count":2,"later":true}}`, string(stored))
}

func TestS2NewerFormatIsLeftWholeAndNamed(t *testing.T) {
	newer := sealed(`{"version":2,"name":{"shape":"changed"}}`)
	dir, path := withFile(t, newer)
	_, readErr := dir.Get("key")
	for _, err := range []error{readErr, dir.Put("key", sample{}), dir.Delete("key")} {
		require.ErrorIs(t, err, ErrNewer)
		require.ErrorContains(t, err, path)
		require.ErrorContains(t, err, "version 2")
	}
	after, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, newer, after)
}

func TestBadKeysAndOversizedRecordsAreRefused(t *testing.T) {
	dir := New[sample](t.TempDir())
	for _, key := range []string{"", "../escape", "a/b", ".hidden", strings.Repeat("k", 129)} {
		require.ErrorContains(t, dir.Put(key, sample{}), "cannot name a record")
	}
	require.NoError(t, dir.Put("key", sample{Name: "small"}))
	require.ErrorContains(t, dir.Put("key", sample{Name: strings.Repeat("x", MaxSize)}), "the limit is")
	got, err := dir.Get("key")
	require.NoError(t, err)
	assert.Equal(t, "small", got.Name)
}

func TestOnlyOldPartialFilesAreClearedAway(t *testing.T) {
	root := t.TempDir()
	old, fresh := filepath.Join(root, partialPrefix+"1"), filepath.Join(root, partialPrefix+"2")
	require.NoError(t, os.WriteFile(old, nil, 0o600))
	require.NoError(t, os.WriteFile(fresh, nil, 0o600))
	require.NoError(t, os.Chtimes(old, time.Time{}, time.Now().Add(-time.Hour)))
	keys, err := New[sample](root).Keys()
	require.NoError(t, err)
	assert.Empty(t, keys)
	assert.NoFileExists(t, old)
	assert.FileExists(t, fresh)
}

func FuzzDecode(f *testing.F) {
	f.Add(`{"version":1,"name":"a","x":{"y":null}}`)
	f.Add(`{"version":2}`)
	f.Fuzz(func(t *testing.T, text string) {
		// With a good checksum too, or nothing would get past it.
		for _, file := range [][]byte{[]byte(text), sealed(text)} {
			record, stored, err := decode[sample](file)
			if err != nil {
				continue
			}
			record.Name = "rewritten"
			rewritten, err := encode(record, stored)
			require.NoError(t, err)
			again, _, err := decode[sample](rewritten)
			require.NoError(t, err)
			require.Equal(t, record, again)
		}
	})
}
