package usage

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpugraft/gpugraft/internal/device"
)

var dcgmLabels = []string{"gpu", "UUID", "pci_bus_id", "device", "modelName", "Hostname", "hostname", "DCGM_FI_DRIVER_VERSION", "GPU_I_ID", "GPU_I_PROFILE", "namespace", "pod", "container"}

func asDCGM(quantity device.Quantity, name string, scale float64, unit string) series {
	return series{quantity, prometheus.NewDesc(name, "As dcgm-exporter has it, "+unit+".", dcgmLabels, nil), scale}
}

// A card in MIG mode has the first kind once, and the second for each GPU instance, so that sums count nothing twice.
var (
	dcgmOfCard = []series{
		asDCGM(device.Utilization, "DCGM_FI_DEV_GPU_UTIL", 100, "in percent"),
		asDCGM(device.MemoryUtilization, "DCGM_FI_DEV_MEM_COPY_UTIL", 100, "in percent"),
		asDCGM(device.Power, "DCGM_FI_DEV_POWER_USAGE", 1, "in W"),
		asDCGM(device.Energy, "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", 1000, "in mJ"),
		asDCGM(device.Temperature, "DCGM_FI_DEV_GPU_TEMP", 1, "in degrees Celsius"),
		asDCGM(device.SMClock, "DCGM_FI_DEV_SM_CLOCK", 1e-6, "in MHz"),
		asDCGM(device.MemoryClock, "DCGM_FI_DEV_MEM_CLOCK", 1e-6, "in MHz"),
		asDCGM(device.LastXID, "DCGM_FI_DEV_XID_ERRORS", 1, "the number of the last one"),
	}
	dcgmOfInstance = []series{
		asDCGM(device.MemoryUsed, "DCGM_FI_DEV_FB_USED", 1.0/(1<<20), "in MiB"),
		asDCGM(device.MemoryFree, "DCGM_FI_DEV_FB_FREE", 1.0/(1<<20), "in MiB"),
		asDCGM(device.EngineActive, "DCGM_FI_PROF_GR_ENGINE_ACTIVE", 1, "from 0 to 1"),
		asDCGM(device.TensorActive, "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", 1, "from 0 to 1"),
		asDCGM(device.DRAMActive, "DCGM_FI_PROF_DRAM_ACTIVE", 1, "from 0 to 1"),
	}
)

func (c Collector) collectDCGM(out chan<- prometheus.Metric, card Card) {
	inventory, _ := c.Meter.GPUs.Inventory()
	labels := func(instance int, profile string) []string {
		return append([]string{
			strconv.Itoa(card.Index), card.UUID, "0000" + strings.ToUpper(card.PCIAddress), fmt.Sprint("nvidia", card.Minor), card.ProductName,
			c.Node, c.Node, inventory.DriverVersion, instanceLabel(instance), profile,
		}, soleTenant(card, instance)...)
	}
	emit(out, dcgmOfCard, card.Readings, labels(wholeCard, "")...)
	if !card.InMIGMode() {
		emit(out, dcgmOfInstance, card.Readings, labels(wholeCard, "")...)
	}
	for _, p := range card.Partitions {
		emit(out, dcgmOfInstance, p.Readings, labels(p.ID, p.Profile)...)
	}
}

// soleTenant returns a namespace, a pod and a container. Each is empty unless all who have the device agree in it.
func soleTenant(card Card, instance int) []string {
	var names []string
	for _, c := range card.Charges {
		if c.Instance != instance {
			continue
		}
		own := []string{c.Container.Pod.Namespace, c.Container.Pod.Name, c.Container.Name}
		if names == nil {
			names = slices.Clone(own)
		}
		for i := range names {
			if names[i] != own[i] {
				clear(names[i:])
			}
		}
	}
	if names == nil {
		return make([]string, 3)
	}
	return names
}
