package recording

import (
	"fmt"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

func (r recorder) power(card nvml.Device) {
	ends := func(least, most uint32, status nvml.Return) (string, nvml.Return) {
		return fmt.Sprint(least, " to ", most), status
	}
	ask(r, "nvmlDeviceGetPowerManagementLimit", card.GetPowerManagementLimit, whole)
	ask(r, "nvmlDeviceGetPowerManagementDefaultLimit", card.GetPowerManagementDefaultLimit, whole)
	ask(r, "nvmlDeviceGetPowerManagementLimitConstraints", func() (string, nvml.Return) { return ends(card.GetPowerManagementLimitConstraints()) }, text)
	ask(r, "nvmlDeviceGetMaxClockInfo", given(card.GetMaxClockInfo, nvml.CLOCK_GRAPHICS), whole)
	ask(r, "nvmlDeviceGetMinMaxClockOfPState", func() (string, nvml.Return) {
		return ends(card.GetMinMaxClockOfPState(nvml.CLOCK_GRAPHICS, nvml.PSTATE_0))
	}, text)
}
