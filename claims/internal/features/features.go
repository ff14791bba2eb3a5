// Package features asks the API server which optional parts of DRA it has.
//
// A server with a gate off drops the fields and stores the rest, so partitions
// that overlap would look independent. Only a dry run tells that in time.
package features

import (
	"context"
	"fmt"

	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	draclient "k8s.io/dynamic-resource-allocation/client"
)

// Counters says where the counters of partitionable devices go.
type Counters int

// The places.
const (
	// NoCounters means that the cluster has no partitionable devices.
	NoCounters Counters = iota
	// InlineCounters go in the slice of their devices, as before Kubernetes 1.35.
	InlineCounters
	// SeparateCounters go in slices that have no devices.
	SeparateCounters
)

// SharesUseCountersSince is the first release whose scheduler keeps claims off the devices that overlap a shared one.
const SharesUseCountersSince = "1.36.2"

// Set is what the API server keeps of a ResourceSlice, and what the scheduler makes of it.
type Set struct {
	Counters Counters
	// Taints stands for device taints, and Shares for consumable capacity.
	Taints, Shares bool
	// SharesSkipCounters is set where a device that is allocated in shares consumes
	// no counters. A dry run cannot tell that, so Detect leaves it to the caller.
	SharesSkipCounters bool
}

// Detect stores nothing. It takes the right to create the node's slices.
func Detect(ctx context.Context, client kubernetes.Interface, driver, node string) (Set, error) {
	const name = "probe"
	counters := map[string]resourceapi.Counter{name: {Value: resource.MustParse("1")}}
	slice := &resourceapi.ResourceSlice{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "gpugraft-probe-"},
		Spec: resourceapi.ResourceSliceSpec{
			Driver: driver, NodeName: &node, Pool: resourceapi.ResourcePool{Name: node, ResourceSliceCount: 1},
			Devices: []resourceapi.Device{{
				Name:                     name,
				Attributes:               map[resourceapi.QualifiedName]resourceapi.DeviceAttribute{name: {BoolValue: new(true)}},
				ConsumesCounters:         []resourceapi.DeviceCounterConsumption{{CounterSet: name, Counters: counters}},
				Taints:                   []resourceapi.DeviceTaint{{Key: name, Effect: resourceapi.DeviceTaintEffectNoSchedule}},
				AllowMultipleAllocations: new(true),
			}},
		},
	}
	api, dryRun := draclient.New(client).ResourceSlices(), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}
	set := Set{Counters: SeparateCounters}
	kept, err := api.Create(ctx, slice, dryRun)
	if apierrors.IsInvalid(err) {
		// An older server wants to see the counters that a device consumes.
		set.Counters, slice.Spec.SharedCounters = InlineCounters, []resourceapi.CounterSet{{Name: name, Counters: counters}}
		kept, err = api.Create(ctx, slice, dryRun)
	}
	if err != nil {
		return Set{}, fmt.Errorf("try a ResourceSlice in a dry run: %w", err)
	}
	if len(kept.Spec.Devices) != 1 {
		return Set{}, fmt.Errorf("a dry run of a ResourceSlice with one device came back with %d", len(kept.Spec.Devices))
	}
	device := kept.Spec.Devices[0]
	if len(device.ConsumesCounters) == 0 {
		set.Counters = NoCounters
	}
	set.Taints, set.Shares = len(device.Taints) > 0, device.AllowMultipleAllocations != nil
	return set, nil
}
