package probe

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpugraft/gpugraft/internal/device"
)

// instance is a GPU instance with its handles.
type instance struct {
	device.Instance
	handle nvml.GpuInstance
	// computes are the handles of the Parts, in any order.
	computes []nvml.ComputeInstance
	// kinds are those of compute instance that it can have, and spanning the one that takes all of it.
	kinds    []nvml.ComputeInstanceProfileInfo
	spanning nvml.ComputeInstanceProfileInfo
}

// ids are those of a GPU instance and a compute instance.
type ids [2]int

func (i *instance) name(uuids map[ids]string) {
	for n := range i.Parts {
		i.Parts[n].UUID = uuids[ids{i.ID, i.Parts[n].ID}]
	}
}

func infoOf(profile device.Profile) *nvml.GpuInstanceProfileInfo {
	return &nvml.GpuInstanceProfileInfo{Id: uint32(profile.ID), InstanceCount: uint32(profile.Limit)}
}

// instances returns those of one profile, without their parts.
func (lib library) instances(card nvml.Device, profile device.Profile) ([]instance, error) {
	handles, err := callWith(lib, "nvmlDeviceGetGpuInstances", card.GetGpuInstances, infoOf(profile))
	if err != nil {
		return nil, err
	}
	return gather(len(handles), func(i int) ([]instance, error) {
		found, err := lib.instance(handles[i], profile)
		if absent(err) {
			return nil, nil
		}
		return []instance{found}, err
	})
}

func (lib library) instance(handle nvml.GpuInstance, profile device.Profile) (instance, error) {
	info, err := call(lib, "nvmlGpuInstanceGetInfo", handle.GetInfo)
	return instance{Instance: device.Instance{Placement: profile.At(int(info.Placement.Start)), ID: int(info.Id)}, handle: handle}, err
}

// addParts leaves their UUIDs empty.
func (lib library) addParts(in *instance, profile device.Profile) error {
	kinds, err := gather(nvml.COMPUTE_INSTANCE_PROFILE_COUNT, func(kind int) ([]nvml.ComputeInstanceProfileInfo, error) {
		info, err := call(lib, "nvmlGpuInstanceGetComputeInstanceProfileInfo", func() (nvml.ComputeInstanceProfileInfo, nvml.Return) {
			return in.handle.GetComputeInstanceProfileInfo(kind, nvml.COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED)
		})
		if lacking(err) || errors.Is(err, nvml.ERROR_INVALID_ARGUMENT) || err == nil && info.InstanceCount == 0 {
			return nil, nil
		}
		return []nvml.ComputeInstanceProfileInfo{info}, err
	})
	if err != nil {
		return err
	}
	in.kinds = kinds
	for _, kind := range kinds {
		if int(kind.SliceCount) == profile.ComputeSlices && kind.MultiprocessorCount > in.spanning.MultiprocessorCount {
			in.spanning = kind
		}
	}
	type compute struct {
		device.Part
		handle nvml.ComputeInstance
	}
	computes, err := gather(len(kinds), func(i int) ([]compute, error) {
		handles, err := callWith(lib, "nvmlGpuInstanceGetComputeInstances", in.handle.GetComputeInstances, &kinds[i])
		if err != nil {
			return nil, err
		}
		return gather(len(handles), func(j int) ([]compute, error) {
			info, err := call(lib, "nvmlComputeInstanceGetInfo_v2", handles[j].GetInfo)
			part := device.Part{ID: int(info.Id), Slices: int(kinds[i].SliceCount) % profile.ComputeSlices, Multiprocessors: int(kinds[i].MultiprocessorCount)}
			return []compute{{part, handles[j]}}, err
		})
	})
	slices.SortFunc(computes, func(a, b compute) int { return cmp.Compare(a.ID, b.ID) })
	// Two kinds may be listed that are one to NVML.
	for _, c := range slices.CompactFunc(computes, func(a, b compute) bool { return a.ID == b.ID }) {
		in.Parts, in.computes = append(in.Parts, c.Part), append(in.computes, c.handle)
	}
	return err
}

// partitionUUIDs asks the MIG devices: a compute instance knows only its parent.
func (lib library) partitionUUIDs(card nvml.Device) (map[ids]string, error) {
	count, err := call(lib, "nvmlDeviceGetMaxMigDeviceCount", card.GetMaxMigDeviceCount)
	if err != nil {
		return nil, err
	}
	type named struct {
		ids
		uuid string
	}
	found, err := gather(count, func(index int) ([]named, error) {
		handle, err := callWith(lib, "nvmlDeviceGetMigDeviceHandleByIndex", card.GetMigDeviceHandleByIndex, index)
		var n named
		if err == nil {
			n.ids[0], err = call(lib, "nvmlDeviceGetGpuInstanceId", handle.GetGpuInstanceId)
		}
		if err == nil {
			n.ids[1], err = call(lib, "nvmlDeviceGetComputeInstanceId", handle.GetComputeInstanceId)
		}
		if err == nil {
			n.uuid, err = call(lib, "nvmlDeviceGetUUID", handle.GetUUID)
		}
		if absent(err) {
			return nil, nil
		}
		return []named{n}, err
	})
	uuids := map[ids]string{}
	for _, n := range found {
		uuids[n.ids] = n.uuid
	}
	return uuids, err
}

// find returns the instance at a placement with its parts, or nil.
func (lib library) find(card nvml.Device, profile device.Profile, start int) (*instance, error) {
	all, err := lib.instances(card, profile)
	i := slices.IndexFunc(all, func(in instance) bool { return in.Start == start })
	if i < 0 {
		return nil, err
	}
	return &all[i], lib.addParts(&all[i], profile)
}

// findOrCreate makes a missing instance, with no parts.
func (lib library) findOrCreate(card nvml.Device, profile device.Profile, start int) (*instance, error) {
	if in, err := lib.find(card, profile, start); in != nil || err != nil {
		return in, err
	}
	handle, err := call(lib, "nvmlDeviceCreateGpuInstanceWithPlacement", func() (nvml.GpuInstance, nvml.Return) {
		return card.CreateGpuInstanceWithPlacement(infoOf(profile), &nvml.GpuInstancePlacement{Start: uint32(start), Size: uint32(profile.Width)})
	})
	if err != nil {
		return nil, err
	}
	made, err := lib.instance(handle, profile)
	if err != nil {
		return nil, err
	}
	return &made, lib.addParts(&made, profile)
}

// rebuild makes the compute instances in the order of their IDs, which is mostly the one in which they were made before.
func (lib library) rebuild(card nvml.Device, request Request) error {
	in, err := lib.findOrCreate(card, request.Profile, request.Start)
	if err != nil {
		return err
	}
	for _, part := range request.Parts[min(len(in.Parts), len(request.Parts)):] {
		i := slices.IndexFunc(in.kinds, func(kind nvml.ComputeInstanceProfileInfo) bool {
			return int(kind.SliceCount) == cmp.Or(part.Slices, request.Profile.ComputeSlices) && int(kind.MultiprocessorCount) == part.Multiprocessors
		})
		if i < 0 {
			return fmt.Errorf("a %s has no compute instance of %d multiprocessors: %w", request.Profile.Name, part.Multiprocessors, nvml.ERROR_NOT_SUPPORTED)
		}
		if _, err := callWith(lib, "nvmlGpuInstanceCreateComputeInstance", in.handle.CreateComputeInstance, &in.kinds[i]); err != nil {
			return err
		}
	}
	return nil
}

// complete makes whatever an instance lacks, the instance itself included.
func (lib library) complete(card nvml.Device, profile device.Profile, start int) (*instance, error) {
	in, err := lib.findOrCreate(card, profile, start)
	if err != nil || len(in.Parts) > 0 {
		return in, err
	}
	if in.spanning.SliceCount == 0 {
		return nil, fmt.Errorf("no compute instance spans a %s: %w", profile.Name, nvml.ERROR_NOT_SUPPORTED)
	}
	handle, err := callWith(lib, "nvmlGpuInstanceCreateComputeInstance", in.handle.CreateComputeInstance, &in.spanning)
	if err != nil {
		return nil, err
	}
	info, err := call(lib, "nvmlComputeInstanceGetInfo_v2", handle.GetInfo)
	in.Parts = []device.Part{{ID: int(info.Id), Multiprocessors: int(in.spanning.MultiprocessorCount)}}
	return in, err
}

func (lib library) instanceAt(card nvml.Device, profile device.Profile, start int, create bool) (*device.Instance, error) {
	get := lib.find
	if create {
		get = lib.complete
	}
	in, err := get(card, profile, start)
	if in == nil || err != nil {
		return nil, err
	}
	// The list of MIG devices can shift under a reader while others are made.
	for range 3 {
		uuids, err := lib.partitionUUIDs(card)
		if err != nil {
			return nil, err
		}
		if in.name(uuids); !slices.ContainsFunc(in.Parts, func(p device.Part) bool { return p.UUID == "" }) {
			return &in.Instance, nil
		}
	}
	return nil, fmt.Errorf("NVML lists no MIG device for the GPU instance %d", in.ID)
}

func (lib library) destroy(card nvml.Device, request Request) (*device.Instance, error) {
	in, err := lib.find(card, request.Profile, request.Start)
	var uuids map[ids]string
	if err == nil && in != nil {
		uuids, err = lib.partitionUUIDs(card)
	}
	if lacking(err) {
		if mode, modeErr := lib.migMode(card); modeErr == nil && mode != nvml.DEVICE_MIG_ENABLE {
			return nil, nil
		}
	}
	if in == nil || err != nil {
		return nil, err
	}
	in.name(uuids)
	if slices.ContainsFunc(in.Parts, func(p device.Part) bool {
		return p.Slices != 0 || request.UUID != "" && p.UUID != "" && p.UUID != request.UUID
	}) {
		return nil, nil // Somebody has made another in its place.
	}

	for _, compute := range in.computes {
		if err := lib.do("nvmlComputeInstanceDestroy", compute.Destroy); err != nil && !errors.Is(err, nvml.ERROR_NOT_FOUND) {
			return nil, err
		}
	}
	if err := lib.do("nvmlGpuInstanceDestroy", in.handle.Destroy); err != nil && !errors.Is(err, nvml.ERROR_NOT_FOUND) {
		return nil, err
	}
	return &in.Instance, nil
}
