package lab

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestImpossibleNodesAreRefusedByName(t *testing.T) {
	for message, opts := range map[string]Options{
		"--nodes must be from 1 to 8, not 0":       {VM: true},
		"--nodes must be from 1 to 8, not 9":       {VM: true, Nodes: 9},
		"--nodes-without-gpus must be from 0 to 1": {VM: true, Nodes: 2, NodesWithoutGPUs: 2},
		"--nodes, --selinux and --iommu need --vm": {Nodes: 2},
		"--vm does not go with --runtime":          {VM: true, Nodes: 1, Runtime: "crio"},
	} {
		assert.ErrorContains(t, opts.checkGuests(), message)
	}
}

func TestCommandReachesAGuestWordForWord(t *testing.T) {
	words := []string{"", "two words", "it's", `$(echo "run")`, "*", "a\nb", "~", "-n"}
	line := shellLine(append([]string{"printf", "%s|"}, words...))
	printed, err := exec.CommandContext(t.Context(), "sh", "-c", line).Output()
	assert.NoError(t, err)
	assert.Equal(t, strings.Join(words, "|")+"|", string(printed))
}
