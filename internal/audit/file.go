package audit

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/gpugraft/gpugraft/internal/filelock"
	"github.com/gpugraft/gpugraft/internal/fsync"
	"github.com/gpugraft/gpugraft/internal/writable"
)

// MaxRecordSize is the longest line that is written.
const MaxRecordSize = 256 << 10

// files is the log on disk: the current file and its rotated predecessors.
// One goroutine uses it. Another instance may append and rotate as well, so
// each append looks at the disk again, under a lock.
type files struct {
	path     string
	maxSize  int64
	maxFiles int

	// seq is the last sequence number, for as long as the file is as it was seen.
	seq  uint64
	seen fs.FileInfo
	// injected holds the IDs in the last injection records, as of the last time that another process had written.
	injected []string
}

const dirMode = 0o750

func (f *files) lock(ctx context.Context) (release func(), err error) {
	return filelock.AcquireIn(ctx, filepath.Dir(f.path), dirMode, "."+filepath.Base(f.path)+".lock")
}

// try goes through an append's steps, and adds nothing. It may run beside append.
func (f *files) try() error {
	ctx, cancel := context.WithTimeout(context.Background(), writable.HungAfter/2)
	defer cancel()
	release, err := f.lock(ctx)
	if err != nil {
		return err
	}
	release()
	file, err := os.OpenFile(f.path, os.O_WRONLY|os.O_APPEND, 0)
	if err == nil {
		err = file.Close()
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return writable.Try(filepath.Dir(f.path), dirMode)
}

// append numbers and dates a record, writes it, and returns the line. It returns none for an injection that the
// log has already, as when the driver dies between its record and its answer, and the standby answers instead.
func (f *files) append(ctx context.Context, record Record) ([]byte, error) {
	release, err := f.lock(ctx)
	if err != nil {
		return nil, err
	}
	defer release()

	size, torn, err := f.catchUp()
	if err != nil {
		return nil, err
	}
	if record.Event == Inject && slices.Contains(f.injected, record.Container.ID) {
		return nil, nil
	}
	record.Seq, record.Time = f.seq+1, time.Now().UTC()
	line, err := json.Marshal(record)
	if err != nil {
		return nil, err
	}
	line = append(line, '\n')
	if len(line) > MaxRecordSize {
		return nil, fmt.Errorf("the record has %d bytes, and the limit is %d", len(line), MaxRecordSize)
	}
	data := line
	if torn {
		data = append([]byte{'\n'}, line...)
	}
	if size+int64(len(data)) > f.maxSize {
		if err := f.rotate(); err != nil {
			return nil, fmt.Errorf("rotate: %w", err)
		}
		size, data = 0, line
	}
	if err := f.write(data, size); err != nil {
		return nil, err
	}
	f.seq = record.Seq
	return line, nil
}

func (f *files) write(data []byte, size int64) error {
	f.seen = nil
	file, err := os.OpenFile(f.path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o640)
	if err != nil {
		return err
	}
	if _, err = file.Write(data); err != nil {
		_ = file.Truncate(size) // Take back the part of a line that a full disk accepted.
	} else if info, err := file.Stat(); err == nil {
		f.seen = info
	}
	return errors.Join(err, file.Close())
}

// catchUp brings seq up to date. It returns the current file's size, and
// whether a crash left its last line unfinished.
func (f *files) catchUp() (size int64, torn bool, err error) {
	info, err := os.Stat(f.path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return 0, false, err
	case f.seen != nil && os.SameFile(info, f.seen) && info.Size() == f.seen.Size() && info.ModTime().Equal(f.seen.ModTime()):
		return info.Size(), false, nil
	default:
		size = info.Size()
	}
	for age := range f.maxFiles {
		tail, err := readTail(f.name(age))
		if err != nil {
			return 0, false, err
		}
		if age == 0 {
			torn = len(tail) > 0 && tail[len(tail)-1] != '\n'
		}
		if seq, ok := lastSeq(tail); ok {
			f.seq, f.injected = max(f.seq, seq), injectedIn(tail)
			break
		}
	}
	return size, torn, nil
}

// readTail returns enough of a file's end for a whole line and a torn one.
func readTail(path string) ([]byte, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	tail := make([]byte, min(info.Size(), 2*MaxRecordSize))
	n, err := file.ReadAt(tail, info.Size()-int64(len(tail)))
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return tail[:n], err
}

// lastSeq returns the number of the last whole record in tail.
func lastSeq(tail []byte) (uint64, bool) {
	for _, line := range slices.Backward(bytes.Split(tail, []byte{'\n'})) {
		var record struct {
			Seq uint64 `json:"seq"`
		}
		if json.Unmarshal(line, &record) == nil && record.Seq > 0 {
			return record.Seq, true
		}
	}
	return 0, false
}

// injectedIn returns the containers' IDs in the whole injection records of tail. Decoding them
// would take milliseconds of a container's creation. Quotes in users' text are escaped, so none can match.
func injectedIn(tail []byte) (ids []string) {
	for line := range bytes.Lines(tail) {
		_, rest, _ := bytes.Cut(line, []byte(`"event":"inject"`))
		_, rest, _ = bytes.Cut(rest, []byte(`"id":"`))
		if id, _, _ := bytes.Cut(rest, []byte(`"`)); len(id) > 0 && bytes.HasSuffix(line, []byte("}\n")) {
			ids = append(ids, string(id))
		}
	}
	return ids
}

// rotate ages every file by one. The oldest is overwritten.
func (f *files) rotate() error {
	for age := f.maxFiles - 1; age > 0; age-- {
		if err := os.Rename(f.name(age-1), f.name(age)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func (f *files) name(age int) string {
	if age == 0 {
		return f.path
	}
	return f.path + "." + strconv.Itoa(age)
}

// sync flushes the current file, and the one that may just have been rotated.
// It needs no lock, and may run beside append.
func (f *files) sync() error { return fsync.Paths(f.name(0), f.name(1), filepath.Dir(f.path)) }
