package claimstatus

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/api/resource/v1beta1"
	"k8s.io/api/resource/v1beta2"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
)

func TestUpdateFindsTheServedVersionAndKeepsItPastADeletedClaim(t *testing.T) {
	name := metav1.ObjectMeta{Namespace: "team", Name: "claim"}
	for version, object := range map[string]runtime.Object{
		"v1":      &resourceapi.ResourceClaim{ObjectMeta: name},
		"v1beta2": &v1beta2.ResourceClaim{ObjectMeta: name},
		"v1beta1": &v1beta1.ResourceClaim{ObjectMeta: name},
	} {
		t.Run(version, func(t *testing.T) {
			client := fake.NewSimpleClientset(object)
			writer := Writer{Client: client}
			claim := &resourceapi.ResourceClaim{ObjectMeta: name}
			claim.Spec.Devices.Requests = []resourceapi.DeviceRequest{{Name: "gpu", Exactly: &resourceapi.ExactDeviceRequest{DeviceClassName: "gpu.nvidia.com"}}}
			claim.Status.Devices = []resourceapi.AllocatedDeviceStatus{{Driver: "gpu.nvidia.com", Pool: "node", Device: "gpu-0"}}
			stored, err := writer.Update(t.Context(), claim, metav1.UpdateOptions{})
			require.NoError(t, err)
			assert.Equal(t, claim, stored)

			deleted := claim.DeepCopy()
			deleted.Name = "deleted"
			_, err = writer.Update(t.Context(), deleted, metav1.UpdateOptions{})
			assert.True(t, apierrors.IsNotFound(err), "%v", err)

			client.ClearActions()
			_, err = writer.Update(t.Context(), claim, metav1.UpdateOptions{})
			require.NoError(t, err)
			require.Len(t, client.Actions(), 1)
			assert.Equal(t, version, client.Actions()[0].GetResource().Version)
			assert.Equal(t, "status", client.Actions()[0].GetSubresource())
		})
	}
}
