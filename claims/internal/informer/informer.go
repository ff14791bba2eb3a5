// Package informer keeps a typed copy of some of the cluster's objects.
package informer

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
)

// Source is a typed client of one resource.
type Source[List runtime.Object] interface {
	List(ctx context.Context, options metav1.ListOptions) (List, error)
	Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error)
}

// Selection says which objects are wanted. The zero value is all.
type Selection struct{ Labels, Fields string }

// Named selects one object.
func Named(name string) Selection {
	return Selection{Fields: fields.OneTermEqualSelector("metadata.name", name).String()}
}

// Informer knows nothing until it runs. Callers must not modify what it returns.
type Informer[T metav1.Object] struct{ shared cache.SharedIndexInformer }

// Whole is the keep of an Informer that drops nothing.
func Whole[T runtime.Object](object T) T { return object }

// New holds what keep makes of each object of a source that belongs to client. changed gets each state that one comes to or leaves.
func New[List, Served runtime.Object, T metav1.Object](client kubernetes.Interface, source Source[List], selection Selection, example Served, keep func(Served) T, changed func(T)) *Informer[T] {
	selecting := func(options metav1.ListOptions) metav1.ListOptions {
		options.LabelSelector, options.FieldSelector = selection.Labels, selection.Fields
		return options
	}
	shared := cache.NewSharedIndexInformer(cache.ToListWatcherWithWatchListSemantics(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			return source.List(ctx, selecting(options))
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			return source.Watch(ctx, selecting(options))
		},
	}, client), example, 0, nil)
	tell := func(object any) {
		if last, missed := object.(cache.DeletedFinalStateUnknown); missed {
			object = last.Obj
		}
		if kept, ok := object.(T); ok {
			changed(kept)
		}
	}
	// These fail only for an informer that has been started.
	_, _ = shared.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: tell, DeleteFunc: tell, UpdateFunc: func(old, now any) { tell(old); tell(now) }})
	_ = shared.SetTransform(func(object any) (any, error) {
		if served, ok := object.(Served); ok {
			return keep(served), nil
		}
		return object, nil
	})
	return &Informer[T]{shared}
}

// Run follows the objects until ctx ends.
func (i *Informer[T]) Run(ctx context.Context) { i.shared.RunWithContext(ctx) }

// Start is Run in the background. It returns true with the first list, or false when ctx ends.
func (i *Informer[T]) Start(ctx context.Context) bool {
	go i.Run(ctx)
	select {
	case <-i.shared.HasSyncedChecker().Done():
		return true
	case <-ctx.Done():
		return false
	}
}

// Get returns an object, or nil.
func (i *Informer[T]) Get(namespace, name string) T {
	object, _, _ := i.shared.GetStore().GetByKey(cache.NewObjectName(namespace, name).String())
	kept, _ := object.(T)
	return kept
}

// All returns the objects in no order.
func (i *Informer[T]) All() (all []T) {
	for _, object := range i.shared.GetStore().List() {
		if kept, ok := object.(T); ok {
			all = append(all, kept)
		}
	}
	return all
}
