package ledger

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/internal/audit"
)

func TestLateNoteOfAnInjectionClosesAnUnstartedContainerAndUndoesNoStart(t *testing.T) {
	path := filepath.Join(t.TempDir(), "audit.jsonl")
	log, err := audit.New(audit.Options{Path: path, MaxFileSize: audit.MinFileSize, MaxFiles: 2, Log: logrus.New()})
	require.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	stopped := make(chan struct{})
	go func() { log.Run(ctx); close(stopped) }()
	defer func() { stop(); <-stopped }()
	l := New(log, func() {})
	record := func(id string, event audit.Event) audit.Record {
		return audit.Record{Event: event, Container: audit.Container{ID: id}}
	}

	_, err = l.Observe(ctx, record("started", audit.Start))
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
