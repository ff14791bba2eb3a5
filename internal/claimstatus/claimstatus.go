// Package claimstatus updates a ResourceClaim's status through whichever version of the API the cluster serves.
//
// It stands in for UpdateStatus of k8s.io/dynamic-resource-allocation/client, which
// panics when it tries v1beta2, as it does on any cluster after a "not found".
package claimstatus

import (
	"context"

	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/conversion"
	"k8s.io/client-go/kubernetes"
	"k8s.io/dynamic-resource-allocation/api/v1beta1"
	"k8s.io/dynamic-resource-allocation/api/v1beta2"
)

type update[Claim any] func(context.Context, *Claim, metav1.UpdateOptions) (*Claim, error)

// Writer is for one goroutine at a time.
type Writer struct {
	Client kubernetes.Interface
	// served is the version that answered last.
	served int
}

// Update returns the claim as stored. Its error is "not found" only if every version says so.
func (w *Writer) Update(ctx context.Context, claim *resourceapi.ResourceClaim, opts metav1.UpdateOptions) (stored *resourceapi.ResourceClaim, err error) {
	versions := []update[resourceapi.ResourceClaim]{
		w.Client.ResourceV1().ResourceClaims(claim.Namespace).UpdateStatus,
		converted(w.Client.ResourceV1beta2().ResourceClaims(claim.Namespace).UpdateStatus,
			v1beta2.Convert_v1_ResourceClaim_To_v1beta2_ResourceClaim, v1beta2.Convert_v1beta2_ResourceClaim_To_v1_ResourceClaim),
		converted(w.Client.ResourceV1beta1().ResourceClaims(claim.Namespace).UpdateStatus,
			v1beta1.Convert_v1_ResourceClaim_To_v1beta1_ResourceClaim, v1beta1.Convert_v1beta1_ResourceClaim_To_v1_ResourceClaim),
	}
	for range versions {
		if stored, err = versions[w.served](ctx, claim, opts); !apierrors.IsNotFound(err) {
			break
		}
		w.served = (w.served + 1) % len(versions)
	}
	return stored, err
}

func converted[Beta any](
	send update[Beta],
	to func(*resourceapi.ResourceClaim, *Beta, conversion.Scope) error,
	from func(*Beta, *resourceapi.ResourceClaim, conversion.Scope) error,
) update[resourceapi.ResourceClaim] {
	return func(ctx context.Context, claim *resourceapi.ResourceClaim, opts metav1.UpdateOptions) (*resourceapi.ResourceClaim, error) {
		beta, stored := new(Beta), new(resourceapi.ResourceClaim)
		if err := to(claim, beta, nil); err != nil {
			return nil, err
		}
		beta, err := send(ctx, beta, opts)
		if err != nil {
			return nil, err
		}
		return stored, from(beta, stored, nil)
	}
}
