package kernel

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/internal/device"
)

// Node is a character device.
type Node struct {
	Path  string `json:"path"`
	Major int64  `json:"major"`
	Minor int64  `json:"minor"`
}

// CUDANodes returns those that CUDA needs for the cards with some minors.
func (s State) CUDANodes(minors ...int) (nodes []Node) {
	for _, minor := range minors {
		nodes = append(nodes, Node{fmt.Sprint("/dev/nvidia", minor), s.Major, int64(minor)})
	}
	return append(nodes, Node{"/dev/nvidiactl", s.Major, 255}, Node{"/dev/nvidia-uvm", s.UVMMajor, 0}, Node{"/dev/nvidia-uvm-tools", s.UVMMajor, 1})
}

// DRMNodes returns a card's nodes under /dev/dri. It has none without nvidia_drm.
func DRMNodes(hostRoot, pciAddress string) (nodes []Node) {
	for _, pattern := range []string{"card*", "renderD*"} {
		files, _ := filepath.Glob(filepath.Join(hostRoot, "sys/bus/pci/devices", pciAddress, "drm", pattern, "dev"))
		for _, file := range files {
			text, _ := os.ReadFile(file)
			node := Node{Path: "/dev/dri/" + filepath.Base(filepath.Dir(file))}
			if _, err := fmt.Sscanf(string(text), "%d:%d", &node.Major, &node.Minor); err == nil {
				nodes = append(nodes, node)
			}
		}
	}
	return nodes
}

// extraModules gives each extra device's name in /proc/devices, and its module.
var extraModules = map[device.Extra]struct{ name, module string }{
	device.GDRCopy:  {"gdrdrv", "gdrdrv"},
	device.GDS:      {"nvidia-fs", "nvidia_fs"},
	device.NVSwitch: {"nvidia-nvswitch", "nvidia"},
}

// ExtraNodes returns all of an extra device's nodes, or says why the node has none.
func ExtraNodes(hostRoot string, extra device.Extra) ([]Node, error) {
	devices, err := os.ReadFile(filepath.Join(hostRoot, "proc/devices"))
	if err != nil {
		return nil, err
	}
	known := extraModules[extra]
	major := characterMajors(string(devices))[known.name]
	if major == 0 {
		return nil, fmt.Errorf("this node has no %s device: /proc/devices lacks %s; load the kernel module %s", extra, known.name, known.module)
	}
	var nodes []Node
	count := 0
	switch extra {
	case device.GDRCopy:
		nodes = []Node{{Path: "/dev/gdrdrv", Major: major}}
	case device.GDS:
		text, _ := os.ReadFile(filepath.Join(hostRoot, "proc/driver/nvidia-fs/devcount"))
		if count, err = strconv.Atoi(strings.TrimSpace(string(text))); err != nil {
			count = 16 // The module's default.
		}
	case device.NVSwitch:
		if count = Switches(hostRoot); count == 0 {
			return nil, errors.New("this node has no NVSwitch")
		}
		nodes = []Node{{Path: "/dev/nvidia-nvswitchctl", Major: major, Minor: 255}}
	}
	for minor := range int64(count) {
		nodes = append(nodes, Node{Path: fmt.Sprint("/dev/", known.name, minor), Major: major, Minor: minor})
	}
	return nodes, nil
}

// EnsureOnHost makes the node in the host's /dev, as nvidia-modprobe would,
// unless it is there with the right numbers.
func (n Node) EnsureOnHost(hostRoot string) error {
	return ensureNode(filepath.Join(hostRoot, n.Path), unix.Mkdev(uint32(n.Major), uint32(n.Minor)), 0o666)
}

// MakeOwn makes nodes in this thread's /dev, which has to be a copy.
func MakeOwn(nodes []Node) (err error) {
	for _, node := range nodes {
		err = errors.Join(err, node.EnsureOnHost("/"))
	}
	return err
}

func ensureNode(path string, number uint64, mode os.FileMode) error {
	var found unix.Stat_t
	if unix.Stat(path, &found) == nil && found.Mode&unix.S_IFMT == unix.S_IFCHR && found.Rdev == number {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	partial := filepath.Join(filepath.Dir(path), ".gpugraft-"+filepath.Base(path))
	_ = os.Remove(partial)
	if err := unix.Mknod(partial, unix.S_IFCHR, int(number)); err != nil {
		return &os.PathError{Op: "mknod", Path: path, Err: err}
	}
	return errors.Join(os.Chmod(partial, mode), os.Rename(partial, path))
}
