package gpu_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/device"
)

// booter returns a node with the cards of a spec. Its manager may change them, and has not started.
type booter func(t *testing.T, gpus string) *node

// expectOfNVML has all that holds for both the simulated NVML and NVIDIA's.
func expectOfNVML(t *testing.T, boot booter) {
	for name, expect := range map[string]func(*testing.T, booter){
		"spared cards are let go and keep their place": sparedCardsAreLetGoAndKeepTheirPlace,
		"GPUs wait for the fabric":                     gpusWaitForTheFabric,
		"time in the queue is no timeout":              timeInTheQueueIsNoTimeout,
		"each profile is made and destroyed":           eachProfileIsMadeAndDestroyed,
		"refusals are told apart":                      refusalsAreToldApart,
		"another's partition is never taken for ours":  anothersPartitionIsNeverTakenForOurs,
		"a time slice is set and restored":             timeSliceIsSetAndRestoredAwayFromASparedCard,
		"modes are set and restored":                   modesAreSetAndRestored,
		"a long list of processes is whole":            longListOfProcessesIsWhole,
		"events and losses become faults":              eventsAndLossesBecomeFaults,
		"another version's library is refused":         anotherVersionsLibraryIsRefused,
	} {
		t.Run(name, func(t *testing.T) {
			expect(t, func(t *testing.T, gpus string) *node {
				n := boot(t, gpus)
				n.opts.RunDir = t.TempDir()
				return n
			})
		})
	}
}

func TestSimulatedNVML(t *testing.T) {
	t.Parallel()
	expectOfNVML(t, func(t *testing.T, gpus string) *node { return newNode(t, gpus) })
}

// variables lead a program to the node's driver.
func (n *node) variables() []string { return n.opts.ProbeCommand[1 : len(n.opts.ProbeCommand)-2] }

func (n *node) scanned() device.Inventory {
	n.t.Helper()
	inventory, err := n.scan()
	require.NoError(n.t, err)
	return inventory
}

func eachProfileIsMadeAndDestroyed(t *testing.T, boot booter) {
	n := boot(t, "H100+MIG:1")
	card := n.scanned().Partitioned[0]
	require.Len(t, card.MIG.Profiles, 7)
	for _, profile := range card.MIG.Profiles {
		start := slices.Max(profile.Starts)
		uses, err := n.Prepare(t.Context(), []device.Use{{Device: card.At(profile.At(start))}})
		require.NoError(t, err, profile.Name)
		made := n.partitions()
		require.Len(t, made, 1)
		assert.Equal(t, []string{profile.Name, uses[0].UUID}, append([]string{made[0].Profile}, made[0].UUIDs...))
		assert.Equal(t, start, made[0].Start)
		_, err = n.Grant(uses, device.Container{})
		require.NoError(t, err)
		require.NoError(t, n.Release(t.Context(), uses, nobody))
		require.Empty(t, n.partitions())
	}
}

func refusalsAreToldApart(t *testing.T, boot booter) {
	n := boot(t, "A100+MIG:1")
	n.scanned()
	use, err := n.prepare("-mig-2g-10gb-0")
	require.NoError(t, err)
	require.NoError(t, n.AddPartition(0, "3g.20gb", 4))
	_, err = n.prepare("-mig-1g-5gb-5")
	require.ErrorContains(t, err, "another partition is in the way")
	require.NotErrorIs(t, err, device.ErrPassing)

	end, err := n.AddProcess(0, use.UUID, 4242)
	require.NoError(t, err)
	err = n.Release(t.Context(), []device.Use{use}, nobody)
	require.ErrorContains(t, err, "In use by another client")
	require.ErrorIs(t, err, device.ErrPassing)
	require.NoError(t, end())
	require.NoError(t, n.Collect(t.Context(), nobody))
	assert.Len(t, n.partitions(), 1)
}

// A process's NVML describes an instance as it first saw one under those IDs, whoever has made another since.
func anothersPartitionIsNeverTakenForOurs(t *testing.T, boot booter) {
	n := boot(t, "A100+MIG:1")
	n.opts.Health.Watch = true
	n.start().await("the card", func(i device.Inventory, _ error) bool { return len(i.Partitioned) == 1 })
	replace := func(start int) {
		require.NoError(t, errors.Join(n.Wipe(0), n.AddPartition(0, "1g.5gb", start)))
	}
	n.holds(0)
	ours, err := n.prepare("-mig-1g-5gb-0")
	require.NoError(t, err)
	replace(3)
	require.NoError(t, n.Release(t.Context(), []device.Use{ours}, nobody))
	require.Len(t, n.partitions(), 1, "the other one has been destroyed")

	for _, start := range []int{3, 4} {
		replace(start)
		ours, err = n.prepare("-mig-1g-5gb-3")
		require.NoError(t, err)
		there := slices.IndexFunc(n.partitions(), func(p sim.Partition) bool { return p.Start == 3 })
		require.GreaterOrEqual(t, there, 0, "it has taken the other one")
		assert.Equal(t, n.partitions()[there].GI, ours.Partition.InstanceID)
	}
}

func modesAreSetAndRestored(t *testing.T, boot booter) {
	const exclusiveProcess = 3
	n := boot(t, "H100+MIG:1")
	n.opts.SwitchMIGMode = true
	require.NoError(t, n.Configure(0, exclusiveProcess, 0))
	share := []device.Use{{Device: n.scanned().Partitioned[0].Whole(), Shared: true}}
	_, err := n.Prepare(t.Context(), share)
	require.NoError(t, err)
	shared, sharedErr := n.State(0)
	require.NoError(t, n.Release(t.Context(), share, nobody))
	require.NoError(t, sharedErr)
	assert.Equal(t, sim.GPUState{}, shared)

	// Before branch 550, NVML gives no profiles outside MIG mode.
	card := n.scanned().GPUs[0]
	assert.Equal(t, n.Version >= "550", card.MIG != nil, "it offers partitions")
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		assert.NoError(c, n.Collect(t.Context(), nobody))
		state, _ := n.State(0)
		assert.Equal(c, sim.GPUState{MIGEnabled: true, ComputeMode: exclusiveProcess}, state)
	}, time.Minute, 200*time.Millisecond)
}

func longListOfProcessesIsWhole(t *testing.T, boot booter) {
	n := boot(t, "L4:1")
	card := n.scanned().GPUs[0].Whole()
	var want, got []int
	for pid := 1000; pid < 1040; pid++ {
		_, err := n.AddProcess(0, "", pid)
		require.NoError(t, err)
		want = append(want, pid)
	}
	processes, err := n.Processes(card)
	require.NoError(t, err)
	for _, process := range processes {
		got = append(got, process.PID)
	}
	assert.ElementsMatch(t, want, got)

	gpu := n.scanned().GPUs[0]
	sample, err := n.Sample(gpu, device.Counters, time.Now())
	require.NoError(t, err)
	assert.True(t, sample.Listed)
	assert.Len(t, sample.Processes, len(want), "each counts once, in whichever lists it is")
}

func eventsAndLossesBecomeFaults(t *testing.T, boot booter) {
	n := boot(t, "H100:4")
	n.opts.Health.Watch = true
	n.start().offers(4)
	fault := func(card int) device.Fault {
		inventory, _ := n.Inventory()
		return inventory.All()[card].Fault
	}
	// An event is missed until the watch has begun.
	require.Eventually(t, func() bool {
		return assert.NoError(t, errors.Join(n.RaiseXID(0, 31, false), n.RaiseXID(1, 109, false))) && fault(1).Reason == "XID 109"
	}, time.Minute, 200*time.Millisecond)
	require.NoError(t, errors.Join(n.RaiseECC(2), n.Lose(3)))
	require.Eventually(t, func() bool { return fault(2).Kind == device.FaultECC && fault(3).Kind == device.FaultLost }, time.Minute, 50*time.Millisecond)
	assert.Empty(t, fault(0))

	// A new instance has seen no event, and has only the counter.
	n.scanned()
	assert.Equal(t, "uncorrectable ECC errors since its last reset", fault(2).Reason)
}

func anotherVersionsLibraryIsRefused(t *testing.T, boot booter) {
	n := boot(t, "L4:1")
	n.write("state/driver", "version=1.2.3\nmajor=195\ngpus=1\n")
	_, err := n.scan()
	assert.ErrorContains(t, err, "Driver/library version mismatch")
}
