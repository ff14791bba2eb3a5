package nri

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/containerd/nri/pkg/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/internal/doctor"
	"github.com/gpugraft/gpugraft/nri/internal/preflight"
)

// runLarge starts a pod whose containers each have a variable of the given size.
func (n *node) runLarge(pod string, containers, size int) (ids []string) {
	n.t.Helper()
	for i := range containers {
		id, _, err := n.Create(sandbox(pod), &api.Container{Name: fmt.Sprint("large", i), Env: []string{"LARGE=" + strings.Repeat("x", size)}})
		require.NoError(n.t, err)
		require.NoError(n.t, n.Start(id))
		ids = append(ids, id)
	}
	return ids
}

// NRI's real runtime side panics on the first, and never gets through the others.
func TestOversizedPodIsNamedAndThenStopped(t *testing.T) {
	t.Parallel()
	for containers, size := range map[int]int{8: 1200 << 10, 20: 1200 << 10, 150: 100 << 10} {
		t.Run(fmt.Sprint(containers), func(t *testing.T) {
			n := newNode(t)
			n.mayStop = true
			bystander, large := n.run(named("plain")), n.runLarge("huge", containers, size)
			plugin := n.launch(n.NRISocket)
			n.eventually(func() bool { return strings.Contains(fmt.Sprint(plugin.Ready()), "might crash: pod team/huge has") })
			assert.True(t, n.isRunning(large[0]), "it is told first")
			n.eventually(func() bool { return plugin.Ready() == nil })
			assert.EqualValues(t, 137, n.Get(large[0]).GetExitCode())
			assert.True(t, n.isRunning(bystander))
			assert.EqualValues(t, 1, n.Synchronizations())
			n.with(func() {
				require.Len(t, n.warnings, 2)
				assert.Contains(t, n.warnings[0], "pod team/huge has")
			})
		})
	}
}

func TestOversizedPodThatMayNotBeStoppedIsWaitedFor(t *testing.T) {
	n := newNode(t)
	large := n.runLarge("huge", 8, 1200<<10)
	diagnosis := NewDiagnosis(DiagnosisOptions{CRISockets: []string{n.CRISocket}})
	outcome := diagnosis.checkSizes(t.Context())
	assert.Equal(t, doctor.Warn, outcome.Status)
	assert.Contains(t, outcome.Detail, "pod team/huge has")

	plugin := n.launch(n.NRISocket)
	assert.Never(t, func() bool { return n.Synchronizations() > 0 || !n.isRunning(large[0]) }, preflight.OversizedNotice+time.Second, 100*time.Millisecond)
	for _, id := range large[3:] {
		require.NoError(t, n.Exit(id, 0))
	}
	n.eventually(func() bool { return plugin.Ready() == nil })
	assert.Equal(t, doctor.OK, diagnosis.checkSizes(t.Context()).Status)
}

// CRI does not show all that NRI sends, such as an image's labels.
func TestSynchronisationThatFailsUnforeseenIsTriedEverMoreSeldom(t *testing.T) {
	n := newNode(t)
	for range 2 {
		n.create(&api.Container{Name: "plain", Image: &api.Image{Name: strings.Repeat("x", 3<<20)}})
	}
	n.launch(n.NRISocket)
	n.eventually(func() bool { return n.Synchronizations() > 0 })
	assert.Never(t, func() bool { return n.Synchronizations() > 3 }, 6*time.Second, 100*time.Millisecond)
}
