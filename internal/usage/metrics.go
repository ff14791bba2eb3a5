package usage

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpugraft/gpugraft/internal/device"
)

// series turns one quantity into a metric.
type series struct {
	quantity device.Quantity
	desc     *prometheus.Desc
	// scale converts it to the metric's unit.
	scale float64
}

func describe(labels []string) func(quantity device.Quantity, name, help string) series {
	return func(quantity device.Quantity, name, help string) series {
		return series{quantity, prometheus.NewDesc(name, help, labels, nil), 1}
	}
}

var (
	ofGPU       = describe([]string{"UUID", "device", "model"})
	ofPartition = describe([]string{"UUID", "GPU_I_ID", "profile"})
	ofContainer = describe([]string{"UUID", "GPU_I_ID", "device", "workload_namespace", "workload_pod", "workload_container", "claim"})

	gpuSeries = []series{
		ofGPU(device.Utilization, "gpugraft_gpu_utilization_ratio", "Part of the last second in which a kernel ran. A GPU in MIG mode has none."),
		ofGPU(device.MemoryUsed, "gpugraft_gpu_memory_used_bytes", "Allocated memory, without what the NVIDIA driver keeps for itself."),
		ofGPU(device.MemoryFree, "gpugraft_gpu_memory_free_bytes", "Memory that can still be allocated."),
		ofGPU(device.Power, "gpugraft_gpu_power_watts", "Power that the GPU draws."),
		ofGPU(device.Energy, "gpugraft_gpu_energy_joules_total", "Energy since the NVIDIA driver was loaded."),
		ofGPU(device.Temperature, "gpugraft_gpu_temperature_celsius", "Temperature of the GPU's die."),
		ofGPU(device.SMClock, "gpugraft_gpu_sm_clock_hertz", "Clock of the multiprocessors."),
		ofGPU(device.MemoryClock, "gpugraft_gpu_memory_clock_hertz", "Clock of the memory."),
	}
	partitionSeries = []series{
		ofPartition(device.EngineActive, "gpugraft_partition_utilization_ratio", "Part of the time since the last scrape in which the GPU instance was busy. It needs Hopper or later."),
		ofPartition(device.MemoryUsed, "gpugraft_partition_memory_used_bytes", "Memory of the GPU instance's processes."),
		ofPartition(device.MemoryFree, "gpugraft_partition_memory_free_bytes", "The rest of its memory."),
	}
	containerSeries = []series{
		ofContainer(device.Utilization, "gpugraft_container_gpu_utilization_ratio", "Part of the device's time that the container's own processes took since the last sample."),
		ofContainer(device.MemoryUsed, "gpugraft_container_gpu_memory_used_bytes", "Memory that the container's own processes have on the device."),
	}
)

func emit(out chan<- prometheus.Metric, all []series, readings device.Readings, labels ...string) {
	for _, s := range all {
		kind := prometheus.GaugeValue
		if s.quantity == device.Energy {
			kind = prometheus.CounterValue
		}
		if value, known := readings[s.quantity]; known {
			out <- prometheus.MustNewConstMetric(s.desc, kind, value*s.scale, labels...)
		}
	}
}

// Collector samples at each scrape.
type Collector struct {
	Meter *Meter
	// DCGMNames adds the series of dcgm-exporter, which name the Node.
	DCGMNames bool
	Node      string
}

// Describe leaves out dcgm-exporter's series, which are not gpugraft's to define.
func (c Collector) Describe(out chan<- *prometheus.Desc) {
	for _, all := range [][]series{gpuSeries, partitionSeries, containerSeries} {
		for _, s := range all {
			out <- s.desc
		}
	}
}

// Collect implements prometheus.Collector.
func (c Collector) Collect(out chan<- prometheus.Metric) {
	detail := device.Devices
	if c.DCGMNames {
		detail = device.Counters
	}
	for _, card := range c.Meter.Sample(detail, everyCard) {
		emit(out, gpuSeries, card.Readings, card.UUID, card.Name, card.ProductName)
		for _, p := range card.Partitions {
			emit(out, partitionSeries, p.Readings, card.UUID, instanceLabel(p.ID), p.Profile)
		}
		// An old run of a container may not have been seen to stop. It has no process, so the one with more memory is the live one.
		live := map[[7]string]device.Readings{}
		for _, charge := range card.Charges {
			a, container := charge.Assignments[0], charge.Container
			labels := [7]string{card.UUID, instanceLabel(charge.Instance), a.Device, container.Pod.Namespace, container.Pod.Name, container.Name, a.Claim}
			if other, twice := live[labels]; !twice || charge.Readings[device.MemoryUsed] > other[device.MemoryUsed] {
				live[labels] = charge.Readings
			}
		}
		for labels, readings := range live {
			emit(out, containerSeries, readings, labels[:]...)
		}
		if c.DCGMNames {
			c.collectDCGM(out, card)
		}
	}
}

func instanceLabel(id int) string {
	if id == wholeCard {
		return ""
	}
	return strconv.Itoa(id)
}
