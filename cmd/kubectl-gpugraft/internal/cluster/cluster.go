// Package cluster reads what the caller's own rights show of a cluster. Where those
// end at one namespace, it says so, and the answers leave out what they cannot know.
package cluster

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	resourcehelper "k8s.io/component-helpers/resource"
	draclient "k8s.io/dynamic-resource-allocation/client"

	"github.com/gpugraft/gpugraft/internal/paged"
)

// slicesInAPage is small, since a slice of MIG devices takes half a MiB once it is decoded.
const slicesInAPage = 100

// Cluster is one caller's view.
type Cluster struct {
	Kube kubernetes.Interface
	DRA  *draclient.Client
	// Driver is the name under which GPUs are published.
	Driver string
	// Namespace is the caller's own.
	Namespace string
}

// New does no I/O.
func New(kube kubernetes.Interface, driver, namespace string) Cluster {
	return Cluster{Kube: kube, DRA: draclient.New(kube), Driver: driver, Namespace: namespace}
}

// widest lists all namespaces, or failing the right to that, the caller's.
func (c Cluster) widest(list func(namespace string) error) (all bool, err error) {
	if err = list(metav1.NamespaceAll); apierrors.IsForbidden(err) {
		return false, list(c.Namespace)
	}
	return true, err
}

// Slices visits one driver's, or with no name every driver's.
func (c Cluster) Slices(ctx context.Context, driver string, visit func(*resourceapi.ResourceSlice)) error {
	if driver != "" {
		driver = resourceapi.ResourceSliceSelectorDriver + "=" + driver
	}
	return withHint(paged.Each(ctx, "ResourceSlices", func(ctx context.Context, options metav1.ListOptions) (*resourceapi.ResourceSliceList, error) {
		options.FieldSelector, options.Limit = driver, slicesInAPage
		return c.DRA.ResourceSlices().List(ctx, options)
	}, visit))
}

// Classes returns the DeviceClasses.
func (c Cluster) Classes(ctx context.Context) (classes []*resourceapi.DeviceClass, err error) {
	err = paged.Each(ctx, "DeviceClasses", c.DRA.DeviceClasses().List, func(class *resourceapi.DeviceClass) { classes = append(classes, class) })
	return classes, withHint(err)
}

func withHint(err error) error {
	if apierrors.IsForbidden(err) {
		return fmt.Errorf("%w; ask for the ClusterRole gpugraft-viewer", err)
	}
	return err
}

// Nodes visits none if the caller may not list them.
func (c Cluster) Nodes(ctx context.Context, visit func(*corev1.Node)) (visible bool, err error) {
	if err = paged.Each(ctx, "Nodes", c.Kube.CoreV1().Nodes().List, visit); apierrors.IsForbidden(err) {
		return false, nil
	}
	return true, err
}

// Device names one as an allocation does.
type Device struct{ Driver, Pool, Name string }

// Hold is one claim's on a device.
type Hold struct {
	Namespace, Claim string
	Pods             []string
	Result           resourceapi.DeviceRequestAllocationResult
}

// Holders returns the hold's pods, or its claim if it has none, each with its namespace.
func (h Hold) Holders() (names []string) {
	for _, pod := range h.Pods {
		names = append(names, h.Namespace+"/"+pod)
	}
	if len(names) == 0 {
		return []string{"claim " + h.Namespace + "/" + h.Claim}
	}
	return names
}

// Holds returns the allocations of claims, without admin access. all is false if they are only one namespace's.
func (c Cluster) Holds(ctx context.Context) (holds map[Device][]Hold, all bool, err error) {
	holds = map[Device][]Hold{}
	all, err = c.widest(func(namespace string) error {
		return paged.Each(ctx, "ResourceClaims", c.DRA.ResourceClaims(namespace).List, func(claim *resourceapi.ResourceClaim) {
			if claim.Status.Allocation == nil {
				return
			}
			hold := Hold{Namespace: claim.Namespace, Claim: claim.Name}
			for _, user := range claim.Status.ReservedFor {
				hold.Pods = append(hold.Pods, user.Name)
			}
			for _, hold.Result = range claim.Status.Allocation.Devices.Results {
				if admin := hold.Result.AdminAccess; admin == nil || !*admin {
					id := Device{hold.Result.Driver, hold.Result.Pool, hold.Result.Device}
					holds[id] = append(holds[id], hold)
				}
			}
		})
	})
	return holds, all, withHint(err)
}

// Limit is what a pod has of a device plugin's resource.
type Limit struct {
	Namespace, Pod string
	Resource       corev1.ResourceName
	Count          int64
}

// IsGPU reports whether a resource is one of those that NVIDIA's device plugin offers.
func IsGPU(name corev1.ResourceName) bool { return strings.HasPrefix(string(name), "nvidia.com/") }

// LimitsOf counts init containers and sidecars as the scheduler does.
func LimitsOf(pod *corev1.Pod) (limits []Limit) {
	for name, amount := range resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{}) {
		if IsGPU(name) && !amount.IsZero() {
			limits = append(limits, Limit{pod.Namespace, pod.Name, name, amount.Value()})
		}
	}
	return limits
}

// Limits returns those of the pods that have not finished, by node. all is false if they are only one namespace's.
func (c Cluster) Limits(ctx context.Context) (limits map[string][]Limit, all bool, err error) {
	limits = map[string][]Limit{}
	all, err = c.widest(func(namespace string) error {
		list := paged.Selecting(c.Kube.CoreV1().Pods(namespace).List, "", "status.phase!=Succeeded,status.phase!=Failed")
		return paged.Each(ctx, "Pods", list, func(pod *corev1.Pod) {
			if own := LimitsOf(pod); len(own) > 0 && pod.Spec.NodeName != "" && pod.Status.ExtendedResourceClaimStatus == nil {
				limits[pod.Spec.NodeName] = append(limits[pod.Spec.NodeName], own...)
			}
		})
	})
	return limits, all, err
}

// Text returns a device's attribute, which may be named with or without the driver's domain.
func (c Cluster) Text(d *resourceapi.Device, name resourceapi.QualifiedName) string {
	value, ok := d.Attributes[name]
	if !ok {
		value = d.Attributes[resourceapi.QualifiedName(c.Driver)+"/"+name]
	}
	if value.StringValue == nil {
		return ""
	}
	return *value.StringValue
}
