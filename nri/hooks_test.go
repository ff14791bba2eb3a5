package nri

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/containerd/nri/pkg/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/filelock"
	"github.com/gpugraft/gpugraft/nri/internal/containers"
	"github.com/gpugraft/gpugraft/nri/internal/inject"
)

func TestClaimingContainerGetsItsEditsAfterItsRecord(t *testing.T) {
	n := newNode(t)
	plugin := n.connect()
	id, adjustment, err := n.Create(sandbox("pod"), named("gpu"))
	require.NoError(t, err)
	records := n.records(id)
	require.Len(t, records, 1, "the record is written before the reply")

	require.Len(t, adjustment.GetLinux().GetDevices(), 1)
	assert.Equal(t, "/dev/nvidia3", adjustment.GetLinux().GetDevices()[0].GetPath())
	assert.EqualValues(t, 0o666, adjustment.GetLinux().GetDevices()[0].GetFileMode().GetValue())
	assert.Equal(t, []string{"ro"}, adjustment.GetMounts()[0].GetOptions())
	assert.Equal(t, "LD_LIBRARY_PATH=secret", adjustment.GetEnv()[0].ToOCI())
	assert.Nil(t, adjustment.GetHooks().Hooks())

	records[0].Time = time.Time{}
	line, err := json.Marshal(records[0])
	require.NoError(t, err)
	assert.JSONEq(t, `{"version":1,"seq":1,"time":"0001-01-01T00:00:00Z","event":"inject","node":"node","runtime":{"name":"test","version":"1.0"},
		"pod":{"namespace":"team","name":"pod","uid":"uid-pod","serviceAccount":"robot"},"container":{"name":"gpu","id":"`+strings.Repeat("0", 63)+`1","image":"image"},
		"devices":[{"claim":"claim","claimUID":"claim-uid","request":"gpu","device":"gpu0","uuid":"GPU-0","adminAccess":false}],
		"deviceNodes":[{"path":"/dev/nvidia3","major":195,"minor":3}],"mounts":[{"source":"/staged","destination":"/usr/local/nvidia"}],
		"env":["LD_LIBRARY_PATH"]}`, string(line))

	require.NoError(t, n.Start(id))
	assert.Len(t, plugin.Holders(), 1)
	require.NoError(t, n.Exit(id, 3))
	assert.Empty(t, plugin.Holders())
	assert.EqualValues(t, 3, *n.audited(id, audit.Inject, audit.Start, audit.Stop)[2].ExitCode)
}

func TestContainerThatNeedsANewerDriverStartsWithAWarning(t *testing.T) {
	n := newNode(t)
	n.connect()
	n.run(named("gpu"))
	n.run(named("gpu-new-image"))
	n.with(func() { assert.Equal(t, []string{"Container gpu-new-image: its image needs more"}, n.warnings) })
}

func TestGuardIsLiftedOnlyWithAnAnswer(t *testing.T) {
	n := newNode(t)
	n.connect()
	for _, name := range []string{"gpu", "other-drivers-claim"} {
		_, adjustment, err := n.Create(sandbox("pod"), named(name, inject.GuardPath))
		require.NoError(t, err)
		var destinations []string
		for _, mount := range adjustment.GetMounts() {
			destinations = append(destinations, mount.GetDestination())
		}
		assert.Contains(t, destinations, api.MarkForRemoval(inject.GuardPath), name)
	}
	assert.Len(t, n.records(""), 1, "the second is not ours to audit")

	n.with(func() { n.onResolve = func() error { return errBroken } })
	_, _, err := n.Create(sandbox("pod"), named("gpu", inject.GuardPath))
	require.ErrorContains(t, err, "gpugraft refused container gpu of pod team/pod: the claim is broken")
	assert.Equal(t, errBroken.Error(), n.audited("", audit.Inject, audit.Refuse)[1].Reason)
}

func TestR7CopiedMarkNeitherGrantsNorSuppressesAnything(t *testing.T) {
	n := newNode(t)
	plugin := n.connect()
	stolen := n.Get(n.run(named("gpu"))).GetAnnotations()
	require.Contains(t, stolen, containers.AnnotationKey)

	id := n.run(&api.Container{Name: "thief", Annotations: stolen, Env: []string{"NVIDIA_VISIBLE_DEVICES=all"}})
	assert.Empty(t, n.Get(id).GetLinux().GetDevices())
	assert.Len(t, plugin.Holders(), 1)
	n.audited(n.run(&api.Container{Name: "gpu-2", Annotations: stolen}), audit.Inject, audit.Start)
	assert.Empty(t, n.records(id))
}

func TestR7StopThatAnotherPodForgesIsIgnored(t *testing.T) {
	n := newNode(t)
	plugin := n.connect()
	id := n.run(named("gpu"))
	require.NoError(t, n.AnnounceStop(sandbox("forger"), n.Get(id)))
	assert.Len(t, plugin.Holders(), 1)
	plugin.stop()
	n.audited(id, audit.Inject, audit.Start)
}

func TestR2EveryHookAnswersInTimeWhateverStalls(t *testing.T) {
	faults := map[string]func(*node) (mend func()){
		"no answer in time": func(n *node) func() {
			block, release := n.stall()
			n.with(func() { n.onResolve = func() error { block(); return nil } })
			return release
		},
		"no GPU is given out without an audit record": func(n *node) func() {
			release, err := filelock.Acquire(n.t.Context(), filepath.Join(filepath.Dir(n.auditLog), ".audit.jsonl.lock"))
			require.NoError(n.t, err)
			return release
		},
		"is a directory": func(n *node) func() {
			require.NoError(n.t, os.Rename(n.auditLog, n.auditLog+".1"))
			require.NoError(n.t, os.Mkdir(n.auditLog, 0o700))
			return func() { require.NoError(n.t, os.Remove(n.auditLog)) }
		},
	}
	for message, inject := range faults {
		t.Run(message, func(t *testing.T) {
			n := newNode(t)
			plugin := n.connect()
			earlier := n.run(named("gpu"))
			n.audited(earlier, audit.Inject, audit.Start)
			mend := inject(n)

			began := time.Now()
			_, _, err := n.Create(sandbox("pod"), named("gpu"))
			require.ErrorContains(t, err, message)
			require.NoError(t, n.Exit(n.run(named("plain")), 0))
			require.NoError(t, n.Exit(earlier, 0))
			assert.Less(t, time.Since(began), 1500*time.Millisecond, "six calls in all")
			assert.Empty(t, plugin.Holders())
			if message != "no answer in time" {
				n.eventually(func() bool { return strings.Contains(fmt.Sprint(plugin.Ready()), "the audit log cannot be written") })
			}

			mend()
			n.eventually(func() bool { return plugin.Ready() == nil })
			n.eventually(func() bool { _, _, err := n.Create(sandbox("pod"), named("gpu")); return err == nil })
			n.eventually(func() bool {
				records := n.records(earlier)
				return len(records) > 0 && records[len(records)-1].Event == audit.Stop
			})
		})
	}
}

// The runtime side here is NRI 0.12.5, which honours the failure policy.
func TestTimeOutFailsTheCreationAndKeepsTheConnection(t *testing.T) {
	n := newNode(t)
	n.connect()
	block, release := n.stall()
	n.with(func() { n.onEntitlement = func() bool { block(); return true } })
	_, _, err := n.Create(sandbox("pod"), named("gpu"))
	require.ErrorContains(t, err, "deadline exceeded")
	require.NotContains(t, err.Error(), "validator")

	release()
	assert.Len(t, n.Get(n.create(named("gpu"))).GetLinux().GetDevices(), 1)
}

// hangLedger makes each read of a container's entry hang in the kernel, and sets one off.
func (n *node) hangLedger(id string) {
	n.t.Helper()
	entry := filepath.Join(audit.ProgressDir(n.auditLog), id+".json")
	n.eventually(func() bool { return os.Remove(entry) == nil })
	require.NoError(n.t, unix.Mkfifo(entry, 0o600))
	writer, err := os.OpenFile(entry, os.O_RDWR, 0)
	require.NoError(n.t, err)
	n.t.Cleanup(func() { assert.NoError(n.t, errors.Join(os.Remove(entry), writer.Close())) })
	require.NoError(n.t, n.Start(id))
}

func TestDriverThatHasAStandbyIsDroppedAfterATimeOut(t *testing.T) {
	n := newNode(t)
	n.standbyDir = t.TempDir()
	n.connect()
	block, release := n.stall()
	defer release()
	n.with(func() { n.onEntitlement = func() bool { block(); return true } })
	_, _, err := n.Create(sandbox("pod"), named("plain"))
	require.ErrorContains(t, err, "deadline exceeded")
	n.with(func() { n.onEntitlement = nil })
	n.eventually(func() bool { return n.Synchronizations() == 2 })
}

func TestHungAuditDiskKeepsFewThreads(t *testing.T) {
	n := newNode(t)
	plugin := n.connect()
	id := n.create(named("gpu"))
	n.hangLedger(id)
	n.Forget(id)
	mine := fmt.Sprintf("(*Ledger).Settle(%p", plugin.ledger)
	settling := func() int {
		stacks := make([]byte, 8<<20)
		return strings.Count(string(stacks[:runtime.Stack(stacks, true)]), mine)
	}
	plugin.sweeper.Now()
	n.eventually(func() bool { return settling() > 0 })
	assert.Never(t, func() bool { return settling() > 2 }, 5*time.Second, 500*time.Millisecond)
}

func TestWatchdogEndsAStuckPluginThoughTheAuditDiskHangs(t *testing.T) {
	n := newNode(t)
	plugin := n.connect()
	n.hangLedger(n.create(named("gpu")))
	block, _ := n.stall()
	n.with(func() { n.onEntitlement = func() bool { block(); return true } })
	_, _, err := n.Create(sandbox("pod"), named("gpu"))
	require.Error(t, err)
	select {
	case err := <-plugin.ended:
		require.ErrorContains(t, err, "stuck")
	case <-time.After(3 * inject.StuckLimit):
		t.Fatal("the plugin is still running")
	}
}

func TestTwoInstancesInjectAndAuditOnce(t *testing.T) {
	n := newNode(t)
	old, next := n.connect(), n.connect()
	living := n.run(named("gpu"))
	var ids []string
	for range 20 {
		ids = append(ids, n.run(named("gpu")))
		require.NoError(t, n.Exit(ids[len(ids)-1], 0))
	}
	assert.Len(t, old.Holders(), 1)
	assert.Equal(t, old.Holders(), next.Holders())
	old.stop()
	require.NoError(t, n.Exit(living, 0))
	next.stop()
	for _, id := range append(ids, living) {
		n.audited(id, audit.Inject, audit.Start, audit.Stop)
	}
}

func TestR6SynchronizeOfAFullNodeNeedsNothingElse(t *testing.T) {
	n := newNode(t)
	first := n.connect()
	for i := range 250 {
		_, _, err := n.Create(sandbox(fmt.Sprint("pod", i)), &api.Container{Name: "gpu", Env: []string{"LARGE=" + strings.Repeat("x", 32<<10)}})
		require.NoError(t, err)
	}
	first.stop()
	block, release := n.stall()
	defer release()
	n.with(func() { n.onEntitlement = func() bool { block(); return true } })
	next := n.launch(n.NRISocket)
	require.NoError(t, next.WaitConnected(t.Context()))
	assert.Len(t, next.Holders(), 250)
}

func TestInstanceThatStopsAnswersTheInjectionThatItIsAuditing(t *testing.T) {
	n := newNode(t)
	first := n.connect()
	release, err := filelock.Acquire(t.Context(), filepath.Join(filepath.Dir(n.auditLog), ".audit.jsonl.lock"))
	require.NoError(t, err)
	created := make(chan *api.ContainerAdjustment, 1)
	go func() {
		_, adjustment, err := n.Create(sandbox("pod"), named("gpu"))
		assert.NoError(t, err)
		created <- adjustment
	}()
	n.eventually(func() bool { return len(first.Holders()) == 1 }) // It now waits for the audit log.
	time.AfterFunc(100*time.Millisecond, release)
	first.stop()
	assert.Len(t, (<-created).GetLinux().GetDevices(), 1)
}

func TestContainerWhoseClaimIsUnpreparedDuringItsCreationIsRefused(t *testing.T) {
	n := newNode(t)
	plugin := n.connect()
	n.with(func() {
		n.onConfirm = func() error {
			assert.Len(t, plugin.Holders(), 1, "a Prepare would see the container by now")
			return errBroken
		}
	})
	_, _, err := n.Create(sandbox("pod"), named("gpu"))
	require.ErrorContains(t, err, errBroken.Error())
	assert.Empty(t, plugin.Holders())
	assert.Empty(t, slices.DeleteFunc(n.records(""), func(r audit.Record) bool { return r.Event != audit.Inject }))
}
