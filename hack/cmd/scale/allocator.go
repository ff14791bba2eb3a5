package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/dynamic-resource-allocation/structured"

	"github.com/gpugraft/gpugraft/hack/internal/figures"
	"github.com/gpugraft/gpugraft/hack/internal/hollow"
)

const (
	// filterTimeout is what the scheduler gives the allocator on one node.
	filterTimeout = 10 * time.Second
	// caseBudget ends a case's sampling of nodes early.
	caseBudget = 3 * time.Second
	migClass   = "mig.nvidia.com"
)

// classes are the chart's.
type classes []resourceapi.DeviceClass

func (c classes) List() (all []*resourceapi.DeviceClass, _ error) {
	for i := range c {
		all = append(all, &c[i])
	}
	return all, nil
}

func (c classes) Get(name string) (*resourceapi.DeviceClass, error) {
	if i := slices.IndexFunc(c, func(class resourceapi.DeviceClass) bool { return class.Name == name }); i >= 0 {
		return &c[i], nil
	}
	return nil, fmt.Errorf("no DeviceClass %s", name)
}

func request(name, class, profile string, count int64) resourceapi.DeviceRequest {
	exact := &resourceapi.ExactDeviceRequest{DeviceClassName: class, AllocationMode: resourceapi.DeviceAllocationModeExactCount, Count: count}
	if profile != "" {
		exact.Selectors = []resourceapi.DeviceSelector{{CEL: &resourceapi.CELDeviceSelector{Expression: fmt.Sprintf("device.attributes['%s'].profile == '%s'", hollow.Driver, profile)}}}
	}
	return resourceapi.DeviceRequest{Name: name, Exactly: exact}
}

func wholeGPUs(count int64) resourceapi.DeviceClaim {
	return resourceapi.DeviceClaim{Requests: []resourceapi.DeviceRequest{request("gpus", hollow.Driver, "", count)}}
}

// onOneGPU has a request for count partitions of each profile.
func onOneGPU(count int64, profiles ...string) resourceapi.DeviceClaim {
	claim := resourceapi.DeviceClaim{Constraints: []resourceapi.DeviceConstraint{{MatchAttribute: new(resourceapi.FullyQualifiedName(hollow.Driver + "/parentUUID"))}}}
	for i, profile := range profiles {
		claim.Requests = append(claim.Requests, request(fmt.Sprint("r", i), migClass, profile, count))
	}
	return claim
}

// question is a claim to put to the allocator.
type question struct {
	name  string
	claim resourceapi.DeviceClaim
	fits  bool
}

func timeAllocator(ctx context.Context, cluster *hollow.Cluster, whole, partitioned []resourceapi.ResourceSlice) error {
	list, err := cluster.ResourceV1().DeviceClasses().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	return errors.Join(
		examine(ctx, list.Items, "8 whole GPUs", whole, 10e3,
			question{"one GPU", wholeGPUs(1), true},
			question{"cannot be met: 9 GPUs", wholeGPUs(9), false}),
		examine(ctx, list.Items, "8 GPUs with MIG on demand", partitioned, 150e3,
			question{"one 1g.5gb", onOneGPU(1, "1g.5gb"), true},
			question{"1g, 1g, 2g and 3g on one GPU", onOneGPU(1, "1g.5gb", "1g.5gb", "2g.10gb", "3g.20gb"), true},
			question{"cannot be met: those and another 1g", onOneGPU(1, "1g.5gb", "1g.5gb", "1g.5gb", "2g.10gb", "3g.20gb"), false},
			question{"cannot be met: 8 of 1g on one GPU", onOneGPU(8, "1g.5gb"), false}))
}

// examine copies one node's pool to each node of a large cluster.
func examine(ctx context.Context, known classes, title string, pool []resourceapi.ResourceSlice, sizeGoal int, questions ...question) error {
	var (
		all  []*resourceapi.ResourceSlice
		size int
	)
	for _, slice := range pool {
		size += slice.Size()
		for i := range clusterSize {
			copied, node := slice, nodeName(i)
			copied.Name, copied.Spec.NodeName, copied.Spec.Pool.Name = slice.Name+node, &node, node
			all = append(all, &copied)
		}
	}
	figures.Heading("%d nodes with %s", clusterSize, title)
	figures.Line(fmt.Sprintf("a node's %d slices, as stored", len(pool)), "%.1f KB  (goal: under %d; %s)", float64(size)/1e3, sizeGoal/1e3, figures.Verdict(size < sizeGoal))
	figures.Line("all slices", "%.0f MB", float64(size)*clusterSize/1e6)
	for _, q := range questions {
		took, err := ask(ctx, known, all, q)
		if err != nil {
			return fmt.Errorf("%s: %w", q.name, err)
		}
		figures.Row(q.name, took, "ms a node")
		figures.Line("  the slowest node", "%.2f%% of the scheduler's time-out", 100*slices.Max(took)/float64(filterTimeout.Milliseconds()))
	}
	return nil
}

// ask does as the scheduler does for one pod: one allocator, and a call for each node.
func ask(ctx context.Context, known classes, all []*resourceapi.ResourceSlice, q question) (took figures.Series, err error) {
	features := structured.Features{AdminAccess: true, ConsumableCapacity: true, DeviceBindingAndStatus: true, DeviceTaints: true, PartitionableDevices: true, PrioritizedList: true}
	allocator, err := structured.NewAllocator(ctx, features, structured.AllocatedState{}, known, all, cel.NewCache(10, cel.Features{EnableConsumableCapacity: true}))
	claims := []*resourceapi.ResourceClaim{{Spec: resourceapi.ResourceClaimSpec{Devices: q.claim}}}
	for i, began := 0, time.Now(); err == nil && i < clusterSize && time.Since(began) < caseBudget; i++ {
		err = took.Time(func() error {
			ctx, cancel := context.WithTimeout(ctx, filterTimeout)
			defer cancel()
			results, err := allocator.Allocate(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: nodeName(i)}}, claims)
			if err == nil && (len(results) > 0) != q.fits {
				err = fmt.Errorf("the allocator gave %d results", len(results))
			}
			return err
		})
	}
	return took, err
}
