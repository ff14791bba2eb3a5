// Package cri does what NRI cannot: list containers that have exited, look at
// them while the plugin is not connected, and stop them.
package cri

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/nri/internal/containers"
)

// CallTimeout bounds background calls to the runtime and the audit log.
const CallTimeout = 10 * time.Second

// maxMessageSize is the kubelet's own limit.
const maxMessageSize = 16 << 20

// State is where a container is in its life.
type State = runtimeapi.ContainerState

// The states that can be acted on.
const (
	Created = runtimeapi.ContainerState_CONTAINER_CREATED
	Running = runtimeapi.ContainerState_CONTAINER_RUNNING
	Exited  = runtimeapi.ContainerState_CONTAINER_EXITED
)

// ErrNeverAnswered means that no socket has served CRI since the client was made.
var ErrNeverAnswered = errors.New("no container runtime answers")

// Client is a connection to the container runtime. It is safe for concurrent use.
type Client struct {
	sockets []string

	mu         sync.Mutex
	connection *grpc.ClientConn
}

// New returns a client for the first of the sockets that serves CRI.
func New(sockets []string) *Client { return &Client{sockets: sockets} }

// Dial returns a connection to a CRI socket, which is made on first use.
func Dial(socket string) (*grpc.ClientConn, error) {
	return grpc.NewClient("unix://"+socket,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 2, MaxDelay: 200 * time.Millisecond},
			MinConnectTimeout: 5 * time.Second,
		}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessageSize)))
}

// service connects on first use. After that gRPC reconnects by itself.
func (c *Client) service(ctx context.Context) (runtimeapi.RuntimeServiceClient, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := 0; c.connection == nil; i++ {
		if i == len(c.sockets) {
			return nil, fmt.Errorf("%w at %s; set --cri-socket", ErrNeverAnswered, strings.Join(c.sockets, ", "))
		}
		connection, err := Dial(c.sockets[i])
		if err != nil {
			return nil, err
		}
		if _, err := runtimeapi.NewRuntimeServiceClient(connection).Version(ctx, &runtimeapi.VersionRequest{}); err == nil {
			c.connection = connection
		} else {
			_ = connection.Close()
		}
	}
	return runtimeapi.NewRuntimeServiceClient(c.connection), nil
}

// Close ends the connection.
func (c *Client) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.connection != nil {
		_ = c.connection.Close()
	}
}

// Container is an entry of the runtime's list.
type Container struct {
	device.Container
	State     State
	CreatedAt int64
}

// Listing is what the runtime has.
type Listing struct {
	Containers []Container
	Sandboxes  []*runtimeapi.PodSandbox
	// LivePods holds the UIDs of the pods in which a container can still start.
	LivePods map[string]bool
}

// List returns every container, whatever its state.
//
// One that was never started, and whose sandbox has stopped, counts as exited.
// containerd leaves such containers behind when it dies in mid-start, and
// nothing ever removes them.
func (c *Client) List(ctx context.Context) (Listing, error) {
	service, err := c.service(ctx)
	if err != nil {
		return Listing{}, err
	}
	listed, err := service.ListContainers(ctx, &runtimeapi.ListContainersRequest{})
	if err != nil {
		return Listing{}, fmt.Errorf("list the containers: %w", err)
	}
	sandboxes, err := service.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{})
	if err != nil {
		return Listing{}, fmt.Errorf("list the pod sandboxes: %w", err)
	}
	listing := Listing{Sandboxes: sandboxes.GetItems(), LivePods: map[string]bool{}}
	byID := map[string]*runtimeapi.PodSandbox{}
	for _, sandbox := range sandboxes.GetItems() {
		byID[sandbox.GetId()] = sandbox
		if isReady(sandbox) {
			listing.LivePods[sandbox.GetMetadata().GetUid()] = true
		}
	}
	for _, container := range listed.GetContainers() {
		sandbox, state, labels := byID[container.GetPodSandboxId()], container.GetState(), container.GetLabels()
		if state == Created && !isReady(sandbox) {
			state = Exited
		}
		// The kubelet sets these labels itself, and they outlast the sandbox.
		pod := device.Pod{Namespace: labels["io.kubernetes.pod.namespace"], Name: labels["io.kubernetes.pod.name"], UID: labels["io.kubernetes.pod.uid"]}
		listing.Containers = append(listing.Containers, Container{State: state, CreatedAt: container.GetCreatedAt(), Container: device.Container{
			Pod: pod, Name: container.GetMetadata().GetName(), ID: container.GetId(), Static: containers.IsStatic(sandbox.GetAnnotations()),
		}})
	}
	return listing, nil
}

func isReady(sandbox *runtimeapi.PodSandbox) bool {
	return sandbox != nil && sandbox.GetState() == runtimeapi.PodSandboxState_SANDBOX_READY
}

// Details are one container's status and its final OCI spec.
type Details struct {
	Runtime               audit.Runtime
	State                 State
	Image                 string
	StartedAt, FinishedAt time.Time
	ExitCode              int32
	Spec                  *specs.Spec
	// PID is its first process, on the node.
	PID int
}

// Inspect returns a container's details. containerd and CRI-O put the spec in
// the same place of the verbose status.
func (c *Client) Inspect(ctx context.Context, id string) (Details, error) {
	service, err := c.service(ctx)
	if err != nil {
		return Details{}, err
	}
	version, err := service.Version(ctx, &runtimeapi.VersionRequest{})
	if err != nil {
		return Details{}, err
	}
	response, err := service.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: id, Verbose: true})
	if err != nil {
		return Details{}, err
	}
	var info struct {
		Spec *specs.Spec `json:"runtimeSpec"`
		PID  int         `json:"pid"`
	}
	if err := json.Unmarshal([]byte(response.GetInfo()["info"]), &info); err != nil || info.Spec == nil {
		return Details{}, errors.Join(errors.New("the runtime does not show the container's OCI spec"), err)
	}
	status := response.GetStatus()
	return Details{
		Runtime: audit.Runtime{Name: version.GetRuntimeName(), Version: version.GetRuntimeVersion()},
		State:   status.GetState(), Image: status.GetImage().GetImage(), Spec: info.Spec, PID: info.PID,
		StartedAt: containers.Time(status.GetStartedAt()), FinishedAt: containers.Time(status.GetFinishedAt()), ExitCode: status.GetExitCode(),
	}, nil
}

// Kill ends a container and waits until the runtime agrees. CRI-O sends SIGTERM
// even when no grace is given, and a container that then exits with 0 makes its
// pod pass for a success. So SIGKILL comes first.
func (c *Client) Kill(ctx context.Context, id string, pid int) error {
	killIfIn(id, pid)
	service, err := c.service(ctx)
	if err == nil {
		_, err = service.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: id})
	}
	return err
}

// killIfIn signals a process only if it is in the container's cgroup. The
// number may have been reused, or belong to another PID namespace.
func killIfIn(id string, pid int) {
	process, err := os.FindProcess(pid) // It holds a pidfd, so the check below is of this process.
	if err != nil {
		return
	}
	defer func() { _ = process.Release() }()
	if cgroups, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid)); id != "" && strings.Contains(string(cgroups), id) {
		_ = process.Kill()
	}
}
