// Package vfio reads what sysfs says of passing NVIDIA's cards through, and moves a card between drivers.
package vfio

import (
	"fmt"
	"math/bits"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"github.com/NVIDIA/go-nvlib/pkg/pciids"
	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Function is a PCI function of the node whose root is HostRoot.
type Function struct{ HostRoot, Address string }

func busDir(hostRoot string) string { return filepath.Join(hostRoot, "sys/bus/pci") }

// path does not clean the result, since a function's folder is a link.
func (f Function) path(name string) string {
	return filepath.Join(busDir(f.HostRoot), "devices", f.Address) + "/" + name
}

func (f Function) read(name string) string {
	text, _ := os.ReadFile(f.path(name))
	return strings.TrimSpace(string(text))
}

func (f Function) link(name string) string {
	if target, err := os.Readlink(f.path(name)); err == nil {
		return filepath.Base(target)
	}
	return ""
}

// Driver is empty for a function that has none.
func (f Function) Driver() string { return f.link("driver") }

// OnVFIO is true for vfio-pci, and for its variants, such as nvgrace_gpu_vfio_pci.
func (f Function) OnVFIO() bool { return isVFIO(f.Driver()) }

func isVFIO(driver string) bool {
	return strings.HasSuffix(strings.ReplaceAll(driver, "_", "-"), "vfio-pci")
}

// IsGPU reports whether it is one of NVIDIA's.
func (f Function) IsGPU() bool { return kernel.IsGPU(f.path("")) }

// others returns the other endpoints of its IOMMU group.
func (f Function) others() (others []Function) {
	members, _ := os.ReadDir(f.path("iommu_group/devices"))
	for _, member := range members {
		const bridge = "0x0604"
		if other := (Function{f.HostRoot, member.Name()}); other != f && !strings.HasPrefix(other.read("class"), bridge) {
			others = append(others, other)
		}
	}
	return others
}

func (f Function) isOnCardOf(other Function) bool {
	return strings.TrimSuffix(f.Address, filepath.Ext(f.Address)) == strings.TrimSuffix(other.Address, filepath.Ext(other.Address))
}

// onHost reports whether a driver of the node's may have the function do DMA.
func (f Function) onHost() bool {
	driver := f.Driver()
	return driver != "" && driver != "pci-stub" && !isVFIO(driver)
}

// Companions returns the card's other functions that have to be rebound with it, such as its audio.
func (f Function) Companions() (addresses []string) {
	for _, other := range f.others() {
		if other.isOnCardOf(f) && other.onHost() {
			addresses = append(addresses, other.Address)
		}
	}
	return addresses
}

// Unsafe says why a card cannot be passed through, or returns "". With rebind, its Companions are no reason.
func (f Function) Unsafe(rebind bool) string {
	group := f.link("iommu_group")
	if group == "" {
		return "it has no IOMMU group; switch the IOMMU on in the firmware and on the kernel's command line"
	}
	if f.read("iommu_group/name") == "vfio-noiommu" {
		return "VFIO runs without an IOMMU, so a guest could write to all of the node's memory"
	}
	if count, _ := strconv.Atoi(f.read("sriov_numvfs")); count > 0 {
		return "it has SR-IOV functions"
	}
	for _, other := range f.others() {
		switch {
		case other.IsGPU():
			return fmt.Sprintf("its IOMMU group %s has the GPU %s too, and a group goes to one user", group, other.Address)
		case other.onHost() && (!rebind || !other.isOnCardOf(f)):
			return fmt.Sprintf("its IOMMU group %s has %s too, which is bound to %s; bind that to vfio-pci", group, other.Address, other.Driver())
		}
	}
	return ""
}

// nodeAt takes the numbers from the node's /dev, which the kernel keeps. They change with each rebinding.
func nodeAt(hostRoot, path string) (kernel.Node, error) {
	var file unix.Stat_t
	if err := unix.Stat(filepath.Join(hostRoot, path), &file); err != nil || file.Mode&unix.S_IFMT != unix.S_IFCHR {
		return kernel.Node{}, fmt.Errorf("the node has no device %s", path)
	}
	return kernel.Node{Path: path, Major: int64(unix.Major(file.Rdev)), Minor: int64(unix.Minor(file.Rdev))}, nil
}

func hasIOMMUFD(hostRoot string) bool {
	_, err := nodeAt(hostRoot, "/dev/iommu")
	return err == nil
}

// Nodes returns those that give a card that is on a VFIO driver, its own first.
func (f Function) Nodes(use device.VFIOUse) (nodes []kernel.Node, err error) {
	paths := []string{"/dev/vfio/" + f.link("iommu_group"), "/dev/vfio/vfio"}
	if own, _ := os.ReadDir(f.path("vfio-dev")); use.PreferIOMMUFD && len(own) == 1 && hasIOMMUFD(f.HostRoot) {
		paths = []string{"/dev/vfio/devices/" + own[0].Name(), "/dev/iommu"}
	}
	if !use.APIDevice {
		paths = paths[:1]
	}
	for _, path := range paths {
		node, err := nodeAt(f.HostRoot, path)
		if err != nil {
			return nil, err
		}
		nodes = append(nodes, node)
	}
	return nodes, nil
}

// Holders returns the processes that have it open through VFIO, by either backend.
func (f Function) Holders() (processes []device.Process) {
	seen := map[kernel.Node]bool{}
	for _, use := range []device.VFIOUse{{}, {PreferIOMMUFD: true}} {
		if nodes, err := f.Nodes(use); err == nil && !seen[nodes[0]] {
			seen[nodes[0]] = true
			processes = append(processes, nodes[0].Holders(f.HostRoot)...)
		}
	}
	return processes
}

// addressableMemory is the sum of the 64-bit memory BARs, rounded up to a power of two.
func (f Function) addressableMemory() int64 {
	const count, kindMask, memory64 = 6, 0x7, 0x4
	var sum uint64
	for i, line := range strings.Split(f.read("resource"), "\n") {
		var start, end, flags uint64
		if _, err := fmt.Sscan(line, &start, &end, &flags); err == nil && i < count && flags&kindMask == memory64 {
			sum += end - start + 1
		}
	}
	if sum == 0 {
		return 0
	}
	return 1 << bits.Len64(sum-1)
}

// Bus lists a node's GPUs, whatever their drivers. It is safe for concurrent use.
type Bus struct {
	HostRoot string

	mu sync.Mutex
	// known has what does not change, by address. It is zero for a function that is no GPU.
	known map[string]device.VFIO
}

// GPUs returns them by address, and reads little but links after its first call. Rebound is never set.
func (b *Bus) GPUs() map[string]device.VFIO {
	b.mu.Lock()
	defer b.mu.Unlock()
	entries, _ := os.ReadDir(filepath.Join(busDir(b.HostRoot), "devices"))
	known, gpus, iommuFD := map[string]device.VFIO{}, map[string]device.VFIO{}, hasIOMMUFD(b.HostRoot)
	names := sync.OnceValue(func() pciids.Interface { return pciids.NewDB() })
	for _, entry := range entries {
		f := Function{b.HostRoot, entry.Name()}
		card, seen := b.known[f.Address]
		if !seen && f.IsGPU() {
			card = device.VFIO{
				UUID: uuid.NewSHA1(uuid.NameSpaceDNS, []byte(f.Address)).String(), VendorID: f.read("vendor"), DeviceID: f.read("device"), AddressableMemory: f.addressableMemory(),
			}
			vendor, _ := strconv.ParseUint(card.VendorID, 0, 16)
			model, _ := strconv.ParseUint(card.DeviceID, 0, 16)
			card.ProductName, _ = names().GetDeviceName(uint16(vendor), uint16(model))
		}
		if known[f.Address] = card; card.UUID != "" {
			card.IOMMUFD, card.Bound = iommuFD, f.OnVFIO()
			card.Unsafe = f.Unsafe(!card.Bound)
			gpus[f.Address] = card
		}
	}
	b.known = known
	return gpus
}
