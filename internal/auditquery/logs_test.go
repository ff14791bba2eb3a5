package auditquery

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
)

var (
	gpuA      = device.Assignment{Device: "gpu-0000-1d-00-0", UUID: "GPU-f143d194-6d45-4466-2e37-4c6d075c9eda"}
	gpuB      = device.Assignment{Device: "gpu-0000-1e-00-0", UUID: "GPU-44f3acf1-527b-d042-a0de-eb37d0084364"}
	partition = device.Assignment{Device: gpuA.Device + "-mig-0", UUID: "MIG-3a840fd0-dd39-22da-66b8-5d6a30aa41c3", ParentUUID: gpuA.UUID, Profile: "1g.5gb"}
)

func hour(n int) time.Time { return time.Date(2026, 3, 1, n, 0, 0, 0, time.UTC) }

// history builds a node's log.
type history struct {
	node  string
	lines []string
}

// named describes the container "namespace/pod/name".
func named(id string, devices ...device.Assignment) audit.Record {
	parts := strings.Split(id, "/")
	return audit.Record{
		Pod:       audit.Pod{Pod: device.Pod{Namespace: parts[0], Name: parts[1], UID: "uid-" + parts[1]}},
		Container: audit.Container{Name: parts[2], ID: id}, Devices: devices,
	}
}

func (h *history) add(event audit.Event, at int, r audit.Record) {
	r.Version, r.Node, r.Event, r.Seq = 1, h.node, event, uint64(len(h.lines)+1)
	r.Time = hour(at).Add(time.Duration(r.Seq))
	line, _ := json.Marshal(r)
	h.lines = append(h.lines, string(line)+"\n")
}

func (h *history) start(at int, r audit.Record) audit.Record {
	r.StartedAt = hour(at)
	h.add(audit.Start, at, r)
	return r
}

func (h *history) stop(at int, r audit.Record) {
	r.FinishedAt = hour(at)
	h.add(audit.Stop, at, r)
}

func (h *history) text() string { return strings.Join(h.lines, "") }

// asking is a query at hour 20 that keeps its warnings.
type asking struct {
	*Query
	warnings *strings.Builder
}

func ask(input string, filter Filter) asking {
	warnings := &strings.Builder{}
	return asking{&Query{
		Source: Source{Paths: []string{"-"}, Stdin: strings.NewReader(input)}, Filter: filter, Now: hour(20),
		Warn: func(text string) { fmt.Fprintln(warnings, text) },
	}, warnings}
}

func (a asking) seqs(t *testing.T) (seqs []uint64) {
	t.Helper()
	require.NoError(t, a.Records(func(e Entry) error { seqs = append(seqs, e.Seq); return nil }))
	return seqs
}

func (a asking) holders(t *testing.T) (holders []string) {
	t.Helper()
	require.NoError(t, a.Held(func(h Holding) error {
		holders = append(holders, fmt.Sprint(h.Container.ID, " ", h.Access, " ", h.State))
		return nil
	}))
	return holders
}
