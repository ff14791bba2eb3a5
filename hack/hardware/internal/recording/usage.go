package recording

import (
	"fmt"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

func (r recorder) usage(card nvml.Device) {
	r = r.varying()
	ask(r, "nvmlDeviceGetGraphicsRunningProcesses_v2", card.GetGraphicsRunningProcesses, count)
	ask(r, "nvmlDeviceGetMPSComputeRunningProcesses_v2", card.GetMPSComputeRunningProcesses, count)
	ask(r, "nvmlDeviceGetProcessUtilization", given(card.GetProcessUtilization, uint64(time.Now().Add(-2*time.Second).UnixMicro())), count)
	ask(r, "nvmlDeviceGetUtilizationRates", card.GetUtilizationRates, whole)
	ask(r, "nvmlDeviceGetMemoryInfo_v2", card.GetMemoryInfo_v2, whole)
	ask(r, "nvmlDeviceGetPowerUsage", card.GetPowerUsage, whole)
	ask(r, "nvmlDeviceGetTotalEnergyConsumption", card.GetTotalEnergyConsumption, whole)
	ask(r, "nvmlDeviceGetTemperature", given(card.GetTemperature, nvml.TEMPERATURE_GPU), whole)
	ask(r, "nvmlDeviceGetClockInfo", given(card.GetClockInfo, nvml.CLOCK_SM), whole)
	ask(r, "nvmlDeviceGetMemoryLimits_v1", given(card.GetMemoryLimits_v1, "/sys/fs/cgroup"), whole)
}

// counters takes two samples: of the card, and then of its first instance if it has any.
func (r recorder) counters(card nvml.Device) {
	support, _ := ask(r, "nvmlGpmQueryDeviceSupport", card.GpmQueryDeviceSupport, func(s nvml.GpmSupport) string { return whole(s.IsSupportedDevice) })
	if support.IsSupportedDevice == 0 {
		return
	}
	var samples []nvml.GpmSample
	for i := range 2 {
		r := r.with(i)
		sample, ok := ask(r, "nvmlGpmSampleAlloc", r.lib.GpmSampleAlloc, nil)
		if !ok {
			return
		}
		defer r.do("nvmlGpmSampleFree", sample.Free)
		time.Sleep(time.Duration(i) * 150 * time.Millisecond)
		id := 0
		if partition, status := card.GetMigDeviceHandleByIndex(0); status == nvml.SUCCESS {
			id, _ = partition.GetGpuInstanceId()
		}
		r.do("nvmlGpmSampleGet", func() nvml.Return { return sample.Get(card) })
		r.varying().do("nvmlGpmMigSampleGet", func() nvml.Return { return sample.MigGet(card, id) })
		samples = append(samples, sample)
	}
	metrics := &nvml.GpmMetricsGetType{NumMetrics: 1, Sample1: samples[0], Sample2: samples[1]}
	metrics.Metrics[0].MetricId = uint32(nvml.GPM_METRIC_GRAPHICS_UTIL)
	ask(r.varying(), "nvmlGpmMetricsGet", func() (string, nvml.Return) {
		status := r.lib.GpmMetricsGet(metrics)
		return fmt.Sprintf("status:%d value:%.0f", metrics.Metrics[0].NvmlReturn, metrics.Metrics[0].Value), status
	}, text)
}
