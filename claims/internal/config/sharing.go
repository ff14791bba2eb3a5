package config

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"github.com/gpugraft/gpugraft/internal/device"
)

// Share fills in how each use shares its device, or has it passed through. The uses are in the order of the
// results. Each block with MPS gets a daemon, whose name begins with prefix. A
// use's MPS.MemoryLimit comes in as the most that it may have, or 0.
func (s Set) Share(uses []device.Use, prefix string) error {
	governed := make([][]*device.Use, len(s.blocks))
	for i := range uses {
		winner, err := s.winner(i, uses[i].Device)
		if err != nil {
			return err
		}
		if winner >= 0 {
			uses[i].VFIO = s.blocks[winner].vfio
		}
		// Admin access changes nothing, though its class may have config.
		if winner >= 0 && s.blocks[winner].Sharing != nil && !uses[i].AdminAccess {
			governed[winner] = append(governed[winner], &uses[i])
		}
	}
	for i, block := range s.blocks {
		if len(governed[i]) > 0 {
			if err := block.Sharing.apply(governed[i], fmt.Sprint(prefix, "-", i)); err != nil {
				return s.blame(i, err)
			}
		}
	}
	for i := range uses {
		if uses[i].MPS.Daemon == "" {
			uses[i].MPS = device.MPS{}
		}
	}
	return nil
}

// winner returns the block that governs the sharing of a result, or -1.
func (s Set) winner(index int, d device.Device) (int, error) {
	configs, result, winner := s.allocation.Config, s.allocation.Results[index], -1
	kind, given := kindGPU, "a whole GPU"
	if d.IsPartition() {
		kind, given = kindMIG, "a MIG partition"
	} else if d.IsVFIO() {
		kind, given = kindVFIO, "a GPU to pass through"
	}
	for i, config := range configs {
		switch {
		case s.blocks[i].Kind == kindClaim || len(resourceclaim.ConfigForResult(configs[i:i+1], result)) == 0:
		case s.blocks[i].Kind == kind:
			winner = s.stronger(winner, i)
		case len(config.Requests) > 0 && config.Source != resourceapi.AllocationConfigSourceClass:
			return 0, s.blame(i, field.Invalid(field.NewPath("kind"), s.blocks[i].Kind,
				fmt.Sprintf("the request %s was given %s, which takes a %s", result.Request, given, kind)))
		}
	}
	return winner, nil
}

func (s *sharing) apply(uses []*device.Use, daemon string) error {
	if s.Strategy == timeSlicing {
		interval := device.TimeSlices()[0]
		if s.TimeSlicing != nil && s.TimeSlicing.Interval != nil {
			interval = *s.TimeSlicing.Interval
		}
		for _, use := range uses {
			if use.IsWhole() {
				use.TimeSlice = interval
			}
		}
		return nil
	}

	config := cmp.Or(s.MPS, &mpsConfig{})
	limits := slices.Repeat([]int64{bytesOf(config.MemoryLimit)}, len(uses))
	// Indexes sort before UUIDs, which so have the last word.
	for _, key := range slices.Sorted(maps.Keys(config.PerDeviceLimit)) {
		index, err := strconv.Atoi(key)
		if err != nil {
			index = slices.IndexFunc(uses, func(use *device.Use) bool { return use.UUID == key && key != "" })
		}
		if index < 0 || index >= len(uses) {
			return field.Invalid(perDevicePath, key, fmt.Sprintf("unknown device: use an index below %d, or the uuid of one of its devices", len(uses)))
		}
		limits[index] = bytesOf(config.PerDeviceLimit[key])
	}
	for i, use := range uses {
		if most := use.MPS.MemoryLimit; most > 0 {
			limits[i] = min(most, cmp.Or(limits[i], most))
		}
		use.MPS = device.MPS{Daemon: daemon, ThreadPercentage: config.ThreadPercentage, MemoryLimit: limits[i], MultiUser: config.MultiUser != nil && *config.MultiUser}
	}
	return nil
}
