package integration

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	drapb "k8s.io/kubelet/pkg/apis/dra/v1"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/gpugraft/gpugraft/claims"
	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/hack/nritest"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/nri"
)

const driverName = "gpu.example.com"

func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == "probe" {
		if err := gpu.Probe(os.Args[2], os.Stdout); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	logrus.SetOutput(io.Discard)
	m.Run()
}

type node struct {
	t       *testing.T
	dir     string
	kernel  *sim.Kernel
	runtime *nritest.Runtime
	client  *fake.Clientset
	// offering is for the instances that are launched from now on.
	offering claims.Offering
	// registered holds the sockets that register has dealt with.
	registered []os.FileInfo
}

func newNode(t *testing.T, kubeletVersion string) *node {
	t.Helper()
	t.Parallel()
	kernel, err := sim.NewKernel(t.TempDir(), "H100:4")
	require.NoError(t, err)
	require.NoError(t, kernel.Load())
	require.NoError(t, sim.InstallFiles(t.Context(), kernel.Root, kernel.Version))
	n := &node{t: t, dir: nritest.ShortTempDir(t), kernel: kernel, runtime: nritest.New(t), client: fake.NewSimpleClientset(&corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "node", UID: "node-uid"}, Status: corev1.NodeStatus{NodeInfo: corev1.NodeSystemInfo{KubeletVersion: kubeletVersion}},
	})}
	var serial atomic.Int64
	n.client.PrependReactor("create", "resourceslices", func(action clienttesting.Action) (bool, runtime.Object, error) {
		slice := action.(clienttesting.CreateAction).GetObject().(*resourceapi.ResourceSlice)
		if len(action.(clienttesting.CreateActionImpl).CreateOptions.DryRun) > 0 {
			return true, slice, nil
		}
		slice.ResourceVersion = fmt.Sprint(serial.Add(1))
		slice.Name = slice.GenerateName + slice.ResourceVersion
		return false, nil, nil
	})
	require.NoError(t, os.Mkdir(filepath.Join(n.dir, "plugins_registry"), 0o700))
	return n
}

// launch starts an instance of the driver, wired as the gpugraft command does it.
func (n *node) launch(id, nriSocket string) (driver *claims.Driver, stop func()) {
	log, metrics := logrus.StandardLogger(), prometheus.NewRegistry()
	auditLog, err := audit.New(audit.Options{Path: filepath.Join(n.dir, "audit.jsonl"), MaxFileSize: 1 << 24, MaxFiles: 2, Node: "node", Log: log})
	require.NoError(n.t, err)
	gpus := gpu.NewManager(gpu.Options{
		HostRoot: n.kernel.Root, StagingDir: filepath.Join(n.kernel.Root, "staged"), ProbeTimeout: time.Minute, ScanInterval: time.Second, Log: log,
		RunDir: n.runDir(), Recorded: true,
		ProbeCommand: []string{"env", sim.StateVariable + "=" + n.kernel.StateDir(), "GORACE=atexit_sleep_ms=0", os.Args[0], "probe"},
	})
	driver, err = claims.New(claims.Options{
		DriverName: driverName, NodeName: "node", BootID: "boot", InstanceID: id, KubeletDir: n.dir, StateDir: filepath.Join(n.dir, "state"),
		HostRoot: n.dir, Sysfs: os.DirFS(filepath.Join(n.kernel.Root, "sys")).(fs.ReadLinkFS), Client: n.client, GPUs: gpus, Log: log, Metrics: metrics,
		Offering: n.offering,
	})
	require.NoError(n.t, err)
	plugin := nri.New(nri.Options{
		Socket: nriSocket, StandbyDir: n.runDir(), CRISockets: []string{n.runtime.CRISocket}, Resolver: driver, Cluster: driver, Audit: auditLog, Log: log, Metrics: metrics,
	})
	ctx, cancel := context.WithCancel(context.Background())
	logCtx, stopLog := context.WithCancel(context.Background())
	var parts sync.WaitGroup
	parts.Go(func() { gpus.Run(ctx) })
	parts.Go(func() { auditLog.Run(logCtx) })
	parts.Go(func() { assert.NoError(n.t, driver.Run(ctx, plugin)) })
	parts.Go(func() { assert.NoError(n.t, plugin.Run(ctx)); stopLog() })
	stop = func() { cancel(); parts.Wait() }
	n.t.Cleanup(stop)
	return driver, stop
}

func (n *node) runDir() string { return filepath.Join(n.dir, "run") }

func (n *node) eventually(done func() bool) {
	n.t.Helper()
	require.Eventually(n.t, done, time.Minute, 5*time.Millisecond)
}

func (n *node) dial(socket string) *grpc.ClientConn {
	connection, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	require.NoError(n.t, err)
	n.t.Cleanup(func() { _ = connection.Close() })
	return connection
}

func (n *node) registrations() []string {
	sockets, _ := filepath.Glob(filepath.Join(n.dir, "plugins_registry/gpugraft-*"))
	return sockets
}

// register does the kubelet's side of registration, on the next new socket of gpugraft's.
func (n *node) register() drapb.DRAPluginClient {
	var socket string
	n.eventually(func() bool {
		for _, socket = range n.registrations() {
			info, err := os.Stat(socket)
			if err == nil && !slices.ContainsFunc(n.registered, func(old os.FileInfo) bool { return old.Name() == info.Name() && old.ModTime().Equal(info.ModTime()) }) {
				n.registered = append(n.registered, info)
				return true
			}
		}
		return false
	})
	registration := registerapi.NewRegistrationClient(n.dial(socket))
	info, err := registration.GetInfo(n.t.Context(), &registerapi.InfoRequest{})
	require.NoError(n.t, err)
	require.Equal(n.t, driverName, info.GetName())
	_, err = registration.NotifyRegistrationStatus(n.t.Context(), &registerapi.RegistrationStatus{PluginRegistered: true})
	require.NoError(n.t, err)
	connection := n.dial(info.GetEndpoint())
	connection.Connect()
	return drapb.NewDRAPluginClient(connection)
}

// published waits for the node's slice, and returns its devices.
func (n *node) published() (devices []resourceapi.Device) {
	n.eventually(func() bool {
		list, err := n.client.ResourceV1().ResourceSlices().List(n.t.Context(), metav1.ListOptions{})
		if err == nil && len(list.Items) == 1 && list.Items[0].Spec.Devices[0].Attributes != nil {
			devices = list.Items[0].Spec.Devices
		}
		return len(devices) > 0
	})
	return devices
}

// schedule makes a pod and its claim, with one name and UID for both.
func (n *node) schedule(name, device string) []*drapb.Claim {
	meta := metav1.ObjectMeta{Namespace: "team", Name: name, UID: types.UID(name)}
	assert.NoError(n.t, n.client.Tracker().Add(&resourceapi.ResourceClaim{ObjectMeta: meta, Status: resourceapi.ResourceClaimStatus{
		ReservedFor: []resourceapi.ResourceClaimConsumerReference{{UID: meta.UID}},
		Allocation: &resourceapi.AllocationResult{Devices: resourceapi.DeviceAllocationResult{
			Results: []resourceapi.DeviceRequestAllocationResult{{Request: "gpu", Driver: driverName, Pool: "node", Device: device}},
		}},
	}}))
	assert.NoError(n.t, n.client.Tracker().Add(&corev1.Pod{ObjectMeta: meta, Spec: corev1.PodSpec{
		NodeName:       "node",
		ResourceClaims: []corev1.PodResourceClaim{{Name: "gpu", ResourceClaimName: &name}},
		Containers:     []corev1.Container{{Name: "main", Resources: corev1.ResourceRequirements{Claims: []corev1.ResourceClaim{{Name: "gpu"}}}}},
	}}))
	return []*drapb.Claim{{Namespace: "team", Name: name, Uid: name}}
}
