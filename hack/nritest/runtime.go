// Package nritest is a container runtime for tests that need no root. Its NRI
// side is the real one, pkg/adaptation. Its containers are only records, which
// it also serves over CRI.
package nritest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containerd/nri/pkg/adaptation"
	"github.com/containerd/nri/pkg/api"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Runtime is safe for concurrent use.
type Runtime struct {
	NRISocket, CRISocket string
	// IgnoreStartErrors makes it start a container that a plugin refuses, as CRI-O does.
	IgnoreStartErrors bool

	ctx context.Context
	nri *adaptation.Adaptation
	cri *grpc.Server
	// synchronizations counts the attempts, and the one that NRI makes at its start.
	synchronizations atomic.Int32

	mu         sync.Mutex
	created    int
	pods       map[string]*api.PodSandbox
	containers map[string]*api.Container
}

// New starts a runtime that lasts as long as the test.
func New(t *testing.T) *Runtime {
	t.Helper()
	r, err := Listen(t.Context(), ShortTempDir(t))
	require.NoError(t, err)
	t.Cleanup(r.Close)
	return r
}

// Listen starts a runtime with its sockets in dir.
func Listen(ctx context.Context, dir string) (*Runtime, error) {
	r := &Runtime{
		NRISocket: filepath.Join(dir, "nri.sock"), CRISocket: filepath.Join(dir, "cri.sock"),
		ctx: ctx, cri: grpc.NewServer(), pods: map[string]*api.PodSandbox{}, containers: map[string]*api.Container{},
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", r.CRISocket)
	if err != nil {
		return nil, err
	}
	runtimeapi.RegisterRuntimeServiceServer(r.cri, &criServer{runtime: r})
	go func() { _ = r.cri.Serve(listener) }()
	return r, r.startNRI()
}

// Close ends the runtime.
func (r *Runtime) Close() { r.cri.Stop(); r.nri.Stop() }

// ShortTempDir returns a folder whose path leaves room for a socket's name.
func ShortTempDir(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("/tmp", "t")
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func (r *Runtime) startNRI() (err error) {
	synchronize := func(ctx context.Context, plugin adaptation.SyncCB) error {
		r.synchronizations.Add(1)
		pods, containers := r.snapshot()
		_, err := plugin(ctx, pods, slices.DeleteFunc(containers, func(c *api.Container) bool { return c.GetState() == api.ContainerState_CONTAINER_STOPPED }))
		return err
	}
	update := func(context.Context, []*api.ContainerUpdate) ([]*api.ContainerUpdate, error) { return nil, nil }
	none := filepath.Join(filepath.Dir(r.NRISocket), "none")
	r.nri, err = adaptation.New("test", "1.0", synchronize, update,
		adaptation.WithSocketPath(r.NRISocket), adaptation.WithPluginPath(none), adaptation.WithPluginConfigPath(none))
	if err != nil {
		return err
	}
	return r.nri.Start()
}

// Synchronizations returns how often a plugin has been sent the pods and containers.
func (r *Runtime) Synchronizations() int32 { return r.synchronizations.Load() - 1 }

func (r *Runtime) snapshot() (pods []*api.PodSandbox, containers []*api.Container) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, container := range r.containers {
		containers = append(containers, proto.CloneOf(container))
	}
	return slices.Collect(maps.Values(r.pods)), containers
}

// Get returns a container as it is now, or nil.
func (r *Runtime) Get(id string) *api.Container {
	_, container := r.change(id, func(*api.Container) {})
	return container
}

func (r *Runtime) change(id string, f func(*api.Container)) (*api.PodSandbox, *api.Container) {
	r.mu.Lock()
	defer r.mu.Unlock()
	container, ok := r.containers[id]
	if !ok {
		return nil, nil
	}
	f(container)
	return r.pods[container.GetPodSandboxId()], proto.CloneOf(container)
}

// Create makes a container in a pod, and returns its ID and the plugins' adjustment.
func (r *Runtime) Create(pod *api.PodSandbox, container *api.Container) (string, *api.ContainerAdjustment, error) {
	id, adjustment, _, err := r.TimedCreate(pod, container)
	return id, adjustment, err
}

// TimedCreate is Create, and also returns how long NRI took.
func (r *Runtime) TimedCreate(pod *api.PodSandbox, container *api.Container) (string, *api.ContainerAdjustment, time.Duration, error) {
	defer r.nri.BlockPluginSync().Unblock()
	pod, container = proto.CloneOf(pod), proto.CloneOf(container)
	r.mu.Lock()
	r.created++
	pod.Id, container.PodSandboxId, container.Id = pod.GetUid(), pod.GetUid(), fmt.Sprintf("%064x", r.created)
	container.Labels = map[string]string{
		"io.kubernetes.pod.namespace": pod.GetNamespace(), "io.kubernetes.pod.name": pod.GetName(), "io.kubernetes.pod.uid": pod.GetUid(),
	}
	r.pods[pod.GetId()] = pod
	r.mu.Unlock()

	// The runtime side applies each plugin's edits to the container of the request.
	request := &api.CreateContainerRequest{Pod: proto.CloneOf(pod), Container: container}
	began := time.Now()
	response, err := r.nri.CreateContainer(r.ctx, request)
	took := time.Since(began)
	if err != nil {
		return "", nil, took, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	container.State = api.ContainerState_CONTAINER_CREATED
	r.containers[container.GetId()] = container
	return container.GetId(), response.GetAdjust(), took, nil
}

// Start runs a container, unless a plugin refuses.
func (r *Runtime) Start(id string) error {
	defer r.nri.BlockPluginSync().Unblock()
	pod, container := r.change(id, func(*api.Container) {})
	if err := r.nri.StartContainer(r.ctx, &api.StartContainerRequest{Pod: pod, Container: container}); err != nil && !r.IgnoreStartErrors {
		return errors.Join(err, r.stop(id, 128))
	}
	pod, container = r.change(id, func(c *api.Container) {
		c.State, c.StartedAt = api.ContainerState_CONTAINER_RUNNING, time.Now().UnixNano()
	})
	return r.nri.PostStartContainer(r.ctx, &api.PostStartContainerRequest{Pod: pod, Container: container})
}

// InterruptStart is a Start that the kubelet cancels after the plugins have been asked.
func (r *Runtime) InterruptStart(id string) error {
	defer r.nri.BlockPluginSync().Unblock()
	pod, container := r.change(id, func(*api.Container) {})
	return errors.Join(r.nri.StartContainer(r.ctx, &api.StartContainerRequest{Pod: pod, Container: container}), r.stop(id, 128))
}

// Exit ends a container with the given status.
func (r *Runtime) Exit(id string, status int32) error {
	defer r.nri.BlockPluginSync().Unblock()
	return r.stop(id, status)
}

func (r *Runtime) stop(id string, status int32) error {
	pod, container := r.change(id, func(c *api.Container) { exit(c, status) })
	_, err := r.nri.StopContainer(context.Background(), &api.StopContainerRequest{Pod: pod, Container: container})
	return err
}

func exit(c *api.Container, status int32) {
	c.State, c.FinishedAt, c.ExitCode = api.ContainerState_CONTAINER_STOPPED, time.Now().UnixNano(), status
}

// AnnounceStop tells the plugins of a stop that did not happen.
func (r *Runtime) AnnounceStop(pod *api.PodSandbox, container *api.Container) error {
	_, err := r.nri.StopContainer(r.ctx, &api.StopContainerRequest{Pod: pod, Container: container})
	return err
}

// ExitUnannounced ends a container and tells no plugin.
func (r *Runtime) ExitUnannounced(id string) { r.change(id, func(c *api.Container) { exit(c, 0) }) }

// Forget removes a container and tells no plugin.
func (r *Runtime) Forget(id string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.containers, id)
}

// ForgetPod removes a pod's sandbox, and leaves its containers behind.
func (r *Runtime) ForgetPod(pod *api.PodSandbox) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.pods, pod.GetUid())
}
