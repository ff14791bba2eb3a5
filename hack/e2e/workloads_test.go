//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/internal/evidence"
	"github.com/gpugraft/gpugraft/hack/lab"
)

const guardLabel = "gpugraft.io/guard=enabled"

// workloads makes pods in one namespace, and keeps the evidence about them.
// Its calls outlast a restart of the API server.
type workloads struct {
	namespace string
	// These go into the evidence.
	guarded, fleeting bool
	// byKubelet is set once limits go through the device plugin.
	byKubelet bool

	mu         sync.Mutex
	templates  []string
	containers []evidence.Container
}

// create tries until an object exists.
func create[T any](ctx context.Context, call func(context.Context, T, metav1.CreateOptions) (T, error), object T) error {
	return lab.Poll(ctx, patience, func(ctx context.Context) error {
		if _, err := call(ctx, object, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
			return err
		}
		return nil
	})
}

// remove tries until an object's deletion has begun.
func remove(ctx context.Context, call func(context.Context, string, metav1.DeleteOptions) error, name string, grace *int64) error {
	return lab.Poll(ctx, patience, func(ctx context.Context) error {
		if err := call(ctx, name, metav1.DeleteOptions{GracePeriodSeconds: grace}); !apierrors.IsNotFound(err) {
			return err
		}
		return nil
	})
}

// gone returns nil once a pod has left the API.
func gone(ctx context.Context, p *corev1.Pod) error {
	if _, err := node.kube.CoreV1().Pods(p.Namespace).Get(ctx, p.Name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		return errors.Join(err, fmt.Errorf("pod %s has not gone", p.Name))
	}
	return nil
}

func newWorkloads(ctx context.Context, name string, labels ...string) (*workloads, error) {
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"pod-security.kubernetes.io/enforce": "privileged"}}}
	for _, label := range labels {
		key, value, _ := strings.Cut(label, "=")
		namespace.Labels[key] = value
	}
	w := &workloads{namespace: name, guarded: slices.Contains(labels, guardLabel)}
	return w, create(ctx, node.kube.CoreV1().Namespaces().Create, namespace)
}

func (w *workloads) addTemplate(ctx context.Context, name string, devices resourceapi.DeviceClaim) error {
	w.mu.Lock()
	w.templates = append(w.templates, name)
	w.mu.Unlock()
	return create(ctx, node.dra.ResourceClaimTemplates(w.namespace).Create, &resourceapi.ResourceClaimTemplate{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       resourceapi.ResourceClaimTemplateSpec{Spec: resourceapi.ResourceClaimSpec{Devices: devices}},
	})
}

func (w *workloads) addClaim(ctx context.Context, name string, devices resourceapi.DeviceClaim) error {
	return create(ctx, node.dra.ResourceClaims(w.namespace).Create,
		&resourceapi.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: resourceapi.ResourceClaimSpec{Devices: devices}})
}

func allContainers(p *corev1.Pod) []corev1.Container {
	return slices.Concat(p.Spec.InitContainers, p.Spec.Containers)
}

// addPod creates a pod, waits until it is scheduled, and notes its allocations.
func (w *workloads) addPod(ctx context.Context, p *corev1.Pod) (*corev1.Pod, error) {
	w.mu.Lock()
	for _, c := range allContainers(p) {
		for _, use := range c.Resources.Claims {
			entry := corev1.PodResourceClaim{Name: use.Name, ResourceClaimName: &use.Name}
			if slices.Contains(w.templates, use.Name) {
				entry = corev1.PodResourceClaim{Name: use.Name, ResourceClaimTemplateName: &use.Name}
			}
			if !slices.ContainsFunc(p.Spec.ResourceClaims, func(c corev1.PodResourceClaim) bool { return c.Name == use.Name }) {
				p.Spec.ResourceClaims = append(p.Spec.ResourceClaims, entry)
			}
		}
	}
	w.mu.Unlock()
	if w.guarded && !node.since(36) {
		guardByHand(p)
	}
	pods := node.kube.CoreV1().Pods(w.namespace)
	if err := create(ctx, pods.Create, p); err != nil {
		return nil, err
	}
	var scheduled *corev1.Pod
	err := lab.Poll(ctx, 3*patience, func(ctx context.Context) (err error) {
		if scheduled, err = pods.Get(ctx, p.Name, metav1.GetOptions{}); err != nil {
			return err
		}
		if scheduled.Spec.NodeName == "" {
			return fmt.Errorf("pod %s is not scheduled: %v", p.Name, scheduled.Status.Conditions)
		}
		var noted []evidence.Container
		for _, c := range allContainers(scheduled) {
			uuids, err := allocated(ctx, scheduled, c)
			limited := w.byKubelet && len(c.Resources.Limits) > 0
			if limited {
				uuids, err = admitted(scheduled, c)
			}
			if err != nil {
				return err
			}
			noted = append(noted, evidence.Container{PodUID: string(scheduled.UID), Pod: p.Name, Name: c.Name, Guarded: w.guarded || limited, Fleeting: w.fleeting, Allocated: uuids})
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		w.containers = append(w.containers, noted...)
		return nil
	})
	return scheduled, err
}

// allocated works out a container's GPUs from the API and the simulated
// hardware, with none of the driver's code.
func allocated(ctx context.Context, p *corev1.Pod, c corev1.Container) ([]string, error) {
	var uses []corev1.ResourceClaim
	for _, use := range c.Resources.Claims {
		for _, status := range p.Status.ResourceClaimStatuses {
			if status.Name == use.Name {
				use.Name = *status.ResourceClaimName
			}
		}
		uses = append(uses, use)
	}
	if status := p.Status.ExtendedResourceClaimStatus; status != nil {
		for _, mapping := range status.RequestMappings {
			if mapping.ContainerName == c.Name {
				uses = append(uses, corev1.ResourceClaim{Name: status.ResourceClaimName, Request: mapping.RequestName})
			}
		}
	}
	kernel, err := node.Kernel()
	if err != nil {
		return nil, err
	}
	var uuids []string
	for _, use := range uses {
		claim, err := node.dra.ResourceClaims(p.Namespace).Get(ctx, use.Name, metav1.GetOptions{})
		if err != nil || claim.Status.Allocation == nil {
			return nil, errors.Join(err, fmt.Errorf("claim %s has no allocation", use.Name))
		}
		for _, result := range claim.Status.Allocation.Devices.Results {
			parent, _, _ := strings.Cut(result.Request, "/")
			if uuid := uuidOf(kernel, result.Device); uuid != "" && (use.Request == "" || use.Request == parent) && !slices.Contains(uuids, uuid) {
				uuids = append(uuids, uuid)
			}
		}
	}
	return uuids, nil
}

func reportsOf(podUID, container string) ([]evidence.Report, error) {
	return evidence.ReadLines[evidence.Report](node.NodePath(reportsDir + "/" + podUID + "." + container))
}

// clear deletes every pod and claim, and waits until they have gone.
func (w *workloads) clear(ctx context.Context) error {
	pods, claims := node.kube.CoreV1().Pods(w.namespace), node.dra.ResourceClaims(w.namespace)
	return lab.Poll(ctx, 2*patience, func(ctx context.Context) error {
		left, err := pods.List(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		if len(left.Items) == 0 && !node.hasDRA {
			return nil
		} else if len(left.Items) == 0 {
			return claims.DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{})
		}
		for _, p := range left.Items {
			if grace := p.DeletionGracePeriodSeconds; grace == nil || *grace > 2 {
				_ = pods.Delete(ctx, p.Name, metav1.DeleteOptions{GracePeriodSeconds: new(int64(2))})
			}
		}
		return fmt.Errorf("%d pods are left, among them %s", len(left.Items), left.Items[0].Name)
	})
}

// verify waits until the store is empty and the evidence agrees.
func verify(ctx context.Context, groups ...*workloads) error {
	return lab.Poll(ctx, patience, func(context.Context) error {
		if left := node.stored(); len(left) > 0 {
			return fmt.Errorf("the store still has %v", left)
		}
		var containers []evidence.Container
		for _, w := range groups {
			containers = append(containers, w.containers...)
		}
		records, err := node.audit()
		for i := 0; err == nil && i < len(containers); i++ {
			containers[i].Reports, err = reportsOf(containers[i].PodUID, containers[i].Name)
		}
		if err != nil {
			return err
		}
		if problems := evidence.Check(containers, records); len(problems) > 0 {
			return errors.New(strings.Join(problems, "\n"))
		}
		return nil
	})
}
