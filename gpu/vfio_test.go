package gpu_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/device"
)

const metadataPath = "/var/run/metadata.json"

// withIOMMU returns a node that is not started yet.
func withIOMMU(t *testing.T, gpus string, rebind bool) *node {
	n := resettable(t, gpus)
	require.NoError(t, n.EnableIOMMU())
	n.opts.Recorded, n.opts.VFIO = true, gpu.VFIOOptions{Enabled: true, Rebind: rebind, RebindCommand: []string{"env", "GORACE=atexit_sleep_ms=0", os.Args[0], "rebind"}}
	ctx, cancel := context.WithCancel(t.Context())
	var serving sync.WaitGroup
	serving.Go(func() { assert.NoError(t, n.ServePCI(ctx)) })
	t.Cleanup(func() { cancel(); serving.Wait() })
	return n
}

func (n *node) passes(count int) []device.GPU {
	n.t.Helper()
	return n.await(fmt.Sprint(count, " GPUs on VFIO"), func(i device.Inventory, err error) bool { return err == nil && len(i.Passed) == count }).Passed
}

func passing(card device.GPU, use device.VFIOUse) []device.Use {
	use.Metadata, use.MetadataPath = "of "+card.Name, metadataPath
	return []device.Use{{Device: card.AsVFIO(), VFIO: use}}
}

func pathsOf(edits device.Edits) (paths []string) {
	for _, node := range edits.Devices {
		paths = append(paths, node.Path)
	}
	return paths
}

func TestBoundGPUsAreServedWithNoNVIDIADriver(t *testing.T) {
	n := withIOMMU(t, "H100:2", false)
	first, second := n.GPUs[0].PCIAddress, n.GPUs[1].PCIAddress
	require.NoError(t, errors.Join(n.Bind(first, sim.VFIO), n.Bind(second, ""), n.Unload()))
	n.start().fails("the NVIDIA kernel module is not loaded")
	require.NoError(t, n.Bind(second, sim.VFIO))
	card := n.passes(2)[0]
	assert.Equal(t, device.VFIO{
		UUID: "5194ebd7-9948-5f9d-aa24-b11deb707948", VendorID: "0x10de", DeviceID: "0x2330", ProductName: "GH100 [H100 SXM5 80GB]", AddressableMemory: 256 << 30, Bound: true,
	}, card.VFIO)

	uses, err := n.Prepare(t.Context(), passing(card, device.VFIOUse{PreferIOMMUFD: true, APIDevice: true}))
	require.NoError(t, err)
	standby := gpu.NewManager(gpu.Options{HostRoot: n.Root, RunDir: n.opts.RunDir, Recorded: true, Log: n.opts.Log})
	edits, err := standby.GrantRecorded(uses, device.Container{})
	require.NoError(t, err)
	assert.Equal(t, []string{"/dev/vfio/10", "/dev/vfio/vfio"}, pathsOf(edits), "the node has no /dev/iommu")
	assert.Equal(t, []device.EnvVar{device.NoToolkitDevices}, edits.Env)
	require.Len(t, edits.Mounts, 1)
	text, err := os.ReadFile(edits.Mounts[0].Source)
	require.NoError(t, err)
	assert.Equal(t, "of "+card.Name, string(text))

	require.NoError(t, errors.Join(n.EnableIOMMUFD(), n.Bind(first, sim.VFIO)))
	for use, want := range map[device.VFIOUse][]string{{}: {"/dev/vfio/10"}, {PreferIOMMUFD: true, APIDevice: true}: {"/dev/vfio/devices/vfio10", "/dev/iommu"}} {
		again, err := n.Grant(passing(card, use), device.Container{})
		require.NoError(t, err)
		assert.Equal(t, want, pathsOf(again))
		assert.NotEqual(t, edits.Devices[0].Minor, again.Devices[0].Minor)
	}
	require.NoError(t, n.Collect(t.Context(), nobody))
	assert.Equal(t, sim.VFIO, n.Driver(first), "it was the administrator who bound it")
	require.NoError(t, n.Bind(first, ""))
	_, err = n.Grant(uses, device.Container{})
	assert.ErrorContains(t, err, "no longer bound to a VFIO driver")
}

func TestGPUWhoseGroupIsNotSafeIsRefusedWithTheReason(t *testing.T) {
	for reason, spoil := range map[string]func(n *node, first string) error{
		"it has no IOMMU group": func(n *node, first string) error {
			return os.Remove(filepath.Join(n.Root, "sys/bus/pci/devices", first, "iommu_group"))
		},
		"without an IOMMU": func(n *node, _ string) error {
			return os.WriteFile(filepath.Join(n.Root, "sys/devices/iommu-groups/10/name"), []byte("vfio-noiommu\n"), 0o644)
		},
		"it has SR-IOV functions": func(n *node, first string) error {
			return os.WriteFile(filepath.Join(n.Root, "sys/bus/pci/devices", first, "sriov_numvfs"), []byte("4\n"), 0o644)
		},
		"has the GPU 0000:1a:00.0 too":                      func(n *node, first string) error { return n.JoinGroup(n.GPUs[1].PCIAddress, n.Group(first)) },
		"0000:19:00.1 too, which is bound to snd_hda_intel": func(n *node, _ string) error { return n.AddAudio(0, "0000:19:00.1") },
	} {
		t.Run(reason, func(t *testing.T) {
			n := withIOMMU(t, "H100:2", false)
			first := n.GPUs[0].PCIAddress
			require.NoError(t, errors.Join(n.Bind(first, sim.VFIO), spoil(n, first)))
			inventory := n.scanned()
			require.Len(t, inventory.Passed, 1)
			assert.Contains(t, inventory.Passed[0].VFIO.Unsafe, reason)
			assert.Zero(t, inventory.GPUs[0].VFIO)
			_, err := n.Prepare(t.Context(), passing(inventory.Passed[0], device.VFIOUse{}))
			assert.ErrorContains(t, err, reason)
		})
	}
}

func TestReboundGPUsComeBackAsTheyWereUnderTheirNewMinors(t *testing.T) {
	n := withIOMMU(t, "H100+MIG:1,H100:2", true)
	const audio = "0000:19:00.1"
	require.NoError(t, errors.Join(n.AddAudio(0, audio), n.SetPower(0, 300_000, 0)))
	n.holder(9, "nvidia-persiste", 0)
	n.start().holds(0, 1, 2)
	cards := n.offers(2).Present()
	var uses []device.Use
	for _, card := range cards[:2] {
		prepared, err := n.Prepare(t.Context(), passing(card, device.VFIOUse{}))
		require.NoError(t, err)
		uses = append(uses, prepared...)
	}
	assert.Equal(t, []string{sim.VFIO, sim.VFIO}, []string{n.Driver(cards[0].PCIAddress), n.Driver(audio)})
	time.Sleep(3 * time.Second) // Long enough to be taken for lost.
	inventory := n.offers(1)
	assert.Empty(t, inventory.Lost)
	assert.Equal(t, cards[0].UUID, inventory.Passed[0].UUID)
	_, err := n.Edits([]string{cards[1].UUID}, device.Container{})
	require.Error(t, err)

	require.NoError(t, n.Release(t.Context(), uses[:1], func() ([]device.Use, error) { return uses[1:], nil }))
	require.NoError(t, n.Collect(t.Context(), nobody))
	state, err := n.State(0)
	require.NoError(t, err)
	assert.Equal(t, sim.GPUState{MIGEnabled: true, Persistent: true, Minor: 1, PowerLimit: 300_000}, state)
	assert.Equal(t, sim.Audio, n.Driver(audio))
	edits, err := n.Edits([]string{cards[1].UUID}, device.Container{})
	require.NoError(t, err)
	assert.Equal(t, "/dev/nvidia2", edits.Devices[0].Path, "it had 1")
	n.holds(0, 1, 2)
	for _, card := range n.offers(2).All() {
		_, troubled := card.Trouble()
		assert.False(t, troubled, "%+v", card)
	}
}

func TestGPUIsNotReboundWhileAProcessHasIt(t *testing.T) {
	n := withIOMMU(t, "H100:1", true)
	n.holder(7, "Xorg", 0)
	uses := passing(n.start().offers(1).GPUs[0], device.VFIOUse{})
	_, err := n.Prepare(t.Context(), uses)
	require.ErrorContains(t, err, `held by process 7 ("Xorg")`)
	require.ErrorIs(t, err, device.ErrPassing)
	require.NoError(t, os.RemoveAll(filepath.Join(n.Root, "proc/7")))
	_, err = n.Prepare(t.Context(), uses)
	require.NoError(t, err)

	n.holderOf(8, "qemu-kvm", filepath.Join(n.Root, "dev/vfio/10"))
	processes, err := n.Processes(uses[0].Device)
	require.NoError(t, err)
	assert.Len(t, processes, 1)
	require.ErrorContains(t, n.Collect(t.Context(), nobody), `held by process 8 ("qemu-kvm")`)
	require.NoError(t, os.RemoveAll(filepath.Join(n.Root, "proc/8")))
	require.NoError(t, n.Collect(t.Context(), nobody))
	assert.Empty(t, n.offers(1).GPUs[0].Quarantine)
}

func TestRebindThatHangsQuarantinesItsGPUAloneAndIsUndoneWhenItEnds(t *testing.T) {
	n := withIOMMU(t, "H100:2", true)
	n.opts.ProbeTimeout = 16 * time.Second
	release, err := n.HangUnbind(sim.NVIDIA)
	require.NoError(t, err)
	cards := n.start().offers(2).GPUs
	_, err = n.Prepare(t.Context(), passing(cards[0], device.VFIOUse{}))
	require.ErrorContains(t, err, "has not ended within 4s")
	assert.Contains(t, n.now().Quarantine.Reason, "its rebinding has failed")
	n.staysOff(func() {
		began := time.Now()
		require.ErrorContains(t, n.Collect(t.Context(), nobody), "its last rebinding has not ended")
		_, err = n.Prepare(t.Context(), []device.Use{{Device: cards[1].Whole(), TimeSlice: "Long"}})
		require.NoError(t, err)
		assert.Less(t, time.Since(began), 4*time.Second)
		time.Sleep(time.Second)
	}, 0)

	require.NoError(t, release())
	require.EventuallyWithT(t, func(t *assert.CollectT) { assert.NoError(t, n.Collect(n.t.Context(), nobody)) }, time.Minute, 100*time.Millisecond)
	assert.Equal(t, sim.NVIDIA, n.Driver(cards[0].PCIAddress))
	assert.NotEmpty(t, n.offers(2).GPUs[0].Quarantine)
}

func TestReturningGPUIsQuarantinedForNotAnsweringButNotForACallerThatLeaves(t *testing.T) {
	n := withIOMMU(t, "H100:2", true)
	n.opts.ProbeTimeout = 20 * time.Second
	card := n.start().offers(2).GPUs[0]
	// giveBack releases the card while NVML does not answer for it.
	giveBack := func(leave bool) error {
		uses, err := n.Prepare(t.Context(), passing(card, device.VFIOUse{}))
		require.NoError(t, errors.Join(err, n.Inject("nvmlDeviceGetUUID.gpu0", sim.Fault{Error: sim.Unknown})))
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		released := make(chan error, 1)
		go func() { released <- n.Release(ctx, uses, nobody) }()
		require.Eventually(t, func() bool { return n.Driver(card.PCIAddress) == sim.NVIDIA }, time.Minute, 10*time.Millisecond)
		if leave {
			cancel()
		}
		err = <-released
		require.NoError(t, n.Inject("nvmlDeviceGetUUID.gpu0", sim.Fault{}))
		require.EventuallyWithT(t, func(t *assert.CollectT) { assert.NoError(t, n.Collect(n.t.Context(), nobody)) }, time.Minute, 100*time.Millisecond)
		return err
	}

	require.ErrorIs(t, giveBack(true), device.ErrPassing)
	assert.Empty(t, n.offers(2).GPUs[0].Quarantine)
	require.ErrorContains(t, giveBack(false), "NVML does not list it")
	assert.NotEmpty(t, n.offers(2).GPUs[0].Quarantine)
}

func TestCrashBetweenUnbindAndBindIsFinishedOrUndone(t *testing.T) {
	for _, damaged := range []bool{false, true} {
		t.Run(fmt.Sprint("damaged entry: ", damaged), func(t *testing.T) {
			n := withIOMMU(t, "H100:1", true)
			card := n.scanned().GPUs[0]
			uses := passing(card, device.VFIOUse{})
			_, err := n.Prepare(t.Context(), uses)
			require.NoError(t, errors.Join(err, n.Bind(card.PCIAddress, "")))
			if damaged {
				require.NoError(t, os.Truncate(filepath.Join(n.opts.RunDir, "settings", card.Name+".pci-driver.json"), 9))
			}
			n.start().passes(1)
			_, err = n.Prepare(t.Context(), uses)
			require.NoError(t, errors.Join(err, n.Bind(card.PCIAddress, "")))
			require.NoError(t, n.Collect(t.Context(), nobody))
			assert.Equal(t, card, n.offers(1).GPUs[0])
		})
	}
}
