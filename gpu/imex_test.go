package gpu_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sirupsen/logrus"
	"github.com/sirupsen/logrus/hooks/test"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/hack/nritest"
	"github.com/gpugraft/gpugraft/hack/nvidia"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/device"
)

func slot(number int, all bool) device.Use {
	return device.Use{Device: device.Device{Name: device.SlotName(0)}, Channel: device.Channel{Number: number, All: all, Domain: "job"}}
}

func busy() ([]device.Use, error) { return []device.Use{slot(5, false)}, nil }

func (n *node) rescan() {
	n.t.Helper()
	require.NoError(n.t, n.Load())
	_, err := n.scan()
	require.NoError(n.t, err)
}

func TestNodeHasACliqueOnlyWhereItsGPUsAgree(t *testing.T) {
	n := newNode(t, "H100+CLIQUE:2")
	for _, c := range []struct {
		change        func(first, second *sim.GPU)
		want, problem string
	}{
		{func(_, _ *sim.GPU) {}, sim.Clique, ""},
		{func(_, second *sim.GPU) { second.Fabric = sim.FabricInProgress }, sim.Clique, ""},
		{func(first, _ *sim.GPU) { first.FabricError = sim.InsufficientResources }, "", "is not known: it has failed to join"},
		{func(first, second *sim.GPU) {
			first.FabricError, second.Fabric, second.Clique = 0, sim.FabricCompleted, sim.Clique[:37]+"7"
		}, "", "different NVLink cliques"},
		{func(first, second *sim.GPU) { first.Clique, second.Clique = "", "" }, "", ""},
	} {
		c.change(&n.GPUs[0], &n.GPUs[1])
		n.rescan()
		inventory, _ := n.Inventory()
		clique, err := inventory.Clique()
		if assert.Equal(t, c.want, clique); c.problem == "" {
			assert.NoError(t, err)
		} else {
			assert.ErrorContains(t, err, c.problem)
		}
	}
}

func TestContainerGetsItsChannelUnderTodaysMajor(t *testing.T) {
	n := changeable(t, "H100+CLIQUE:1")
	given := func(uses ...device.Use) (nodes []string, warning string) {
		edits, err := n.Grant(uses, device.Container{})
		require.NoError(t, err)
		assert.Empty(t, edits.Mounts)
		for _, d := range edits.Devices {
			nodes = append(nodes, fmt.Sprint(filepath.Base(d.Path), " ", d.Major, ":", d.Minor))
		}
		return nodes, edits.Warning
	}
	was := n.ChannelMajor
	require.NoError(t, n.Renumber())
	n.Channels = 16
	n.rescan()
	require.NotEqual(t, was, n.ChannelMajor)
	nodes, warning := given(slot(5, false), slot(5, false))
	assert.Equal(t, []string{fmt.Sprintf("channel5 %d:5", n.ChannelMajor)}, nodes)
	assert.Empty(t, warning)
	_, warning = given(slot(9, false), slot(5, false))
	assert.Contains(t, warning, "CUDA uses only the lowest, 5")
	nodes, _ = given(slot(5, true))
	assert.Len(t, nodes, 16)
	nodes, warning = given(slot(0, false))
	assert.Empty(t, nodes)
	assert.Contains(t, warning, "in no NVLink clique")

	_, err := n.Prepare(t.Context(), []device.Use{slot(16, false)})
	assert.ErrorContains(t, err, "its NVreg_ImexChannelCount is 16")
	n.Channels = 0
	n.rescan()
	assert.ErrorContains(t, n.IMEX(t.Context()).Err, "IMEX is switched off")
}

func TestIMEXSaysWhatTheNodeLacks(t *testing.T) {
	n := changeable(t, "H100+CLIQUE:1")
	assert.ErrorContains(t, n.IMEX(t.Context()).Err, "from the NVIDIA driver 570.158.01, and this node has 550.163.01")
	n.opts.IMEX.HostSocket = "/run/imex.sock"
	n.rescan()
	err := n.IMEX(t.Context()).Err
	assert.ErrorContains(t, err, "IMEX_CMD_UNIX_DOMAIN_PATH=/run/imex.sock")
	assert.ErrorIs(t, err, device.ErrPassing)

	n.write("usr/bin/nvidia-imex-ctl", "#!/bin/sh\nprintf 'NOT_READY\\033[2J\\n'")
	require.NoError(t, os.Chmod(filepath.Join(n.Root, "usr/bin/nvidia-imex-ctl"), 0o755))
	n.rescan()
	assert.ErrorContains(t, n.IMEX(t.Context()).Err, `says "NOT_READY\x1b[2J"`)
	require.NoError(t, os.Remove(filepath.Join(n.Root, "usr/bin/nvidia-imex")))
	n.opts.StagingDir = t.TempDir()
	n.rescan()
	assert.ErrorContains(t, n.IMEX(t.Context()).Err, "install the package nvidia-imex")
}

// supervised is a node whose daemon the real supervisor runs.
type supervised struct {
	*node
	log *test.Hook
}

func withSupervisor(t *testing.T, body func(n supervised, start func())) {
	if os.Geteuid() != 0 {
		t.Skip("the daemon's mounts need root")
	}
	nvidia.Isolate(t, func() {
		n := changeable(t, "H100+CLIQUE:1", func(n *node) {
			n.Version, n.opts.RunDir = sim.IMEXVersion, nritest.ShortTempDir(t)
			require.NoError(t, sim.InstallFiles(t.Context(), n.Root, n.Version))
			require.NoError(t, n.Load())
		})
		require.NoError(t, os.Setenv(sim.StateVariable, n.StateDir())) // The process has only this test.
		log, hook := test.NewNullLogger()
		ctx, stop := context.WithCancel(context.Background())
		var running sync.WaitGroup
		defer running.Wait()
		defer stop()
		body(supervised{n, hook}, func() { running.Go(func() { assert.NoError(t, gpu.SuperviseIMEX(ctx, n.opts.RunDir, log)) }) })
	})
}

// is waits until the daemon's problem has a text, or for "" until it has none.
func (n supervised) is(problem string) (state device.IMEX) {
	n.t.Helper()
	require.EventuallyWithT(n.t, func(t *assert.CollectT) {
		if state = n.IMEX(n.t.Context()); problem == "" {
			assert.NoError(t, state.Err)
		} else {
			assert.ErrorContains(t, state.Err, problem)
		}
	}, time.Minute, 20*time.Millisecond)
	return state
}

func (n supervised) keep(clique string, demand device.Demand, addresses ...string) {
	n.t.Helper()
	peers := device.Peers{Clique: clique, Addresses: make([]string, 4)}
	copy(peers.Addresses, addresses)
	require.NoError(n.t, n.KeepIMEX(n.t.Context(), peers, demand))
}

func (n supervised) wrote(text string) int {
	return len(slices.DeleteFunc(n.log.AllEntries(), func(e *logrus.Entry) bool { return !strings.Contains(fmt.Sprint(e.Data["output"]), text) }))
}

func (n supervised) prepares() error {
	_, err := n.Prepare(n.t.Context(), []device.Use{slot(5, false)})
	return err
}

func TestDaemonHearsOfTwoPeersInQuickSuccession(t *testing.T) {
	withSupervisor(t, func(n supervised, start func()) {
		n.is("has no place among its clique's")
		n.keep(sim.Clique, nobody, "127.2.0.1")
		n.is("supervisor does not run")
		start()
		started := n.is("").Started
		require.NoError(t, n.prepares())
		for i, peers := range [][]string{{"127.2.0.1", "127.2.0.2"}, {"127.2.0.1", "127.2.0.2", "", "127.2.0.4"}} {
			n.keep(sim.Clique, busy, peers...)
			if i > 0 { // The last signal is fresh, so this one has to wait.
				assert.ErrorContains(t, n.prepares(), "has yet to be told")
			}
			require.Eventually(t, func() bool { return n.wrote("Reconnecting") == i+1 && n.prepares() == nil }, time.Minute, 20*time.Millisecond)
		}
		assert.Zero(t, n.wrote("too soon")+n.wrote("Cannot resolve"))
		hosts, err := os.ReadFile(filepath.Join(n.opts.RunDir, "imex/etc/hosts"))
		require.NoError(t, err)
		assert.Regexp(t, `127.2.0.2 imex-\w+-0001\n127.0.0.2 imex-\w+-0002\n127.2.0.4 imex-\w+-0003\n$`, string(hosts))
		assert.Equal(t, started, n.is("").Started)
	})
}

func TestDaemonIsReplacedOnlyWhileIdle(t *testing.T) {
	withSupervisor(t, func(n supervised, start func()) {
		n.keep(sim.Clique, nobody, "127.2.1.1")
		start()
		started := n.is("").Started

		moved := sim.Clique[:37] + "7"
		n.GPUs[0].Clique = moved
		require.NoError(t, n.Update())
		_, err := n.scan()
		require.NoError(t, err)
		n.keep(moved, busy, "127.2.1.1")
		n.keep("", busy)
		require.NoError(t, n.RetireIMEX(t.Context(), busy, func() error { t.Error("it was retired under a job"); return nil }))
		assert.Equal(t, started, n.is("the node now has "+moved).Started)
		assert.ErrorContains(t, n.prepares(), "when the node's last pod with a channel has gone")
		n.keep(moved, nobody, "127.2.1.1")
		assert.True(t, n.is("").Started.After(started))

		pid, _ := kernel.FindProcess("/", "nvidia-imex")
		number, err := strconv.Atoi(pid)
		require.NoError(t, err)
		started = n.is("").Started
		require.NoError(t, syscall.Kill(number, syscall.SIGKILL))
		require.Eventually(t, func() bool { state := n.IMEX(t.Context()); return state.Err == nil && state.Started.After(started) }, time.Minute, 20*time.Millisecond)

		require.NoError(t, n.RetireIMEX(t.Context(), nobody, func() error { return nil }))
		assert.ErrorContains(t, n.prepares(), "is being replaced")
		n.keep("", nobody)
		require.Eventually(t, func() bool { return n.Unload() == nil }, time.Minute, 20*time.Millisecond)
	})
}

func TestDaemonWaitsForTheHostsOwnToGo(t *testing.T) {
	withSupervisor(t, func(n supervised, start func()) {
		n.write("nodes", "127.2.2.2\n")
		n.write("config", "DAEMONIZE=0\nIMEX_NODE_CONFIG_FILE="+n.Root+"/nodes\n")
		n.write("proc/77/comm", "nvidia-imex\n")
		service := exec.CommandContext(t.Context(), filepath.Join(n.Root, "usr/bin/nvidia-imex"), "-c", n.Root+"/config")
		require.NoError(t, service.Start())
		require.Eventually(t, func() bool { _, err := os.Stat(n.StateDir() + "/imex/kernel"); return err == nil }, time.Minute, 20*time.Millisecond)
		n.keep(sim.Clique, nobody, "127.2.2.1")
		start()
		assert.ErrorContains(t, n.is("stop its nvidia-imex.service").Err, "session: it is in use")
		require.NoError(t, service.Process.Kill())
		_ = service.Wait()
		n.is("")
	})
}
