// Package pods watches the Pods of one node, and reads which claims their
// containers use. NRI says nothing about claims, so the Pod is the only source.
package pods

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/gpugraft/gpugraft/internal/device"
)

const uidIndex = "uid"

// Revision names the chart's annotations that tell an outdated supervisor: that of its own pod, and that of the driver's.
type Revision struct{ Own, Wanted string }

// The supervisors' annotations.
var (
	MPSRevision  = Revision{"gpugraft.io/mps-revision", "gpugraft.io/wanted-mps-revision"}
	IMEXRevision = Revision{"gpugraft.io/imex-revision", "gpugraft.io/wanted-imex-revision"}
)

// ErrGone means that the API server has no such pod on this node.
var ErrGone = errors.New("the pod has been deleted")

// Cache holds the node's Pods, cut down to what this driver reads. Callers
// must not modify them.
type Cache struct {
	client   kubernetes.Interface
	node     string
	informer cache.SharedIndexInformer
}

// NewCache returns a cache that calls changed for each added, updated or
// deleted pod, once it is running.
func NewCache(client kubernetes.Interface, node string, changed func(device.Pod)) (*Cache, error) {
	onNode := fields.OneTermEqualSelector("spec.nodeName", node).String()
	source := cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			options.FieldSelector = onNode
			return client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, options)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.FieldSelector = onNode
			return client.CoreV1().Pods(metav1.NamespaceAll).Watch(ctx, options)
		},
	}, client)
	informer := cache.NewSharedIndexInformer(source, &corev1.Pod{}, 0, cache.Indexers{uidIndex: func(object any) ([]string, error) {
		pod, _ := object.(*corev1.Pod)
		return uidsOf(pod), nil
	}})

	notify := func(pod *corev1.Pod) {
		if pod != nil {
			changed(Identify(pod))
		}
	}
	_, err := cache.NewTypedSharedIndexInformer[*corev1.Pod](informer).AddTypedEventHandler(cache.TypedResourceEventHandlerFuncs[*corev1.Pod]{
		AddFunc: notify,
		// After a gap in the watch, the old pod may be another of the same name.
		UpdateFunc: func(old, current *corev1.Pod) { notify(old); notify(current) },
		DeleteFunc: func(deleted cache.DeletedObject[*corev1.Pod]) { notify(deleted.OptionalObj) },
	})
	err = errors.Join(err, informer.SetTransform(func(object any) (any, error) {
		if pod, ok := object.(*corev1.Pod); ok {
			return trim(pod), nil
		}
		return object, nil
	}))
	return &Cache{client: client, node: node, informer: informer}, err
}

// Identify returns a Pod's identity.
func Identify(pod *corev1.Pod) device.Pod {
	return device.Pod{Namespace: pod.Namespace, Name: pod.Name, UID: string(pod.UID)}
}

// uidsOf has the UID under which the kubelet runs a static pod, beside that of its mirror.
func uidsOf(pod *corev1.Pod) []string {
	if static, ok := pod.Annotations[corev1.MirrorPodAnnotationKey]; ok {
		return []string{string(pod.UID), static}
	}
	return []string{string(pod.UID)}
}

// Run keeps the cache filled until ctx ends.
func (c *Cache) Run(ctx context.Context) { c.informer.RunWithContext(ctx) }

// Synced reports whether the first list has arrived.
func (c *Cache) Synced() bool { return c.informer.HasSynced() }

// WaitSynced is Synced, but waits for as long as ctx allows.
func (c *Cache) WaitSynced(ctx context.Context) bool {
	select {
	case <-c.informer.HasSyncedChecker().Done():
	case <-ctx.Done():
	}
	return c.Synced()
}

// Get returns a cached pod, or nil.
func (c *Cache) Get(id device.Pod) *corev1.Pod {
	if pod := c.Mirror(id); pod != nil && slices.Contains(uidsOf(pod), id.UID) {
		return pod
	}
	return nil
}

// Mirror is Get for a static pod, whose mirror may be that of an earlier one.
func (c *Cache) Mirror(id device.Pod) *corev1.Pod {
	object, _, _ := c.informer.GetStore().GetByKey(id.Namespace + "/" + id.Name)
	pod, _ := object.(*corev1.Pod)
	return pod
}

// ByUID returns a cached pod, or nil.
func (c *Cache) ByUID(uid string) (pod *corev1.Pod) {
	if objects, _ := c.informer.GetIndexer().ByIndex(uidIndex, uid); len(objects) > 0 {
		pod, _ = objects[0].(*corev1.Pod)
	}
	return pod
}

// All returns the cached pods.
func (c *Cache) All() []*corev1.Pod {
	var all []*corev1.Pod
	for _, object := range c.informer.GetStore().List() {
		if pod, ok := object.(*corev1.Pod); ok {
			all = append(all, pod)
		}
	}
	return all
}

// Fetch returns a pod from the cache, or else from the API server: after an
// outage, the kubelet's watch may recover well before this one.
func (c *Cache) Fetch(ctx context.Context, id device.Pod) (*corev1.Pod, error) {
	if pod := c.Get(id); pod != nil {
		return pod, nil
	}
	pod, err := c.client.CoreV1().Pods(id.Namespace).Get(ctx, id.Name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err), err == nil && (!slices.Contains(uidsOf(pod), id.UID) || pod.Spec.NodeName != c.node):
		return nil, ErrGone
	case err != nil:
		return nil, fmt.Errorf("get the Pod from the API server: %w", err)
	}
	return pod, nil
}

// trim saves memory, and keeps other people's environments out of it.
func trim(pod *corev1.Pod) *corev1.Pod {
	trimmed := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID,
			ResourceVersion: pod.ResourceVersion, CreationTimestamp: pod.CreationTimestamp, DeletionTimestamp: pod.DeletionTimestamp,
			Annotations: labellerAnnotations(pod),
		},
		Spec: corev1.PodSpec{
			ServiceAccountName: pod.Spec.ServiceAccountName,
			NodeSelector:       pod.Spec.NodeSelector,
			ResourceClaims:     pod.Spec.ResourceClaims,
			SchedulingGroup:    pod.Spec.SchedulingGroup,
		},
		Status: corev1.PodStatus{
			Phase:                       pod.Status.Phase,
			ResourceClaimStatuses:       pod.Status.ResourceClaimStatuses,
			ExtendedResourceClaimStatus: pod.Status.ExtendedResourceClaimStatus,
		},
	}
	for _, key := range []string{MPSRevision.Own, MPSRevision.Wanted, IMEXRevision.Own, IMEXRevision.Wanted, corev1.MirrorPodAnnotationKey} {
		if value, ok := pod.Annotations[key]; ok {
			metav1.SetMetaDataAnnotation(&trimmed.ObjectMeta, key, value)
		}
	}
	for _, container := range containers(pod) {
		trimmed.Spec.Containers = append(trimmed.Spec.Containers, corev1.Container{Name: container.Name, Resources: container.Resources})
	}
	trimmed.Status.ContainerStatuses = waitingForDevicePlugin(pod)
	return trimmed
}

// WaitsForDevicePlugin reports whether the kubelet fails a container, whose limit DRA serves, for want of a device plugin.
func WaitsForDevicePlugin(pod *corev1.Pod) bool { return len(waitingForDevicePlugin(pod)) > 0 }

func waitingForDevicePlugin(pod *corev1.Pod) (waiting []corev1.ContainerStatus) {
	if pod.Status.ExtendedResourceClaimStatus == nil || Finished(pod) {
		return nil
	}
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if status.State.Waiting != nil && strings.Contains(status.State.Waiting.Message, "endpoint not found in cache for a registered resource") {
			waiting = append(waiting, corev1.ContainerStatus{Name: status.Name, State: status.State})
		}
	}
	return waiting
}
