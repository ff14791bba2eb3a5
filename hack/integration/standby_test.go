package integration

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containerd/nri/pkg/api"
	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	drapb "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/gpugraft/gpugraft/claims/recorded"
	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/hack/internal/evidence"
	"github.com/gpugraft/gpugraft/hack/nritest"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/serving"
	"github.com/gpugraft/gpugraft/nri/standby"
)

// launchStandby wires one as the gpugraft command does it, and returns the count of its preflights.
func (n *node) launchStandby(socket string) (preflights *atomic.Int32) {
	log, preflights := logrus.StandardLogger(), new(atomic.Int32)
	auditLog, err := audit.New(audit.Options{Path: filepath.Join(n.dir, "audit.jsonl"), MaxFileSize: 1 << 24, MaxFiles: 2, Node: "node", Log: log})
	require.NoError(n.t, err)
	gpus := gpu.NewManager(gpu.Options{HostRoot: n.kernel.Root, StagingDir: filepath.Join(n.kernel.Root, "staged"), RunDir: n.runDir(), Recorded: true, Log: log})
	plugin := standby.New(standby.Options{
		Socket: socket, RunDir: n.runDir(), Audit: auditLog, Log: log, Preflight: func(context.Context) error { preflights.Add(1); return nil },
		Resolver: recorded.New(recorded.Options{DriverName: driverName, BootID: "boot", StateDir: filepath.Join(n.dir, "state"), KubeletDir: n.dir, Grant: gpus.GrantRecorded}),
	})
	var parts sync.WaitGroup
	parts.Go(func() { auditLog.Run(n.t.Context()) })
	parts.Go(func() { assert.NoError(n.t, plugin.Run(n.t.Context())) })
	n.t.Cleanup(parts.Wait)
	n.eventually(func() bool { return serving.Standby.Connected(n.runDir()) })
	return preflights
}

func (n *node) create(pod, name string, mounts ...string) (string, *api.ContainerAdjustment, error) {
	container := &api.Container{Name: name}
	for _, destination := range mounts {
		container.Mounts = append(container.Mounts, &api.Mount{Destination: destination})
	}
	return n.runtime.Create(&api.PodSandbox{Namespace: "team", Name: pod, Uid: pod}, container)
}

// handOver has the driver prepare a claim for the pod named pod and serve its container once. It then leaves the standby alone.
func (n *node) handOver() (drivers audit.Record) {
	_, stop := n.launch("driver", n.runtime.NRISocket)
	n.launchStandby(n.runtime.NRISocket)
	prepared, err := n.register().NodePrepareResources(n.t.Context(), &drapb.NodePrepareResourcesRequest{Claims: n.schedule("pod", n.published()[1].Name)})
	require.NoError(n.t, err)
	require.Empty(n.t, prepared.GetClaims()["pod"].GetError())
	id, _, err := n.create("pod", "main")
	require.NoError(n.t, err)
	require.NoError(n.t, n.runtime.Start(id))
	require.NoError(n.t, n.runtime.Exit(id, 0))
	n.eventually(func() bool { return serving.Count(n.runDir()) == 2 })
	stop()
	assert.Equal(n.t, 1, serving.Count(n.runDir()))
	_, _, _ = n.create("flush", "plain") // The runtime may learn that the driver has gone only by failing a creation.
	return n.records()[0]
}

func (n *node) records() []audit.Record {
	records, err := evidence.ReadAudit(filepath.Join(n.dir, "audit.jsonl"))
	require.NoError(n.t, err)
	return records
}

func TestStandbyGivesTheDriversEditsAndWritesTheSameRecords(t *testing.T) {
	n := newNode(t, "v1.37.2")
	want := n.handOver()
	id, adjustment, err := n.create("pod", "main", "/proc/gpu-not-injected")
	require.NoError(t, err)
	assert.EqualValues(t, n.kernel.GPUs[1].Minor, adjustment.GetLinux().GetDevices()[0].GetMinor())
	for _, mount := range n.runtime.Get(id).GetMounts() {
		assert.NotEqual(t, "/proc/gpu-not-injected", mount.GetDestination())
	}
	require.NoError(t, n.runtime.Start(id))
	require.NoError(t, n.runtime.Exit(id, 0))

	n.eventually(func() bool { return len(n.records()) >= 6 })
	var events []audit.Event
	for _, record := range n.records() {
		events = append(events, record.Event)
	}
	require.Equal(t, []audit.Event{audit.Inject, audit.Start, audit.Stop, audit.Inject, audit.Start, audit.Stop}, events)
	got := n.records()[3]
	want.Seq, want.Time, want.Container.ID = got.Seq, got.Time, id
	assert.Equal(t, want, got)

	for _, other := range [][2]string{{"pod", "sidecar"}, {"unknown", "main"}} {
		_, adjustment, err := n.create(other[0], other[1])
		require.NoError(t, err)
		assert.Empty(t, adjustment.GetAnnotations(), other)
		assert.Empty(t, adjustment.GetLinux().GetDevices(), other)
	}
}

func TestStandbyRefusesWhatItCannotProve(t *testing.T) {
	checkpoint := func(n *node, driver, device string) error {
		data := fmt.Sprintf(`{"ClaimInfoStateList":[{"PodUIDs":{"pod":{}},"DriverState":{%q:{"Devices":[{"DeviceName":%q}]}}}]}`, driver, device)
		if err := os.Remove(filepath.Join(n.dir, "state/pods/pod.json")); err != nil {
			return err
		}
		return os.WriteFile(filepath.Join(n.dir, "dra_manager_state"), []byte(`{"Data":`+strconv.Quote(data)+`}`), 0o600)
	}
	for name, c := range map[string]struct {
		harm    func(*node) error
		guarded bool
		// refusal is empty for a container that is left alone.
		refusal string
	}{
		"the claim's record has gone": {harm: func(n *node) error { return os.Remove(filepath.Join(n.dir, "state/claims/pod.json")) }, refusal: "the claim pod is not prepared"},
		"the GPUs' record has gone":   {harm: func(n *node) error { return os.RemoveAll(filepath.Join(n.runDir(), "gpus")) }, refusal: "has not recorded"},
		"the modules were reloaded":   {harm: func(n *node) error { return n.kernel.Load() }, refusal: "modules have changed"},
		"only the kubelet knows":      {harm: func(n *node) error { return checkpoint(n, driverName, "gpu-0000-19-00-0") }, refusal: "has not checked its pod's claims"},
		"it is another driver's":      {harm: func(n *node) error { return checkpoint(n, "nic.example.com", "nic-0") }},
		"it is NVIDIA's driver's":     {harm: func(n *node) error { return checkpoint(n, driverName, "gpu-0") }},
		"only its guard tells":        {harm: func(n *node) error { return checkpoint(n, "nic.example.com", "nic-0") }, guarded: true, refusal: "has to wait for the driver"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, "v1.37.2")
			n.handOver()
			require.NoError(t, c.harm(n))
			_, adjustment, err := n.create("pod", "main", map[bool]string{true: "/proc/gpu-not-injected", false: "/data"}[c.guarded])
			if c.refusal == "" {
				require.NoError(t, err)
				assert.Empty(t, adjustment.GetLinux().GetDevices())
				return
			}
			require.ErrorContains(t, err, c.refusal)
			n.eventually(func() bool { return len(n.records()) == 4 })
			assert.Contains(t, n.records()[3].Reason, c.refusal)
		})
	}
}

// relay passes one connection on to the runtime. Ending it is, to a plugin, the death of the runtime.
func (n *node) relay(socket string) (end func()) {
	ctx, cancel := context.WithCancel(n.t.Context())
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", socket)
	require.NoError(n.t, err)
	end = func() { _ = listener.Close(); cancel() }
	n.t.Cleanup(end)
	go func() {
		plugin, acceptErr := listener.Accept()
		runtime, err := new(net.Dialer).DialContext(ctx, "unix", n.runtime.NRISocket)
		if assert.NoError(n.t, errors.Join(acceptErr, err)) {
			context.AfterFunc(ctx, func() { _, _ = plugin.Close(), runtime.Close() })
			go func() { _, _ = io.Copy(plugin, runtime) }()
			_, _ = io.Copy(runtime, plugin)
		}
	}()
	return end
}

func TestRestartOfTheRuntimeNeedsNoPreflightUnlessItsContainersAreTooLarge(t *testing.T) {
	n := newNode(t, "v1.37.2")
	socket := filepath.Join(nritest.ShortTempDir(t), "nri.sock")
	end := n.relay(socket)
	preflights := n.launchStandby(socket)
	restart := func() time.Duration {
		before := n.runtime.Synchronizations()
		end()
		time.Sleep(1200 * time.Millisecond) // A poll would be asleep for another third of a second then.
		end = n.relay(socket)
		began := time.Now()
		require.Eventually(t, func() bool { return n.runtime.Synchronizations() > before }, time.Minute, time.Millisecond)
		took := time.Since(began)
		n.eventually(func() bool { return serving.Standby.Connected(n.runDir()) })
		return took
	}
	assert.Less(t, min(restart(), restart(), restart()), 100*time.Millisecond)
	assert.EqualValues(t, 1, preflights.Load())

	var large []string
	for i := range 8 {
		id, _, err := n.runtime.Create(&api.PodSandbox{Uid: "huge"}, &api.Container{Name: fmt.Sprint(i), Env: []string{strings.Repeat("x", 1200<<10)}})
		require.NoError(t, err)
		large = append(large, id)
	}
	for _, id := range large {
		n.runtime.Forget(id) // So that the test's preflight, which lets anything pass, crashes nothing.
	}
	restart()
	assert.EqualValues(t, 2, preflights.Load())
}
