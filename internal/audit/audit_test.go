package audit

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func options(t *testing.T) Options {
	t.Helper()
	return Options{Path: filepath.Join(t.TempDir(), "log", "audit.jsonl"), MaxFileSize: MinFileSize, MaxFiles: 3, Node: "node", Log: logrus.New()}
}

func start(t *testing.T, opts Options) (log *Log, stop func()) {
	t.Helper()
	log, err := New(opts)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { log.Run(ctx) })
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return log, stop
}

func read(t *testing.T, paths ...string) []Record {
	t.Helper()
	var records []Record
	for _, path := range paths {
		data, err := os.ReadFile(path)
		require.NoError(t, err)
		for line := range bytes.Lines(data) {
			var record Record
			require.NoError(t, json.Unmarshal(line, &record))
			records = append(records, record)
		}
	}
	return records
}

func about(pod string, event Event) Record {
	record := Record{Event: event, Container: Container{Name: "main"}}
	record.Pod.UID = pod
	return record
}

func TestTwoInstancesShareOneSequenceWithinTheSizeBound(t *testing.T) {
	opts := options(t)
	const each = 150
	var writers sync.WaitGroup
	for range 2 {
		log, _ := start(t, opts)
		writers.Go(func() {
			for range each {
				assert.NoError(t, log.Append(t.Context(), Record{Event: Inject, Reason: strings.Repeat("x", 5000)}))
			}
		})
	}
	writers.Wait()

	files, err := filepath.Glob(opts.Path + "*")
	require.NoError(t, err)
	require.Len(t, files, opts.MaxFiles)
	for _, file := range files {
		info, err := os.Stat(file)
		require.NoError(t, err)
		assert.LessOrEqual(t, info.Size(), opts.MaxFileSize)
	}
	records := read(t, opts.Path+".2", opts.Path+".1", opts.Path)
	assert.Greater(t, len(records), 90)
	for i, record := range records {
		require.EqualValues(t, 2*each-len(records)+i+1, record.Seq)
	}
}

func TestSequenceGoesOnAfterACrash(t *testing.T) {
	const whole = `{"version":1,"seq":41}` + "\n"
	for name, files := range map[string]map[string]string{
		"torn line":             {"": whole + `{"version":1,"seq":42,"ti`},
		"zeroed tail":           {"": whole + "\x00\x00\x00"},
		"in mid-rotation":       {".1": whole},
		"only a torn line left": {".1": whole, "": `{"vers`},
	} {
		t.Run(name, func(t *testing.T) {
			opts := options(t)
			require.NoError(t, os.Mkdir(filepath.Dir(opts.Path), 0o700))
			for suffix, text := range files {
				require.NoError(t, os.WriteFile(opts.Path+suffix, []byte(text), 0o600))
			}
			log, _ := start(t, opts)
			require.NoError(t, log.Append(t.Context(), Record{Event: Start}))
			data, err := os.ReadFile(opts.Path)
			require.NoError(t, err)
			assert.True(t, bytes.HasPrefix(data, []byte(files[""])), "nothing is lost")
			assert.Regexp(t, `(^|\n)\{"version":1,"seq":42,[^\n]*"event":"start"[^\n]*\}\n$`, string(data))
		})
	}
}

func TestRepeatedRefusalsBecomeOneRecordBeforeTheInjection(t *testing.T) {
	opts := options(t)
	log, stop := start(t, opts)
	for range 500 {
		log.Refused(about("a", Refuse))
	}
	log.Refused(about("b", Refuse))
	log.Refused(about("b", Refuse))
	require.NoError(t, log.Append(t.Context(), about("a", Inject)))
	stop()

	type line struct {
		pod   string
		event Event
		count int
	}
	var lines []line
	for _, record := range read(t, opts.Path) {
		lines = append(lines, line{record.Pod.UID, record.Event, record.Count})
	}
	assert.Equal(t, []line{{"a", Refuse, 1}, {"b", Refuse, 1}, {"a", Refuse, 499}, {"a", Inject, 0}, {"b", Refuse, 1}}, lines)
}

func TestADayOfRefusalsTakesAFewDozenRecordsAndLosesNone(t *testing.T) {
	c, now := coalescer{}, time.Now()
	var records []Record
	const attempts = 24 * 360
	for range attempts {
		now = now.Add(10 * time.Second)
		records = append(append(records, c.add(about("a", Refuse), now)...), c.due(now)...)
	}
	records = append(records, c.due(now.Add(runLifetime))...)
	total := 0
	for _, record := range records {
		total += record.Count
	}
	assert.Equal(t, attempts, total)
	assert.Less(t, len(records), 36)
	assert.Empty(t, c)
}

func TestMirrorGetsTheSameLinesAndCannotHoldUpTheLog(t *testing.T) {
	opts := options(t)
	reader, writer := io.Pipe()
	opts.Mirror = writer
	log, stop := start(t, opts)
	for range 3 {
		require.NoError(t, log.Append(t.Context(), about("a", Start)), "nobody reads the mirror yet")
	}
	go func() { stop(); _ = writer.Close() }()
	mirrored, err := io.ReadAll(reader)
	require.NoError(t, err)
	written, err := os.ReadFile(opts.Path)
	require.NoError(t, err)
	assert.Equal(t, string(written), string(mirrored))
}

func TestStalledDiskHoldsNoCallerPastItsDeadline(t *testing.T) {
	opts := options(t)
	require.NoError(t, os.Mkdir(filepath.Dir(opts.Path), 0o700))
	require.NoError(t, syscall.Mkfifo(opts.Path, 0o600)) // Opening it blocks.
	log, _ := start(t, opts)
	for range 2 {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		require.ErrorContains(t, log.Append(ctx, about("a", Inject)), "did not take the record in time")
		cancel()
	}
	other, err := os.OpenFile(opts.Path, os.O_RDWR, 0)
	require.NoError(t, err)
	require.NoError(t, os.Remove(opts.Path))
	assert.NoError(t, log.Append(t.Context(), about("a", Inject)), "it recovers")
	assert.NoError(t, other.Close())
}

func TestLimitsAreEnforced(t *testing.T) {
	opts := options(t)
	log, _ := start(t, opts)
	require.ErrorContains(t, log.Append(t.Context(), Record{Reason: strings.Repeat("x", MaxRecordSize)}), "the limit is")
	opts.MaxFiles = 1
	_, err := New(opts)
	require.ErrorContains(t, err, "from 2 to 100 files")
	opts.MaxFileSize = 20
	_, err = New(opts)
	require.ErrorContains(t, err, "at least 262144 bytes")
}

// The fixture is the output of the first release. It must never be edited.
func TestFormatVersion1IsReadAndWrittenUnchanged(t *testing.T) {
	fixture, err := os.ReadFile("testdata/v1.jsonl")
	require.NoError(t, err)
	var again bytes.Buffer
	events := map[Event]bool{}
	for _, record := range read(t, "testdata/v1.jsonl") {
		require.NoError(t, json.NewEncoder(&again).Encode(record))
		events[record.Event] = true
	}
	assert.Equal(t, string(fixture), again.String())
	assert.Len(t, events, 5)
}

func FuzzLastSeq(f *testing.F) {
	f.Add([]byte("{\"seq\":7}\n{\"se"))
	f.Fuzz(func(t *testing.T, tail []byte) {
		if seq, ok := lastSeq(tail); ok {
			require.Positive(t, seq)
		}
		seq, ok := lastSeq(append(bytes.Clone(tail), "\n{\"seq\":9}\n{\"seq\":1"...))
		require.True(t, ok)
		require.EqualValues(t, 9, seq)
	})
}

func TestCompanionIsFlushedWithTheLog(t *testing.T) {
	opts := options(t)
	var messages bytes.Buffer
	opts.Log = &logrus.Logger{Out: &messages, Formatter: &logrus.TextFormatter{}, Level: logrus.ErrorLevel}
	log, stop := start(t, opts)
	log.FlushAlong(filepath.Join(t.TempDir(), "gone"))
	// Only a flush that fails can be seen.
	unflushable := filepath.Join(t.TempDir(), "companion")
	require.NoError(t, os.Symlink(os.DevNull, unflushable))
	log.FlushAlong(unflushable)
	stop()
	assert.Contains(t, messages.String(), "sync "+unflushable)
	assert.NotContains(t, messages.String(), "gone")
}

func TestInjectionThatTheOtherProcessHasWrittenIsNotRepeated(t *testing.T) {
	opts := options(t)
	driver, _ := start(t, opts)
	standby, _ := start(t, opts)
	inject := func(id string) Record { return Record{Event: Inject, Container: Container{ID: id}} }
	forged := Record{Event: Refuse, Container: Container{ID: "refused", Image: `"event":"inject" "id":"forged"`}}
	for _, step := range []struct {
		log    *Log
		record Record
	}{
		{driver, inject("first")}, {driver, forged}, {standby, inject("second")}, {standby, inject("first")},
		{standby, inject("refused")}, {standby, inject("forged")}, {driver, inject("second")},
	} {
		require.NoError(t, step.log.Append(t.Context(), step.record))
	}
	var written []string
	for i, record := range read(t, opts.Path) {
		assert.EqualValues(t, i+1, record.Seq)
		written = append(written, string(record.Event)+" "+record.Container.ID)
	}
	assert.Equal(t, []string{"inject first", "refuse refused", "inject second", "inject refused", "inject forged"}, written)
}
