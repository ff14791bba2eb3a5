package integration

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLoadTestTakesTheDriverForReadyOnlyWithACompletePoolOnEachOfItsNodes(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "kubectl"), []byte(`#!/bin/sh
if [ "$2" = pods ]; then printf "$PODS"; else printf "$SLICES"; fi
`), 0o755))
	// A slice is its node, its generation and its pool's number of slices.
	for name, c := range map[string]struct{ pods, slices, complaint string }{
		"complete, with a pod that surges": {`a\na\nb\n`, `a 1 1\nb 4 2\nb 4 2\nc 1 3\n`, ""},
		"an old generation lingers":        {`a\n`, `a 9 1\na 10 2\na 9 1\na 10 2\n`, ""},
		"only the old one is complete":     {`a\n`, `a 9 1\na 10 2\n`, "a has no complete pool"},
		"as many slices as nodes":          {`a\nb\n`, `a 1 2\na 1 2\n`, "b has no complete pool"},
		"no slice":                         {`a\n`, ``, "a has no complete pool"},
		"no pod":                           {``, `a 1 1\n`, "no driver pod is running"},
	} {
		cmd := exec.CommandContext(t.Context(), "../../deploy/clusterloader2/driver-ready.sh", "gpu.nvidia.com", "gpugraft")
		cmd.Env = append(os.Environ(), "PATH="+dir+":"+os.Getenv("PATH"), "PODS="+c.pods, "SLICES="+c.slices)
		output, err := cmd.CombinedOutput()
		assert.Equal(t, c.complaint == "", err == nil, "%s: %s", name, output)
		assert.Contains(t, string(output), c.complaint, name)
	}
}
