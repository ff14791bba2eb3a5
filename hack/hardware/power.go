package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/gpugraft/gpugraft/internal/device"
)

const powerLimitCall = "nvmlDeviceGetPowerManagementLimit"

// power asks for the middle of each of the card's ranges. NVML cannot tell whether a clock is locked, so that is only reported.
func (k *kit) power(ctx context.Context) (string, error) {
	card, err := k.spareCard("is out of MIG mode", isWhole)
	if err != nil {
		return "", err
	}
	before, err := k.record(ctx)
	if err != nil {
		return "", err
	}
	middle := func(call string) int {
		var least, most int
		_, _ = fmt.Sscanf(strings.Join(before.Values(nameInRecording(card), call), ""), "%d to %d", &least, &most)
		return (least + most) / 2
	}
	want := device.PowerSettings{LimitWatts: middle("nvmlDeviceGetPowerManagementLimitConstraints") / 1000, ClockMHz: middle("nvmlDeviceGetMinMaxClockOfPState")}
	if want.LimitWatts == 0 || want.ClockMHz == 0 {
		return "", notTried("NVML does not tell the ranges of the power limit and the clock; the recording has its answers")
	}
	var done string
	err = k.prepared(ctx, device.Use{Device: card.Whole(), Power: want}, func(use device.Use) error {
		now, err := k.record(ctx)
		if err != nil {
			return err
		}
		if limit := now.Values(nameInRecording(card), powerLimitCall); !slices.Contains(limit, fmt.Sprint(want.LimitWatts*1000)) {
			return fmt.Errorf("gpugraft has set the power limit to %d W, and NVML says %v mW", want.LimitWatts, limit)
		}
		done = fmt.Sprintf("set to %s, the clock was %s MHz", want, strings.Join(now.Values(nameInRecording(card), "nvmlDeviceGetClockInfo"), ""))
		return k.usable(ctx, use, done)
	})
	return done + ", and a kernel ran", err
}
