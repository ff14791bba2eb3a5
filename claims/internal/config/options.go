package config

import (
	"fmt"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	ownAPIVersion = "gpugraft.io/v1alpha1"
	kindClaim     = "ClaimConfig"
)

var extrasPath = field.NewPath("extraDevices")

// claimConfig is gpugraft's own kind.
type claimConfig struct {
	header
	Capabilities []string `json:"capabilities"`
	CUDACompat   *bool    `json:"cudaCompat"`
	ExtraDevices []string `json:"extraDevices"`
	LimitWatts   *int     `json:"powerLimitWatts"`
	ClockMHz     *int     `json:"gpuClockMHz"`
}

func decodeClaimConfig(raw []byte) (options device.Options, power device.PowerSettings, err error) {
	var config claimConfig
	if err := decodeStrictly(raw, &config); err != nil {
		return options, power, err
	}
	var capabilitiesErr, extrasErr, limitErr, clockErr error
	options.Capabilities, capabilitiesErr = namesOf(field.NewPath("capabilities"), config.Capabilities, device.Capabilities())
	options.ExtraDevices, extrasErr = namesOf(extrasPath, config.ExtraDevices, device.Extras())
	if set := config.CUDACompat; set != nil {
		options.CUDACompat, options.NoCUDACompat = *set, !*set
	}
	power.LimitWatts, limitErr = powerValue(limitField, config.LimitWatts)
	power.ClockMHz, clockErr = powerValue(clockField, config.ClockMHz)
	return options, power, join(capabilitiesErr, extrasErr, limitErr, clockErr)
}

func namesOf[T device.Capability | device.Extra](path *field.Path, given []string, allowed []T) (names []T, err error) {
	for i, text := range given {
		name, ok := device.ParseName(text, allowed)
		if !ok {
			return nil, field.NotSupported(path.Index(i), text, allowed)
		}
		names = append(names, name)
	}
	return names, nil
}

func (s Set) isClaimConfigFor(i int, result resourceapi.DeviceRequestAllocationResult) bool {
	return s.blocks[i].Kind == kindClaim && len(resourceclaim.ConfigForResult(s.allocation.Config[i:i+1], result)) > 0
}

// claimConfigOf returns the ClaimConfig that governs a result, or -1.
func (s Set) claimConfigOf(result resourceapi.DeviceRequestAllocationResult) int {
	winner := -1
	for i := range s.blocks {
		if s.isClaimConfigFor(i, result) {
			winner = s.stronger(winner, i)
		}
	}
	return winner
}

// Options returns what the ClaimConfig that governs a result asks for. A claim
// may name an extra device only if its DeviceClass does, or the node allows it.
func (s Set) Options(result resourceapi.DeviceRequestAllocationResult, allowed []device.Extra) (device.Options, error) {
	winner := s.claimConfigOf(result)
	if winner < 0 {
		return device.Options{}, nil
	}
	for i, config := range s.allocation.Config {
		if config.Source == resourceapi.AllocationConfigSourceClass && s.isClaimConfigFor(i, result) {
			allowed = slices.Concat(allowed, s.blocks[i].options.ExtraDevices)
		}
	}
	options := s.blocks[winner].options
	for i, extra := range options.ExtraDevices {
		if !slices.Contains(allowed, extra) {
			return device.Options{}, s.blame(winner, field.Forbidden(extrasPath.Index(i),
				fmt.Sprintf("neither the DeviceClass nor the chart's allowedExtraDevices allows %s", extra)))
		}
	}
	return options, nil
}
