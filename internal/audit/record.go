package audit

import (
	"time"

	"github.com/gpugraft/gpugraft/internal/device"
)

// FormatVersion changes only when a field changes its meaning. Readers must
// ignore fields and events that they do not know.
const FormatVersion = 1

// Event says what a record is about.
type Event string

// The events.
const (
	// Inject is written before the runtime is handed a container's edits.
	Inject Event = "inject"
	// Refuse is written when a container's creation is failed.
	Refuse Event = "refuse"
	// Start and Stop bound the time for which an injected or privileged container ran.
	Start Event = "start"
	Stop  Event = "stop"
	// Missed is written for a container that was created without its GPU.
	Missed Event = "missed"
	// Privileged is written once for a container that can open every GPU, claimed or not.
	Privileged Event = "privileged"
	// Running repeats the Start of an injected container, once on each later day.
	Running Event = "running"
	// Used says what a container that has ended was seen to use of one device.
	Used Event = "usage"
	// Exceed is written when a claim uses more memory than its share.
	Exceed Event = "exceed"

	// Reserve and Release bound the time for which a pod holds its devices, and have no container.
	// Reserve is repeated once on each later day.
	Reserve Event = "reserve"
	Release Event = "release"

	// Fault and Recover bound a GPU's fault, and Quarantine and Clear its quarantine.
	// Their runtime, pod and container are empty, and their one device has no claim.
	Fault      Event = "fault"
	Recover    Event = "recover"
	Quarantine Event = "quarantine"
	Clear      Event = "clear"
	// Reset is a step of a GPU's reset, and is like those in its other fields.
	Reset Event = "reset"
)

// Outcome says what became of a container that was missed, or whose claim was over its share, or of a reset.
type Outcome string

// The outcomes.
const (
	// Stopped means that it was running, and the driver killed it.
	Stopped Outcome = "stopped"
	// Exited means that it had run and exited before it was found.
	Exited Outcome = "exited"
	// Blocked means that it never ran.
	Blocked Outcome = "blocked"

	// Waiting means that a reset cannot begin yet, Done that the GPU has been reset, and Tested that it has passed its self-test.
	Waiting Outcome = "waiting"
	Done    Outcome = "done"
	Tested  Outcome = "tested"
	Failed  Outcome = "failed"
)

// Record is one line of the log. Log fills in Version, Seq, Time and Node.
type Record struct {
	Version   int       `json:"version"`
	Seq       uint64    `json:"seq"`
	Time      time.Time `json:"time"`
	Event     Event     `json:"event"`
	Node      string    `json:"node"`
	Runtime   Runtime   `json:"runtime"`
	Pod       Pod       `json:"pod"`
	Container Container `json:"container"`

	Devices     []device.Assignment `json:"devices,omitempty"`
	DeviceNodes []DeviceNode        `json:"deviceNodes,omitempty"`
	Mounts      []Mount             `json:"mounts,omitempty"`
	// Env holds names only: a value may contain the pod's own secrets.
	Env []string `json:"env,omitempty"`

	// Privileged is set in a container's records from its Privileged event on.
	Privileged bool `json:"privileged,omitempty"`

	// Usage is set for Used and Exceed.
	Usage *Usage `json:"usage,omitempty"`

	// Outcome is set for a miss and a reset, and for an excess that ended a container.
	Outcome Outcome `json:"outcome,omitempty"`
	// Kind is that of a fault.
	Kind device.FaultKind `json:"kind,omitempty"`
	// Reason explains a refusal, a fault, a quarantine, or a reset that waits or has failed.
	Reason string `json:"reason,omitempty"`
	// Count is the number of refusals that the record stands for, and Since
	// the time of the first when they were coalesced, or that at which a fault, a quarantine or a reservation began.
	Count int       `json:"count,omitempty"`
	Since time.Time `json:"since,omitzero"`

	// StartedAt, FinishedAt and ExitCode are the runtime's, where it told.
	StartedAt  time.Time `json:"startedAt,omitzero"`
	FinishedAt time.Time `json:"finishedAt,omitzero"`
	ExitCode   *int32    `json:"exitCode,omitempty"`
	// StartAttempted marks the stop of a container that the runtime began to start, and has no StartedAt for.
	// containerd reports a start that is cut short as failed, even if the process has run.
	StartAttempted bool `json:"startAttempted,omitempty"`
	// Recovered marks a start, a stop or a release that was found after the fact.
	Recovered bool `json:"recovered,omitempty"`
}

// Usage has only what was measured.
type Usage struct {
	PeakMemoryBytes  *int64 `json:"peakMemoryBytes,omitempty"`
	MemoryLimitBytes int64  `json:"memoryLimitBytes,omitempty"`
	// These cover SampledSeconds of the container's run.
	MeanUtilization *float64 `json:"meanUtilization,omitempty"`
	EnergyJoules    *float64 `json:"energyJoules,omitempty"`
	SampledSeconds  float64  `json:"sampledSeconds,omitempty"`
}

// startFailed is the exit code that containerd gives a container that it could not start.
const startFailed = 128

// HasOwnExit reports whether the exit code is a process's. The container has then run, even with no
// StartedAt: containerd loses that if it is killed during the start, and the process ends before it is back.
func (r Record) HasOwnExit() bool { return r.ExitCode != nil && *r.ExitCode != startFailed }

// Runtime names the container runtime.
type Runtime struct {
	Name    string `json:"name"`
	Version string `json:"version"`
}

// Pod identifies the pod. ServiceAccount is empty if the Pod was not found.
type Pod struct {
	device.Pod
	ServiceAccount string `json:"serviceAccount,omitempty"`
}

// String is empty in a record that has no pod.
func (p Pod) String() string {
	if p.Pod == (device.Pod{}) {
		return ""
	}
	return p.Pod.String()
}

// Container identifies the container.
type Container struct {
	Name        string `json:"name"`
	ID          string `json:"id"`
	Image       string `json:"image,omitempty"`
	ImageDigest string `json:"imageDigest,omitempty"`
}

// DeviceNode is a device node that a container was given.
type DeviceNode struct {
	Path  string `json:"path"`
	Major int64  `json:"major"`
	Minor int64  `json:"minor"`
	// Further counts the IMEX channels that follow this one, and that the container was given too.
	Further int `json:"further,omitempty"`
}

// Mount is a bind mount that a container was given.
type Mount struct {
	Source      string `json:"source"`
	Destination string `json:"destination"`
}
