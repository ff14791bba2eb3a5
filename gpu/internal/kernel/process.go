package kernel

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpugraft/gpugraft/internal/device"
)

const cgroupRoot = "sys/fs/cgroup"

// Both runtimes put a container's ID into its cgroup's name, under either cgroup driver.
var containerID = regexp.MustCompile(`[0-9a-f]{64}`)

func procFile(hostRoot string, pid int, name string) string {
	text, _ := os.ReadFile(filepath.Join(hostRoot, "proc", strconv.Itoa(pid), name))
	return string(text)
}

// Process says what /proc knows of a process.
func Process(hostRoot string, pid int) device.Process {
	process := device.Process{PID: pid, Command: strings.TrimSpace(procFile(hostRoot, pid, "comm"))}
	// On a node that is itself a container, the first is the node's.
	if ids := ContainerIDs(hostRoot, pid); len(ids) > 0 {
		process.ContainerID = ids[len(ids)-1]
	}
	return process
}

// ContainerIDs returns those in the path of a process's cgroup, the outermost first.
func ContainerIDs(hostRoot string, pid int) []string {
	for line := range strings.Lines(procFile(hostRoot, pid, "cgroup")) {
		if ids := containerID.FindAllString(line, -1); len(ids) > 0 {
			return ids
		}
	}
	return nil
}

// HasMemoryController reports whether the node has cgroup v2, with a controller that the NVIDIA module can limit memory by.
func HasMemoryController(hostRoot string) bool {
	controllers, _ := os.ReadFile(filepath.Join(hostRoot, cgroupRoot, "cgroup.controllers"))
	return slices.ContainsFunc(strings.Fields(string(controllers)), func(name string) bool { return name == "dmem" || name == "misc" })
}

// CgroupOf returns the folder of a container's own cgroup, given a process that is in it or under it.
func CgroupOf(hostRoot, containerID string, pid int) (string, error) {
	for line := range strings.Lines(procFile(hostRoot, pid, "cgroup")) {
		path, unified := strings.CutPrefix(strings.TrimSpace(line), "0::/")
		names := strings.Split(path, "/")
		own := slices.IndexFunc(names, func(name string) bool { return strings.Contains(name, containerID) })
		if unified && own >= 0 && filepath.IsLocal(path) {
			return filepath.Join(hostRoot, cgroupRoot, filepath.Join(names[:own+1]...)), nil
		}
	}
	return "", fmt.Errorf("the process %d is in no cgroup of the container that gpugraft can see", pid)
}
