package sim

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// MaxGPUs is the most that a simulated node can have.
const MaxGPUs = 64

// Model is a kind of card. The numbers are NVML's enums.
type Model struct {
	Name                       string
	PCIDevice                  int
	MemoryMiB                  int64
	Architecture               int
	ComputeMajor, ComputeMinor int
	MIGCapable                 bool
	// The default power limit is the highest.
	MinWatts, MaxWatts, MinMHz, MaxMHz int
}

var models = map[string]Model{
	"A100":      {Name: "NVIDIA A100-SXM4-40GB", PCIDevice: 0x20b0, MemoryMiB: 40960, Architecture: 7, ComputeMajor: 8, MIGCapable: true, MinWatts: 100, MaxWatts: 400, MinMHz: 210, MaxMHz: 1410},
	"A100-80GB": {Name: "NVIDIA A100-SXM4-80GB", PCIDevice: 0x20b2, MemoryMiB: 81920, Architecture: 7, ComputeMajor: 8, MIGCapable: true, MinWatts: 100, MaxWatts: 400, MinMHz: 210, MaxMHz: 1410},
	"H100":      {Name: "NVIDIA H100 80GB HBM3", PCIDevice: 0x2330, MemoryMiB: 81559, Architecture: 9, ComputeMajor: 9, MIGCapable: true, MinWatts: 200, MaxWatts: 700, MinMHz: 345, MaxMHz: 1980},
	"L4":        {Name: "NVIDIA L4", PCIDevice: 0x27b8, MemoryMiB: 23034, Architecture: 8, ComputeMajor: 8, ComputeMinor: 9, MinWatts: 40, MaxWatts: 72, MinMHz: 210, MaxMHz: 2040},
}

// GPU is one card.
type GPU struct {
	Model
	UUID, PCIAddress, PCIeRoot string
	Minor, NUMANode            int
	// MIGEnabled and Minor are as the module finds them. Kernel.State has the present ones.
	MIGEnabled bool
	// NVLinkPeers are the PCI addresses of the cards at the other end of a bridge.
	NVLinkPeers []string
	NVSwitch    bool
	// Fabric is how far a card has got in joining its switches. Only Hopper and later tell.
	Fabric FabricState
	// FabricError is the return code that a completed attempt has ended with.
	FabricError int
	// Clique, unless empty, is CLUSTER_UUID.CLIQUE_ID of a fabric that spans nodes.
	Clique string
}

// Clique is that of the cards with +CLIQUE, on every node.
const Clique = "7c1a5e0b-93d4-4f6a-8b2e-5d90c3f1a647.32766"

// FabricState is NVML's enum.
type FabricState int

// The states.
const (
	NoFabric FabricState = iota
	FabricNotStarted
	FabricInProgress
	FabricCompleted
)

// DeviceName returns what the driver should call the card at a PCI address.
func DeviceName(pciAddress string) string {
	return "gpu-" + strings.NewReplacer(":", "-", ".", "-").Replace(pciAddress)
}

// ParseGPUs turns "H100:8" or "A100+MIG+BRIDGE:2,L4:1" into cards. Two share each PCIe
// root, and minors run against the indexes, so that code which confuses the two fails.
func ParseGPUs(spec string) ([]GPU, error) {
	var gpus []GPU
	var bridges []int
	for part := range strings.SplitSeq(spec, ",") {
		name, number, _ := strings.Cut(part, ":")
		card, bridged, err := parseCard(strings.ToUpper(strings.TrimSpace(name)))
		if err != nil {
			return nil, err
		}
		count, err := strconv.Atoi(strings.TrimSpace(number))
		if err != nil || count < 1 || count > MaxGPUs-len(gpus) {
			return nil, fmt.Errorf("%q must be MODEL:COUNT, with from 1 to %d GPUs in all", part, MaxGPUs)
		}
		for i := 0; bridged && i+1 < count; i += 2 {
			bridges = append(bridges, len(gpus)+i)
		}
		gpus = append(gpus, slices.Repeat([]GPU{card}, count)...)
	}
	for i := range gpus {
		gpu, root := &gpus[i], 0x18+i/2*4
		id := sha256.Sum256(fmt.Append(nil, gpu.Name, i))
		gpu.UUID = formatUUID("GPU", id[:])
		gpu.PCIAddress = fmt.Sprintf("0000:%02x:00.0", root+1+i%2)
		gpu.PCIeRoot = fmt.Sprintf("pci0000:%02x", root)
		gpu.Minor = len(gpus) - 1 - i
		gpu.NUMANode = 2 * i / len(gpus)
	}
	for _, i := range bridges {
		gpus[i].NVLinkPeers, gpus[i+1].NVLinkPeers = []string{gpus[i+1].PCIAddress}, []string{gpus[i].PCIAddress}
	}
	return gpus, nil
}

func parseCard(text string) (card GPU, bridged bool, err error) {
	words := strings.Split(text, "+")
	model, ok := models[words[0]]
	if !ok {
		return GPU{}, false, fmt.Errorf("unknown GPU model %q: choose from %s", words[0], strings.Join(slices.Sorted(maps.Keys(models)), ", "))
	}
	card.Model = model
	for _, option := range words[1:] {
		switch {
		case option == "MIG" && model.MIGCapable:
			card.MIGEnabled = true
		case option == "BRIDGE":
			bridged = true
		case option == "NVSWITCH":
			card.NVSwitch, card.Fabric = true, FabricCompleted
		case option == "CLIQUE" && model.Architecture >= hopper:
			card.NVSwitch, card.Fabric, card.Clique = true, FabricCompleted, Clique
		default:
			return GPU{}, false, fmt.Errorf("%s cannot have +%s: the options are +BRIDGE, +NVSWITCH and, on a model that has them, +MIG and +CLIQUE", words[0], option)
		}
	}
	return card, bridged, nil
}

func formatUUID(kind string, id []byte) string {
	return fmt.Sprintf("%s-%x-%x-%x-%x-%x", kind, id[:4], id[4:6], id[6:8], id[8:10], id[10:16])
}

// describeLinks gives each NVLink's far end: its address, NVML's device type and its PCI device.
func (g GPU) describeLinks() string {
	const typeGPU, typeSwitch, switchDevice, switchLinks, switches, bridgeLinks = 0, 2, 0x22a3, 12, 4, 4
	var lines []string
	add := func(address string, kind, device int) {
		lines = append(lines, fmt.Sprintf("nvlink%d=%s %d %d\n", len(lines), address, kind, device))
	}
	for _, peer := range g.NVLinkPeers {
		for range bridgeLinks {
			add(peer, typeGPU, g.PCIDevice)
		}
	}
	for i := 0; g.NVSwitch && i < switchLinks; i++ {
		add(fmt.Sprintf("0000:%02x:00.0", 5+i%switches), typeSwitch, switchDevice)
	}
	if g.Architecture >= hopper {
		lines = append(lines, fmt.Sprintf("fabric=%d\nfabric_status=%d\n", g.Fabric, g.FabricError))
	}
	if g.Clique != "" {
		lines = append(lines, "clique="+g.Clique+"\n")
	}
	return strings.Join(lines, "")
}
