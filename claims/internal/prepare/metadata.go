package prepare

import (
	"encoding/json"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/dynamic-resource-allocation/api/metadata"
	"k8s.io/dynamic-resource-allocation/api/metadata/v1beta1"

	"github.com/gpugraft/gpugraft/claims/internal/pools"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/device"
)

// addMetadata gives each device that is passed through the file of its request, from which KubeVirt learns its PCI address.
func (p *Preparer) addMetadata(record *store.Claim, claim *resourceapi.ResourceClaim, inventory device.Inventory) error {
	// KubeVirt knows a request by its own name, and not by that of an alternative.
	nameOf := func(d store.Device) string { name, _, _ := strings.Cut(d.Request, "/"); return name }
	driver := p.opts.Claims.Driver
	for i, own := range record.Devices {
		if !own.IsVFIO() {
			continue
		}
		request := v1beta1.DeviceMetadataRequest{Name: nameOf(own)}
		for _, d := range record.Devices {
			if card, _ := inventory.Holding(d.Name); d.IsVFIO() && nameOf(d) == request.Name {
				request.Devices = append(request.Devices, v1beta1.Device{Driver: driver, Pool: p.opts.NodeName, Name: d.Name, Attributes: pools.VFIOAttributes(card, p.opts.Sysfs)})
			}
		}
		file := v1beta1.DeviceMetadata{
			ObjectMeta: metav1.ObjectMeta{Name: claim.Name, Namespace: claim.Namespace, UID: claim.UID, Generation: 1}, Requests: []v1beta1.DeviceMetadataRequest{request},
		}
		use := &record.Devices[i].VFIO
		use.MetadataPath = metadata.ResourceClaimFilePath(driver, claim.Name, request.Name)
		// The annotation is the claim author's, and must not choose another folder.
		if name := claim.Annotations[resourceapi.PodResourceClaimAnnotation]; len(validation.IsDNS1123Label(name)) == 0 {
			file.PodClaimName, use.MetadataPath = &name, metadata.ResourceClaimTemplateFilePath(driver, name, request.Name)
		}
		// The two versions have the same fields. KubeVirt reads only the older.
		for _, version := range []string{"v1beta1", "v1alpha1"} {
			file.TypeMeta = metav1.TypeMeta{APIVersion: v1beta1.SchemeGroupVersion.Group + "/" + version, Kind: "DeviceMetadata"}
			text, err := json.Marshal(file)
			if err != nil {
				return err
			}
			use.Metadata += string(text) + "\n"
		}
	}
	return nil
}
