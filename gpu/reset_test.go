package gpu_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/device"
)

// resettable returns a node that is not started yet, whose driver tells its recovery action.
func resettable(t *testing.T, gpus string) *node {
	needPrivilege(t)
	n := newNode(t, gpus)
	n.Version = newerVersion
	require.NoError(t, errors.Join(n.Load(), sim.InstallFiles(t.Context(), n.Root, n.Version)))
	n.wrapSMI()
	n.opts.RunDir, n.opts.Health.Dir, n.opts.Health.Watch, n.opts.ScanInterval = t.TempDir(), t.TempDir(), true, 300*time.Millisecond
	n.opts.Health.SelfTestCommand = slices.Concat([]string{"/usr/bin/env"}, n.variables(), []string{os.Args[0], "selftest"})
	return n
}

// first waits until the first card is as wanted.
func (n *node) first(what string, wanted func(device.GPU) bool) device.GPU {
	n.t.Helper()
	return n.await(what, func(i device.Inventory, _ error) bool { return len(i.All()) > 0 && wanted(i.All()[0]) }).All()[0]
}

func (n *node) needs(action device.RecoveryAction) device.GPU {
	n.t.Helper()
	return n.first(fmt.Sprintf("the action %q", action), func(card device.GPU) bool { return card.RecoveryAction == action })
}

// reset returns the steps that were told.
func (n *node) reset(card device.GPU, automatic bool) (steps []string, err error) {
	err = n.Manager.Reset(n.t.Context(), card, device.ResetRequest{
		Automatic: automatic, Demand: nobody, Unclaimed: func() error { return nil },
		Done: func() { steps = append(steps, "done") }, Tested: func() { steps = append(steps, "tested") },
	})
	return steps, err
}

func (n *node) now() device.GPU {
	inventory, _ := n.Inventory()
	return inventory.All()[0]
}

// shapes has what a reset must keep of the first card's partitions.
func (n *node) shapes() (shapes []string) {
	for _, p := range n.partitions() {
		shapes = append(shapes, fmt.Sprint(p.Profile, p.Start, len(p.UUIDs)))
	}
	return shapes
}

func TestResetEndsTheFaultAndKeepsTheSetupAndTheNeighbours(t *testing.T) {
	for model, handMade := range map[string]string{"H100": "", "H100+MIG": "3g.40gb", "A100+MIG": "3g.20gb", "A100-80GB+MIG": ""} {
		t.Run(model, func(t *testing.T) {
			n := resettable(t, model+":1,L4:1")
			if handMade != "" {
				require.NoError(t, errors.Join(n.AddPartition(0, handMade, 4, 1, 2), n.AddPartition(0, handMade, 0, 0)))
			}
			require.NoError(t, errors.Join(n.Configure(0, 3, 2), n.SetPower(0, 300_000, 0), n.Inject("cuLaunchKernel.gpu1", sim.Fault{Error: sim.Unknown})))
			_, err := n.AddProcess(1, "", 4242)
			require.NoError(t, err)
			before, err := n.State(0)
			require.NoError(t, err)
			shapes := n.shapes()
			n.start().holds(0, 1)
			require.NoError(t, errors.Join(n.RaiseXID(0, 119, true), n.RaiseECC(0)))

			steps, err := n.reset(n.needs(device.ResetGPU), true)
			require.NoError(t, err)
			assert.Equal(t, []string{"done", "tested"}, steps)
			after, err := n.State(0)
			require.NoError(t, err)
			assert.Equal(t, before, after)
			assert.Equal(t, shapes, n.shapes())
			n.holds(0, 1)
			time.Sleep(3 * n.opts.ScanInterval)
			_, troubled := n.now().Trouble()
			assert.False(t, troubled, "%+v", n.now())
			assert.Len(t, n.now().MIG.HandMade(), len(shapes))

			require.NoError(t, n.RaiseXID(0, 119, true))
			relapsed := n.needs(device.ResetGPU)
			assert.Contains(t, relapsed.Quarantine.Reason, "again within a day")
			steps, err = n.reset(relapsed, true)
			assert.Empty(t, steps, err)
			require.NoError(t, n.Load()) // As a reboot does.
			assert.Equal(t, relapsed.Quarantine, n.needs("").Quarantine)
		})
	}
}

func TestRecoveryActionFollowsTheDriverAndTheXID(t *testing.T) {
	for name, c := range map[string]struct {
		raise func(*node) error
		want  device.RecoveryAction
	}{
		"drain and reset":  {func(n *node) error { return n.SetRecoveryAction(0, 4) }, device.ResetGPU},
		"node reboot":      {func(n *node) error { return n.SetRecoveryAction(0, 2) }, device.RebootNode},
		"bus reset":        {func(n *node) error { return n.SetRecoveryAction(0, 6) }, device.RebootNode},
		"an XID alone":     {func(n *node) error { return n.RaiseXID(0, 95, false) }, device.ResetGPU},
		"off the bus":      {func(n *node) error { return n.RaiseXID(0, 79, false) }, device.RebootNode},
		"an unknown XID":   {func(n *node) error { return n.RaiseXID(0, 999, false) }, ""},
		"lost with no XID": {func(n *node) error { return n.Lose(0) }, ""},
	} {
		t.Run(name, func(t *testing.T) {
			n := resettable(t, "H100:1").start()
			n.holds(0)
			n.unwatched(watched)
			require.NoError(t, c.raise(n))
			card := n.first("its fault", func(card device.GPU) bool { return card.Fault.Kind != "" })
			assert.Equal(t, c.want, card.RecoveryAction)
			require.NoError(t, errors.Join(n.Kernel.Reset(0), n.Clear(card)))
			assert.Empty(t, n.first("its recovery", func(card device.GPU) bool { return card.Fault.Kind == "" }).RecoveryAction)
		})
	}
}

func TestResetThatFailsLeavesAFaultForAReboot(t *testing.T) {
	for cause, c := range map[string]struct {
		target string
		fault  sim.Fault
	}{
		"is not supported":         {"gpu-reset", sim.Fault{Error: sim.NotSupported}},
		"Error encountered":        {"gpu-reset", sim.Fault{Error: sim.Unknown}},
		"nvidia-smi --gpu-reset: ": {"gpu-reset", sim.Fault{Delay: time.Hour}},
		"its self-test has failed": {"cuLaunchKernel", sim.Fault{Corrupt: true}},
		"restore its power limit":  {"nvmlDeviceSetPowerManagementLimit", sim.Fault{Error: sim.Unknown}},
	} {
		t.Run(cause, func(t *testing.T) {
			n := resettable(t, "H100:2")
			n.opts.ProbeTimeout = 10 * time.Second
			require.NoError(t, errors.Join(n.Inject(c.target, c.fault), n.SetPower(0, 300_000, 0), n.RaiseXID(0, 119, true)))
			steps, err := n.reset(n.start().needs(device.ResetGPU), true)
			require.ErrorContains(t, err, cause)
			require.NotErrorIs(t, err, device.ErrPassing)
			assert.NotContains(t, steps, "tested")
			time.Sleep(3 * n.opts.ScanInterval)
			assert.Equal(t, device.RebootNode, n.now().RecoveryAction)
			assert.Empty(t, n.now().Quarantine)
			require.NoError(t, n.Load())
			n.first("its recovery", func(card device.GPU) bool { return card.Fault.Kind == "" })
		})
	}
}

func TestSoundGPUThatTakesNoResetStaysOffered(t *testing.T) {
	n := resettable(t, "L4:1")
	require.NoError(t, n.Inject("gpu-reset", sim.Fault{Error: sim.NotSupported}))
	_, err := n.reset(n.start().offers(1).GPUs[0], false)
	require.ErrorContains(t, err, "is not supported")
	_, troubled := n.now().Trouble()
	assert.False(t, troubled)
}

// holderOf adds a container's process, which has a device node open.
func (n *node) holderOf(pid int, command, path string) {
	n.write(fmt.Sprintf("proc/%d/comm", pid), command+"\n")
	n.write(fmt.Sprintf("proc/%d/cgroup", pid), "0::/"+strings.Repeat("ab", 32)+"\n")
	require.NoError(n.t, errors.Join(os.Mkdir(fmt.Sprintf("%s/proc/%d/fd", n.Root, pid), 0o755), os.Symlink(path, fmt.Sprintf("%s/proc/%d/fd/3", n.Root, pid))))
}

// holder has a card open, through a node of its own.
func (n *node) holder(pid int, command string, card int) {
	own := filepath.Join(n.t.TempDir(), "dev/gpu")
	require.NoError(n.t, errors.Join(os.Mkdir(filepath.Dir(own), 0o755), unix.Mknod(own, unix.S_IFCHR, int(unix.Mkdev(uint32(n.Major), uint32(n.GPUs[card].Minor))))))
	n.holderOf(pid, command, own)
}

func TestResetNamesWhatHoldsTheGPUAndChangesNothing(t *testing.T) {
	n := resettable(t, "H100:2")
	require.NoError(t, errors.Join(n.RaiseXID(0, 119, true), n.Inject("gpu-reset", sim.Fault{Times: 1})))
	n.holder(7, "dcgm-exporter", 0)
	n.holder(8, "neighbour", 1)
	n.holder(9, "nvidia-persiste", 0)
	card := n.start().needs(device.ResetGPU)
	_, err := n.reset(card, true)
	require.EqualError(t, err, `it is held by process 7 ("dcgm-exporter") of the container ababababababa`)

	require.NoError(t, os.RemoveAll(filepath.Join(n.Root, "proc/7")))
	_, err = n.AddProcess(0, "", 4242)
	require.NoError(t, err)
	_, err = n.reset(card, true)
	require.ErrorContains(t, err, "no process has its device node open", "nvidia-smi alone knows of it")
	assert.Equal(t, 1, n.Pending("gpu-reset"))
	assert.Equal(t, card, n.now())
}

func TestResetThatWasCutShortIsFinishedWithTheSetupFromBefore(t *testing.T) {
	n := resettable(t, "H100+MIG:1")
	require.NoError(t, n.AddPartition(0, "3g.40gb", 4))
	shapes, card := n.shapes(), n.scanned().Partitioned[0]
	var asked atomic.Int32
	assert.Panics(t, func() {
		_ = n.Manager.Reset(t.Context(), card, device.ResetRequest{Demand: nobody, Unclaimed: func() error { asked.Add(1); return nil }, Done: func() { panic("killed") }})
	})
	assert.EqualValues(t, 2, asked.Load(), "claims are looked for again once the GPU takes none")
	require.Empty(t, n.shapes())

	card = n.scanned().All()[0]
	require.True(t, card.AwaitsReset())
	assert.Equal(t, "its reset has not ended", card.Quarantine.Reason)
	_, err := n.reset(card, true)
	require.NoError(t, err)
	assert.Equal(t, shapes, n.shapes())
	assert.Empty(t, n.now().Quarantine)
}
