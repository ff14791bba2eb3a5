package hollow

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/containerd/nri/pkg/api"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/gpugraft/gpugraft/hack/image"
	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/nritest"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/serving"
)

// Node is a place for one driver.
type Node struct {
	Name, Dir string
	Kernel    *sim.Kernel
	// Account has the driver's credentials.
	Account kubernetes.Interface
	// Runtime is nil on a node that has the lab's own.
	Runtime *nritest.Runtime
	// Plugin is nil until Start.
	*Plugin
	// Channels is nil until StartWithChannels.
	Channels *Plugin
	hostRoot string
}

// NewNode makes a node with the cards of a spec such as "H100:8". With no spec it
// has the lab's cards and runtime. Its driver will reach the API server through server.
func (c *Cluster) NewNode(ctx context.Context, name, gpus string, server *rest.Config) (*Node, error) {
	n := &Node{Name: name, Dir: filepath.Join(c.Dir, name), hostRoot: "/"}
	object, err := c.AddNode(ctx, name)
	if err != nil {
		return nil, err
	}
	bound := &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Node", Name: name, UID: object.UID}
	if err := errors.Join(checkout.WriteFiles(n.Dir, map[string]string{"plugins_registry/": "", "root/": ""}), c.writeKubeconfig(ctx, "gpugraft", bound, server, n.Path("kubeconfig"))); err != nil {
		return nil, err
	}
	if n.Account, _, err = connect(n.Path("kubeconfig")); err != nil {
		return nil, err
	}
	labs, err := sim.OpenKernel(lab.SimHome)
	if err != nil {
		return nil, err
	} else if gpus == "" {
		n.Kernel, labs.Root = labs, lab.SimHome
		return n, nil
	}
	n.hostRoot = n.Path("root")
	if n.Kernel, err = sim.NewKernel(n.hostRoot, gpus); err != nil {
		return nil, err
	}
	n.Kernel.Version = labs.Version
	if err := errors.Join(n.Kernel.Load(), checkout.Run(exec.CommandContext(ctx, "cp", "-a", lab.DriverHome+"/usr", n.hostRoot))); err != nil {
		return nil, err
	}
	n.Runtime, err = nritest.Listen(ctx, n.hostRoot)
	return n, err
}

// Path returns a file in the node's folder.
func (n *Node) Path(name string) string { return filepath.Join(n.Dir, name) }

// RunDir is on a tmpfs, as on a real node.
func (n *Node) RunDir() string {
	return filepath.Join("/run", filepath.Base(filepath.Dir(n.Dir)), n.Name)
}

// Env is what a process needs to find the node's simulated cards.
func (n *Node) Env() []string { return []string{sim.StateVariable + "=" + n.Kernel.StateDir()} }

// Start runs `gpugraft run` with the image's defaults and the given flags, and registers it.
func (n *Node) Start(ctx context.Context, binary string, flags ...string) error {
	process, err := n.spawn(ctx, "log", binary, "run", flags)
	if err == nil {
		n.Plugin, err = Register(ctx, process, n.Path("plugins_registry"))
	}
	return err
}

// StartWithChannels is Start with compute domains on.
func (n *Node) StartWithChannels(ctx context.Context, binary string, flags ...string) error {
	err := n.Start(ctx, binary, append(flags, "--compute-domains-namespace="+lab.Namespace)...)
	if err == nil {
		n.Channels, err = register(ctx, n.Process, n.Path("plugins_registry"), device.ChannelDriver)
	}
	return err
}

// StartIMEX runs `gpugraft imex`.
func (n *Node) StartIMEX(ctx context.Context, binary string) (*Process, error) {
	return Spawn(ctx, n.Path("imex.log"), append(n.Env(), image.Processors), binary, "imex", "--helper="+binary+"-helper", "--run-dir="+n.RunDir())
}

// StartStandby runs `gpugraft standby`, and waits until it is connected. The driver needs the flag --standby.
func (n *Node) StartStandby(ctx context.Context, binary string) (*Process, error) {
	process, err := n.spawn(ctx, "standby.log", binary, "standby", nil)
	if err != nil {
		return nil, err
	}
	return process, lab.Poll(ctx, Patience, func(context.Context) error {
		if !serving.Standby.Connected(n.RunDir()) {
			return errors.Join(errors.New("the standby is not connected"), process.Exited())
		}
		return nil
	})
}

func (n *Node) spawn(ctx context.Context, log, binary, command string, flags []string) (*Process, error) {
	if n.Runtime != nil {
		flags = append(flags, "--nri-socket=/"+filepath.Base(n.Runtime.NRISocket), "--cri-socket=/"+filepath.Base(n.Runtime.CRISocket))
	}
	return Spawn(ctx, n.Path(log), append(n.Env(), image.Processors), slices.Concat([]string{
		binary, command, "--helper=" + binary + "-helper", "--node-name=" + n.Name, "--kubeconfig=" + n.Path("kubeconfig"), "--host-root=" + n.hostRoot, "--kubelet-dir=" + n.Dir,
		"--state-dir=" + n.Path("state"), "--run-dir=" + n.RunDir(), "--audit-log=" + n.Path("audit/audit.jsonl"), "--http-address=127.0.0.1:0",
	}, flags)...)
}

// Close ends the driver and the runtime.
func (n *Node) Close() {
	n.Stop()
	n.Channels.Stop()
	if n.Runtime != nil {
		n.Runtime.Close()
	}
}

// Describe returns a pod and its first container as a runtime shows them to NRI,
// with the variables and mounts that the kubelet and containerd give any container.
func Describe(pod *corev1.Pod) (*api.PodSandbox, *api.Container) {
	container := &api.Container{
		Name: pod.Spec.Containers[0].Name, Args: []string{"sleep", "3600"}, Env: []string{"PATH=/usr/bin", "HOSTNAME=" + pod.Name},
		Annotations: map[string]string{"io.kubernetes.cri.image-name": pod.Spec.Containers[0].Image, "io.kubernetes.cri.sandbox-uid": string(pod.UID)},
		Linux:       &api.LinuxContainer{Resources: &api.LinuxResources{Devices: []*api.LinuxDeviceCgroup{{Allow: false, Access: "rwm"}}}},
	}
	for _, name := range []string{"SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTPS", "PORT", "PORT_443_TCP", "PORT_443_TCP_PROTO", "PORT_443_TCP_PORT", "PORT_443_TCP_ADDR"} {
		container.Env = append(container.Env, "KUBERNETES_"+name+"=tcp://10.96.0.1:443")
	}
	for _, kernel := range [][2]string{{"/proc", "proc"}, {"/dev", "tmpfs"}, {"/dev/pts", "devpts"}, {"/dev/mqueue", "mqueue"}, {"/sys", "sysfs"}, {"/sys/fs/cgroup", "cgroup"}} {
		container.Mounts = append(container.Mounts, &api.Mount{Destination: kernel[0], Type: kernel[1], Source: kernel[1], Options: []string{"nosuid"}})
	}
	for _, path := range []string{"/etc/hosts", "/dev/termination-log", "/etc/hostname", "/etc/resolv.conf", "/dev/shm", "/var/run/secrets/kubernetes.io/serviceaccount"} {
		container.Mounts = append(container.Mounts, &api.Mount{Destination: path, Type: "bind", Source: "/var/lib/kubelet/pods/" + string(pod.UID) + path, Options: []string{"rbind", "rprivate", "rw"}})
	}
	return &api.PodSandbox{Namespace: pod.Namespace, Name: pod.Name, Uid: string(pod.UID), Labels: pod.Labels}, container
}

// CheckGPUs returns an error unless an adjustment has the nodes of exactly the named whole GPUs.
func (n *Node) CheckGPUs(adjustment *api.ContainerAdjustment, devices ...string) error {
	for _, gpu := range n.Kernel.GPUs {
		path := fmt.Sprint("/dev/nvidia", gpu.Minor)
		given := slices.ContainsFunc(adjustment.GetLinux().GetDevices(), func(d *api.LinuxDevice) bool { return d.GetPath() == path })
		if given != slices.Contains(devices, sim.DeviceName(gpu.PCIAddress)) {
			return fmt.Errorf("a container on %s with the devices %v has %s: %t", n.Name, devices, path, given)
		}
	}
	return nil
}
