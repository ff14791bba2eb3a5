package config

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	limitField, clockField = "powerLimitWatts", "gpuClockMHz"
	// mostPower is above any card's watts and megahertz, and below NVML's codes for symbolic clocks.
	mostPower = 99999
)

// PowerPolicy is what an administrator lets claims do about power and clocks. The zero value allows nothing.
type PowerPolicy struct {
	// Allowed has any of powerLimitWatts and gpuClockMHz.
	Allowed []string
	// The card's own range holds as well.
	Watts, ClockMHz device.Range
}

// Validate speaks of the flags.
func (p PowerPolicy) Validate() (err error) {
	for _, name := range p.Allowed {
		if !isField(name, limitField) && !isField(name, clockField) {
			err = errors.Join(err, fmt.Errorf("--power-allowed takes %s and %s, not %q", limitField, clockField, name))
		}
	}
	check := func(unit string, r device.Range) error {
		if min(r.Min, r.Max) < 0 || max(r.Min, r.Max) > mostPower {
			return fmt.Errorf("--power-min-%s and --power-max-%[1]s must be from 0 to %d", unit, mostPower)
		} else if !r.Has(r.Min) {
			return fmt.Errorf("--power-min-%s must not be above --power-max-%[1]s, as %d is above %d", unit, r.Min, r.Max)
		}
		return nil
	}
	return errors.Join(err, check("watts", p.Watts), check("clock-mhz", p.ClockMHz))
}

func isField(typed, name string) bool { return strings.EqualFold(strings.TrimSpace(typed), name) }

// check is for a value that a claim has asked for, or 0.
func (p PowerPolicy) check(name string, value int, allowed device.Range) error {
	switch {
	case value == 0:
	case !slices.ContainsFunc(p.Allowed, func(typed string) bool { return isField(typed, name) }):
		return field.Forbidden(field.NewPath(name), "the chart's power.allowed does not list it for this node")
	case !allowed.Has(value):
		return field.Invalid(field.NewPath(name), value, fmt.Sprint("on this node it must be ", allowed))
	}
	return nil
}

// powerValue returns 0 for a field that is absent.
func powerValue(name string, given *int) (int, error) {
	if given == nil {
		return 0, nil
	} else if *given < 1 || *given > mostPower {
		return 0, field.Invalid(field.NewPath(name), *given, fmt.Sprint("must be ", device.Range{Min: 1, Max: mostPower}))
	}
	return *given, nil
}

// Power returns the settings of the ClaimConfig that governs a result. Admin access changes nothing, though its class may have config.
func (s Set) Power(result resourceapi.DeviceRequestAllocationResult, use device.Use, policy PowerPolicy) (device.PowerSettings, error) {
	winner := s.claimConfigOf(result)
	if winner < 0 || use.AdminAccess || s.blocks[winner].power == (device.PowerSettings{}) {
		return device.PowerSettings{}, nil
	}
	wanted := s.blocks[winner].power
	err := join(policy.check(limitField, wanted.LimitWatts, policy.Watts), policy.check(clockField, wanted.ClockMHz, policy.ClockMHz))
	if err == nil && (!use.IsWhole() || use.Shared) {
		err = fmt.Errorf("%s and %s hold for a whole GPU, so the request %s needs one to itself, and not a share, a partition or one that is passed through", limitField, clockField, result.Request)
	}
	if err != nil {
		return device.PowerSettings{}, s.blame(winner, err)
	}
	return wanted, nil
}
