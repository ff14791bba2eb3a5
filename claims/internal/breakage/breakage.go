// Package breakage lists what would stop working if a cluster's GPU nodes moved
// from NVIDIA's device plugin or DRA driver to gpugraft.
//
// It holds one page of a list at a time, and keeps only what it has to report
// and which claims ask for GPUs.
package breakage

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/gpugraft/gpugraft/internal/doctor"
)

// Limit is the time for all the lists of a large cluster.
const Limit = 10 * time.Minute

// Options say what gpugraft would be like on the cluster.
type Options struct {
	Driver string
	// Minor is that of the API server's version.
	Minor uint
	// ExtendedResources is whether a DeviceClass can serve a limit.
	ExtendedResources bool
	// Taints is whether a device can have any.
	Taints bool
	// RefusedHandlers, unless nil, matches the runtime handlers that get no GPU.
	RefusedHandlers *regexp.Regexp
	// DevicePlugin is whether the nodes would be in device-plugin mode.
	DevicePlugin bool
}

type object struct{ kind, namespace, name string }

func objectOf(kind string, meta metav1.ObjectMeta) object {
	return object{kind, meta.Namespace, meta.Name}
}

type finder struct {
	Options
	// handlers has each RuntimeClass's.
	handlers map[string]string
	// gpuClasses are the DeviceClasses of GPUs, and served the limits that they stand for.
	gpuClasses, served map[string]bool
	// sources has the limit, if any, of each class that can give a GPU or a partition.
	sources map[string]string
	// installed is whether a class names the driver. If none does, the chart's are yet to come.
	installed bool
	// These say whether the classes for channels, and that for passthrough, are gpugraft's.
	servesDomains, servesVFIO bool
	// lackingClasses has the name and selectors of those for what gpugraft lacks.
	lackingClasses map[string]string
	// claims has the claims and templates that ask for NVIDIA's devices, with their problems.
	claims map[object][]doctor.Result
	// holding has those that would take a GPU from others, as admin access does not.
	holding map[object]bool
	// priorities has the PriorityClasses, and usualPriority is that of a pod that names none.
	priorities    map[string]*schedulingv1.PriorityClass
	usualPriority int32
	// bridgedGPUs is the size of the largest node where NVLink joins some GPUs and not all.
	bridgedGPUs int64
	// jobOwners has the Jobs that have a controller.
	jobOwners         map[object]object
	dra, devicePlugin workloads
}

// Findings are what Find has seen.
type Findings struct {
	// Workloads are in the order of their names, each with its failures ahead of its warnings.
	Workloads, InOtherMode []doctor.Workload
	// Omitted counts, by the name of a warning, the objects that it was too common to list.
	Omitted map[string]int
	// MissedFailures has the errors of lists that might have shown a failure, and
	// MissedWarnings those of the other lists.
	MissedFailures, MissedWarnings error
}

// Find reads the cluster. A list that fails costs only what it would have shown.
func Find(ctx context.Context, client kubernetes.Interface, opts Options) (all Findings) {
	f := &finder{
		Options: opts, handlers: map[string]string{}, gpuClasses: map[string]bool{"gpu.nvidia.com": true, "mig.nvidia.com": true, monitorClass: true}, served: map[string]bool{},
		lackingClasses: map[string]string{}, claims: map[object][]doctor.Result{}, jobOwners: map[object]object{}, dra: workloads{}, devicePlugin: workloads{},
		sources: map[string]string{}, holding: map[object]bool{}, priorities: map[string]*schedulingv1.PriorityClass{},
	}
	all.MissedWarnings = f.visitPlacement(ctx, client)
	all.MissedFailures = f.visitAll(ctx, client)
	all.MissedWarnings = errors.Join(all.MissedWarnings, f.visitQuotas(ctx, client))
	chosen, other := f.dra, f.devicePlugin
	if opts.DevicePlugin {
		chosen, other = other, chosen
	}
	all.Workloads, all.Omitted = thinOut(chosen.sorted())
	all.InOtherMode, _ = thinOut(other.sorted())
	return all
}

// note files each problem under the modes that have it.
func (f *finder) note(owner object, pods int, problems []doctor.Result) {
	f.dra.add(owner, pods, slices.DeleteFunc(slices.Clone(problems), func(problem doctor.Result) bool { return problem.Name == claimRule }))
	f.devicePlugin.add(owner, pods, slices.DeleteFunc(slices.Clone(problems), onlyUnderDRA))
}

// ownerOf returns the object whose manifest someone would have to edit.
func (f *finder) ownerOf(kind string, meta metav1.ObjectMeta) object {
	controller := metav1.GetControllerOfNoCopy(&meta)
	// A static pod's controller is its Node.
	if controller == nil || controller.Kind == "Node" {
		return objectOf(kind, meta)
	}
	owner := object{controller.Kind, meta.Namespace, controller.Name}
	// A Deployment names its ReplicaSets so, which saves listing all the old ones.
	if name, ok := strings.CutSuffix(owner.name, "-"+meta.Labels[appsv1.DefaultDeploymentUniqueLabelKey]); ok && owner.kind == "ReplicaSet" {
		return object{"Deployment", meta.Namespace, name}
	}
	return cmp.Or(f.jobOwners[owner], owner)
}

func (f *finder) visitTemplate(kind string, meta metav1.ObjectMeta, template corev1.PodTemplateSpec) {
	pod := &corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}
	pod.Namespace = meta.Namespace
	owner := objectOf(kind, meta)
	f.note(cmp.Or(f.jobOwners[owner], owner), 0, f.podProblems(pod))
}

func failure(rule, detail, remedy string) doctor.Result {
	return doctor.Result{Name: rule, Outcome: doctor.Failed(detail, remedy)}
}

func warning(rule, detail, remedy string) doctor.Result {
	return doctor.Result{Name: rule, Outcome: doctor.Warned(detail, remedy)}
}
