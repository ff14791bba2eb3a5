package nri

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/containerd/nri/pkg/api"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/hack/nritest"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
)

func TestMain(m *testing.M) {
	logrus.SetOutput(io.Discard)
	m.Run()
}

// node joins plugins to NRI's real runtime side, and stands in for the cluster.
// A container whose name begins with "gpu" claims one.
type node struct {
	*nritest.Runtime
	t        *testing.T
	auditLog string
	// mayStop lets the plugin stop oversized pods.
	mayStop bool
	// standbyDir tells the plugin that it has a standby.
	standbyDir string

	mu sync.Mutex
	// onEntitlement and onResolve, if set, run first in those calls.
	onEntitlement func() (known bool)
	onResolve     func() error
	// onConfirm is the Confirm of each grant.
	onConfirm   func() error
	terminating map[string]time.Time
	warnings    []string
}

func newNode(t *testing.T) *node {
	t.Helper()
	t.Parallel()
	return &node{Runtime: nritest.New(t), t: t, auditLog: filepath.Join(t.TempDir(), "audit.jsonl")}
}

func (n *node) with(f func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	f()
}

func (n *node) Entitlement(c device.Container) (device.Entitlement, bool) {
	var first func() bool
	n.with(func() { first = n.onEntitlement })
	if first != nil && !first() {
		return device.Entitlement{}, false
	}
	if !strings.HasPrefix(c.Name, "gpu") {
		return device.Entitlement{Unmet: c.Name == "pinned"}, true
	}
	return device.Entitlement{ServiceAccount: "robot", Devices: []device.Assignment{{Claim: "claim", ClaimUID: "claim-uid", Request: "gpu", Device: "gpu0", UUID: "GPU-0"}}}, true
}

func (n *node) Resolve(_ context.Context, c device.Container) (device.Grant, error) {
	var first, confirm func() error
	n.with(func() { first, confirm = n.onResolve, n.onConfirm })
	if first != nil {
		if err := first(); err != nil {
			return device.Grant{}, err
		}
	}
	entitlement, _ := n.Entitlement(c)
	if entitlement.Unmet {
		return device.Grant{}, errBroken
	}
	return device.Grant{Entitlement: entitlement, Confirm: confirm, Edits: device.Edits{
		DriverTooOld: map[string]string{"gpu-new-image": "its image needs more"}[c.Name],
		Devices:      []specs.LinuxDevice{{Path: "/dev/nvidia3", Type: "c", Major: 195, Minor: 3, FileMode: new(os.FileMode(0o666))}},
		Mounts:       []specs.Mount{{Source: "/staged", Destination: "/usr/local/nvidia", Type: "bind", Options: []string{"ro"}}},
		Env:          []device.EnvVar{{Name: "LD_LIBRARY_PATH", Value: "secret"}},
	}}, nil
}

func (n *node) BlocksToolkit(c device.Container) bool { return c.Name == "blocked" }

func (n *node) WaitTurn(context.Context) {}

func (n *node) Terminating(_ context.Context, pod device.Pod) (deadline time.Time, ok bool) {
	n.with(func() { deadline, ok = n.terminating[pod.Name] })
	return deadline, ok
}

func (n *node) Warn(_ device.Pod, _, message string) {
	n.with(func() { n.warnings = append(n.warnings, message) })
}

// instance is a running plugin.
type instance struct {
	*Plugin
	metrics *prometheus.Registry
	ended   chan error
	stop    func()
}

func (n *node) launch(socket string) instance {
	n.t.Helper()
	log, err := audit.New(audit.Options{Path: n.auditLog, MaxFileSize: 1 << 20, MaxFiles: 2, Node: "node", Log: logrus.StandardLogger()})
	require.NoError(n.t, err)
	metrics := prometheus.NewRegistry()
	i := instance{metrics: metrics, ended: make(chan error, 1), Plugin: New(Options{
		Socket: socket, CRISockets: []string{n.CRISocket + ".absent", n.CRISocket}, MaxConnectWait: time.Hour, RefusedHandlers: regexp.MustCompile("kata"),
		MayStopOversized: func() bool { return n.mayStop }, StandbyDir: n.standbyDir, Resolver: n, Cluster: n, Audit: log, Log: logrus.StandardLogger(), Metrics: metrics,
	})}
	ctx, cancel := context.WithCancel(context.Background())
	logCtx, stopLog := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { log.Run(logCtx) })
	running.Go(func() { i.ended <- i.Run(ctx); stopLog() })
	i.stop = func() {
		cancel()
		running.Wait()
		// The runtime may learn that the plugin has gone only by failing a creation.
		_, _, _ = n.Create(sandbox("flush"), named("plain"))
	}
	n.t.Cleanup(i.stop)
	return i
}

func (n *node) connect() instance {
	n.t.Helper()
	i := n.launch(n.NRISocket)
	n.eventually(func() bool { return i.Ready() == nil })
	return i
}

func (n *node) eventually(done func() bool) {
	n.t.Helper()
	require.Eventually(n.t, done, 30*time.Second, 5*time.Millisecond)
}

func sandbox(name string) *api.PodSandbox {
	return &api.PodSandbox{Namespace: "team", Name: name, Uid: "uid-" + name}
}

func named(name string, mountPoints ...string) *api.Container {
	container := &api.Container{Name: name, Image: &api.Image{Name: "image"}}
	for _, destination := range mountPoints {
		container.Mounts = append(container.Mounts, &api.Mount{Destination: destination})
	}
	return container
}

func (n *node) create(container *api.Container) string {
	n.t.Helper()
	id, _, err := n.Create(sandbox("pod"), container)
	require.NoError(n.t, err)
	return id
}

func (n *node) run(container *api.Container) string {
	n.t.Helper()
	id := n.create(container)
	require.NoError(n.t, n.Start(id))
	return id
}

func (n *node) isRunning(id string) bool {
	return n.Get(id).GetState() == api.ContainerState_CONTAINER_RUNNING
}

// records returns a container's audit records, or all of them for "".
func (n *node) records(id string) []audit.Record {
	data, _ := os.ReadFile(n.auditLog)
	var records []audit.Record
	for decoder := json.NewDecoder(bytes.NewReader(data)); ; {
		var record audit.Record
		if decoder.Decode(&record) != nil {
			return records
		}
		if id == "" || record.Container.ID == id {
			records = append(records, record)
		}
	}
}

// audited waits until a container has the given records and no others.
func (n *node) audited(id string, want ...audit.Event) []audit.Record {
	n.t.Helper()
	n.eventually(func() bool { return len(n.records(id)) >= len(want) })
	records := n.records(id)
	var events []audit.Event
	for _, record := range records {
		events = append(events, record.Event)
	}
	require.Equal(n.t, want, events)
	return records
}

// stall returns a function that blocks until the test ends or release is called.
func (n *node) stall() (block, release func()) {
	released := make(chan struct{})
	release = sync.OnceFunc(func() { close(released) })
	n.t.Cleanup(release)
	return func() { <-released }, release
}

var errBroken = errors.New("the claim is broken")
