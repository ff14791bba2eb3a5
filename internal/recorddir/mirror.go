package recorddir

import (
	"errors"
	"io/fs"
	"sync"
)

// Mirror goes through all of a Dir's records, and reads only the files that have
// changed since the last time. Where the kernel cannot tell it which, it reads all.
// It is safe for concurrent use.
type Mirror[T any] struct {
	dir Dir[T]

	mu      sync.Mutex
	watch   *watch
	records map[string]*T
	// unread holds the keys that have changed, or could not be read.
	unread map[string]bool
}

// NewMirror touches nothing.
func NewMirror[T any](dir Dir[T]) *Mirror[T] { return &Mirror[T]{dir: dir} }

// Each shows visit every record as it is on the disk now, in no order, and returns
// the errors of the others by key. visit must neither modify a record nor block.
func (m *Mirror[T]) Each(visit func(*T)) (unreadable map[string]error, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.catchUp(); err != nil {
		return nil, err
	}
	unreadable = map[string]error{}
	for key := range m.unread {
		delete(m.records, key)
		record, err := m.dir.Get(key)
		if err == nil {
			m.records[key] = &record
		} else if !errors.Is(err, fs.ErrNotExist) {
			unreadable[key] = err
			continue
		}
		delete(m.unread, key)
	}
	for _, record := range m.records {
		visit(record)
	}
	return unreadable, nil
}

func (m *Mirror[T]) catchUp() error {
	if m.watch.drain(m.dir.path, func(name string) {
		if key, ok := keyOf(name); ok {
			m.unread[key] = true
		}
	}) {
		return nil
	}
	m.watch.close()
	m.watch, m.records, m.unread = newWatch(m.dir.path), map[string]*T{}, map[string]bool{}
	keys, err := m.dir.Keys()
	for _, key := range keys {
		m.unread[key] = true
	}
	if err != nil {
		m.watch.close()
		m.watch = nil
	}
	return err
}
