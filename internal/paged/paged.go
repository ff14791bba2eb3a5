// Package paged reads lists of Kubernetes objects that may not fit in memory.
package paged

import (
	"context"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/pager"
)

// Lister is a typed client's List.
type Lister[P runtime.Object] func(context.Context, metav1.ListOptions) (P, error)

// Selecting has the API server leave out what does not match.
func Selecting[P runtime.Object](list Lister[P], labels, fields string) Lister[P] {
	return func(ctx context.Context, options metav1.ListOptions) (P, error) {
		options.LabelSelector, options.FieldSelector = labels, fields
		return list(ctx, options)
	}
}

// Each visits a list's items. A kind that is not served has none.
func Each[P runtime.Object, Item runtime.Object](ctx context.Context, kinds string, list Lister[P], visit func(Item)) error {
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return list(ctx, options)
	})
	pages.PageBufferSize = 0
	err := pages.EachListItem(ctx, metav1.ListOptions{}, func(item runtime.Object) error {
		visit(item.(Item))
		return nil
	})
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("list the %s: %w", kinds, err)
	}
	return nil
}
