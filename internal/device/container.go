package device

import (
	"fmt"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
)

// AllocationGuardPath is where the device plugin has the kubelet mount a file. No OCI runtime can, so the
// container starts only if the NRI plugin has taken the mount away. The pod may have the other guard as well.
const AllocationGuardPath = "/proc/gpu-not-injected-yet"

// Pod identifies a pod as the runtime knows it.
type Pod struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	UID       string `json:"uid"`
}

func (p Pod) String() string { return p.Namespace + "/" + p.Name }

// Container is a container as the runtime describes it. Only Pod, Name and ID
// are trusted. The rest is in the pod author's hands: it may shape the edits
// or lead to a refusal, but it never grants a device.
type Container struct {
	Pod  Pod
	Name string
	ID   string

	// Static is set for a pod that the kubelet runs from a file or a URL.
	Static bool
	// Guarded is set when the container cannot start without the NRI plugin's answer.
	Guarded bool
	// Allocated is set when it has a mount at AllocationGuardPath.
	Allocated bool
	// UserNamespace is set for hostUsers: false.
	UserNamespace bool
	// Env holds NAME=value entries.
	Env []string
	// MountPoints holds the destinations of the mounts that it has already.
	MountPoints []string
	// DevVolumes holds the sources of its bind mounts at or under /dev, by their clean destinations.
	DevVolumes map[string]string
}

func (c Container) String() string { return fmt.Sprintf("container %s of pod %s", c.Name, c.Pod) }

// Getenv returns the value that the container's process would see.
func (c Container) Getenv(name string) (value string, ok bool) {
	for _, entry := range c.Env {
		if v, found := strings.CutPrefix(entry, name+"="); found {
			value, ok = v, true
		}
	}
	return value, ok
}

// Assignment ties one device to the claim and request that it was allocated for.
type Assignment struct {
	Claim    string `json:"claim"`
	ClaimUID string `json:"claimUID"`
	Request  string `json:"request"`
	Device   string `json:"device"`
	// UUID is empty until the claim has been prepared.
	UUID        string `json:"uuid,omitempty"`
	AdminAccess bool   `json:"adminAccess"`
	// ParentUUID and Profile are set for a MIG partition, once it has been prepared.
	ParentUUID string `json:"parentUUID,omitempty"`
	Profile    string `json:"profile,omitempty"`
	// ShareID is set where other claims may have shares of the same device.
	ShareID string `json:"shareID,omitempty"`
	Share   Share  `json:"share,omitzero"`
	// Model is the card's product name, and Fraction how much of the card this is. Earlier releases have set neither.
	Model    string  `json:"model,omitempty"`
	Fraction float64 `json:"fraction,omitempty"`
	// Power is what has been set on the GPU for the claim.
	Power PowerSettings `json:"power,omitzero"`
	// Channel is set for a slot, once it has been prepared.
	Channel Channel `json:"channel,omitzero"`
}

// IsSlot reports whether the device stands for an IMEX channel, and is on no GPU.
func (a Assignment) IsSlot() bool { return IsSlot(a.Device) }

// Title names the device in a table. For a slot, that is its channel.
func (a Assignment) Title() string {
	if a.Channel == (Channel{}) {
		return a.Device
	}
	return strings.ReplaceAll(a.Channel.String(), " ", "-")
}

// Entitlement is what a container's claims and requests give it. With no
// Devices and nothing Unmet, the container is not this driver's business.
type Entitlement struct {
	ServiceAccount string
	Devices        []Assignment
	// Unmet is set where it seems to ask for a GPU that it was not allocated. Resolving it tells for sure.
	Unmet bool
}

// Grant is an entitlement together with the edits that carry it out.
type Grant struct {
	Entitlement
	Edits Edits
	// Confirm, unless nil, returns an error if a claim has been unprepared since.
	// Call it once the container counts as a holder: from then on, no other claim is prepared for its devices.
	Confirm func() error
}

// Edits are the changes to a container's OCI spec. They cannot express a hook.
type Edits struct {
	Devices []specs.LinuxDevice
	Mounts  []specs.Mount
	// Env replaces the whole value of each variable that it names.
	Env []EnvVar
	// Warning, unless empty, tells the pod's owner of something that was ignored.
	Warning string
	// DriverTooOld, unless empty, tells them that the image needs a newer driver.
	DriverTooOld string
}

// Warn adds a text to the Warning, unless it is empty.
func (e *Edits) Warn(text string) {
	if text != "" {
		e.Warning = strings.TrimPrefix(e.Warning+"; "+text, "; ")
	}
}

// EnvVar is one environment variable.
type EnvVar struct {
	Name, Value string
}

// NoToolkitDevices keeps a container toolkit that is still installed from adding
// GPUs. With "none" it would add libraries, and with no value all GPUs to old images.
var NoToolkitDevices = EnvVar{Name: "NVIDIA_VISIBLE_DEVICES", Value: "void"}

// Holder is a living container that was given a device.
type Holder struct {
	Container Container
	Assignment
	// Nodes are the paths of all the device nodes that the container was given.
	Nodes []string
}
