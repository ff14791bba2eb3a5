package gpu_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/device"
)

// needPrivilege skips a test of what only the driver's privileged pod can do.
func needPrivilege(t *testing.T) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "true")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS}
	if err := cmd.Run(); err != nil {
		t.Skip("this needs root, with the right to make a mount namespace:", err)
	}
}

// openAmong returns those of some cards, by index, that a process has open.
func (n *node) openAmong(cards []int) (open []int) {
	for _, card := range cards {
		is, err := n.IsOpen(card)
		if assert.NoError(n.t, err); is {
			open = append(open, card)
		}
	}
	return open
}

func (n *node) holds(cards ...int) {
	n.t.Helper()
	all := make([]int, len(n.GPUs))
	for i := range all {
		all[i] = i
	}
	require.EventuallyWithT(n.t, func(t *assert.CollectT) { assert.Equal(t, cards, n.openAmong(all)) }, 30*time.Second, 50*time.Millisecond)
}

// staysOff fails if a card is opened while action runs.
func (n *node) staysOff(action func(), cards ...int) {
	n.t.Helper()
	var over atomic.Bool
	opened := make(chan []int, 1)
	go func() {
		var seen []int
		for ; !over.Load(); time.Sleep(10 * time.Millisecond) {
			seen = append(seen, n.openAmong(cards)...)
		}
		opened <- seen
	}()
	defer over.Store(true)
	action()
	over.Store(true)
	assert.Empty(n.t, <-opened, "these cards were opened")
}

func sparedCardsAreLetGoAndKeepTheirPlace(t *testing.T, boot booter) {
	needPrivilege(t)
	n := boot(t, "H100+BRIDGE:4")
	var leftOut atomic.Bool
	n.opts.Health = gpu.HealthOptions{Watch: true, Spared: func(card device.GPU) bool { return leftOut.Load() && card.Index == 2 }}
	before := n.start().offers(4)
	n.holds(0, 1, 2, 3)

	require.NoError(t, n.Quarantine(before.GPUs[0], "to be reset"))
	n.holds(1, 2, 3)
	leftOut.Store(true)
	n.holds(1, 3)
	require.NoError(t, n.Inject("nvmlDeviceGetCount_v2", sim.Fault{Delay: 200 * time.Millisecond}))
	n.staysOff(func() {
		require.NoError(t, n.Scan(t.Context()))
		require.NoError(t, n.Scan(t.Context()))
		use := []device.Use{{Device: before.GPUs[3].Whole(), Shared: true}}
		_, err := n.Prepare(t.Context(), use)
		require.NoError(t, err)
	}, 0, 2)
	after, _ := n.Inventory()
	require.Len(t, after.GPUs, 4)
	assert.Equal(t, device.FaultQuarantine, after.GPUs[0].Quarantine.Kind)
	assert.Equal(t, before.GPUs[1:], after.GPUs[1:], "indexes, minors and NVLink groups")

	_, err := n.AddProcess(0, "", 4242)
	require.NoError(t, err)
	n.staysOff(func() {
		processes, err := n.Processes(before.GPUs[0].Whole())
		require.NoError(t, err)
		assert.Len(t, processes, 1, "a spared card can still be asked")
	}, 2)
	n.holds(1, 3)

	require.NoError(t, n.RaiseXID(3, 119, false))
	n.await("the XID", func(i device.Inventory, _ error) bool { return i.GPUs[3].Fault.Reason == "XID 119" })
	require.NoError(t, n.Clear(before.GPUs[0]))
	leftOut.Store(false)
	n.holds(0, 1, 2, 3)
}

// wrapSMI is needed since nvidia-smi is started with this process's environment, which parallel tests cannot set.
func (n *node) wrapSMI() {
	smi := filepath.Join(n.Root, "usr/bin/nvidia-smi")
	require.NoError(n.t, os.Rename(smi, smi+".real"))
	require.NoError(n.t, os.WriteFile(smi, fmt.Appendf(nil, "#!/bin/sh\nexec /usr/bin/env %s %s.real \"$@\"\n", strings.Join(n.variables(), " "), smi), 0o755))
}

func timeSliceIsSetAndRestoredAwayFromASparedCard(t *testing.T, boot booter) {
	needPrivilege(t)
	n := boot(t, "L4:2")
	n.wrapSMI()
	require.NoError(t, n.Configure(0, 0, 1))
	inventory := n.scanned()
	require.NoError(t, n.Quarantine(inventory.GPUs[1], "to be reset"))
	require.NoError(t, n.Inject("set-timeslice", sim.Fault{Delay: 300 * time.Millisecond}))
	uses := []device.Use{{Device: inventory.GPUs[0].Whole(), TimeSlice: "Long"}}
	interval := func() int {
		state, err := n.State(0)
		require.NoError(t, err)
		return state.TimeSlice
	}
	n.staysOff(func() {
		_, err := n.Prepare(t.Context(), uses)
		require.NoError(t, err)
		assert.Equal(t, 3, interval())
		require.NoError(t, n.Release(t.Context(), uses, nobody))
		assert.Equal(t, 1, interval())
	}, 1)
}

func TestSparedGPUIsLookedAtAgainWhenItsPartitionsChange(t *testing.T) {
	n := changeable(t, "A100+MIG:1")
	inventory, _ := n.Inventory()
	require.NoError(t, n.Quarantine(inventory.Partitioned[0], "to be reset"))
	require.NoError(t, n.Inject("nvmlInit_v2", sim.Fault{Delay: time.Millisecond, Times: 5}))
	require.NoError(t, n.Scan(t.Context()))
	assert.Equal(t, 5, n.Pending("nvmlInit_v2"), "with no card to look at, NVML is not started")

	require.NoError(t, n.AddPartition(0, "1g.5gb", 0))
	require.NoError(t, n.Scan(t.Context()))
	inventory, _ = n.Inventory()
	assert.Len(t, inventory.Partitioned[0].MIG.HandMade(), 1)
}

func TestTwoGPUsSwitchTogetherWhileTwoInstancesWatch(t *testing.T) {
	needPrivilege(t)
	n := newNode(t, "H100:3")
	n.opts.RunDir, n.opts.SwitchMIGMode, n.opts.Health.Watch = t.TempDir(), true, true
	other := *n
	other.start().offers(3)
	n.holds(0, 1, 2)
	inventory := n.start().offers(3)

	var uses []device.Use
	for _, card := range inventory.GPUs[:2] {
		partition, ok := inventory.Device(card.Name + "-mig-1g-10gb-0")
		require.True(t, ok)
		uses = append(uses, device.Use{Device: partition})
	}
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		_, err := n.Prepare(t.Context(), uses)
		assert.NoError(c, err)
	}, 40*time.Second, 100*time.Millisecond)
	assert.Len(t, n.partitions(), 1)
	n.await("both in MIG mode", func(i device.Inventory, _ error) bool { return len(i.Partitioned) == 2 })
	n.holds(0, 1, 2)
}
