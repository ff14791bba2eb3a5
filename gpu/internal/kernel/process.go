package kernel

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/gpugraft/gpugraft/internal/device"
)

// Both runtimes put a container's ID into its cgroup's name, under either cgroup driver.
var containerID = regexp.MustCompile(`[0-9a-f]{64}`)

// Process says what /proc knows of a process.
func Process(hostRoot string, pid int) device.Process {
	dir := filepath.Join(hostRoot, "proc", strconv.Itoa(pid))
	command, _ := os.ReadFile(filepath.Join(dir, "comm"))
	cgroups, _ := os.ReadFile(filepath.Join(dir, "cgroup"))
	process := device.Process{PID: pid, Command: strings.TrimSpace(string(command))}
	// On a node that is itself a container, the first is the node's.
	for line := range strings.Lines(string(cgroups)) {
		if ids := containerID.FindAllString(line, -1); len(ids) > 0 {
			process.ContainerID = ids[len(ids)-1]
		}
	}
	return process
}
