package report

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpugraft/gpugraft/claims/internal/offers"
	"github.com/gpugraft/gpugraft/claims/internal/packing"
	"github.com/gpugraft/gpugraft/claims/internal/pluginconfig"
	"github.com/gpugraft/gpugraft/internal/device"
)

func TestFreeCountsWhatStillFits(t *testing.T) {
	gpu := device.GPU{Name: "gpu", ProductName: "M", MemoryBytes: 8 << 30}
	whole := func(shares offers.Shares) offers.Card {
		return offers.Card{GPU: gpu, Devices: []offers.Device{{Device: gpu.Whole(), Shares: shares}}}
	}
	broken := whole(offers.Shares{})
	broken.Fault.Kind = device.FaultXID
	parted := offers.Card{GPU: gpu, Counters: packing.Counters{"a": 1, "b": 1, "c": 1}}
	for name, cost := range map[string]packing.Counters{"1g-a": {"a": 1}, "1g-b": {"b": 1}, "1g-c": {"c": 1}, "2g-a": {"a": 1, "b": 1}, "2g-b": {"b": 1, "c": 1}, "3g-a": {"a": 1, "b": 1, "c": 1}} {
		parted.Devices = append(parted.Devices, offers.Device{Device: device.Device{Name: name, Partition: device.Partition{Placement: device.Placement{Profile: name[:2]}}}, Cost: cost})
	}
	quarter := device.Assignment{Device: "gpu", ShareID: "1", Share: device.Share{Count: 1, Total: 4}}
	for name, c := range map[string]struct {
		card     offers.Card
		replicas int
		held     device.Assignment
		free     map[kind]float64
		memory   float64
	}{
		"free":       {card: whole(offers.Shares{}), free: map[kind]float64{{"M"}: 1}},
		"taken":      {card: whole(offers.Shares{}), held: device.Assignment{Device: "gpu"}, free: map[kind]float64{{"M"}: 0}},
		"broken":     {card: broken, free: map[kind]float64{{"M"}: 0}},
		"counted":    {card: whole(offers.Shares{Count: 4}), held: quarter, free: map[kind]float64{{"M", "", "1/4"}: 3}},
		"replicas":   {card: whole(offers.Shares{}), replicas: 4, held: quarter, free: map[kind]float64{{"M", "", "1/4"}: 3}},
		"memory":     {card: whole(offers.Shares{ByMemory: true}), held: device.Assignment{Device: "gpu", ShareID: "1", Share: device.Share{MemoryBytes: 3 << 30}}, free: map[kind]float64{{"M"}: 0}, memory: 5 << 30},
		"partitions": {card: parted, held: device.Assignment{Device: "1g-a"}, free: map[kind]float64{{"M", "1g"}: 2, {"M", "2g"}: 1, {"M", "3g"}: 0}},
	} {
		free, memory := map[kind]float64{}, map[kind]float64{}
		addFree(c.card, pluginconfig.Config{Replicas: map[string]int{pluginconfig.GPU: c.replicas}}, []device.Assignment{c.held}, free, memory)
		assert.Equal(t, c.free, free, name)
		assert.Equal(t, c.memory, memory[kind{"M"}], name)
	}
}
