package probe

import (
	"errors"
	"math"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpugraft/gpugraft/internal/device"
)

// sample leaves out whatever fails. It takes no handle of a MIG device, which this process would remember past its end.
func (s *server) sample(card nvml.Device, request Request) (sample device.Sample) {
	sample.Processes, sample.Listed = s.processes(card)
	sample.Utilized = sample.Listed && s.addUtilization(card, request.Since, sample.Processes)
	if request.Detail == device.ProcessesOnly {
		return sample
	}
	sample.Readings, sample.Instances = s.readings(card), s.counters.read(s.library, card, request)
	return sample
}

// processes merges NVML's three lists. A process that is in several has all of its memory in each.
func (lib library) processes(card nvml.Device) (all []device.ProcessSample, complete bool) {
	for symbol, list := range map[string]func() ([]nvml.ProcessInfo, nvml.Return){
		"nvmlDeviceGetComputeRunningProcesses_v2":    card.GetComputeRunningProcesses,
		"nvmlDeviceGetGraphicsRunningProcesses_v2":   card.GetGraphicsRunningProcesses,
		"nvmlDeviceGetMPSComputeRunningProcesses_v2": card.GetMPSComputeRunningProcesses,
	} {
		found, err := call(lib, symbol, list)
		if err != nil && (!lacking(err) || symbol == "nvmlDeviceGetComputeRunningProcesses_v2") {
			return nil, false
		}
		for _, info := range found {
			i := slices.IndexFunc(all, func(p device.ProcessSample) bool {
				return p.PID == int(info.Pid) && p.InstanceID == int(info.GpuInstanceId)
			})
			if i < 0 {
				i, all = len(all), append(all, device.ProcessSample{PID: int(info.Pid), InstanceID: int(info.GpuInstanceId), ComputeID: int(info.ComputeInstanceId), Readings: device.Readings{}})
			}
			if info.UsedGpuMemory != math.MaxUint64 { // NVML's "not available".
				all[i].Readings[device.MemoryUsed] = max(all[i].Readings[device.MemoryUsed], float64(info.UsedGpuMemory))
			}
		}
	}
	return all, true
}

// addUtilization gives each process the mean of its samples. NVML has none for one that is idle.
func (lib library) addUtilization(card nvml.Device, since int64, processes []device.ProcessSample) bool {
	samples, err := callWith(lib, "nvmlDeviceGetProcessUtilization", card.GetProcessUtilization, uint64(since))
	if err != nil && !errors.Is(err, nvml.ERROR_NOT_FOUND) {
		return false
	}
	for _, p := range processes {
		var sum, count float64
		for _, sample := range samples {
			if int(sample.Pid) == p.PID && sample.SmUtil <= 100 {
				sum, count = sum+float64(sample.SmUtil), count+1
			}
		}
		p.Readings[device.Utilization] = sum / max(count, 1) / 100
	}
	return true
}

func (lib library) readings(card nvml.Device) device.Readings {
	r := device.Readings{}
	if rates, err := call(lib, "nvmlDeviceGetUtilizationRates", card.GetUtilizationRates); err == nil {
		r[device.Utilization], r[device.MemoryUtilization] = float64(rates.Gpu)/100, float64(rates.Memory)/100
	}
	// The first version counts what the driver keeps for itself as used.
	if memory, err := call(lib, "nvmlDeviceGetMemoryInfo_v2", card.GetMemoryInfo_v2); err == nil {
		r[device.MemoryUsed], r[device.MemoryFree] = float64(memory.Used), float64(memory.Free)
	}
	if milliwatts, err := call(lib, "nvmlDeviceGetPowerUsage", card.GetPowerUsage); err == nil {
		r[device.Power] = float64(milliwatts) / 1000
	}
	if millijoules, err := call(lib, "nvmlDeviceGetTotalEnergyConsumption", card.GetTotalEnergyConsumption); err == nil {
		r[device.Energy] = float64(millijoules) / 1000
	}
	if degrees, err := callWith(lib, "nvmlDeviceGetTemperature", card.GetTemperature, nvml.TEMPERATURE_GPU); err == nil {
		r[device.Temperature] = float64(degrees)
	}
	for quantity, clock := range map[device.Quantity]nvml.ClockType{device.SMClock: nvml.CLOCK_SM, device.MemoryClock: nvml.CLOCK_MEM} {
		if megahertz, err := callWith(lib, "nvmlDeviceGetClockInfo", card.GetClockInfo, clock); err == nil {
			r[quantity] = float64(megahertz) * 1e6
		}
	}
	return r
}
