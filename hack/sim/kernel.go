package sim

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
)

const (
	// RootMount is where a container has Kernel.Root, since the library writes to its proc too.
	RootMount = "/dev/.simulated-nvidia"
	// StateMount is where the library looks for its state in a container.
	StateMount = RootMount + "/state"
	// StateVariable names another place.
	StateVariable = "NVIDIA_SIM_STATE"
	// DefaultVersion is the driver version that a new Kernel has loaded.
	DefaultVersion = "550.163.01"
	// IMEXVersion is one whose IMEX daemon takes host names.
	IMEXVersion = "580.82"

	// imexMinor follows those of MIG for 32 GPUs, as in the real module.
	imexMinor = 4323
)

// Kernel is the simulated kernel module. Change its fields, then call Load.
type Kernel struct {
	// Root gets the folders proc and sys, and the library's state.
	Root            string
	Version         string
	Major, UVMMajor int
	// ExtraMajor serves DRM and GDRCopy, which the simulation keeps apart by their minors.
	ExtraMajor int
	// CapsMajor serves MIG's capability nodes.
	CapsMajor int
	// ChannelMajor serves the IMEX channels, of which there are Channels.
	ChannelMajor, Channels int
	// SwitchMovesMinor gives a card another minor whenever its MIG mode is switched.
	SwitchMovesMinor bool
	// DestroyDelay is how long destroying a GPU instance takes. Creating one takes a quarter of it.
	// As in the real module, the cards take turns for both.
	DestroyDelay time.Duration
	BootID       string
	GPUs         []GPU
	// Machine is nil for this one.
	Machine Machine `json:"-"`
}

// NewKernel returns a module with the cards of a spec such as "H100:8". Its
// device numbers lead to no driver of this machine.
func NewKernel(root, spec string) (*Kernel, error) {
	gpus, err := ParseGPUs(spec)
	if err != nil {
		return nil, err
	}
	majors, err := freeMajors()
	if err != nil {
		return nil, err
	}
	return &Kernel{
		Root: root, Version: DefaultVersion, Major: majors[0], UVMMajor: majors[1], ExtraMajor: majors[3], CapsMajor: majors[4], ChannelMajor: majors[5], Channels: 2048,
		BootID: newBootID(), GPUs: gpus,
	}, nil
}

// OpenKernel returns the module that was last loaded under root.
func OpenKernel(root string) (*Kernel, error) {
	data, err := os.ReadFile(filepath.Join(root, "kernel.json"))
	if err != nil {
		return nil, err
	}
	k := &Kernel{}
	return k, json.Unmarshal(data, k)
}

// freeMajors starts with NVIDIA's 195, unless a real driver has it or might be
// loaded by opening it. The rest are from the range for local use.
func freeMajors() ([]int, error) {
	taken, err := os.ReadFile("/proc/devices")
	if err != nil {
		return nil, err
	}
	candidates := []int{195, 120, 121, 122, 123, 124, 125, 126, 127, 60, 61, 62, 63}
	vendors, _ := filepath.Glob("/sys/bus/pci/devices/*/vendor")
	for _, file := range vendors {
		if vendor, _ := os.ReadFile(file); strings.HasPrefix(string(vendor), "0x10de") {
			taken = append(taken, "\n195 "...)
		}
	}
	var free []int
	for _, major := range candidates {
		if !strings.Contains(string(taken), fmt.Sprintf("\n%3d ", major)) {
			free = append(free, major)
		}
	}
	if len(free) < 7 {
		return nil, errors.New("this machine has too few free device numbers for the simulated driver")
	}
	return free, nil
}

func newBootID() string {
	var id [16]byte
	_, _ = rand.Read(id[:])
	return fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:])
}

// Renumber does what a reboot may: a new boot ID, other majors for UVM and IMEX, and
// another minor for each card. Call Load afterwards.
func (k *Kernel) Renumber() error {
	majors, err := freeMajors()
	if err != nil {
		return err
	}
	k.BootID = newBootID()
	if k.UVMMajor == majors[1] {
		k.UVMMajor, k.ChannelMajor = majors[2], majors[6]
	} else {
		k.UVMMajor, k.ChannelMajor = majors[1], majors[5]
	}
	for i := range k.GPUs {
		k.GPUs[i].Minor = (k.GPUs[i].Minor + 1) % len(k.GPUs)
	}
	return nil
}

// StateDir holds the files that the library reads.
func (k *Kernel) StateDir() string { return filepath.Join(k.Root, "state") }

// Load writes the module's files, and forgets all that happened to the cards
// since the last time. Faults stay. A UVMMajor of 0 leaves nvidia_uvm out.
func (k *Kernel) Load() error {
	// In sysfs each load has a new inode. Here an open one cannot be given out again.
	if module, err := os.Open(filepath.Join(k.Root, "sys/module/nvidia")); err == nil {
		defer module.Close()
	}
	if err := errors.Join(k.remove(), k.removeIOMMU()); err != nil {
		return err
	}
	return k.Update()
}

// Update is Load for a module that stays loaded, as when a card is plugged in.
func (k *Kernel) Update() error {
	description, err := json.Marshal(k)
	if err != nil {
		return err
	}
	gpus, err := k.presentGPUs()
	if err != nil {
		return err
	}
	modules := fmt.Sprintf("%[1]d nvidia\n%[1]d nvidia-modeset\n%[1]d nvidiactl\n%d gdrdrv\n%d nvidia-caps\n", k.Major, k.ExtraMajor, k.CapsMajor)
	if k.UVMMajor != 0 {
		modules += fmt.Sprintf("%d nvidia-uvm\n", k.UVMMajor)
	}
	if k.Channels != 0 {
		modules += fmt.Sprintf("%d nvidia-caps-imex-channels\n", k.ChannelMajor)
	}
	files := map[string]string{
		"proc/driver/nvidia/params":                        fmt.Sprintf("ModifyDeviceFiles: 1\nDeviceFileMode: 438\nImexChannelCount: %d\nCreateImexChannel0: 0\n", k.Channels),
		"proc/driver/nvidia/capabilities/fabric-imex-mgmt": fmt.Sprintf("DeviceFileMinor: %d\nDeviceFileMode: 256\nDeviceFileModify: 1\n", imexMinor),
		"state/imex/":                    "",
		"kernel.json":                    string(description),
		"proc/devices":                   procDevices(modules),
		"proc/sys/kernel/random/boot_id": k.BootID + "\n",
		"sys/module/nvidia/version":      k.Version + "\n",
		"sys/module/nvidia/initstate":    "live\n",
		"dev/vfio/":                      "",
		"state/handles":                  "",
		"state/opened":                   "",
		"state/daemons/":                 "",
		"state/contexts/":                "",
		"state/faults/":                  "",
		"sys/bus/pci/devices/":           "",
	}
	addCapabilities(files, gpus)
	for i, gpu := range gpus {
		gpu.addFiles(files, i, k.ExtraMajor)
	}
	if err := errors.Join(checkout.WriteFiles(k.Root, files), k.writeState()); err != nil {
		return err
	}
	for _, gpu := range k.GPUs {
		link := filepath.Join(k.Root, "sys/bus/pci/devices", gpu.PCIAddress)
		if err := os.Symlink(filepath.Join("../../../devices", gpu.PCIeRoot, gpu.PCIAddress), link); err != nil && !os.IsExist(err) {
			return err
		}
	}
	// Last, since this file is what says that the module is there.
	return checkout.WriteFiles(k.Root, map[string]string{"proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  " +
		k.Version + "  Release Build  (simulated)\nGCC version:  gcc version 12.2.0\n"})
}

// writeState writes the descriptions that the library reads, the driver's last as it counts the rest.
func (k *Kernel) writeState() error {
	// Containers of any user count faults down, run MPS daemons and make contexts.
	var err error
	for _, folder := range []string{"faults", "daemons", "contexts"} {
		err = errors.Join(err, os.Chmod(filepath.Join(k.StateDir(), folder), 0o777))
	}
	for i, gpu := range k.GPUs {
		err = errors.Join(err, k.replace(fmt.Sprint("gpu", i), gpu.describe()))
	}
	driver := fmt.Sprintf("version=%s\ncuda=12040\nmajor=%d\ncaps_major=%d\ngpus=%d\ndestroy_ms=%d\n", k.Version, k.Major, k.CapsMajor, len(k.GPUs), k.DestroyDelay.Milliseconds())
	driver += fmt.Sprintf("imex_major=%d\nimex_channels=%d\nimex_minor=%d\n", k.ChannelMajor, k.Channels, imexMinor)
	if k.SwitchMovesMinor {
		driver += "switch_moves_minor=1\n"
	}
	return errors.Join(err, k.replace("driver", driver))
}

// ErrInUse is Unload's answer while a process has the driver open.
var ErrInUse = errors.New("module nvidia is in use")

// Unload removes the module's files. The cards stay on the PCI bus.
func (k *Kernel) Unload() error {
	release, err := k.machine().Lock("state/handles", unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return ErrInUse
	} else if err != nil {
		return err
	}
	defer release()
	return k.remove()
}

func (k *Kernel) remove() error {
	for _, name := range []string{"proc/driver/nvidia/version", "proc/driver/nvidia", "proc/driver/nvidia-caps", "sys/module/nvidia", "state/driver", "state/cards"} {
		if err := os.RemoveAll(filepath.Join(k.Root, name)); err != nil {
			return err
		}
	}
	return checkout.WriteFiles(k.Root, map[string]string{"proc/devices": procDevices("")})
}

func procDevices(modules string) string {
	return "Character devices:\n  1 mem\n  5 /dev/tty\n 10 misc\n136 pts\n" + modules + "\nBlock devices:\n  7 loop\n259 blkext\n"
}

func (g GPU) describe() string {
	const brandNVIDIA, addressingHMM = 14, 1
	state := fmt.Sprintf("uuid=%s\npci=%s\nminor=%d\nname=%s\npci_device=%d\nmemory=%d\nbrand=%d\narchitecture=%d\ncompute_major=%d\ncompute_minor=%d\naddressing=%d\n",
		g.UUID, g.PCIAddress, g.Minor, g.Name, g.PCIDevice, g.MemoryMiB<<20, brandNVIDIA, g.Architecture, g.ComputeMajor, g.ComputeMinor, addressingHMM)
	state += fmt.Sprintf("min_watts=%d\nmax_watts=%d\nmin_mhz=%d\nmax_mhz=%d\n", g.MinWatts, g.MaxWatts, g.MinMHz, g.MaxMHz)
	if g.MIGEnabled {
		state += "mig=1\n"
	} else if g.MIGCapable {
		state += "mig=0\n"
	}
	return state + g.describeMIG() + g.describeLinks()
}

func (g GPU) information() string {
	return fmt.Sprintf("Model: \t\t %s\nGPU UUID: \t %s\nBus Type: \t PCIe\nBus Location: \t %s\nDevice Minor: \t %d\n", g.Name, g.UUID, g.PCIAddress, g.Minor)
}

func (g GPU) addFiles(files map[string]string, index, drmMajor int) {
	files["proc/driver/nvidia/gpus/"+g.PCIAddress+"/information"] = g.information()
	function := "sys/devices/" + g.PCIeRoot + "/" + g.PCIAddress
	// card0 would be the server's own display.
	files[fmt.Sprintf("%s/drm/card%d/dev", function, index+1)] = fmt.Sprintf("%d:%d\n", drmMajor, index+1)
	files[fmt.Sprintf("%s/drm/renderD%d/dev", function, index+128)] = fmt.Sprintf("%d:%d\n", drmMajor, index+128)
	files[function+"/vendor"] = "0x10de\n"
	files[function+"/device"] = fmt.Sprintf("%#04x\n", g.PCIDevice)
	files[function+"/class"] = "0x030200\n"
	files[function+"/numa_node"] = fmt.Sprintln(g.NUMANode)
}
