// Package probe is the one edge to NVML, which runs in a child process. Client is
// the parent's side, and Serve the child's.
//
// The two exchange lines of JSON. A child works on its requests at once, and
// exits when its input has ended and they are done. One that is given no
// request lists the GPUs.
package probe

import (
	"errors"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpugraft/gpugraft/internal/device"
)

// NoMinor stands for a minor number that NVML does not give.
const NoMinor = -1

// Report lists the GPUs. They have no Name, and may lack parts of their identity.
type Report struct {
	CUDAVersion int    `json:"cudaVersion"`
	GPUs        []Card `json:"gpus"`
	// Failed says why the other GPUs are not listed.
	Failed []string `json:"failed"`
}

// Card is a GPU, and what else a scan learns of it.
type Card struct {
	device.GPU
	Symptoms Symptoms `json:"symptoms,omitzero"`
	// FabricKnown is set if NVML has said whether the NVSwitch fabric is ready for the card, as it does from Hopper on.
	FabricKnown bool `json:"fabricKnown,omitempty"`
	// Links holds the PCI address, or NVSwitch, at the end of each live NVLink.
	Links []string `json:"links,omitempty"`
}

// NVSwitch stands in Links for any switch.
const NVSwitch = "nvswitch"

// Symptoms are the signs of ill health that NVML can be asked for.
type Symptoms struct {
	// ECCErrors counts the uncorrectable ones since the last reset.
	ECCErrors uint64 `json:"eccErrors,omitempty"`
	// RemapFailed means that the card has run out of spare memory rows.
	RemapFailed bool `json:"remapFailed,omitempty"`
	// NeedsReset is set with NeedsReboot too, which an older release does not know.
	NeedsReset  bool `json:"needsReset,omitempty"`
	NeedsReboot bool `json:"needsReboot,omitempty"`
}

// Op is what a Request asks for.
type Op string

// The operations. Those on instances can be repeated, also after a crash.
const (
	// Find answers with the Instance at Start, if that has the Profile.
	Find Op = "find"
	// Create completes that instance, with one compute instance that spans it.
	Create Op = "create"
	// Rebuild makes that instance, with compute instances like the Parts.
	Rebuild Op = "rebuild"
	// Describe answers with a Report of the one card.
	Describe Op = "describe"
	// Destroy removes it and answers with it, unless UUID is set and it has partitions with others.
	Destroy Op = "destroy"

	GetMIGMode     Op = "getMIGMode"
	SetMIGMode     Op = "setMIGMode"
	GetComputeMode Op = "getComputeMode"
	SetComputeMode Op = "setComputeMode"
	ListProcesses  Op = "listProcesses"
	// GetPowerLimit answers with the PowerLimit, and SetPowerLimit takes a Value in milliwatts.
	GetPowerLimit Op = "getPowerLimit"
	SetPowerLimit Op = "setPowerLimit"
	// GetClockRange answers with the Range of the GPU's clock, and LockClock takes a Value. Both are in MHz.
	GetClockRange Op = "getClockRange"
	LockClock     Op = "lockClock"
	UnlockClock   Op = "unlockClock"
	// GetFabric answers with Unready.
	GetFabric Op = "getFabric"
	// Sample measures the card in some Detail, and its processes' utilisation from Since on.
	Sample Op = "sample"
	// LimitMemory gives a Cgroup a hard limit of Bytes.
	LimitMemory Op = "limitMemory"

	// watch is answered with an Event every few seconds at least.
	watch Op = "watch"
	// list is about no card, and answers with the Report.
	list Op = "list"
)

// OnInstances reports whether an operation waits for its turn, and then gets a new child.
//
// NVML and the kernel module each hold one lock for all GPUs while an instance is made or destroyed,
// and a listing needs it too. Sent together, these would spend their time limit on each other's work.
// And NVML remembers an instance's placement and UUID by its IDs. Once another process has made a
// new instance under those, a child that saw the old one would hand out or destroy the wrong one.
func (op Op) OnInstances() bool {
	return slices.Contains([]Op{Find, Create, Rebuild, Describe, Destroy}, op)
}

// NVML's compute modes.
const (
	ComputeDefault   = int(nvml.COMPUTEMODE_DEFAULT)
	ComputeExclusive = int(nvml.COMPUTEMODE_EXCLUSIVE_PROCESS)
)

// Request is about the card whose UUID is GPU.
type Request struct {
	ID      uint64         `json:"id"`
	Op      Op             `json:"op"`
	GPU     string         `json:"gpu,omitempty"`
	Profile device.Profile `json:"profile,omitzero"`
	Start   int            `json:"start,omitempty"`
	Parts   []device.Part  `json:"parts,omitempty"`
	UUID    string         `json:"uuid,omitempty"`
	Value   int            `json:"value,omitempty"`
	Watch   []string       `json:"watch,omitempty"`

	Detail device.Detail `json:"detail,omitempty"`
	// Since is in Unix microseconds.
	Since int64 `json:"since,omitempty"`
	// Instances has the IDs of those whose performance counters are to be read, each under a name that no later one has.
	Instances map[string]int `json:"instances,omitempty"`

	Cgroup string `json:"cgroup,omitempty"`
	Bytes  uint64 `json:"bytes,omitempty"`
}

// Reply answers the Request with its ID.
type Reply struct {
	ID        uint64           `json:"id"`
	Failure   *Failure         `json:"failure,omitempty"`
	Instance  *device.Instance `json:"instance,omitempty"`
	Value     int              `json:"value,omitempty"`
	Processes []Process        `json:"processes,omitempty"`
	Unready   string           `json:"unready,omitempty"`
	Event     Event            `json:"event,omitzero"`
	Report    Report           `json:"report,omitzero"`
	Sample    device.Sample    `json:"sample,omitzero"`

	PowerLimit PowerLimit   `json:"powerLimit,omitzero"`
	Range      device.Range `json:"range,omitzero"`
}

// NoInstance is the InstanceID of a process on a GPU that is not in MIG mode.
const NoInstance = 0xFFFFFFFF

// Process is a compute process.
type Process struct {
	PID        int `json:"pid"`
	InstanceID int `json:"instanceID"`
	ComputeID  int `json:"computeID"`
}

// Event is something that befell a GPU. The zero Event says that the watch is alive.
type Event struct {
	GPU  string           `json:"gpu"`
	Kind device.FaultKind `json:"kind"`
	XID  uint64           `json:"xid,omitempty"`
	// NoEventsReason, in place of a Kind, says why the GPU's events cannot be had.
	NoEventsReason string `json:"noEventsReason,omitempty"`
}

// The failures that callers tell apart.
var (
	ErrInUse       = errors.New("in use")
	ErrNoRoom      = errors.New("no room")
	ErrUnsupported = errors.New("not supported")
)

// Failure is an error that has come from the child.
type Failure struct {
	Message string `json:"message"`
	Code    int    `json:"code"`
}

func (f *Failure) Error() string { return f.Message }

// Is matches the errors above.
func (f *Failure) Is(target error) bool {
	switch nvml.Return(f.Code) {
	case nvml.ERROR_IN_USE:
		return target == ErrInUse
	case nvml.ERROR_INSUFFICIENT_RESOURCES:
		return target == ErrNoRoom
	case nvml.ERROR_NOT_SUPPORTED, nvml.ERROR_FUNCTION_NOT_FOUND, nvml.ERROR_RESET_REQUIRED, nvml.ERROR_NO_PERMISSION:
		return target == ErrUnsupported
	}
	return false
}
