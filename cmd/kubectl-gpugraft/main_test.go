package main

import (
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/cmd/kubectl-gpugraft/internal/gpus"
)

func TestItNeedsNoCgoAndHasSourcesForEachSystem(t *testing.T) {
	for _, system := range []string{"linux", "darwin", "windows"} {
		list := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", "{{if and .CgoFiles (not .Standard)}}{{.ImportPath}}{{end}}")
		list.Env = append(os.Environ(), "GOOS="+system, "CGO_ENABLED=1")
		output, err := list.Output()
		require.NoError(t, err, system)
		assert.Empty(t, strings.TrimSpace(string(output)), system)
	}
}

func printed[R row](t *testing.T, output format, join func([]line[R]) ([]line[R], error), answers ...string) string {
	var (
		out   strings.Builder
		cmd   cobra.Command
		texts [][]byte
	)
	for _, answer := range answers {
		texts = append(texts, []byte(answer))
	}
	cmd.SetOut(&out)
	require.NoError(t, printer(&options{output: output}, join)(&cmd, texts))
	return out.String()
}

func TestHoursOfNodesAreAddedUp(t *testing.T) {
	answers := []string{`{"namespace":"b","gpuHours":1.5,"estimatedHours":0.5}`, "", `{"namespace":"a","shareHours":2}` + "\n" + `{"namespace":"b","gpuHours":2.5,"partitionHours":1}`}
	a, b, _ := strings.Cut(printed(t, asJSON, sumByNamespace, answers...), "\n")
	assert.JSONEq(t, `{"namespace":"a","gpuHours":0,"partitionHours":0,"shareHours":2,"estimatedHours":0}`, a)
	assert.JSONEq(t, `{"namespace":"b","gpuHours":4,"partitionHours":1,"shareHours":0,"estimatedHours":0.5}`, b)
}

func TestRecordsAreMergedInTimeAndStayText(t *testing.T) {
	late := `{"time":"2026-03-01T12:00:00Z","node":"a","event":"refuse","reason":"\u001b[2J\tx` + "\u202e" + `","newer":1}` + "\n"
	early := `{"time":"2026-03-01T11:00:00Z","node":"b","event":"start","pod":{"namespace":"n","name":"p"}}` + "\n"
	assert.Equal(t, `TIME                  NODE  EVENT   POD  CONTAINER  DEVICES  REASON
2026-03-01T11:00:00Z  b     start   n/p  -          -        -
2026-03-01T12:00:00Z  a     refuse  -    -          -        \x1b[2J\tx\u202e
`, printed(t, table, byTime, late, early))
	text := printed(t, asJSON, byTime, late)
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
	for args, want := range map[string]string{"gpus -o yaml": "table, wide or json", "quarantine lab": "accepts 2 arg", "clear lab 0 -o json": "no JSON", "audit gaps --pod x": "--pod"} {
		root := newRootCommand()
		root.SetArgs(append(strings.Fields(args), "--kubeconfig="+t.TempDir()+"/absent"))
		err := root.ExecuteContext(t.Context())
		assert.ErrorContains(t, err, want)
	}
}
