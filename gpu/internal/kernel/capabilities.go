package kernel

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

const capabilitiesDir = "proc/driver/nvidia/capabilities"

var minorLine = regexp.MustCompile(`(?m)^DeviceFileMinor: *(\d+)`)

// capability returns the node that grants one of the module's capabilities.
func (s State) capability(hostRoot, name string) (Node, error) {
	path := filepath.Join(hostRoot, capabilitiesDir, name)
	text, err := os.ReadFile(path)
	if err != nil {
		return Node{}, err
	}
	match := minorLine.FindSubmatch(text)
	if match == nil || s.CapsMajor == 0 {
		return Node{}, fmt.Errorf("%s gives no DeviceFileMinor, or /proc/devices lacks nvidia-caps", path)
	}
	minor, err := strconv.ParseInt(string(match[1]), 10, 32)
	return Node{Path: fmt.Sprint("/dev/nvidia-caps/nvidia-cap", minor), Major: s.CapsMajor, Minor: minor}, err
}

// PartitionNodes returns the nodes of a GPU instance and of a compute instance in it.
// The error is fs.ErrNotExist if either does not exist.
func (s State) PartitionNodes(hostRoot string, gpuMinor, instance, compute int) ([]Node, error) {
	dir := fmt.Sprintf("gpu%d/mig/gi%d", gpuMinor, instance)
	outer, err := s.capability(hostRoot, dir+"/access")
	if err != nil {
		return nil, err
	}
	inner, err := s.capability(hostRoot, fmt.Sprintf("%s/ci%d/access", dir, compute))
	return []Node{outer, inner}, err
}

// PartitionTime returns when a compute instance was first looked at in /proc, or zero if there is none.
// The kernel may forget that when memory is short, and then gives a later time.
func PartitionTime(hostRoot string, gpuMinor, instance, compute int) time.Time {
	info, err := os.Stat(filepath.Join(hostRoot, capabilitiesDir, fmt.Sprintf("gpu%d/mig/gi%d/ci%d", gpuMinor, instance, compute)))
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

// MonitorNode returns the node that shows all partitions of the GPUs that a process can open.
func (s State) MonitorNode(hostRoot string) (Node, error) {
	return s.capability(hostRoot, "mig/monitor")
}

// HasPartitions reports whether a GPU has any instance.
func HasPartitions(hostRoot string, gpuMinor int) bool {
	entries, _ := os.ReadDir(filepath.Join(hostRoot, capabilitiesDir, fmt.Sprint("gpu", gpuMinor), "mig"))
	return slices.ContainsFunc(entries, func(entry os.DirEntry) bool { return strings.HasPrefix(entry.Name(), "gi") })
}

// Partitions returns a text that changes when an instance comes or goes.
func Partitions(hostRoot string) (text string) {
	entries, _ := os.ReadDir(filepath.Join(hostRoot, capabilitiesDir))
	for _, entry := range entries {
		if minor, err := strconv.Atoi(strings.TrimPrefix(entry.Name(), "gpu")); err == nil {
			text += PartitionsOf(hostRoot, minor)
		}
	}
	return text
}

// PartitionsOf is Partitions for one GPU.
func PartitionsOf(hostRoot string, gpuMinor int) string {
	if !HasPartitions(hostRoot, gpuMinor) {
		return ""
	}
	var text strings.Builder
	entries, _ := filepath.Glob(filepath.Join(hostRoot, capabilitiesDir, fmt.Sprint("gpu", gpuMinor), "mig/gi*/*"))
	for _, entry := range entries {
		// The time tells an instance from an earlier one with its ID.
		if info, err := os.Stat(entry); err == nil {
			fmt.Fprintln(&text, entry, info.ModTime().UnixNano())
		}
	}
	return text.String()
}
