package auditquery

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/recorddir"
)

// day is two nodes' logs, with each kind of run and of access.
func day() string {
	admin, share1, share2 := gpuA, gpuB, gpuB
	admin.AdminAccess, share1.ShareID, share2.ShareID = true, "1", "2"
	root := func(id string) audit.Record { r := named(id); r.Privileged = true; return r }

	h := &history{node: "n1"}
	headless := named("a/train/main", gpuA)
	headless.StartedAt = hour(0)
	h.stop(6, h.start(2, named("a/train/side", gpuA)))
	h.stop(4, headless)
	h.stop(4, headless) // As after a crash.
	h.stop(5, h.start(1, named("ops/dcgm/c", admin)))
	h.start(1, root("ops/root/c"))
	h.stop(9, h.start(7, named("b/small/c", partition)))
	h.stop(3, h.start(2, named("b/s1/c", share1)))
	h.stop(3, h.start(2, named("b/s2/c", share2)))
	vanished := h.start(10, named("c/vanished/c", gpuA))
	vanished.Recovered = true
	h.add(audit.Stop, 12, vanished)
	h.start(15, named("c/running/c", gpuA))

	never, perhaps, missed := named("d/never/c", gpuB), named("d/perhaps/c", gpuB), named("d/missed/c", gpuB)
	h.add(audit.Inject, 10, never)
	h.add(audit.Stop, 12, never)
	h.add(audit.Inject, 10, perhaps)
	perhaps.Recovered, missed.StartedAt = true, hour(10)
	h.add(audit.Stop, 12, perhaps)
	h.add(audit.Missed, 12, missed)

	other := &history{node: "n2"}
	other.stop(4, other.start(2, root("ops/far/c")))
	return h.text() + other.text()
}

func TestWhoHeldAGPUAtAMoment(t *testing.T) {
	const root = "ops/root/c privileged running"
	onA := []string{"a/train/main gpu ended", "ops/dcgm/c admin ended", "a/train/side gpu ended", root}
	for _, c := range []struct {
		gpu  string
		at   int
		want []string
	}{
		{gpuA.UUID, 3, onA},
		{"F143D194-6D45-4466-2E37-4C6D075C9EDA", 3, onA},
		{"00000000:1D:00.0", 3, append([]string{"ops/far/c privileged ended"}, onA...)},
		{gpuA.UUID, 6, []string{root}},
		{gpuA.UUID, 7, []string{"b/small/c partition ended", root}},
		{"1d:00.0", 8, []string{"b/small/c partition ended", root}},
		{partition.UUID, 3, []string{root}},
		{gpuA.Device, 11, []string{"c/vanished/c gpu vanished", root}},
		{gpuB.UUID, 11, []string{"d/perhaps/c gpu unconfirmed", root}},
		{gpuA.UUID, 19, []string{root, "c/running/c gpu running"}},
	} {
		gpu, err := ParseGPU(c.gpu)
		require.NoError(t, err)
		assert.Equal(t, c.want, ask(day(), Filter{GPUs: []GPU{gpu}, Since: hour(c.at), Until: hour(c.at).Add(1)}).holders(t), "%s at %d", c.gpu, c.at)
	}
}

func TestHoursCountEachDeviceOnce(t *testing.T) {
	type ran struct {
		Namespace                                            string
		GPUHours, PartitionHours, ShareHours, EstimatedHours float64
	}
	for _, c := range []struct {
		filter Filter
		want   []ran
	}{
		{Filter{}, []ran{{"a", 6, 0, 0, 0}, {"b", 0, 2, 2, 0}, {"c", 7, 0, 0, 7}}},
		{Filter{Since: hour(3), Until: hour(8)}, []ran{{"a", 3, 0, 0, 0}, {"b", 0, 1, 0, 0}}},
		{Filter{Pods: []string{"b/s?", "uid-running"}}, []ran{{"b", 0, 0, 2, 0}, {"c", 5, 0, 0, 5}}},
	} {
		usage, err := ask(day()+day(), c.filter).Hours(byNamespace)
		require.NoError(t, err)
		require.Len(t, usage, len(c.want))
		for i, want := range c.want {
			got := usage[i]
			assert.Equal(t, want.Namespace, got.Namespace)
			assert.InDeltaSlice(t, []float64{want.GPUHours, want.PartitionHours, want.ShareHours, want.EstimatedHours},
				[]float64{got.GPUHours, got.PartitionHours, got.ShareHours, got.EstimatedHours}, 1e-6, want.Namespace)
		}
	}
}

func TestNodeKnowsARunWhoseRecordsWereAllRotatedAway(t *testing.T) {
	h := &history{node: "n"}
	long, brief := h.start(0, named("a/long/c", gpuA)), h.start(1, named("a/brief/c", gpuB))
	h.stop(2, brief)
	path := filepath.Join(t.TempDir(), "audit.jsonl")
	require.NoError(t, os.WriteFile(path, []byte(h.lines[2]), 0o600))
	for _, r := range []audit.Record{long, brief} {
		r.Event = audit.Start
		require.NoError(t, recorddir.New[audit.Progress](audit.ProgressDir(path)).Put(r.Pod.Name, audit.Progress{Latest: r}))
	}

	collected, onNode := ask(h.lines[2], Filter{Since: hour(5)}), ask("", Filter{Since: hour(5)})
	onNode.Source = Source{NodeLog: path}
	assert.Empty(t, collected.holders(t))
	assert.Contains(t, collected.warnings.String(), "still run may be left out")
	assert.Equal(t, []string{"a/long/c gpu running"}, onNode.holders(t))
	assert.Empty(t, onNode.warnings.String())
}

// containerd knows no time of start for a container that it was starting when it was killed.
func TestContainerThatExitedWithNoKnownStartIsStillListed(t *testing.T) {
	h := history{node: "n1"}
	for name, status := range map[string]int32{"d/ran/c": 0, "d/failed-to-start/c": 128} {
		r := named(name, gpuA)
		h.add(audit.Inject, 1, r)
		r.ExitCode = &status
		h.stop(2, r)
	}
	assert.Equal(t, []string{"d/ran/c gpu unconfirmed"}, ask(h.text(), Filter{}).holders(t))
}

func TestContainerWhoseStartWasCutShortIsStillListed(t *testing.T) {
	h, r := history{node: "n1"}, named("d/cut-short/c", gpuA)
	h.add(audit.Inject, 1, r)
	r.ExitCode, r.StartAttempted = new(int32(128)), true
	h.stop(2, r)
	assert.Equal(t, []string{"d/cut-short/c gpu unconfirmed"}, ask(h.text(), Filter{}).holders(t))
}
