package mps

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/hack/nvidia"
	"github.com/gpugraft/gpugraft/hack/sim"
)

const (
	getLimit, setLimit = "get_default_device_pinned_mem_limit ", "set_default_device_pinned_mem_limit "
	// CUDA's statuses, as the client prints them.
	noDevice, connectionFailed = "100", "805"
)

// testDaemon is what NVIDIA's daemon does on a machine with no GPU. The simulated one must do the same.
func testDaemon(t *testing.T, root nvidia.Root) {
	n := newNode(t, root)
	for i := range n.kernel.GPUs {
		require.NoError(t, n.kernel.Lose(i))
	}

	order := n.order(1500, 0, 700)
	order.ThreadPercentage = new(33)
	limited := n.start("limited", order)
	for command, answer := range map[string]string{getLimit + "0": "1G", getLimit + "1": "", getLimit + "2": "700M", getThreads: "33.0", "get_server_list": ""} {
		assert.Equal(t, answer, n.ask(limited, command), command)
	}
	huge := n.start("huge", n.order(1<<43-1))
	assert.Equal(t, fmt.Sprint((1<<43-1)/1024, "G"), n.ask(huge, getLimit+"0"), "the largest limit that a claim can have")

	plain := n.start("plain", n.order(0))
	for _, step := range [][2]string{
		{getThreads, "100.0"},
		{"set_default_active_thread_percentage 0", "100.0"},
		{"set_default_active_thread_percentage 101", "100.0"},
		{"nonsense", `Unknown command "nonsense"`},
		{setLimit + order.Devices[0].UUID + " 5M\n" + getLimit + "0", ""},
		{setLimit + "0 1023M\n" + getLimit + "0", "1023M"},
		{setLimit + "0 1024M\n" + getLimit + "0", "1G"},
		{setLimit + "0 0M\n" + getLimit + "0", ""},
		{fmt.Sprintf("%s%d 7M\n%s%[2]d", setLimit, maxLimits-1, getLimit), "7M"},
		{fmt.Sprintf("%s%d 7M\n%s%[2]d", setLimit, maxLimits, getLimit), ""},
	} {
		assert.Equal(t, step[1], n.ask(plain, step[0]), step[0])
	}

	// The server is found and runs as the client's user. Its failure is told, and the daemon stays.
	assert.Zero(t, n.LastIncident("limited"))
	assert.Equal(t, connectionFailed, n.connect("limited", 1000))
	n.writes("limited", " for user 1000")
	assert.EventuallyWithT(t, func(t *assert.CollectT) {
		assert.Equal(t, "the MPS server has exited with status 1: Failed to start : no CUDA-capable device is detected", n.LastIncident("limited").Message)
	}, time.Minute, pollInterval)
	require.NoError(t, n.Check("limited"))

	// With no variable a client finds the daemon at the default path, and with an empty one it finds none.
	assert.Equal(t, connectionFailed, n.connectWith("--unset=CUDA_MPS_PIPE_DIRECTORY", "limited", 1000))
	assert.Equal(t, noDevice, n.connectWith("CUDA_MPS_PIPE_DIRECTORY=", "limited", 1000))

	// A daemon that is frozen serves no client, whatever its status says. It outlives the connections that were given up.
	n.freeze(n.pid("limited"))
	n.eventually(func() bool { return errors.Is(n.Check("limited"), os.ErrDeadlineExceeded) })
	require.NoError(t, syscall.Kill(n.pid("limited"), syscall.SIGCONT))
	n.eventually(func() bool { return n.Check("limited") == nil })
	assert.NotContains(t, n.LastIncident("limited").Message, "the MPS daemon has ended")

	// A daemon that dies comes back with its limits.
	require.NoError(t, syscall.Kill(n.pid("limited"), syscall.SIGKILL))
	n.eventually(func() bool {
		return strings.Contains(n.LastIncident("limited").Message, "the MPS daemon has ended with signal: killed") && n.Check("limited") == nil
	})
	assert.Equal(t, "700M", n.ask(limited, getLimit+"2"))

	order = n.order(0)
	order.MultiUser = true
	if root.Branch() < MultiUserBranch {
		require.ErrorContains(t, n.Start(t.Context(), "users", order), "exit status 1: Cannot find MPS control daemon process")
	} else {
		n.start("users", order)
		assert.Equal(t, connectionFailed, n.connect("users", 1000))
		n.writes("users", " for user 0")
	}

	require.NoError(t, n.Stop(t.Context(), "huge"))
	n.writes("huge", "Cmd:quit")
	n.writes("huge", "Exit with status")

	// A client that finds no daemon goes on without MPS.
	require.NoError(t, os.Remove(filepath.Join(n.PipeDir("plain"), "control")))
	assert.Equal(t, noDevice, n.connect("plain", 1000))
	require.ErrorIs(t, n.Check("plain"), errSilent)
	require.NoError(t, os.Symlink(filepath.Join(n.PipeDir("limited"), "control"), filepath.Join(n.PipeDir("plain"), "control")))
	require.ErrorIs(t, n.Check("plain"), errSilent, "a link leads nowhere")
	require.NoError(t, os.Remove(filepath.Join(n.PipeDir("plain"), "control")))
}

// pid returns a daemon's first process.
func (n *node) pid(name string) int {
	n.t.Helper()
	n.writes(name, "Starting control daemon")
	pid, err := strconv.Atoi(regexp.MustCompile(`(\d+)\] Starting control daemon`).FindStringSubmatch(n.written(name))[1])
	require.NoError(n.t, err)
	return pid
}

func TestSimulatedDaemonDoesAsNVIDIAs(t *testing.T) {
	for _, version := range []string{sim.DefaultVersion, "570.86"} {
		t.Run(version, func(t *testing.T) { simulated(t, version, testDaemon) })
	}
}

func TestClientOfAnyUserMeetsEachDevicesLimit(t *testing.T) {
	simulated(t, sim.DefaultVersion, func(t *testing.T, root nvidia.Root) {
		n := newNode(t, root)
		n.start("limited", n.order(1500, 0, 700))
		whole := n.kernel.GPUs[1].MemoryMiB
		for _, user := range []int{1000, 0} {
			assert.Equal(t, fmt.Sprint("0 1500 ", whole, " 700"), n.connect("limited", user))
		}
		assert.Zero(t, n.LastIncident("limited"))
	})
}

func TestDaemonHasTheOrdersNodesOrElseTheSupervisors(t *testing.T) {
	simulated(t, sim.DefaultVersion, func(t *testing.T, root nvidia.Root) {
		n := newNode(t, root)
		require.NoError(t, os.WriteFile("/dev/nvidia7", nil, 0o600))
		nodes := func(name string) (names []string) {
			dev := fmt.Sprintf("/proc/%d/root/dev/", n.pid(name))
			paths, _ := filepath.Glob(dev + "nvidia*")
			for _, path := range paths {
				names = append(names, strings.TrimPrefix(path, dev))
			}
			return names
		}
		order := n.order(0)
		order.Nodes = append(order.Nodes, Node{"/dev/nvidia-caps/nvidia-cap21", int64(n.kernel.CapsMajor), 21})
		n.start("new", order)
		assert.Equal(t, []string{"nvidia-caps", "nvidia-uvm", fmt.Sprint("nvidia", n.kernel.GPUs[0].Minor), "nvidiactl"}, nodes("new"))
		assert.NoFileExists(t, "/dev/nvidiactl")

		earlier := order
		earlier.Nodes = nil
		n.start("old", earlier)
		assert.Equal(t, []string{"nvidia7"}, nodes("old"))
		assert.Equal(t, connectionFailed, n.connect("old", 1000))

		moved := order
		moved.Nodes = order.Nodes[1:]
		assert.Equal(t, []bool{false, false, true}, []bool{order.replaces(earlier), earlier.replaces(order), moved.replaces(order)})
	})
}

func TestChangedOrderIsNotAnsweredByTheDaemonThatItReplaces(t *testing.T) {
	simulated(t, sim.DefaultVersion, func(t *testing.T, root nvidia.Root) {
		n := newNode(t, root)
		n.start("changed", n.order(5))
		n.start("changed", n.order(6, 7))
		assert.Equal(t, "0 6 7", n.connect("changed", 1000))
	})
}

func TestLimitThatWouldNotHoldIsRefused(t *testing.T) {
	simulated(t, sim.DefaultVersion, func(t *testing.T, root nvidia.Root) {
		n := newNode(t, root)
		early := n.start("early", n.order(5))
		n.connect("early", 0)
		require.ErrorContains(t, early.checkLimits(t.Context()), "started the MPS server before its limits were set")

		threads := n.start("threads", n.order(0))
		threads.order.ThreadPercentage = new(40)
		require.ErrorContains(t, threads.checkLimits(t.Context()), `has not taken the limit of 40% of the threads: it answers "100.0"`)

		require.NoError(t, n.kernel.Inject("mps-limit", sim.Fault{Error: 1}))
		require.ErrorContains(t, n.Start(t.Context(), "dropped", n.order(0, 2048)), `has not taken the memory limit of 2048Mi for gpu-1: it answers ""`)

		many := n.order(1)
		many.Devices = slices.Repeat(many.Devices, maxLimits+1)
		require.ErrorContains(t, n.Start(t.Context(), "many", many), "at most 32 devices")

		require.NoError(t, os.Remove(filepath.Join(n.files, "bin", serverProgram)))
		require.ErrorContains(t, n.Start(t.Context(), "serverless", n.order(0)), "driver lacks nvidia-cuda-mps-server")
	})
}
