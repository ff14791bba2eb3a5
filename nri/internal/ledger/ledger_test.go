package ledger

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
)

func newLedger(t *testing.T) (l *Ledger, path string) {
	path = filepath.Join(t.TempDir(), "audit.jsonl")
	log, err := audit.New(audit.Options{Path: path, MaxFileSize: audit.MinFileSize, MaxFiles: 2, Log: logrus.New()})
	require.NoError(t, err)
	stopped := make(chan struct{})
	go func() { log.Run(t.Context()); close(stopped) }()
	t.Cleanup(func() { <-stopped })
	return New(log, func() {}), path
}

func TestStartIsRepeatedOnceOnALaterDay(t *testing.T) {
	l, path := newLedger(t)
	began := time.Now().Add(-48 * time.Hour).UTC()
	for id, devices := range map[string][]device.Assignment{"long": {{Device: "gpu"}}, "privileged": nil} {
		require.NoError(t, l.entries.Put(id, audit.Progress{Latest: audit.Record{Event: audit.Start, Container: audit.Container{ID: id}, Devices: devices}, Written: began}))
	}
	for _, instance := range []*Ledger{l, New(l.log, func() {})} {
		_, err := instance.Settle(t.Context(), time.Now(), func(string) bool { return true })
		require.NoError(t, err)
	}
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Regexp(t, `^.*"event":"running".*"id":"long".*"startedAt":"`+began.Format(time.RFC3339Nano)+`"\}\n$`, string(text))
}

func TestLateNoteOfAnInjectionClosesAnUnstartedContainerAndUndoesNoStart(t *testing.T) {
	l, path := newLedger(t)
	ctx := t.Context()
	record := func(id string, event audit.Event) audit.Record {
		return audit.Record{Event: event, Container: audit.Container{ID: id}}
	}

	_, err := l.Observe(ctx, record("started", audit.Start))
	require.NoError(t, err)
	require.NoError(t, l.Injected(ctx, record("started", audit.Inject)))
	again, err := l.Observe(ctx, record("started", audit.Start))
	require.NoError(t, err)
	assert.False(t, again)

	require.NoError(t, l.Injected(ctx, record("unstarted", audit.Inject)))
	_, err = l.Settle(ctx, time.Now().Add(2*CreationLag), func(id string) bool { return id == "started" })
	require.NoError(t, err)
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, 2, bytes.Count(text, []byte("\n")))
	assert.Regexp(t, `"event":"stop".*"id":"unstarted"`, string(text))
}
