package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/hack/hardware/internal/recording"
	"github.com/gpugraft/gpugraft/hack/sim"
)

func TestKitIsUnder64MiB(t *testing.T) {
	files, err := os.ReadDir(newMachine(t, "L4:1").kit)
	require.NoError(t, err)
	require.Len(t, files, 3)
	var size int64
	for _, file := range files {
		info, err := file.Info()
		require.NoError(t, err)
		size += info.Size()
	}
	t.Logf("%.1f MiB", float64(size)/(1<<20))
	assert.Less(t, size, int64(64<<20))
}

// setters are all the ways to change a simulated card.
var setters = []string{
	"nvmlDeviceSetComputeMode", "nvmlDeviceSetMigMode", "set-timeslice", "nvmlDeviceCreateGpuInstanceWithPlacement",
	"nvmlGpuInstanceCreateComputeInstance", "nvmlComputeInstanceDestroy", "nvmlGpuInstanceDestroy",
	"nvmlDeviceSetPowerManagementLimit", "nvmlDeviceSetGpuLockedClocks", "nvmlDeviceResetGpuLockedClocks",
}

// countSetters returns a function that lists the setters which have been called since.
func (m *machine) countSetters() func() (called []string) {
	const times = 1000
	for _, setter := range setters {
		m.inject(setter, sim.Fault{Times: times})
	}
	return func() (called []string) {
		for _, setter := range setters {
			if m.Pending(setter) != times {
				called = append(called, setter)
			}
		}
		return called
	}
}

func (m *machine) settings() (all string) {
	for gpu := range m.GPUs {
		state, err := m.State(gpu)
		require.NoError(m.t, err)
		partitions, err := m.Partitions(gpu)
		require.NoError(m.t, err)
		all += fmt.Sprintln(state, partitions)
	}
	return all
}

func TestDefaultRunPassesAndChangesNoSetting(t *testing.T) {
	m := newMachine(t, "A100+MIG:1,H100:2")
	require.NoError(t, m.AddPartition(0, "3g.20gb", 4))
	require.NoError(t, m.Configure(2, 0, 2))
	called := m.countSetters()
	m.check().expect(t, map[string]string{
		"nvml kernel no-edits one-gpu processes settings": "PASS",
		"discovery":                          "PASS: driver 550.163.01, CUDA 12.4, 3 GPUs: .*with 1 partitions, NVIDIA H100",
		"all-gpus":                           "PASS: .* its 2 devices",
		"mps":                                "PASS: under a limit of 2048 MiB a client gets 2048 MiB, then cuMemAlloc_v2: error 2",
		"usage":                              map[bool]string{true: "PASS: the GPU: 2048 MiB, 100% busy, 400 W.*a container: 1024 MiB, 50% busy.* was stopped after", false: "NOT TRIED"}[inFirstPIDNamespace()],
		"hidden-driver":                      `PASS: with \d\d+ files hidden`,
		"cupy":                               "PASS: CuPy stand-in, with 1 of the driver's files from gpugraft",
		"pytorch triton jax nccl egl vulkan": "NOT TRIED",
		"health":                             "PASS: .* raises XID 31",
	})
	assert.Empty(t, called())
	assert.FileExists(t, filepath.Join(m.Root, sim.LibraryDir(), "libcuda.so.1"), "a hidden file is still on the machine")

	r, err := recording.Read(filepath.Join(m.output, "nvml.json"))
	require.NoError(t, err)
	assert.Equal(t, []recording.Partition{{GPU: 0, Profile: "3g.20gb", Start: 4, ComputeSlices: []int{3}}}, r.Partitions)
	for _, name := range []string{"report.txt", "log.txt", "nvml.json"} {
		text, err := os.ReadFile(filepath.Join(m.output, name))
		require.NoError(t, err)
		for _, gpu := range m.GPUs {
			for _, identifier := range []string{gpu.UUID[4:], gpu.PCIAddress, sim.DeviceName(gpu.PCIAddress)} {
				assert.NotContains(t, string(text), identifier, name)
			}
		}
	}
}

func TestMachineWithOnlyPartitionsIsTriedOnOne(t *testing.T) {
	m := newMachine(t, "A100+MIG:1")
	require.NoError(t, m.AddPartition(0, "3g.20gb", 4))
	before := m.settings()
	m.check("--disruptive", "--only=one-gpu,all-gpus,mps,time-slice,mig").expect(t, map[string]string{
		"one-gpu all-gpus mps settings": "PASS", "time-slice": "NOT TRIED: no idle GPU is out of MIG mode", "mig": "PASS: a 1g.5gb was made",
	})
	assert.Equal(t, before, m.settings())
}

func TestDisruptiveRunUsesEverySetterOnAnIdleGPUAndRestoresIt(t *testing.T) {
	m := newMachine(t, "H100:2")
	require.NoError(t, m.Configure(0, 0, 3))
	_, err := m.AddProcess(1, "", 1)
	require.NoError(t, err)
	for _, setter := range setters {
		m.inject(setter+".gpu1", sim.Fault{Error: sim.Unknown})
	}
	before, called := m.settings(), m.countSetters()
	m.check("--disruptive", "--only=time-slice,compute-mode,power,mig").expect(t, map[string]string{
		"power":      "PASS: set to 450 W, 1162 MHz, the clock was 1162 MHz",
		"time-slice": "PASS: the time slice went from Long to Short", "compute-mode settings": "PASS", "mig": "PASS: MIG mode was switched on, and a 1g.10gb was made",
	})
	assert.Equal(t, setters, called())
	assert.Equal(t, before, m.settings())
	assert.FileExists(t, filepath.Join(m.output, "nvml-mig.json"))
}

func TestInterruptedRunRestoresWhatItHasChanged(t *testing.T) {
	m := newMachine(t, "L4:1")
	m.inject("cuLaunchKernel", sim.Fault{Delay: time.Hour})
	before := m.settings()
	m.onLine = func(line string, kit *os.Process) {
		if line == "== time-slice" {
			require.Eventually(t, func() bool { state, _ := m.State(0); return state.TimeSlice != 0 }, time.Minute, 50*time.Millisecond)
			require.NoError(t, kit.Signal(syscall.SIGINT))
		}
	}
	m.check("--disruptive", "--only=time-slice,compute-mode").expect(t, map[string]string{
		"time-slice": "FAIL: interrupted", "compute-mode": "NOT TRIED: the run was interrupted", "settings": "PASS",
	})
	assert.Equal(t, before, m.settings())
}

func TestMachineWithFewRightsGetsTheStepsThatNeedNoContainer(t *testing.T) {
	m := newMachine(t, "L4:1")
	m.rights = "sandbox"
	m.check("--disruptive").expect(t, map[string]string{
		"discovery nvml kernel processes health settings": "PASS",
		"no-edits one-gpu all-gpus mps hidden-driver":     "NOT TRIED: this process may not mount",
		"time-slice compute-mode power mig":               "NOT TRIED: changing a GPU's settings takes root",
		"cupy":                                            "PARTLY: CuPy stand-in, with 1 of the driver's files from gpugraft and 0 of the machine's; no container",
	})
}

func TestEachCheckCanFail(t *testing.T) {
	failing := func(targets ...string) func(*machine) {
		return func(m *machine) {
			for _, target := range targets {
				m.inject(target, sim.Fault{Error: sim.Unknown})
			}
		}
	}
	spoiling := func(faults string) func(*machine) { return func(m *machine) { m.faults = faults } }
	for name, c := range map[string]struct {
		spoil func(*machine)
		flags string
		rows  map[string]string
	}{
		"no driver root": {spoiling(""), "--driver-root=/nowhere --only=nvml,kernel,cupy", map[string]string{
			"discovery": "FAIL: .*/nowhere has no libcuda", "nvml no-edits": "PASS", "kernel cupy": "NOT TRIED: discovery has failed",
		}},
		"NVML crashes": {func(m *machine) { m.inject("nvmlDeviceGetComputeMode", sim.Fault{Crash: true}) }, "--disruptive --only=time-slice", map[string]string{
			"nvml": `FAIL: after \d\d answers: signal: killed`, "time-slice settings": "NOT TRIED: the step nvml has not read",
		}},
		"wrong results": {func(m *machine) { m.inject("cuLaunchKernel", sim.Fault{Corrupt: true}) }, "--only=kernel,one-gpu,all-gpus", map[string]string{
			"kernel one-gpu all-gpus": "FAIL: .*thread 0 computed 0, not 1",
		}},
		"wrong GPU": {spoiling("other-gpu"), "--only=one-gpu", map[string]string{"one-gpu": "FAIL: the container has another GPU than it was given"}},
		"no runtime": {spoiling("no-start"), "--only=one-gpu,mps", map[string]string{
			"no-edits one-gpu": "NOT TRIED: no container can run here", "mps": "PARTLY: the daemon has started",
		}},
		"driver in every container": {spoiling("leak"), "--only=hidden-driver", map[string]string{"no-edits hidden-driver": "FAIL: a container with no edits has .*/leak/libcuda"}},
		"driver beside the edits":   {spoiling("leak-when-edited"), "--only=cupy", map[string]string{"cupy": "FAIL: it has loaded what gpugraft did not give it: /leak/libcuda"}},
		"edits lack a library":      {spoiling("no-libcuda"), "--only=cupy", map[string]string{"cupy": "FAIL: it works without gpugraft, and with it gives: OSError: libcuda.so.1"}},
		"broken CUDA": {failing("cuInit"), "--only=cupy,processes,mps,health", map[string]string{
			"cupy": "NOT TRIED: it fails on this machine without gpugraft too", "processes mps health": "FAIL: .*cuInit: error 999",
		}},
		"limit not met": {spoiling("no-mps"), "--only=mps", map[string]string{"mps": "FAIL: under a limit of 2048 MiB a client gets 3072 MiB;"}},
		"no daemon":     {failing("mps-daemon"), "--only=mps", map[string]string{"mps": "FAIL: start MPS on"}},
		"no events":     {failing("nvmlDeviceRegisterEvents"), "--only=health", map[string]string{"health": "FAIL: A GPU gives no events"}},
		"fatal event":   {func(m *machine) { m.xid = 79 }, "--only=health", map[string]string{"health": "FAIL: A GPU takes no new work"}},
		"silent driver": {func(m *machine) { m.xid = 0; failing("context")(m) }, "--patience=0.25 --only=processes,usage,health", map[string]string{
			"usage":     map[bool]string{true: "FAIL: .*the GPU: 0 MiB", false: "NOT TRIED"}[inFirstPIDNamespace()],
			"processes": map[bool]string{true: "FAIL: gpugraft does not list a process", false: "NOT TRIED: NVML lists no new process"}[inFirstPIDNamespace()], "health": "FAIL: not done in 5s",
		}},
		"settings refused": {func(m *machine) {
			for _, setter := range setters[:3] {
				m.inject(setter, sim.Fault{Error: sim.NotSupported})
			}
		}, "--patience=1 --disruptive --only=time-slice,compute-mode,mig", map[string]string{
			"time-slice": "FAIL: set the time slice", "compute-mode": "FAIL: set the compute mode", "mig": "FAIL: switch the MIG mode", "settings": "PASS",
		}},
		"setting left changed": {func(m *machine) {
			// The first call of the step's own comes before it reads the mode.
			m.inject("nvmlSystemGetDriverVersion", sim.Fault{Delay: time.Second})
			m.onLine = func(line string, _ *os.Process) {
				if line == "== settings" {
					require.NoError(m.t, m.Configure(0, 3, 1))
				}
			}
		}, "--only=settings", map[string]string{"settings": `FAIL: restore these .*ComputeMode\(\) was "0" and is "3"; .*compute-policy\(\) was "Default" and is "Short"`}},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t, "H100:2")
			c.spoil(m)
			m.check(strings.Fields(c.flags)...).expect(t, c.rows)
		})
	}
}
