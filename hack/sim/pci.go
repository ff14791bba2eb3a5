package sim

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/internal/deadline"
)

// The PCI drivers.
const (
	NVIDIA = "nvidia"
	VFIO   = "vfio-pci"
	Audio  = "snd_hda_intel"
)

const (
	groupsDir = "sys/devices/iommu-groups"
	// firstGroup is that of the first card, and firstVFIOMinor above those of DRM, which has the same major.
	firstGroup, firstVFIOMinor = 10, 200
)

func (k *Kernel) function(address string, name ...string) string {
	return filepath.Join(k.Root, "sys/bus/pci/devices", address, filepath.Join(name...))
}

// relink makes a link to a folder of the kernel's, in one step.
func (k *Kernel) relink(address, name, target string) error {
	link := k.function(address, name)
	return errors.Join(os.Symlink(filepath.Join("../../../..", target), link+".new"), os.Rename(link+".new", link))
}

func (k *Kernel) linked(address, name string) string {
	target, _ := os.Readlink(k.function(address, name))
	return target[strings.LastIndexByte(target, '/')+1:]
}

// Driver returns a PCI function's, or "".
func (k *Kernel) Driver(address string) string { return k.linked(address, "driver") }

// Group returns the number of a function's IOMMU group.
func (k *Kernel) Group(address string) string { return k.linked(address, "iommu_group") }

// EnableIOMMU gives each card an IOMMU group of its own, and the files by which it changes drivers. Load ends that.
func (k *Kernel) EnableIOMMU() error {
	files := map[string]string{"sys/bus/pci/drivers_probe": ""}
	for _, driver := range []string{NVIDIA, VFIO, Audio} {
		files["sys/bus/pci/drivers/"+driver+"/unbind"] = ""
	}
	err := errors.Join(checkout.WriteFiles(k.Root, files), k.makeNode("vfio/vfio", 196))
	for i, gpu := range k.GPUs {
		// A 32-bit BAR of 16 MiB, and 64-bit ones of 128 GiB and 32 MiB, as an H100 has.
		const bars = "0xa0000000 0xa0ffffff 0x40200\n0x22000000000 0x23fffffffff 0x14220c\n0x0 0x0 0x0\n0x24000000000 0x24001ffffff 0x14220c\n"
		err = errors.Join(err, checkout.WriteFiles(k.function(gpu.PCIAddress), map[string]string{"driver_override": "", "resource": bars}),
			k.JoinGroup(gpu.PCIAddress, strconv.Itoa(firstGroup+i)), k.relink(gpu.PCIAddress, "driver", "sys/bus/pci/drivers/"+NVIDIA))
	}
	return err
}

// JoinGroup moves a function to an IOMMU group.
func (k *Kernel) JoinGroup(address, group string) error {
	_ = os.Remove(k.function(address, "iommu_group/devices", address))
	return errors.Join(checkout.WriteFiles(k.Root, map[string]string{filepath.Join(groupsDir, group, "devices", address): ""}), k.relink(address, "iommu_group", filepath.Join(groupsDir, group)))
}

// AddAudio puts an audio function, with its driver, into a card's IOMMU group.
func (k *Kernel) AddAudio(gpu int, address string) error {
	dir := filepath.Join("devices/audio", address)
	return errors.Join(
		checkout.WriteFiles(filepath.Join(k.Root, "sys", dir), map[string]string{"vendor": "0x10de\n", "class": "0x040300\n", "driver_override": ""}),
		os.Symlink(filepath.Join("../../..", dir), k.function(address)), k.JoinGroup(address, k.Group(k.GPUs[gpu].PCIAddress)), k.Bind(address, Audio),
	)
}

// EnableIOMMUFD adds /dev/iommu, and a node of its own for each function that is bound to VFIO from now on.
func (k *Kernel) EnableIOMMUFD() error { return k.makeNode("iommu", 197) }

func (k *Kernel) makeNode(name string, minor int) error {
	path := filepath.Join(k.Root, "dev", name)
	_ = os.Remove(path)
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), unix.Mknod(path, unix.S_IFCHR|0o600, int(unix.Mkdev(uint32(k.ExtraMajor), uint32(minor)))))
}

func (k *Kernel) removeIOMMU() (err error) {
	var paths []string
	for _, pattern := range []string{groupsDir, "sys/bus/pci/drivers*", "sys/devices/pci*/*/iommu_group", "sys/devices/pci*/*/driver", "sys/devices/pci*/*/vfio-dev", "dev/vfio/*", "dev/iommu"} {
		found, _ := filepath.Glob(filepath.Join(k.Root, pattern))
		paths = append(paths, found...)
	}
	audio, _ := os.ReadDir(filepath.Join(k.Root, "sys/devices/audio"))
	for _, function := range audio {
		paths = append(paths, k.function(function.Name()), filepath.Join(k.Root, "sys/devices/audio", function.Name()))
	}
	for _, path := range paths {
		err = errors.Join(err, os.RemoveAll(path))
	}
	return err
}

func (k *Kernel) indexAt(address string) int {
	return slices.IndexFunc(k.GPUs, func(gpu GPU) bool { return gpu.PCIAddress == address })
}

// Bind gives a function a driver, or with "" none. A group's node gets another minor each time.
func (k *Kernel) Bind(address, driver string) error {
	group := k.Group(address)
	var err error
	if gpu := k.indexAt(address); gpu >= 0 {
		err = errors.Join(k.Attach(gpu, driver == NVIDIA), os.RemoveAll(filepath.Join(k.Root, "dev/vfio", group)), os.RemoveAll(k.function(address, "vfio-dev")))
		if minor := firstVFIOMinor + int(time.Now().UnixMilli()%1000)*2*MaxGPUs + 2*gpu; driver == VFIO {
			err = errors.Join(err, k.makeNode("vfio/"+group, minor), os.MkdirAll(k.function(address, "vfio-dev", "vfio"+group), 0o755))
			if _, without := os.Stat(filepath.Join(k.Root, "dev/iommu")); without == nil {
				err = errors.Join(err, k.makeNode("vfio/devices/vfio"+group, minor+1))
			}
		}
	}
	if driver == "" {
		return errors.Join(err, os.RemoveAll(k.function(address, "driver")))
	}
	return errors.Join(err, k.relink(address, "driver", "sys/bus/pci/drivers/"+driver))
}

// Attach gives a card to the module, with the lowest free minor, or takes it away. It loses what it would in a reset.
func (k *Kernel) Attach(gpu int, attached bool) error {
	card, dir := k.GPUs[gpu], filepath.Join(k.Root, "proc/driver/nvidia/gpus", k.GPUs[gpu].PCIAddress)
	if _, missing := os.Stat(dir); attached == (missing == nil) {
		return nil
	} else if !attached {
		return errors.Join(k.change(gpu, "detach"), os.RemoveAll(dir))
	}
	gpus, err := k.presentGPUs()
	for card.Minor = 0; slices.ContainsFunc(gpus, func(other GPU) bool { return other.Minor == card.Minor }); {
		card.Minor++
	}
	return errors.Join(err, checkout.WriteFiles(dir, map[string]string{"information": card.information()}), k.change(gpu, "attach", strconv.Itoa(card.Minor)))
}

// ServePCI does what is written to unbind and drivers_probe, until ctx ends. As the module does, it keeps a card until nothing has that open.
func (k *Kernel) ServePCI(ctx context.Context) error {
	seen := map[string]int{}
	news := func(pattern string) (addresses []string) {
		paths, _ := filepath.Glob(filepath.Join(k.Root, "sys/bus/pci", pattern))
		for _, path := range paths {
			if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
				text, _ := os.ReadFile(path)
				addresses, seen[path] = append(addresses, strings.Fields(string(text[min(seen[path], len(text)):]))...), len(text)
			}
		}
		return addresses
	}
	var (
		probes, unbinds []string
		err             error
	)
	for err == nil && deadline.Sleep(ctx, 20*time.Millisecond) {
		probes = append(probes, news("drivers_probe")...) // First, since it is written last.
		unbinds = slices.DeleteFunc(append(unbinds, news("drivers/*/unbind")...), func(address string) bool {
			if open, _ := k.IsOpen(k.indexAt(address)); open && k.Driver(address) == NVIDIA {
				return false
			}
			err = errors.Join(err, k.Bind(address, ""))
			return true
		})
		probes = slices.DeleteFunc(probes, func(address string) bool {
			if k.Driver(address) == "" {
				err = errors.Join(err, k.Bind(address, k.driverFor(address)))
			}
			return !slices.Contains(unbinds, address)
		})
	}
	return err
}

func (k *Kernel) driverFor(address string) string {
	overrides, _ := os.ReadFile(k.function(address, "driver_override"))
	lines := strings.Split(strings.TrimSuffix(string(overrides), "\n"), "\n")
	switch last := lines[len(lines)-1]; {
	case last != "":
		return last
	case k.indexAt(address) >= 0:
		return NVIDIA
	}
	return Audio
}

// HangUnbind blocks the next write to a driver's unbind until release is called.
func (k *Kernel) HangUnbind(driver string) (release func() error, err error) {
	path := filepath.Join(k.Root, "sys/bus/pci/drivers", driver, "unbind")
	before, err := os.ReadFile(path)
	if err = errors.Join(err, os.Rename(path, path+".file"), unix.Mkfifo(path, 0o600)); err != nil {
		return nil, err
	}
	return func() error {
		if err := errors.Join(os.Rename(path, path+".pipe"), os.Rename(path+".file", path)); err != nil {
			return err
		}
		// The writer goes on to its probe at once, which must find the card unbound.
		for _, gpu := range k.GPUs {
			if k.Driver(gpu.PCIAddress) == driver && k.driverFor(gpu.PCIAddress) != driver {
				before = fmt.Appendln(before, gpu.PCIAddress)
			}
		}
		err := os.WriteFile(path, before, 0o644)
		if err == nil {
			_, err = os.ReadFile(path + ".pipe")
		}
		return err
	}, nil
}
