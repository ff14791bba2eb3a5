package probe

import (
	"maps"
	"math"
	"sync"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpugraft/gpugraft/internal/device"
)

// shortestWindow is well above the 100 ms that NVML wants between two samples of the counters.
const shortestWindow = 500 * time.Millisecond

// counters keeps the last sample of each card's performance counters, since a reading is the difference of two.
type counters struct {
	mu sync.Mutex
	// last is keyed by the card's UUID, and then as Request.Instances is.
	last map[string]map[string]counted
}

type counted struct {
	sample   nvml.GpmSample
	at       time.Time
	readings device.Readings
}

// swap hands a card's samples to one caller at a time, so that no lock is held while NVML is called.
func (c *counters) swap(uuid string, next map[string]counted) map[string]counted {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.last == nil {
		c.last = map[string]map[string]counted{}
	}
	was := c.last[uuid]
	c.last[uuid] = next
	return was
}

// read returns the readings of the instances in a request, by their IDs.
func (c *counters) read(lib library, card nvml.Device, request Request) map[int]device.Readings {
	last, next, all := c.swap(request.GPU, nil), map[string]counted{}, map[int]device.Readings{}
	for uuid, id := range request.Instances {
		now, known := last[uuid]
		if known && time.Since(now.at) < shortestWindow {
			delete(last, uuid)
		} else if now, known = lib.count(card, id, now); !known {
			continue
		}
		next[uuid], all[id] = now, maps.Clone(now.readings)
	}
	for _, spent := range []map[string]counted{last, c.swap(request.GPU, next)} {
		for _, old := range spent {
			_ = lib.do("nvmlGpmSampleFree", old.sample.Free)
		}
	}
	return all
}

// count takes a sample, and compares it with the one before, if there is any.
func (lib library) count(card nvml.Device, instance int, before counted) (counted, bool) {
	if support, _ := call(lib, "nvmlGpmQueryDeviceSupport", card.GpmQueryDeviceSupport); support.IsSupportedDevice == 0 {
		return counted{}, false
	}
	sample, err := call(lib, "nvmlGpmSampleAlloc", lib.GpmSampleAlloc)
	if err != nil {
		return counted{}, false
	}
	if instance == NoInstance {
		err = lib.do("nvmlGpmSampleGet", func() nvml.Return { return sample.Get(card) })
	} else {
		err = lib.do("nvmlGpmMigSampleGet", func() nvml.Return { return sample.MigGet(card, instance) })
	}
	if err != nil {
		_ = lib.do("nvmlGpmSampleFree", sample.Free)
		return counted{}, false
	}
	now := counted{sample, time.Now(), device.Readings{}}
	if before.sample == nil {
		return now, true
	}
	quantities := []device.Quantity{device.EngineActive, device.TensorActive, device.DRAMActive}
	metrics := &nvml.GpmMetricsGetType{NumMetrics: uint32(len(quantities)), Sample1: before.sample, Sample2: sample}
	for i, id := range []nvml.GpmMetricId{nvml.GPM_METRIC_GRAPHICS_UTIL, nvml.GPM_METRIC_ANY_TENSOR_UTIL, nvml.GPM_METRIC_DRAM_BW_UTIL} {
		metrics.Metrics[i].MetricId = uint32(id)
	}
	err = lib.do("nvmlGpmMetricsGet", func() nvml.Return { return lib.GpmMetricsGet(metrics) })
	for i, quantity := range quantities {
		if metric := metrics.Metrics[i]; err == nil && nvml.Return(metric.NvmlReturn) == nvml.SUCCESS && !math.IsNaN(metric.Value) {
			now.readings[quantity] = min(max(metric.Value/100, 0), 1)
		}
	}
	return now, true
}
