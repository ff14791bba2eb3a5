package gpu_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sirupsen/logrus/hooks/test"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/device"
)

func TestMain(m *testing.M) {
	var err error
	switch {
	case len(os.Args) == 3 && os.Args[1] == "probe":
		err = gpu.Probe(os.Args[2], os.Stdout)
	case len(os.Args) == 2 && os.Args[1] == "selftest":
		err = gpu.SelfTest(context.Background(), 0, os.Stdout)
	case len(os.Args) > 1 && os.Args[1] == "rebind":
		err = gpu.Rebind(os.Args[2:])
	default:
		m.Run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

const newerVersion = "580.82"

// node is a simulated node, and the manager on it once start has been called.
type node struct {
	*sim.Kernel
	*gpu.Manager
	t    *testing.T
	opts gpu.Options
}

func newNode(t *testing.T, gpus string, omit ...string) *node {
	t.Helper()
	t.Parallel()
	kernel, err := sim.NewKernel(t.TempDir(), gpus)
	require.NoError(t, err)
	require.NoError(t, kernel.Load())
	require.NoError(t, sim.InstallFiles(t.Context(), kernel.Root, kernel.Version, omit...))
	log, _ := test.NewNullLogger()
	return &node{Kernel: kernel, t: t, opts: gpu.Options{
		HostRoot: kernel.Root, StagingDir: t.TempDir(), ProbeTimeout: time.Minute, Log: log,
		ProbeCommand: []string{"env", sim.StateVariable + "=" + kernel.StateDir(), "GORACE=atexit_sleep_ms=0", os.Args[0], "probe"},
	}}
}

func (n *node) start() *node {
	n.Manager = gpu.NewManager(n.opts)
	ctx, cancel := context.WithCancel(n.t.Context())
	var running sync.WaitGroup
	running.Go(func() { n.Run(ctx) })
	n.t.Cleanup(func() { cancel(); running.Wait() })
	return n
}

func (n *node) await(what string, done func(device.Inventory, error) bool) device.Inventory {
	n.t.Helper()
	for timeout := time.After(time.Minute); ; {
		inventory, err := n.Inventory()
		if done(inventory, err) {
			return inventory
		}
		select {
		case <-n.Changed():
		case <-timeout:
			require.FailNow(n.t, "waited in vain for "+what, "%v, %v", inventory, err)
		}
	}
}

func (n *node) offers(count int) device.Inventory {
	n.t.Helper()
	return n.await(fmt.Sprint(count, " GPUs"), func(i device.Inventory, err error) bool { return err == nil && len(i.GPUs) == count })
}

func (n *node) fails(text string) {
	n.t.Helper()
	inventory := n.await(text, func(_ device.Inventory, err error) bool { return err != nil && strings.Contains(err.Error(), text) })
	assert.Empty(n.t, inventory.GPUs)
	_, err := n.Edits([]string{n.GPUs[0].UUID}, device.Container{})
	assert.Error(n.t, err)
}

func (n *node) library(name string) string { return filepath.Join(n.Root, sim.LibraryDir(), name) }

// write makes a file of the node, in one step.
func (n *node) write(name, text string) {
	path := filepath.Join(n.Root, name)
	require.NoError(n.t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path+".new", []byte(text), 0o644), os.Rename(path+".new", path)))
}

func TestEachModelIsDescribed(t *testing.T) {
	n := newNode(t, "A100:1,H100:1,L4:1").start()
	inventory := n.offers(3)
	assert.Equal(t, "550.163.01", inventory.DriverVersion)
	assert.Equal(t, 12040, inventory.CUDAVersion)
	assert.Equal(t, device.GPU{
		Name: "gpu-0000-1d-00-0", UUID: n.GPUs[2].UUID, PCIAddress: "0000:1d:00.0", Index: 2, Minor: 0, ProductName: "NVIDIA L4",
		Brand: "Nvidia", Architecture: "Ada Lovelace", ComputeCapability: "8.9", MemoryBytes: 23034 << 20,
	}, inventory.GPUs[2])
	assert.Equal(t, []string{"Ampere", "Hopper"}, []string{inventory.GPUs[0].Architecture, inventory.GPUs[1].Architecture})

	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	assert.NotContains(t, string(maps), "libnvidia-ml", "NVML stays out of this process")
}

func TestNewerDriverTellsTheAddressingModeAndAsksForAReset(t *testing.T) {
	n := newNode(t, "H100:1")
	n.opts.Health.Watch = true
	require.NoError(t, n.RaiseXID(0, 119, true))
	assert.Empty(t, n.scanned().GPUs[0].Fault, "branch 550 has only the event")

	n.Version = newerVersion
	require.NoError(t, errors.Join(n.Load(), sim.InstallFiles(t.Context(), n.Root, n.Version), n.RaiseXID(0, 119, true)))
	card := n.scanned().GPUs[0]
	assert.Equal(t, "HMM", card.AddressingMode)
	assert.Equal(t, "the NVIDIA driver asks for a reset", card.Fault.Reason)
}

func TestUnsupportedMissingAndUnknownValuesAreNotFatal(t *testing.T) {
	n := newNode(t, "H100:1", "nvmlDeviceGetMigMode", "nvmlSystemGetCudaDriverVersion")
	n.GPUs[0].Architecture = 99
	require.NoError(t, n.Load())
	for _, function := range []string{"nvmlDeviceGetMemoryInfo", "nvmlDeviceGetBrand", "nvmlDeviceGetName", "nvmlDeviceGetCudaComputeCapability"} {
		require.NoError(t, n.Inject(function, sim.Fault{Error: sim.NotSupported}))
	}
	assert.Equal(t, []device.GPU{{Name: "gpu-0000-19-00-0", UUID: n.GPUs[0].UUID, PCIAddress: "0000:19:00.0", Architecture: "Unknown"}}, n.start().offers(1).GPUs)
}

func TestLostAndPartitionedGPUsCostOnlyThemselves(t *testing.T) {
	n := newNode(t, "A100:4")
	n.GPUs[3].MIGEnabled = true
	require.NoError(t, n.Load())
	require.NoError(t, n.Inject("nvmlDeviceGetHandleByIndex_v2.gpu1", sim.Fault{Error: sim.GPULost}))
	inventory := n.start().offers(2)
	assert.Equal(t, []int{0, 2}, []int{inventory.GPUs[0].Index, inventory.GPUs[1].Index})
	_, err := n.Edits([]string{n.GPUs[0].UUID, n.GPUs[1].UUID}, device.Container{})
	require.ErrorContains(t, err, n.GPUs[1].UUID+" is no longer available")

	require.NoError(t, n.Inject("nvmlDeviceGetHandleByIndex_v2.gpu1", sim.Fault{}))
	n.offers(3)
}

func TestD4NVMLFaultsAreReportedAndOutlived(t *testing.T) {
	for reason, fault := range map[string]sim.Fault{
		"did not answer within 3s": {Delay: time.Hour},
		"signal: killed":           {Crash: true},
		"GPU is lost":              {Error: sim.GPULost},
	} {
		t.Run(reason, func(t *testing.T) {
			n := newNode(t, "L4:1")
			n.opts.ProbeTimeout = 3 * time.Second
			require.NoError(t, n.Inject("nvmlInit_v2", fault))
			n.start().fails(reason)
			require.NoError(t, n.Inject("nvmlInit_v2", sim.Fault{}))
			n.offers(1)
		})
	}
}

func TestAnotherDriverVersionBringsNewFilesAndNumbers(t *testing.T) {
	n := newNode(t, "H100:2").start()
	n.offers(2)
	before, err := n.Edits([]string{n.GPUs[0].UUID}, device.Container{})
	require.NoError(t, err)
	require.NoError(t, n.Unload())
	n.fails("the NVIDIA kernel module is not loaded")

	n.Version = newerVersion
	require.NoError(t, n.Renumber())
	require.NoError(t, n.Load())
	n.fails("/ has no libcuda.so.580.82 (only 550.163.01)")
	require.NoError(t, sim.InstallFiles(t.Context(), filepath.Join(n.Root, "run/nvidia/driver"), n.Version))
	n.offers(2)

	after, err := n.Edits([]string{n.GPUs[0].UUID}, device.Container{})
	require.NoError(t, err)
	assert.Equal(t, []string{"/dev/nvidia1", "/dev/nvidia0"}, []string{before.Devices[0].Path, after.Devices[0].Path})
	assert.EqualValues(t, n.UVMMajor, after.Devices[2].Major)
	assert.FileExists(t, after.Mounts[0].Source+"/lib64/libcuda.so.580.82")
	assert.FileExists(t, before.Mounts[0].Source+"/lib64/libcuda.so.550.163.01", "running containers keep their files")
}

func TestDriverThatIsBeingInstalledIsServedWhole(t *testing.T) {
	n := newNode(t, "L4:1")
	aside := t.TempDir()
	paths := []string{n.library("libcuda.so." + n.Version), filepath.Join(n.Root, "usr/bin/nvidia-smi"), n.library("libnvcuvid.so." + n.Version)}
	for _, path := range paths {
		require.NoError(t, os.Rename(path, filepath.Join(aside, filepath.Base(path))))
	}
	install := func(path string) { assert.NoError(t, os.Rename(filepath.Join(aside, filepath.Base(path)), path)) }
	served := func(name string) bool {
		edits, err := n.Edits(nil, device.Container{})
		if err == nil {
			_, err = os.Stat(filepath.Join(edits.Mounts[0].Source, name))
		}
		return err == nil
	}
	n.start().fails("has no libcuda.so")
	install(paths[0])
	time.AfterFunc(1500*time.Millisecond, func() { install(paths[1]) })
	n.offers(1)
	assert.True(t, served("bin/nvidia-smi"), "the first container has what came a moment later")
	install(paths[2])
	assert.Eventually(t, func() bool { return served("lib64/libnvcuvid.so.1") }, gpu.DefaultScanInterval/2, 50*time.Millisecond, "a later package")
}

func TestStagedFilesOutlastAPackageUpgradeAndComeBackIfRemoved(t *testing.T) {
	n := newNode(t, "H100:2").start()
	n.offers(2)
	edits, err := n.Edits(nil, device.Container{})
	require.NoError(t, err)
	tree := edits.Mounts[0].Source
	require.NoError(t, os.RemoveAll(tree))
	require.Eventually(t, func() bool {
		_, statErr := os.Stat(tree)
		_, err := n.Inventory()
		return statErr == nil && err == nil
	}, time.Minute, 20*time.Millisecond)

	require.NoError(t, os.Remove(n.library("libcuda.so."+n.Version)))
	require.NoError(t, n.Inject("nvmlDeviceGetUUID.gpu1", sim.Fault{Error: sim.GPULost}))
	require.NoError(t, os.RemoveAll(filepath.Join(n.Root, "proc/driver/nvidia/gpus", n.GPUs[1].PCIAddress)))
	n.offers(1)
}

func TestD5MissingUVMOffersNothing(t *testing.T) {
	n := newNode(t, "L4:1")
	n.UVMMajor = 0
	require.NoError(t, n.Load())
	n.start().fails("run `modprobe nvidia-uvm` on the node, and list it in /etc/modules-load.d (gpugraft could not load it: the driver root / has no modprobe)")
}

func TestNodeWithNoNVIDIAHardwareIsQuiet(t *testing.T) {
	n := newNode(t, "L4:1")
	n.opts.HostRoot = t.TempDir()
	n.start().offers(0)
}

func TestNVMLThatDoesNotLoadIsReportedInTheLoadersWords(t *testing.T) {
	n := newNode(t, "L4:1")
	path := n.library("libnvidia-ml.so." + n.Version)
	library, err := os.ReadFile(path)
	require.NoError(t, err)
	require.NoError(t, os.Remove(path))
	require.NoError(t, os.WriteFile(path, bytes.ReplaceAll(library, []byte("libc.so.6"), []byte("libq.so.6")), 0o755))
	_, err = n.scan()
	assert.ErrorContains(t, err, "libq.so.6: cannot open shared object file")
}
