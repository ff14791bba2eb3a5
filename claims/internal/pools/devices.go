package pools

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/dynamic-resource-allocation/deviceattribute"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"github.com/gpugraft/gpugraft/claims/internal/offers"
	"github.com/gpugraft/gpugraft/claims/internal/packing"
	"github.com/gpugraft/gpugraft/internal/device"
)

// The capacities that a share takes some of.
const (
	Memory resourceapi.QualifiedName = "memory"
	Shares resourceapi.QualifiedName = "shares"
	// TotalShares is for the allocation to tell of how many shares its own are. Each share takes that number of it.
	TotalShares resourceapi.QualifiedName = "totalShares"
)

// The keys of the taints. A fault's value is its kind.
const (
	faultTaint      = "gpugraft.io/unhealthy"
	quarantineTaint = "gpugraft.io/quarantined"
)

const mebibyte = 1 << 20

// attributes leaves out what is not known, so that a selector never matches a guess.
type attributes map[resourceapi.QualifiedName]resourceapi.DeviceAttribute

// inherited returns what all of a card's devices have.
func inherited(gpu device.GPU, inventory device.Inventory, sysfs deviceattribute.MachineModifier) attributes {
	a := attributes{}
	a.text("productName", gpu.ProductName)
	a.text("brand", gpu.Brand)
	a.text("architecture", gpu.Architecture)
	a.text("addressingMode", gpu.AddressingMode)
	a.version("cudaComputeCapability", gpu.ComputeCapability)
	a.version("driverVersion", inventory.DriverVersion)
	if cuda := inventory.CUDAVersion; cuda > 0 {
		a.version("cudaDriverVersion", fmt.Sprintf("%d.%d", cuda/1000, cuda%1000/10))
	}
	a.place(gpu.PCIAddress, sysfs)
	return a
}

func (a attributes) place(pciAddress string, sysfs deviceattribute.MachineModifier) {
	a.standard(deviceattribute.GetPCIBusIDAttribute(pciAddress))
	a.standard(deviceattribute.GetPCIeRootAttributeByPCIBusID(pciAddress, sysfs))
	a.standard(deviceattribute.GetNUMANodeAttributeByPCIBusID(pciAddress, deviceattribute.ScalarAttribute, sysfs))
}

// enforcementOf says what keeps a claim within the memory that it was promised of a device.
func enforcementOf(card offers.Card, offered offers.Device, enforced bool) string {
	switch {
	case offered.Shares == offers.Shares{} && offered.Partition.Slices == 0:
		return "hardware"
	case !enforced || offered.Partition.Slices != 0: // The parts of a GPU instance have its memory in common.
		return "none"
	case card.MemoryLimits && offered.IsWhole():
		return "kernel"
	}
	return "watchdog"
}

func describe(card offers.Card, offered offers.Device, common attributes, enforced bool) resourceapi.Device {
	a, amounts := maps.Clone(common), map[resourceapi.QualifiedName]int{}
	a.text("uuid", offered.UUID)
	a.text("memoryEnforcement", enforcementOf(card, offered, enforced))
	switch {
	case offered.IsPartition():
		a.text("type", "mig")
		a.text("parentUUID", card.UUID)
		a.text("profile", offered.Partition.ProfileName())
		p, _ := card.MIG.Profile(offered.Partition.Profile)
		amounts = map[resourceapi.QualifiedName]int{
			"multiprocessors": offered.Multiprocessors, "copyEngines": p.CopyEngines,
			"decoders": p.Decoders, "encoders": p.Encoders, "jpegEngines": p.JPEGEngines, "ofaEngines": p.OFAEngines,
		}
	default:
		a.text("type", "gpu")
		a.text("nvlinkGroup", card.NVLinkGroup)
		a.text("clique", card.Clique)
		a["index"], a["minor"] = resourceapi.DeviceAttribute{IntValue: new(int64(card.Index))}, resourceapi.DeviceAttribute{IntValue: new(int64(card.Minor))}
		if slices.ContainsFunc(card.Devices, func(other offers.Device) bool { return other.IsPartition() }) || card.Counters != nil && card.VFIO.UUID == "" {
			a["partitionable"] = resourceapi.DeviceAttribute{BoolValue: new(true)}
		}
		if card.Monitored {
			a["hasMonitor"] = resourceapi.DeviceAttribute{BoolValue: new(true)}
		}
	}

	described := resourceapi.Device{Name: offered.Name, Attributes: a, Capacity: map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{}}
	for name, amount := range amounts {
		described.Capacity[name] = resourceapi.DeviceCapacity{Value: *resource.NewQuantity(int64(amount), resource.DecimalSI)}
	}
	if size := card.MemoryOf(offered.Device); size > 0 {
		described.Capacity[Memory] = resourceapi.DeviceCapacity{Value: *bytes(size)}
	}
	if described.ConsumesCounters = consumption(card, offered); offered.Shares != (offers.Shares{}) {
		divide(&described, offered.Shares)
	}
	return described
}

func consumption(card offers.Card, offered offers.Device) []resourceapi.DeviceCounterConsumption {
	if offered.Cost == nil {
		return nil
	}
	return []resourceapi.DeviceCounterConsumption{{CounterSet: card.Name, Counters: counters(offered.Cost)}}
}

func bytes(n int64) *resource.Quantity { return resource.NewQuantity(n, resource.BinarySI) }

func counters(amounts packing.Counters) map[string]resourceapi.Counter {
	converted := map[string]resourceapi.Counter{}
	for name, amount := range amounts {
		format := resource.DecimalSI
		if name == packing.Memory {
			format = resource.BinarySI
		}
		converted[name] = resourceapi.Counter{Value: *resource.NewQuantity(int64(amount), format)}
	}
	return converted
}

// divide lets several claims have the device. A capacity with no policy would go to the first in full.
func divide(d *resourceapi.Device, shares offers.Shares) {
	d.AllowMultipleAllocations = new(true)
	for name, capacity := range d.Capacity {
		policy := &resourceapi.CapacityRequestPolicy{Default: bytes(0)}
		if name == Memory {
			capacity.Value = *bytes(capacity.Value.Value() / mebibyte * mebibyte)
			policy.ValidRange = &resourceapi.CapacityRequestPolicyRange{Min: bytes(0), Step: bytes(mebibyte)}
			if shares.ByMemory {
				policy.Default, policy.ValidRange.Min = new(capacity.Value), bytes(mebibyte)
			}
		}
		d.Capacity[name] = resourceapi.DeviceCapacity{Value: capacity.Value, RequestPolicy: policy}
	}
	if shares.Count > 0 {
		one := resource.NewQuantity(1, resource.DecimalSI)
		d.Capacity[Shares] = resourceapi.DeviceCapacity{
			Value:         *resource.NewQuantity(int64(shares.Count), resource.DecimalSI),
			RequestPolicy: &resourceapi.CapacityRequestPolicy{Default: one, ValidRange: &resourceapi.CapacityRequestPolicyRange{Min: one, Step: one}},
		}
		total := resource.NewQuantity(int64(shares.Count), resource.DecimalSI)
		d.Capacity[TotalShares] = resourceapi.DeviceCapacity{
			Value:         *resource.NewQuantity(int64(shares.Count*shares.Count), resource.DecimalSI),
			RequestPolicy: &resourceapi.CapacityRequestPolicy{Default: total, ValidValues: []resource.Quantity{*total}},
		}
	}
}

func taintsOf(gpu device.GPU, evict bool) (taints []resourceapi.DeviceTaint) {
	if gpu.Fault.Kind != "" {
		taints = append(taints, resourceapi.DeviceTaint{Key: faultTaint, Value: string(gpu.Fault.Kind), Effect: resourceapi.DeviceTaintEffectNoSchedule})
		if evict {
			taints[0].Effect = resourceapi.DeviceTaintEffectNoExecute
		}
	}
	if gpu.Quarantine.Kind != "" {
		taints = append(taints, resourceapi.DeviceTaint{Key: quarantineTaint, Effect: resourceapi.DeviceTaintEffectNoSchedule})
	}
	return taints
}

// text cuts a value to the API's limit: one long name would lose the whole slice.
func (a attributes) text(name resourceapi.QualifiedName, value string) {
	if value != "" {
		value = strings.ToValidUTF8(value[:min(len(value), resourceapi.DeviceAttributeMaxValueLength)], "")
		a[name] = resourceapi.DeviceAttribute{StringValue: &value}
	}
}

// version turns 550.163.01 or 570.86 into a semantic version.
func (a attributes) version(name resourceapi.QualifiedName, value string) {
	var numbers [3]uint64
	for i, part := range strings.SplitN(value, ".", len(numbers)) {
		var err error
		if numbers[i], err = strconv.ParseUint(part, 10, 32); err != nil {
			return
		}
	}
	a[name] = resourceapi.DeviceAttribute{VersionValue: new(fmt.Sprintf("%d.%d.%d", numbers[0], numbers[1], numbers[2]))}
}

func (a attributes) standard(attribute deviceattribute.DeviceAttribute, err error) {
	if err == nil {
		a[attribute.Name] = attribute.Value
	}
}

// Tolerates reports whether a request asked for a GPU in spite of its troubles.
func Tolerates(tolerations []resourceapi.DeviceToleration, gpu device.GPU) bool {
	return !slices.ContainsFunc(taintsOf(gpu, false), func(taint resourceapi.DeviceTaint) bool {
		return !slices.ContainsFunc(tolerations, func(toleration resourceapi.DeviceToleration) bool {
			toleration.Effect = "" // The scheduler has judged that.
			return resourceclaim.ToleratesTaint(toleration, taint)
		})
	})
}
