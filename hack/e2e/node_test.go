//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	draclient "k8s.io/dynamic-resource-allocation/client"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/internal/evidence"
	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/internal/audit"
)

// Paths on the node.
const (
	stateDir   = "/var/lib/gpugraft"
	auditLog   = "/var/log/gpugraft/audit.jsonl"
	auditLock  = "/var/log/gpugraft/.audit.jsonl.lock"
	reportsDir = "/var/log/reports"
)

// patience is how long anything may take. Tests that measure set their own limit, with allow.
var patience = 90 * time.Second

// allow returns a time limit for this node. A guest may have an emulated processor, and gets ten times as long.
func allow(limit time.Duration) time.Duration {
	if node.VM {
		return 10 * limit
	}
	return limit
}

// labNode reaches the lab through its API server and, for when that is away,
// through its files and its runtime.
type labNode struct {
	*lab.Node
	config *rest.Config
	kube   kubernetes.Interface
	// dra speaks v1 to the tests, and to the API server what that serves.
	dra *draclient.Client
	// The same two, with no limit on a call's time.
	watcher    kubernetes.Interface
	draWatcher *draclient.Client

	minor   uint
	hasDRA  bool
	runtime string
	// runtimeVersion is that of containerd or CRI-O.
	runtimeVersion *version.Version
}

// since reports whether Kubernetes is at least 1.minor.
func (n *labNode) since(minor uint) bool { return n.minor >= minor }

// need skips a test on a Kubernetes that lacks what it is about.
func need(t *testing.T, minor uint, feature string) {
	t.Helper()
	if !node.since(minor) {
		t.Skipf("Kubernetes has %s from 1.%d", feature, minor)
	}
}

// hasValidators reports whether the runtime's NRI is 0.10 or later.
func (n *labNode) hasValidators() bool {
	return n.runtimeVersion.AtLeast(map[string]*version.Version{"containerd": version.MajorMinor(2, 2), "crio": version.MajorMinor(1, 34)}[n.runtime])
}

var node labNode

func TestMain(m *testing.M) {
	if err := node.connect(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	m.Run()
}

func (n *labNode) connect() error {
	l, err := lab.Locate()
	if err != nil {
		return err
	}
	if n.Node, err = l.Node(lab.NodeName); err != nil {
		return err
	}
	if err := makeReportsDir(context.Background(), n.Node); err != nil {
		return err
	}
	patience = max(patience, allow(30*time.Second))
	opts, err := n.Options()
	if err != nil {
		return err
	}
	config, err := clientcmd.BuildConfigFromFlags("", n.Kubeconfig())
	if err != nil {
		return err
	}
	config.Dial, config.QPS, config.Proxy = n.Dial, -1, http.ProxyURL(nil)
	n.watcher = kubernetes.NewForConfigOrDie(config)
	config.Timeout = 20 * time.Second
	n.config, n.kube, n.runtime = config, kubernetes.NewForConfigOrDie(config), opts.Runtime
	n.dra, n.draWatcher = draclient.New(n.kube), draclient.New(n.watcher)

	kubelet, err := n.Version(context.Background(), lab.Kubelet)
	if err != nil {
		return err
	}
	n.minor, n.hasDRA = kubelet.Minor(), !opts.NoDRA
	n.runtimeVersion, err = n.Version(context.Background(), n.runtime)
	return err
}

func makeReportsDir(ctx context.Context, n *lab.Node) error {
	_, err := n.Run(ctx, "mkdir", "-p", "-m", "1777", reportsDir)
	return err
}

// Command runs a program on the node, but kubectl and helm beside the control plane, where they are fast.
func (n *labNode) Command(ctx context.Context, args ...string) *exec.Cmd {
	if args[0] == "kubectl" || args[0] == "helm" {
		return n.Lab.Command(ctx, args...)
	}
	return n.Exec(ctx, args...)
}

func (n *labNode) Output(ctx context.Context, args ...string) (string, error) {
	return checkout.Output(n.Command(ctx, args...))
}

func (n *labNode) audit() ([]audit.Record, error) { return evidence.ReadAudit(n.NodePath(auditLog)) }

// stored lists the files of the store.
func (n *labNode) stored() []string {
	claims, _ := filepath.Glob(n.NodePath(stateDir + "/claims/*.json"))
	pods, _ := filepath.Glob(n.NodePath(stateDir + "/pods/*.json"))
	return append(claims, pods...)
}

// withCRI calls the container runtime.
func withCRI[T any](call func(runtimeapi.RuntimeServiceClient) (T, error)) (T, error) {
	connection, err := grpc.NewClient("unix://"+node.CRISocket(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.DefaultConfig, MinConnectTimeout: patience}))
	if err != nil {
		var zero T
		return zero, err
	}
	defer connection.Close()
	return call(runtimeapi.NewRuntimeServiceClient(connection))
}

// running is a container that runs on the node.
type running struct {
	id, sandbox string
	startedAt   time.Time
	logPath     string
	PID         int        `json:"pid"`
	Spec        specs.Spec `json:"runtimeSpec"`
}

func listRunning(ctx context.Context, cri runtimeapi.RuntimeServiceClient, labels map[string]string) ([]*runtimeapi.Container, error) {
	list, err := cri.ListContainers(ctx, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{
		LabelSelector: labels, State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING},
	}})
	return list.GetContainers(), err
}

func inspect(ctx context.Context, cri runtimeapi.RuntimeServiceClient, container *runtimeapi.Container) (running, error) {
	response, err := cri.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: container.GetId(), Verbose: true})
	if err != nil {
		return running{}, err
	}
	status := response.GetStatus()
	found := running{id: container.GetId(), sandbox: container.GetPodSandboxId(), startedAt: time.Unix(0, status.GetStartedAt()), logPath: status.GetLogPath()}
	return found, json.Unmarshal([]byte(response.GetInfo()["info"]), &found)
}

// find returns the newest running container that has the given labels.
func find(ctx context.Context, labels map[string]string) (running, error) {
	return withCRI(func(cri runtimeapi.RuntimeServiceClient) (running, error) {
		containers, err := listRunning(ctx, cri, labels)
		var newest *runtimeapi.Container
		for _, container := range containers {
			if container.GetCreatedAt() > newest.GetCreatedAt() {
				newest = container
			}
		}
		if newest == nil {
			return running{}, errors.Join(err, fmt.Errorf("no running container has the labels %v", labels))
		}
		return inspect(ctx, cri, newest)
	})
}

// stopEnded stops the containers that the runtime lists as running though their process has ended.
func stopEnded(ctx context.Context) error {
	_, err := withCRI(func(cri runtimeapi.RuntimeServiceClient) (none struct{}, err error) {
		containers, err := listRunning(ctx, cri, nil)
		for _, container := range containers {
			found, inspectErr := inspect(ctx, cri, container)
			if inspectErr != nil || found.PID <= 0 {
				err = errors.Join(err, inspectErr)
				continue
			}
			if _, statErr := os.Stat(node.NodePath(fmt.Sprint("/proc/", found.PID))); os.IsNotExist(statErr) {
				_, stopErr := cri.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: found.id})
				err = errors.Join(err, stopErr)
			}
		}
		return none, err
	})
	return err
}

func findDriver(ctx context.Context) (running, error) {
	return find(ctx, map[string]string{"io.kubernetes.pod.namespace": lab.Namespace, "io.kubernetes.container.name": "gpugraft"})
}

// driverPods selects the driver's pods or DaemonSets, and not those of MPS.
var driverPods = metav1.ListOptions{LabelSelector: "app.kubernetes.io/name=gpugraft"}

func (r running) signal(ctx context.Context, name string) error {
	return node.Kill(ctx, name, strconv.Itoa(r.PID))
}

// exec runs a script in the container, and returns its output and exit status.
func (r running) exec(ctx context.Context, script string) (string, int32, error) {
	response, err := withCRI(func(cri runtimeapi.RuntimeServiceClient) (*runtimeapi.ExecSyncResponse, error) {
		return cri.ExecSync(ctx, &runtimeapi.ExecSyncRequest{ContainerId: r.id, Cmd: []string{"sh", "-c", script}, Timeout: int64(patience.Seconds() / 3)})
	})
	return string(response.GetStdout()) + string(response.GetStderr()), response.GetExitCode(), err
}

// get asks the container's HTTP port, and returns an error for any status but 200.
func (r running) get(ctx context.Context, path string) (string, error) {
	sandbox, err := withCRI(func(cri runtimeapi.RuntimeServiceClient) (*runtimeapi.PodSandboxStatusResponse, error) {
		return cri.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: r.sandbox})
	})
	if err != nil {
		return "", err
	}
	return httpGet(ctx, sandbox.GetStatus().GetNetwork().GetIp(), path)
}

func httpGet(ctx context.Context, ip, path string) (string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+ip+":8080"+path, nil)
	if err != nil {
		return "", err
	}
	client := http.Client{Timeout: allow(5 * time.Second), Transport: &http.Transport{DialContext: node.Dial, DisableKeepAlives: true}}
	response, err := client.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", path, response.Status, strings.TrimSpace(string(body)))
	}
	return string(body), err
}

func (r running) metric(ctx context.Context, name string) (float64, error) {
	text, err := r.get(ctx, "/metrics")
	match := regexp.MustCompile(`(?m)^` + regexp.QuoteMeta(name) + ` (\S+)$`).FindStringSubmatch(text)
	if match == nil {
		return 0, errors.Join(err, fmt.Errorf("the driver has no metric %s", name))
	}
	return strconv.ParseFloat(match[1], 64)
}

// log returns what the container has written, with the runtime's prefix on each line.
func (r running) log() string {
	text, _ := os.ReadFile(node.NodePath(r.logPath))
	return string(text)
}

func TestLabCannotWriteToTheHost(t *testing.T) {
	const path = "/gpugraft-lab-probe"
	_, err := node.Lab.Output(t.Context(), "env", "LC_ALL=C", "touch", path)
	if err == nil {
		_ = os.Remove(path)
	}
	require.ErrorContains(t, err, "Read-only file system")
}
