package mps

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sirupsen/logrus/hooks/test"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/gpu/internal/driverfiles"
	"github.com/gpugraft/gpugraft/hack/nvidia"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/filelock"
)

// node has a supervisor, and a staged driver that is real or simulated. It needs nvidia.Isolate.
type node struct {
	Folder
	t      *testing.T
	kernel *sim.Kernel
	files  string
	log    *test.Hook
	client string
}

func newNode(t *testing.T, root nvidia.Root) *node {
	n := &node{Folder: FolderIn(t.TempDir()), t: t, client: filepath.Join(t.TempDir(), "client")}
	var err error
	// Any user must reach the simulator's state, but not the other folders.
	n.kernel, err = sim.NewKernel(sim.RootMount, "H100:3")
	require.NoError(t, err)
	n.kernel.Version = root.Version
	require.NoError(t, n.kernel.Load())

	found, err := driverfiles.Find(root.Dir, "/", root.Version)
	require.NoError(t, err)
	needed := found
	needed.Files = nil
	for _, file := range found.Files {
		if file.Capability == device.Compute && strings.Contains(file.Path, "cuda") {
			needed.Files = append(needed.Files, file)
		}
	}
	tree, err := needed.Stage(t.Context(), t.TempDir())
	require.NoError(t, err)
	n.files = tree.Dir
	output, err := exec.CommandContext(t.Context(), "gcc", "-o", n.client, "testdata/client.c", "-ldl").CombinedOutput()
	require.NoError(t, err, "%s", output)

	log, hook := test.NewNullLogger()
	n.log = hook
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { assert.NoError(t, Supervisor{n.Folder, log}.Run(ctx)) })
	t.Cleanup(func() {
		names, _ := n.Orders.Keys()
		for _, name := range names {
			assert.NoError(t, n.Stop(ctx, name))
		}
		n.eventually(func() bool { homes, _ := os.ReadDir(filepath.Join(n.dir, "daemons")); return len(homes) == 0 })
		cancel()
		running.Wait()
	})
	n.eventually(func() bool { return filelock.Exclusive(n.limitsLockPath()) })
	return n
}

// simulated runs a test on a simulated driver.
func simulated(t *testing.T, version string, test func(*testing.T, nvidia.Root)) {
	if os.Geteuid() != 0 {
		t.Skip("an MPS daemon's mounts need root")
	}
	nvidia.Isolate(t, func() {
		root := nvidia.Root{Dir: t.TempDir(), Version: version}
		require.NoError(t, sim.InstallFiles(t.Context(), root.Dir, version))
		test(t, root)
	})
}

func (n *node) eventually(done func() bool) {
	n.t.Helper()
	require.Eventually(n.t, done, time.Minute, pollInterval)
}

// order is for the first GPUs, with the given memory limits in MiB.
func (n *node) order(limits ...int64) Order {
	k := n.kernel
	order := Order{Files: n.files, Nodes: []Node{{"/dev/nvidiactl", int64(k.Major), 255}, {"/dev/nvidia-uvm", int64(k.UVMMajor), 0}}}
	for i, limit := range limits {
		order.Devices = append(order.Devices, Device{Name: fmt.Sprint("gpu-", i), UUID: k.GPUs[i].UUID, MemoryLimit: limit << 20})
		order.Nodes = append(order.Nodes, Node{fmt.Sprint("/dev/nvidia", k.GPUs[i].Minor), int64(k.Major), int64(k.GPUs[i].Minor)})
	}
	return order
}

// start returns the daemon, to be asked.
func (n *node) start(name string, order Order) daemon {
	n.t.Helper()
	require.NoError(n.t, n.Start(n.t.Context(), name, order))
	return daemon{Folder: n.Folder, name: name, order: order}
}

func (n *node) ask(d daemon, commands ...string) string {
	n.t.Helper()
	answer, err := d.ask(n.t.Context(), commands...)
	require.NoError(n.t, err)
	return answer
}

// connect runs a client of a daemon as a container would, and returns what it prints.
func (n *node) connect(name string, user int) string {
	n.t.Helper()
	return n.connectWith("CUDA_MPS_PIPE_DIRECTORY=/mnt/pipe", name, user)
}

// connectWith takes an argument for env. The pipes are at CUDA's default path too, read-only.
func (n *node) connectWith(env, name string, user int) string {
	n.t.Helper()
	const script = `mount -t tmpfs -o mode=755 tmpfs /mnt && mkdir /mnt/pipe /mnt/files && cp "$1" /mnt &&
		mount --bind "$2" /mnt/files && mount --bind "$3" /mnt/pipe && mount --bind "$4" /dev/shm && touch /dev/nvidia-uvm &&
		mount -t tmpfs tmpfs /tmp && mkdir /tmp/nvidia-mps && mount --bind -o ro /mnt/pipe /tmp/nvidia-mps &&
		exec env "$6" LD_LIBRARY_PATH=/mnt/files/lib64 setpriv --reuid "$5" --regid "$5" --clear-groups /mnt/client`
	output, err := exec.CommandContext(n.t.Context(), "unshare", "--mount", "sh", "-c", script, "sh", n.client, n.files, n.PipeDir(name), n.ShmDir(name), fmt.Sprint(user), env).CombinedOutput()
	require.NoError(n.t, err, "%s", output)
	return string(output)
}

// written returns what a daemon and its servers have written to the supervisor's log.
func (n *node) written(name string) (text string) {
	for _, entry := range n.log.AllEntries() {
		if entry.Data["daemon"] == name {
			text += fmt.Sprintln(entry.Data["output"])
		}
	}
	return text
}

func (n *node) writes(name, text string) {
	n.t.Helper()
	assert.EventuallyWithT(n.t, func(t *assert.CollectT) { assert.Contains(t, n.written(name), text) }, time.Minute, pollInterval)
}
