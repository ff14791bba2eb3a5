package probe

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	nvlib "github.com/NVIDIA/go-nvlib/pkg/nvlib/device"
	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpugraft/gpugraft/internal/device"
)

func (lib library) describeMIG(card nvml.Device, memory uint64, enabled, switchable bool) (*device.MIG, error) {
	profiles, err := gather(nvml.GPU_INSTANCE_PROFILE_COUNT, func(kind int) ([]device.Profile, error) { return lib.profile(card, kind, memory) })
	if err != nil || len(profiles) == 0 && !enabled {
		return nil, err
	}
	mig := &device.MIG{Enabled: enabled, Switchable: switchable, Profiles: profiles}
	if !enabled {
		return mig, nil
	}
	uuids, err := lib.partitionUUIDs(card)
	if err != nil {
		return nil, err
	}
	mig.Instances, err = gather(len(profiles), func(i int) ([]device.Instance, error) {
		found, err := lib.instances(card, profiles[i])
		if err != nil {
			return nil, err
		}
		return gather(len(found), func(j int) ([]device.Instance, error) {
			err := lib.addParts(&found[j], profiles[i])
			if absent(err) {
				return nil, nil
			}
			found[j].name(uuids)
			return []device.Instance{found[j].Instance}, err
		})
	})
	slices.SortFunc(mig.Instances, func(a, b device.Instance) int { return cmp.Compare(a.Start, b.Start) })
	return mig, err
}

// profile returns the card's profile of one of NVML's kinds, if it has one.
func (lib library) profile(card nvml.Device, kind int, memory uint64) ([]device.Profile, error) {
	info, err := callWith(lib, "nvmlDeviceGetGpuInstanceProfileInfo", card.GetGpuInstanceProfileInfo, kind)
	var placements []nvml.GpuInstancePlacement
	if err == nil {
		placements, err = callWith(lib, "nvmlDeviceGetGpuInstancePossiblePlacements_v2", card.GetGpuInstancePossiblePlacements, &info)
	}
	if lacking(err) || absent(err) || err == nil && (len(placements) == 0 || info.InstanceCount == 0) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	profile := device.Profile{
		Name: lib.profileName(kind, info, memory), ID: int(info.Id), Limit: int(info.InstanceCount), Width: int(placements[0].Size),
		MemoryBytes: info.MemorySizeMB << 20, ComputeSlices: int(info.SliceCount), Multiprocessors: int(info.MultiprocessorCount),
		CopyEngines: int(info.CopyEngineCount), Decoders: int(info.DecoderCount), Encoders: int(info.EncoderCount),
		JPEGEngines: int(info.JpegCount), OFAEngines: int(info.OfaCount),
	}
	for _, placement := range placements {
		profile.Starts = append(profile.Starts, int(placement.Start))
	}
	slices.Sort(profile.Starts)
	return []device.Profile{profile}, nil
}

// profileName is go-nvlib's, as existing selectors expect. A kind that it does
// not know still needs a name, or its instances would pass for free room.
func (lib library) profileName(kind int, info nvml.GpuInstanceProfileInfo, memory uint64) string {
	named, err := nvlib.New(lib.Interface).NewMigProfile(kind, nvml.COMPUTE_INSTANCE_PROFILE_1_SLICE, 0, info.MemorySizeMB, memory)
	if err != nil || memory == 0 {
		return fmt.Sprintf("%dg.%dgb+id%d", info.SliceCount, (info.MemorySizeMB+1023)/1024, info.Id)
	}
	whole := named.GetInfo()
	whole.C = whole.G
	return whole.String()
}

func (lib library) migMode(card nvml.Device) (int, error) {
	return call(lib, "nvmlDeviceGetMigMode", func() (int, nvml.Return) {
		current, _, status := card.GetMigMode()
		return current, status
	})
}

func (lib library) setMIGMode(card nvml.Device, mode int) error {
	err := lib.do("nvmlDeviceSetMigMode", func() nvml.Return {
		activation, status := card.SetMigMode(mode)
		return cmp.Or(status, activation)
	})
	if err != nil {
		// A mode that is left pending would take effect at the next reset, with nobody to undo it.
		if !errors.Is(err, nvml.ERROR_FUNCTION_NOT_FOUND) {
			_, _ = card.SetMigMode(1 - mode)
		}
		return err
	}
	// A card may have a new handle after the switch, so only a clear answer counts.
	if now, err := lib.migMode(card); err == nil && now != mode {
		return fmt.Errorf("the mode is set, but has not taken effect: %w", nvml.ERROR_RESET_REQUIRED)
	}
	return nil
}
