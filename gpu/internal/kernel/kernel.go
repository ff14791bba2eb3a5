// Package kernel reads what the NVIDIA kernel modules say in /proc and /sys.
package kernel

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// ErrNotLoaded means that the nvidia module is not in the kernel.
var ErrNotLoaded = errors.New("the NVIDIA kernel module is not loaded")

// ErrNoUVM means that the nvidia module is there, but not the one that CUDA needs beside it.
var ErrNoUVM = errors.New("the nvidia_uvm module is not loaded, and CUDA needs it: run `modprobe nvidia-uvm` on the node, and list it in /etc/modules-load.d")

// State is the loaded driver. Two unequal States mean that the GPUs or their
// device numbers may have changed.
type State struct {
	Version string
	// Major serves the GPUs and /dev/nvidiactl.
	Major    int64
	UVMMajor int64
	// CapsMajor serves the nodes that give MIG partitions. It is 0 if there are none.
	CapsMajor int64

	// load tells one loading of the module from the next.
	load uint64
	// cards lists the PCI addresses that the module is bound to.
	cards string
}

// SameLoad reports whether the modules have stayed loaded since other was read,
// so that its device numbers still hold. Cards may have come or gone.
func (s State) SameLoad(other State) bool {
	s.cards = other.cards
	return s == other
}

// Load tells one loading of the module from the next, within one boot.
func (s State) Load() uint64 { return s.load }

// Fingerprint is SameLoad for another process, within one boot.
func (s State) Fingerprint() string {
	return fmt.Sprintf("%s %d %d %d %d", s.Version, s.Major, s.UVMMajor, s.CapsMajor, s.load)
}

// Read returns the state of the driver on the node whose root is hostRoot.
// With ErrNoUVM it has only the Version and the Load.
func Read(hostRoot string) (State, error) {
	var state State
	versionFile := filepath.Join(hostRoot, "proc/driver/nvidia/version")
	text, err := os.ReadFile(versionFile)
	if errors.Is(err, fs.ErrNotExist) {
		return State{}, fmt.Errorf("%w: there is no %s; install the NVIDIA driver on the node", ErrNotLoaded, versionFile)
	} else if err != nil {
		return State{}, err
	}
	if state.Version, err = parseVersion(string(text)); err != nil {
		return State{}, fmt.Errorf("%s: %w", versionFile, err)
	}
	if text, err = os.ReadFile(filepath.Join(hostRoot, "proc/devices")); err != nil {
		return State{}, err
	}
	// The load and the cards are hints. Where they cannot be read, the periodic scan sees the change.
	if info, err := os.Stat(filepath.Join(hostRoot, "sys/module/nvidia")); err == nil {
		if stat, ok := info.Sys().(*syscall.Stat_t); ok {
			state.load = stat.Ino
		}
	}
	if state.Major, state.UVMMajor, err = parseMajors(string(text)); err != nil {
		return state, err
	}
	state.CapsMajor = characterMajors(string(text))["nvidia-caps"]
	cards, _ := os.ReadDir(filepath.Join(hostRoot, "proc/driver/nvidia/gpus"))
	for _, card := range cards {
		state.cards += card.Name() + " "
	}
	return state, nil
}

// The open and the proprietary module word this line differently.
var versionLine = regexp.MustCompile(`(?m)^NVRM version:.*? (\d+\.\d+(?:\.\d+)?)(?: |$)`)

func parseVersion(text string) (string, error) {
	match := versionLine.FindStringSubmatch(text)
	if match == nil {
		return "", errors.New(`no line begins with "NVRM version:" and names a version`)
	}
	return match[1], nil
}

// characterMajors reads /proc/devices.
func characterMajors(devices string) map[string]int64 {
	majors := map[string]int64{}
	characters, _, _ := strings.Cut(devices, "Block devices:")
	for line := range strings.Lines(characters) {
		if words := strings.Fields(line); len(words) == 2 {
			if number, err := strconv.ParseUint(words[0], 10, 12); err == nil {
				majors[words[1]] = int64(number)
			}
		}
	}
	return majors
}

func parseMajors(devices string) (major, uvm int64, err error) {
	majors := characterMajors(devices)
	// The second is its name before 550.40.
	major, uvm = cmp.Or(majors["nvidia"], majors["nvidia-frontend"]), majors["nvidia-uvm"]
	switch {
	case major == 0:
		return 0, 0, errors.New("/proc/devices lists neither nvidia nor nvidia-frontend")
	case uvm == 0:
		return 0, 0, ErrNoUVM
	}
	return major, uvm, nil
}

// HasGPU reports whether an NVIDIA display or 3D controller is on the PCI bus.
func HasGPU(hostRoot string) bool {
	bus := filepath.Join(hostRoot, "sys/bus/pci/devices")
	functions, _ := os.ReadDir(bus)
	return slices.ContainsFunc(functions, func(function fs.DirEntry) bool { return IsGPU(filepath.Join(bus, function.Name())) })
}

// IsGPU takes a PCI function's folder.
func IsGPU(dir string) bool {
	const nvidia, displayClass = "0x10de", "0x03"
	begins := func(name, prefix string) bool {
		text, _ := os.ReadFile(filepath.Join(dir, name))
		return strings.HasPrefix(string(text), prefix)
	}
	return begins("vendor", nvidia) && begins("class", displayClass)
}
