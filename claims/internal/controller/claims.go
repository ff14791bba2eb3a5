package controller

import (
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/config"
)

// claim is what the controller keeps of a ResourceClaim. Most have no slot.
type claim struct {
	metav1.ObjectMeta
	slots []slot
	pods  []corev1.ObjectReference
}

// slot is an allocated one, whose config names a domain.
type slot struct{ node, domainUID string }

func trimClaim(served *resourceapi.ResourceClaim) *claim {
	kept := &claim{ObjectMeta: identity(served.ObjectMeta)}
	allocated := allocation.Of(served, "")
	for _, result := range allocated.Slots {
		if wanted, err := config.ForSlot(allocated, result.Request); err == nil { // The node tells the pod of an error.
			kept.slots = append(kept.slots, slot{result.Pool, wanted.DomainID})
		}
	}
	for _, user := range served.Status.ReservedFor {
		if len(kept.slots) > 0 && user.Resource == "pods" {
			kept.pods = append(kept.pods, corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: served.Namespace, Name: user.Name, UID: user.UID})
		}
	}
	return kept
}

func identity(meta metav1.ObjectMeta) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: meta.Namespace, Name: meta.Name, UID: meta.UID, ResourceVersion: meta.ResourceVersion}
}
