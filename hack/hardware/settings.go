package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"sync"

	"github.com/gpugraft/gpugraft/hack/hardware/internal/recording"
	"github.com/gpugraft/gpugraft/internal/device"
)

// timeSliceCall stands among NVML's calls for the one setting that only nvidia-smi has.
const timeSliceCall = "nvidia-smi compute-policy"

// record returns the answers so far even with an error. Where discovery has failed it asks the machine's own library.
func (k *kit) record(ctx context.Context) (recording.Recording, error) {
	cmd := command(ctx, nil, k.self, "workload", "record", "libnvidia-ml.so.1")
	if k.staged != "" {
		cmd.Env = append(cmd.Env, k.stagedEnv()...)
	}
	var complaints strings.Builder
	cmd.Stderr = &complaints
	printed, err := cmd.Output()
	r := recording.Parse(string(printed))
	if err != nil {
		return r, fmt.Errorf("after %d answers: %w: %s", len(r.Answers), err, output(complaints.String()).lastWords())
	}
	return r, nil
}

// save writes a recording, with the partitions that the simulator needs for it.
func (k *kit) save(r recording.Recording, name string, inventory device.Inventory) error {
	for _, card := range inventory.Partitioned {
		for _, instance := range card.MIG.Instances {
			profile, _ := card.MIG.Profile(instance.Profile)
			p := recording.Partition{GPU: card.Index, Profile: instance.Profile, Start: instance.Start}
			for _, part := range instance.Parts {
				p.ComputeSlices = append(p.ComputeSlices, cmp.Or(part.Slices, profile.ComputeSlices))
			}
			r.Partitions = append(r.Partitions, p)
		}
	}
	return r.Write(filepath.Join(k.output, name))
}

// timeSliceOf returns one of device.TimeSlices, or nothing if nvidia-smi names none. The log has its table.
func (k *kit) timeSliceOf(ctx context.Context, card device.GPU) string {
	table, _ := k.collect(command(ctx, k.stagedEnv(), filepath.Join(k.staged, "bin/nvidia-smi"), "compute-policy", "-i", card.UUID, "-l"))
	for _, name := range device.TimeSlices() {
		if strings.Contains(strings.ToLower(string(table)), strings.ToLower(name)) {
			return name
		}
	}
	return ""
}

// settingsIn adds the time slices to what a recording says of the settings.
func (k *kit) settingsIn(ctx context.Context, r recording.Recording) recording.Recording {
	r = r.Only("nvmlDeviceGetComputeMode", powerLimitCall, "nvmlDeviceGetMigMode", "nvmlDeviceGetGpuInstances", "nvmlGpuInstanceGetComputeInstances")
	cards := k.inventory.Present()
	timeSlices := make([]recording.Answer, len(cards))
	var asking sync.WaitGroup
	for i, card := range cards {
		asking.Go(func() {
			timeSlices[i] = recording.Answer{On: nameInRecording(card), Call: timeSliceCall, Value: k.timeSliceOf(ctx, card)}
		})
	}
	asking.Wait()
	r.Answers = append(r.Answers, timeSlices...)
	return r
}

func nameInRecording(card device.GPU) string { return fmt.Sprint("gpu", card.Index) }

func (k *kit) recordNVML(ctx context.Context) (string, error) {
	const name = "nvml.json"
	r, err := k.record(ctx)
	if len(r.Answers) > 0 {
		err = errors.Join(err, k.save(r, name, k.inventory))
	}
	if err != nil {
		return "", err
	}
	if settings := k.settingsIn(ctx, r); ctx.Err() == nil {
		k.before = settings
	}
	return fmt.Sprintf("%d answers are in %s", len(r.Answers), name), ctx.Err()
}

func (k *kit) settingsUnchanged(ctx context.Context) (string, error) {
	if len(k.before.Answers) == 0 {
		return "", notTried("the step nvml has not read the settings")
	}
	r, err := k.record(ctx)
	if err != nil {
		return "", err
	}
	var changes []string
	for _, d := range recording.Compare(k.before, k.settingsIn(ctx, r)) {
		changes = append(changes, fmt.Sprintf("%s was %s and is %s", d.Question, d.First, d.Second))
	}
	if ctx.Err() != nil {
		return "", ctx.Err()
	} else if len(changes) > 0 {
		return "", fmt.Errorf("restore these with nvidia-smi: %s", strings.Join(changes, "; "))
	}
	return "compute modes, time slices, power limits, MIG modes and partitions are as they were", nil
}
