package probe

import (
	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpugraft/gpugraft/internal/device"
)

// PowerLimit is in milliwatts.
type PowerLimit struct {
	Now     int          `json:"now"`
	Default int          `json:"default"`
	Range   device.Range `json:"range"`
}

func (lib library) powerLimit(card nvml.Device) (PowerLimit, error) {
	now, err := call(lib, "nvmlDeviceGetPowerManagementLimit", card.GetPowerManagementLimit)
	if err != nil {
		return PowerLimit{}, err
	}
	initial, err := call(lib, "nvmlDeviceGetPowerManagementDefaultLimit", card.GetPowerManagementDefaultLimit)
	if err != nil {
		return PowerLimit{}, err
	}
	limits, err := call(lib, "nvmlDeviceGetPowerManagementLimitConstraints", func() (device.Range, nvml.Return) { return rangeOf(card.GetPowerManagementLimitConstraints()) })
	return PowerLimit{Now: int(now), Default: int(initial), Range: limits}, err
}

// clockRange has no Min for a card that does not tell that of its fastest performance state.
func (lib library) clockRange(card nvml.Device) (device.Range, error) {
	most, err := callWith(lib, "nvmlDeviceGetMaxClockInfo", card.GetMaxClockInfo, nvml.CLOCK_GRAPHICS)
	fastest, _ := call(lib, "nvmlDeviceGetMinMaxClockOfPState", func() (device.Range, nvml.Return) {
		return rangeOf(card.GetMinMaxClockOfPState(nvml.CLOCK_GRAPHICS, nvml.PSTATE_0))
	})
	return device.Range{Min: fastest.Min, Max: int(most)}, err
}

func rangeOf(least, most uint32, status nvml.Return) (device.Range, nvml.Return) {
	return device.Range{Min: int(least), Max: int(most)}, status
}
