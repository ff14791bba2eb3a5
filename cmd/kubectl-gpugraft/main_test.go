package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/cmd/kubectl-gpugraft/internal/gpus"
	"github.com/gpugraft/gpugraft/internal/status"
)

func TestItNeedsNoCgoAndHasSourcesForEachSystem(t *testing.T) {
	// With cgo allowed, any package that has some would show. On macOS Prometheus's client has, and can do without.
	for system, cgo := range map[string]string{"linux": "1", "darwin": "0", "windows": "1"} {
		list := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", "{{if and .CgoFiles (not .Standard)}}{{.ImportPath}}{{end}}")
		list.Env = append(os.Environ(), "GOOS="+system, "CGO_ENABLED="+cgo)
		output, err := list.Output()
		require.NoError(t, err, system)
		assert.Empty(t, strings.TrimSpace(string(output)), system)
	}
}

func printed(t *testing.T, write func(*cobra.Command, [][]byte) error, answers ...string) string {
	var (
		out   strings.Builder
		cmd   cobra.Command
		texts [][]byte
	)
	for _, answer := range answers {
		texts = append(texts, []byte(answer))
	}
	cmd.SetOut(&out)
	cmd.SetErr(&out)
	require.NoError(t, write(&cmd, texts))
	return out.String()
}

func TestHoursOfNodesAreAddedUpAlsoFromAnEarlierRelease(t *testing.T) {
	old := `{"namespace":"a","shareHours":2}` + "\n" + `{"namespace":"b","gpuHours":1.5,"estimatedHours":0.5}` + "\n"
	current := `{"namespace":"b","gpuHours":2.5,"partitionHours":1,"weightedHours":3,"reservedHours":4}` + "\n"
	_, rows, _ := strings.Cut(printed(t, (&options{output: asCSV}).writeHours, current, "", old), "\n")
	assert.Equal(t, "a,0.000,0.000,2.000,0.000,2.000,2.000,0.000,2.000\nb,4.000,1.000,0.000,0.500,4.500,5.500,0.500,0.000\n", rows)
}

func TestTopSaysWhatItDoesNotKnow(t *testing.T) {
	top := func(byNamespace bool, idle time.Duration) string {
		return printed(t, func(cmd *cobra.Command, _ [][]byte) error {
			return (&options{output: table}).writeTop(cmd, []status.PodUsage{
				{Namespace: "a", Pod: "new", Node: "n", GPUs: 0.5, MemoryBytes: new(float64(1 << 20)), IdleSeconds: 60, SampledSeconds: 60},
				{Namespace: "a", Pod: "idle", Node: "n", GPUs: 2, BusyGPUs: new(0.0), MemoryBytes: new(float64(2 << 20)), IdleSeconds: 7200, SampledSeconds: 9000},
			}, byNamespace, idle)
		})
	}
	assert.Equal(t, "NAMESPACE  GPUS  BUSY     MEMORY  IDLE\na          2.50  unknown  3Mi     1m0s\n", top(true, 0))
	assert.Regexp(t, `^warning: .* less than 1h0m0s: 1\. .*\nNAMESPACE.*\na +idle +n +2.00 +0.00 +2Mi +2h0m0s\n$`, top(false, time.Hour))
}

func TestRecordsAreMergedInTimeAndStayText(t *testing.T) {
	late := `{"time":"2026-03-01T12:00:00Z","node":"a","event":"refuse","reason":"\u001b[2J\tx` + "\u202e" + `","newer":1}` + "\n"
	early := `{"time":"2026-03-01T11:00:00Z","node":"b","event":"start","pod":{"namespace":"n","name":"p"}}` + "\n"
	assert.Equal(t, `TIME                  NODE  EVENT   POD  CONTAINER  DEVICES  REASON
2026-03-01T11:00:00Z  b     start   n/p  -          -        -
2026-03-01T12:00:00Z  a     refuse  -    -          -        \x1b[2J\tx\u202e
`, printed(t, printer(&options{output: table}, byTime), late, early))
	text := printed(t, printer(&options{output: asJSON}, byTime), late)
	assert.JSONEq(t, late, text)
	assert.NotContains(t, text, "\u202e")
}

func TestFreeIsNeverShownAsMoreThanItIs(t *testing.T) {
	for free, want := range map[string]string{
		`null`: "unknown", `{}`: "nothing", `{"whole":true}`: "whole", `{"shares":1}`: "1 share", `{"memoryBytes":1048576}`: "1Mi",
		`{"memoryBytes":21473787904,"partitions":{"2g":1,"1g":3}}`: "19.9Gi, 3x 1g, 1x 2g",
	} {
		var gpu gpus.GPU
		require.NoError(t, json.Unmarshal([]byte(free), &gpu.Free))
		assert.Equal(t, want, describeFree(gpu))
	}
}

func TestBadArgumentsAreNamedBeforeAnyRequest(t *testing.T) {
	for args, want := range map[string]string{
		"gpus -o csv": "only audit hours", "audit hours --by team": "--by takes", "top --by model": "pod or namespace", "top --idle 1": "missing unit",
		"gpus -o yaml": "table, wide or json", "quarantine lab": "accepts 2 arg", "clear lab 0 -o json": "no JSON", "audit gaps --pod x": "--pod",
	} {
		root := newRootCommand()
		root.SetArgs(append(strings.Fields(args), "--kubeconfig="+t.TempDir()+"/absent"))
		err := root.ExecuteContext(t.Context())
		assert.ErrorContains(t, err, want)
	}
}
