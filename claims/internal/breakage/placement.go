package breakage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"
	draclient "k8s.io/dynamic-resource-allocation/client"

	"github.com/gpugraft/gpugraft/claims/internal/pools"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/doctor"
	"github.com/gpugraft/gpugraft/internal/paged"
)

// The warnings about where and when pods get their GPUs. Each may hold for most of a cluster.
const (
	preemptionRule = "preemption"
	nvlinkRule     = "nvlink"
	schedulerRule  = "scheduler"
	stackingRule   = "stacking"
)

const (
	// maxListed is the most objects that are listed with each of them.
	maxListed = 10
	// usualGPUs is taken for the size of nodes that gpugraft has not described yet.
	usualGPUs = 8
)

// nodeGPUs is what gpugraft's slices say of a node.
type nodeGPUs struct {
	// groups counts the whole GPUs of each nvlinkGroup, and under "" those with none.
	groups map[string]int64
	// shared has the GPUs that have a device in shares of memory. Counted shares are spread.
	shared sets.Set[string]
}

// visitPlacement reads what the warnings depend on, ahead of the workloads.
func (f *finder) visitPlacement(ctx context.Context, client kubernetes.Interface) error {
	ofDriver := fields.OneTermEqualSelector(resourceapi.ResourceSliceSelectorDriver, f.Driver).String()
	nodes := map[string]nodeGPUs{}
	err := errors.Join(
		paged.Each(ctx, "PriorityClasses", client.SchedulingV1().PriorityClasses().List, func(c *schedulingv1.PriorityClass) {
			f.priorities[c.Name] = c
			if c.GlobalDefault {
				f.usualPriority = max(0, c.Value)
			}
		}),
		paged.Each(ctx, "ResourceSlices", paged.Selecting(draclient.New(client).ResourceSlices().List, "", ofDriver), func(s *resourceapi.ResourceSlice) { addSlice(nodes, s) }),
	)
	if len(nodes) == 0 {
		f.bridgedGPUs = usualGPUs
	}
	for name, node := range nodes {
		if node.shared.Len() > 1 {
			f.note(object{kind: "Node", name: name}, 0, []doctor.Result{warning(stackingRule,
				"its GPUs are shared by memory, and such shares fill one GPU and take turns on it while others are free",
				"If compute matters more than room for large shares, set the chart's shares to a number: see docs/migration.md.")})
		}
		if len(node.groups) > 1 {
			var count int64
			for _, size := range node.groups {
				count += size
			}
			f.bridgedGPUs = max(f.bridgedGPUs, count)
		}
	}
	return err
}

func addSlice(nodes map[string]nodeGPUs, slice *resourceapi.ResourceSlice) {
	for _, d := range slice.Spec.Devices {
		if slice.Spec.NodeName == nil || device.IsForeign(d.Name) {
			continue
		}
		node, known := nodes[*slice.Spec.NodeName]
		if !known {
			node = nodeGPUs{map[string]int64{}, sets.New[string]()}
			nodes[*slice.Spec.NodeName] = node
		}
		text := func(name resourceapi.QualifiedName) string {
			return *cmp.Or(d.Attributes[name].StringValue, new(""))
		}
		if text("type") == "gpu" {
			node.groups[text("nvlinkGroup")]++
		}
		if _, counted := d.Capacity[pools.Shares]; !counted && d.AllowMultipleAllocations != nil && *d.AllowMultipleAllocations {
			node.shared.Insert(cmp.Or(text("parentUUID"), text("uuid")))
		}
	}
}

func (f *finder) placementProblems(pod *corev1.Pod, wants demand) (problems []doctor.Result) {
	if (wants.limit || wants.holds) && f.preempts(pod.Spec) {
		problems = append(problems, warning(preemptionRule,
			"its priority class "+pod.Spec.PriorityClassName+" frees no GPU, as the scheduler does not preempt for DRA devices",
			"Keep GPUs free for it with quotas or nodes of its own, or let a queue such as Kueue preempt: see docs/migration.md."))
	}
	if !wants.limit || !f.ExtendedResources {
		return problems
	}
	if name := pod.Spec.SchedulerName; name != "" && name != corev1.DefaultSchedulerName {
		problems = append(problems, warning(schedulerRule,
			"it has a GPU limit and the scheduler "+name+", which finds no GPU if it goes by the Node's allocatable",
			"See that this scheduler has DRA extended resources, or give the container a claim: see docs/migration.md."))
	}
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if amount := container.Resources.Limits["nvidia.com/gpu"]; amount.Value() > 1 && amount.Value() < f.bridgedGPUs {
			problems = append(problems, warning(nvlinkRule,
				fmt.Sprintf("the container %s has a limit of %d GPUs, and on a node with NVLink bridges may get some that no bridge joins", container.Name, amount.Value()),
				"If they have to be linked, use a claim with matchAttribute on nvlinkGroup: see deploy/examples/sharing/nvlink-pair.yaml."))
		}
	}
	return problems
}

// preempts reports whether a pod is meant to displace those that name no priority class.
func (f *finder) preempts(spec corev1.PodSpec) bool {
	priority, policy := spec.Priority, spec.PreemptionPolicy
	// Admission fills these in for a pod, and not for a template.
	if class := f.priorities[spec.PriorityClassName]; priority == nil && class != nil {
		priority, policy = &class.Value, class.PreemptionPolicy
	}
	return priority != nil && *priority > f.usualPriority && (policy == nil || *policy != corev1.PreemptNever)
}

// thinOut keeps each of these warnings on its first workloads, and counts the others.
func thinOut(workloads []doctor.Workload) (kept []doctor.Workload, omitted map[string]int) {
	seen := map[string]int{preemptionRule: 0, nvlinkRule: 0, schedulerRule: 0, stackingRule: 0}
	for _, workload := range workloads {
		for rule := range seen {
			has := func(problem doctor.Result) bool { return problem.Name == rule }
			if !slices.ContainsFunc(workload.Problems, has) {
				continue
			}
			if seen[rule]++; seen[rule] > maxListed {
				workload.Problems = slices.DeleteFunc(workload.Problems, has)
			}
		}
		if len(workload.Problems) > 0 {
			kept = append(kept, workload)
		}
	}
	omitted = map[string]int{}
	for rule, count := range seen {
		if count > maxListed {
			omitted[rule] = count - maxListed
		}
	}
	return kept, omitted
}
