//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/internal/evidence"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/auditquery"
	"github.com/gpugraft/gpugraft/internal/bill"
)

// askAudit runs the shipped binary's `gpugraft audit` on the node's log.
func askAudit[T any](s scenario, args ...string) []T {
	s.t.Helper()
	root, err := checkout.Root()
	require.NoError(s.t, err)
	args = slices.Concat([]string{"audit"}, args, []string{"--output=json", "--audit-log=" + node.NodePath(auditLog)})
	output, err := checkout.Output(exec.CommandContext(s.t.Context(), filepath.Join(root, "dist", runtime.GOARCH, "gpugraft"), args...))
	require.NoError(s.t, err)
	var rows []T
	for line := range strings.Lines(output) {
		var row T
		require.NoError(s.t, json.Unmarshal([]byte(line), &row))
		rows = append(rows, row)
	}
	return rows
}

// checkAuditCommand compares the command's answers with what the containers
// reported. The workloads must have been cleared.
func (s scenario) checkAuditCommand(groups ...*workloads) {
	s.t.Helper()
	assert.Empty(s.t, askAudit[auditquery.Gap](s, "gaps"))
	for _, w := range groups {
		var held []auditquery.Holding
		s.eventually(func(context.Context) error {
			held = askAudit[auditquery.Holding](s, "held", "--namespace", w.namespace, "--since=2000-01-01")
			if i := slices.IndexFunc(held, func(h auditquery.Holding) bool { return h.State == auditquery.Running }); i >= 0 {
				return fmt.Errorf("pod %s has gone, and still holds a GPU", held[i].Pod)
			}
			return nil
		})
		for _, c := range w.containers {
			s.checkHoldings(c, held)
		}
		s.checkMoments(held)
		s.checkHours(w.namespace, held)

		listed := askAudit[audit.Record](s, "--namespace", w.namespace)
		logged, err := node.audit()
		require.NoError(s.t, err)
		logged = slices.DeleteFunc(logged, func(r audit.Record) bool { return r.Pod.Namespace != w.namespace })
		// Late stops and summed refusals may still be coming in.
		require.NotEmpty(s.t, listed)
		require.LessOrEqual(s.t, len(listed), len(logged))
		assert.Equal(s.t, logged[:len(listed)], listed)
	}
}

// checkHoldings wants a run in the answer for each report. A run may lack a
// report: a container can be killed before it has written one.
func (s scenario) checkHoldings(c evidence.Container, held []auditquery.Holding) {
	runs := map[string][]string{}
	for _, h := range held {
		if h.Pod.UID == c.PodUID && h.Container.Name == c.Name && h.Access != auditquery.Privileged {
			runs[h.Container.ID] = append(runs[h.Container.ID], h.Device.UUID)
		}
	}
	for _, uuids := range runs {
		assert.ElementsMatch(s.t, c.Allocated, uuids, "container %s of pod %s", c.Name, c.Pod)
	}
	reports, err := reportsOf(c.PodUID, c.Name)
	require.NoError(s.t, err)
	reports = slices.DeleteFunc(reports, evidence.Report.Empty)
	assert.GreaterOrEqual(s.t, len(runs), len(reports), "runs of container %s of pod %s", c.Name, c.Pod)
	for _, report := range reports {
		assert.ElementsMatch(s.t, c.Allocated, report.GPUs, "container %s of pod %s", c.Name, c.Pod)
	}
}

// checkMoments asks about the middle of some runs.
func (s scenario) checkMoments(held []auditquery.Holding) {
	const samples = 5
	ended := slices.DeleteFunc(slices.Clone(held), func(h auditquery.Holding) bool {
		return h.State != auditquery.Ended || h.Access != auditquery.Whole || !h.From.Before(h.Until)
	})
	for i := 0; i < len(ended); i += len(ended)/samples + 1 {
		want := ended[i]
		middle := want.From.Add(want.Until.Sub(want.From) / 2)
		answer := askAudit[auditquery.Holding](s, "held", "--gpu", want.Device.UUID, "--at", middle.Format(time.RFC3339Nano))
		assert.Contains(s.t, answer, want)
		for _, h := range answer {
			if h.State == auditquery.Ended && h.Access == auditquery.Whole {
				assert.Equal(s.t, want.Device.ClaimUID, h.Device.ClaimUID, "the holders of %s at %s", want.Device.UUID, middle)
			}
		}
	}
}

func (s scenario) checkHours(namespace string, held []auditquery.Holding) {
	var want time.Duration
	covered := map[string]time.Time{}
	for _, h := range slices.SortedFunc(slices.Values(held), func(a, b auditquery.Holding) int { return a.From.Compare(b.From) }) {
		if end := covered[h.Device.UUID]; h.Access == auditquery.Whole && h.State != auditquery.Unconfirmed && h.Until.After(end) {
			want += min(h.Until.Sub(h.From), h.Until.Sub(end))
			covered[h.Device.UUID] = h.Until
		}
	}
	var got float64
	for _, usage := range askAudit[bill.Row](s, "hours", "--namespace", namespace) {
		got += usage.GPUHours
	}
	assert.InDelta(s.t, want.Hours(), got, time.Millisecond.Hours())
}

func TestPrivilegedPodIsAmongThoseWhoHeldAGPU(t *testing.T) {
	s := begin(t)
	// They make no report: what the first one sees, no injection accounts for.
	const idle = `trap 'exit 0' TERM; sleep 3600 & wait`
	admin := container("admin", idle)
	admin.SecurityContext = &corev1.SecurityContext{Privileged: new(true)}
	p := s.start(pod("privileged", container("plain", idle), admin))
	assert.Equal(t, "admin", s.record(p, audit.Privileged).Container.Name)
	s.record(p, audit.Start)

	who := func() []auditquery.Holding {
		return askAudit[auditquery.Holding](s, "held", "--namespace", s.namespace, "--gpu", s.kernel().GPUs[0].PCIAddress)
	}
	held := who()
	require.Len(t, held, 1)
	assert.Equal(t, auditquery.Privileged, held[0].Access)
	assert.Equal(t, "admin", held[0].Container.Name)

	s.delete(p)
	s.record(p, audit.Stop)
	assert.Empty(t, who())
	assert.Empty(t, askAudit[bill.Row](s, "hours", "--namespace", s.namespace))
	assert.Len(t, s.records(p, audit.Privileged), 1)
}
