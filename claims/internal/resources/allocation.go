package resources

import (
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpugraft/gpugraft/claims/internal/checkpoint"
	"github.com/gpugraft/gpugraft/claims/internal/pluginconfig"
	"github.com/gpugraft/gpugraft/internal/device"
)

// sharingAnnotation has the kubelet keep an allocation's Sharing, which so outlasts
// the config. It is read back from the checkpoint, and never from a container.
const sharingAnnotation = "gpugraft.io/sharing"

// Sharing says how a resource's devices are shared. The zero value is not at all.
type Sharing struct {
	Strategy string
	Replicas int
}

func sharingOf(entry checkpoint.Entry) (s Sharing) {
	var answer pluginapi.ContainerAllocateResponse
	_ = proto.Unmarshal(entry.AllocResp, &answer)
	_, _ = fmt.Sscan(answer.GetAnnotations()[sharingAnnotation], &s.Strategy, &s.Replicas)
	return s
}

// Allocate answers the kubelet for one container. The answer gives it no device, and keeps it from starting until the NRI plugin has.
func (r Resource) Allocate(ids []string) (*pluginapi.ContainerAllocateResponse, error) {
	for _, id := range ids {
		if !slices.ContainsFunc(r.Devices, func(d Device) bool { return d.ID == id }) {
			return nil, fmt.Errorf("%s no longer has the device %s", r.Name, id)
		}
	}
	if r.OneReplica && len(ids) > 1 {
		return nil, fmt.Errorf("a container can have one %s, not %d: its replicas are shared, and a second gives no more of a GPU", r.Name, len(ids))
	}
	answer := &pluginapi.ContainerAllocateResponse{Mounts: []*pluginapi.Mount{{ContainerPath: device.AllocationGuardPath, HostPath: "/dev/null", ReadOnly: true}}}
	if r.Sharing.Replicas > 0 {
		answer.Annotations = map[string]string{sharingAnnotation: fmt.Sprint(r.Sharing.Strategy, " ", r.Sharing.Replicas)}
	}
	return answer, nil
}

// Uses returns what an entry does with each of its devices.
func Uses(entry checkpoint.Entry, inventory device.Inventory) (uses []device.Use, err error) {
	sharing := sharingOf(entry)
	for _, id := range entry.IDs() {
		card, found, ok := inventory.WithUUID(uuidOf(id))
		if !ok {
			return nil, fmt.Errorf("the kubelet has allocated %s, which the node no longer has; recreate the pod", id)
		}
		use := device.Use{Device: found}
		if sharing.Replicas > 0 {
			use.ShareID, use.Share, use.Shared = id, device.Share{Count: 1, Total: sharing.Replicas}, true
		}
		if sharing.Strategy == pluginconfig.MPS {
			use.MPS = device.MPS{
				Daemon: fmt.Sprint(found.Name, "-", sharing.Replicas), OfDevice: true, ThreadPercentage: new(100 / sharing.Replicas),
				MemoryLimit: card.MemoryOf(found) / int64(sharing.Replicas) >> 20 << 20,
			}
		}
		uses = append(uses, use)
	}
	return uses, nil
}
