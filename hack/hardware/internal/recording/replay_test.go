package recording

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/sim"
)

var recorded = flag.String("recording", "", "the absolute path of a file that the hardware kit wrote, for TestReplay")

func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == "record" {
		if err := Record(os.Args[2], os.Stdout); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	m.Run()
}

func simulate(t *testing.T, gpus string, partitions []Partition) *sim.Kernel {
	kernel, err := sim.NewKernel(t.TempDir(), gpus)
	require.NoError(t, err)
	require.NoError(t, kernel.Load())
	require.NoError(t, sim.InstallFiles(t.Context(), kernel.Root, kernel.Version))
	for _, p := range partitions {
		if len(p.ComputeSlices) == 0 {
			p.ComputeSlices = []int{0}
		}
		if err := kernel.AddPartition(p.GPU, p.Profile, p.Start, p.ComputeSlices...); err != nil {
			t.Errorf("the simulator cannot make the partition %#v: %v", p, err)
		}
	}
	return kernel
}

func record(t *testing.T, kernel *sim.Kernel) Recording {
	return recordWith(t, kernel, filepath.Join(kernel.Root, sim.LibraryDir()))
}

func recordWith(t *testing.T, kernel *sim.Kernel, libraries string, env ...string) Recording {
	cmd := exec.CommandContext(t.Context(), os.Args[0], "record", filepath.Join(libraries, "libnvidia-ml.so.1"))
	cmd.Env = append([]string{sim.StateVariable + "=" + kernel.StateDir(), "GORACE=atexit_sleep_ms=0"}, env...)
	output, err := checkout.Output(cmd)
	require.NoError(t, err)
	return Parse(output)
}

// likeness names the simulated cards that are closest to a recording's.
func likeness(t *testing.T, r Recording) string {
	var cards []string
	for on := "gpu0"; slices.ContainsFunc(r.Answers, func(a Answer) bool { return a.On == on }); on = fmt.Sprint("gpu", len(cards)) {
		name, mig := r.Values(on, "nvmlDeviceGetName"), r.Values(on, "nvmlDeviceGetMigMode")
		card := "L4"
		if len(mig) > 0 {
			card = "H100"
		}
		if slices.Contains(r.Values(on, "nvmlDeviceGetCudaComputeCapability"), "8.0") {
			card = "A100"
			if strings.Contains(fmt.Sprint(name), "80GB") {
				card = "A100-80GB"
			}
		}
		t.Logf("%s, %q, is compared with a simulated %s", on, name, card)
		if len(mig) > 0 && strings.HasPrefix(mig[0], "current:1") {
			card += "+MIG"
		}
		const toGPU, toSwitch = "0", "2"
		if ends := r.Values(on, "nvmlDeviceGetNvLinkRemoteDeviceType"); slices.Contains(ends, toSwitch) {
			card += "+NVSWITCH"
		} else if slices.Contains(ends, toGPU) {
			card += "+BRIDGE"
		}
		cards = append(cards, card)
	}
	require.NotEmpty(t, cards, "the recording has no GPU")
	// A bridge joins two cards of one entry.
	var entries []string
	for i, run := 0, 1; i < len(cards); i, run = i+1, run+1 {
		if i+1 == len(cards) || cards[i+1] != cards[i] {
			entries, run = append(entries, fmt.Sprint(cards[i], ":", run)), 0
		}
	}
	return strings.Join(entries, ",")
}

func replay(t *testing.T, path string) []Difference {
	r, err := Read(path)
	require.NoError(t, err)
	return Compare(r, record(t, simulate(t, likeness(t, r), r.Partitions)))
}

func TestReplay(t *testing.T) {
	if *recorded == "" {
		t.Skip("it needs -recording")
	}
	for _, d := range replay(t, *recorded) {
		t.Errorf("%q: recorded %s, simulated %s", d.Question, d.First, d.Second)
	}
}

// everyKind leads to every call.
const everyKind = "H100+MIG+NVSWITCH:1,A100+BRIDGE:2,A100-80GB:1,L4:1"

var somePartitions = []Partition{{Profile: "3g.40gb", Start: 4, ComputeSlices: []int{1, 2}}, {Profile: "1g.10gb"}}

func TestReplayListsEachDifferenceAndNoOther(t *testing.T) {
	kernel, path := simulate(t, everyKind, somePartitions), filepath.Join(t.TempDir(), "nvml.json")
	differences := func() []Difference {
		r := record(t, kernel)
		r.Partitions = somePartitions
		require.NoError(t, r.Write(path))
		return replay(t, path)
	}
	_, err := kernel.AddProcess(1, "", 4242)
	require.NoError(t, err)
	assert.Empty(t, differences())

	require.NoError(t, kernel.Configure(1, 3, 0))
	require.NoError(t, kernel.Inject("nvmlDeviceGetUUID.gpu4", sim.Fault{Error: sim.NotSupported}))
	assert.Equal(t, []Difference{
		{"gpu1 nvmlDeviceGetComputeMode()", `"3"`, `"0"`},
		{"gpu4 nvmlDeviceGetUUID()", "error 3", `"GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx"`},
		{"gpu4 nvmlDeviceGetHandleByUUID()", notAsked, `"same handle:true"`},
	}, differences())
}

func TestRecordingHasEveryReadOnlyCallOfTheProductAndNoOtherKind(t *testing.T) {
	calls := map[string]bool{}
	for _, answer := range record(t, simulate(t, everyKind, somePartitions)).Answers {
		calls[answer.Call] = true
	}
	root, err := checkout.Root()
	require.NoError(t, err)
	// The linter keeps NVML in this package, which names each symbol to look it up before the call.
	files, err := filepath.Glob(filepath.Join(root, "gpu/internal/probe/*.go"))
	require.NoError(t, err)
	symbol, changes := regexp.MustCompile(`"(nvml[A-Z]\w+)"`), regexp.MustCompile(`^nvml(Device|GpuInstance|ComputeInstance)(Set|Reset|Create|Destroy)`)
	named := 0
	for _, file := range slices.DeleteFunc(files, func(name string) bool { return strings.HasSuffix(name, "_test.go") }) {
		source, err := os.ReadFile(file)
		require.NoError(t, err)
		for _, match := range symbol.FindAllStringSubmatch(string(source), -1) {
			named++
			assert.Equal(t, !changes.MatchString(match[1]), calls[match[1]], "whether Record calls %s, as %s does", match[1], filepath.Base(file))
		}
	}
	assert.Greater(t, named, 40, "the product's calls were not found")
}

// identifier matches a UUID or a PCI address.
const identifier = `(?i)[0-9a-f]{8}-[0-9a-f]{4}|:[0-9a-f]{2}\.0`

func TestRecordingDoesNotIdentifyTheMachine(t *testing.T) {
	kernel := simulate(t, everyKind, somePartitions)
	_, err := kernel.AddProcess(1, "", 3141592)
	require.NoError(t, err)
	all := fmt.Sprint(record(t, kernel))
	assert.Contains(t, all, "MIG-xxxxxxxx-")
	assert.NotRegexp(t, identifier+"|3141592", all)
}

func TestFileThatIsNoRecordingIsRefused(t *testing.T) {
	path := filepath.Join(t.TempDir(), "nvml.json")
	for text, cause := range map[string]string{
		"PASS discovery": "is not a recording", `{"format":1}`: "and 0 answers", `{"format":2,"answers":[{}]}`: "has format 2", strings.Repeat(" ", maxSize+1): "limit of 16 MiB",
	} {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
		_, err := Read(path)
		assert.ErrorContains(t, err, cause)
	}
}
