package recorddir

import (
	"bytes"
	"sync"
)

// memoSize is past the number of claims that a node has. Beyond it the memo starts afresh.
const memoSize = 2048

// memo holds what each key's file last decoded to. A nil one holds nothing.
type memo[T any] struct {
	mu    sync.Mutex
	byKey map[string]decoded[T]
}

type decoded[T any] struct {
	file   []byte
	record T
}

// NewMemoized is New for records that no caller modifies. Get still reads the
// file, but does not decode the very bytes that it has seen or written before.
func NewMemoized[T any](path string) Dir[T] {
	return Dir[T]{path: path, memo: &memo[T]{byKey: map[string]decoded[T]{}}}
}

func (m *memo[T]) get(key string, file []byte) (record T, ok bool) {
	if m == nil {
		return record, false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	known, ok := m.byKey[key]
	return known.record, ok && bytes.Equal(known.file, file)
}

func (m *memo[T]) put(key string, file []byte, record T) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.byKey) >= memoSize {
		clear(m.byKey)
	}
	m.byKey[key] = decoded[T]{bytes.Clone(file), record}
}

func (m *memo[T]) drop(key string) {
	if m != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.byKey, key)
	}
}
