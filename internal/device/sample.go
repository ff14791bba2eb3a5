package device

// Quantity is something that NVML measures.
type Quantity string

// The quantities. Those of activity are ratios from 0 to 1, and the others are in bytes or SI units.
const (
	Utilization       Quantity = "utilization"
	MemoryUtilization Quantity = "memoryUtilization"
	MemoryUsed        Quantity = "memoryUsed"
	MemoryFree        Quantity = "memoryFree"
	Power             Quantity = "power"
	Energy            Quantity = "energy"
	Temperature       Quantity = "temperature"
	SMClock           Quantity = "smClock"
	MemoryClock       Quantity = "memoryClock"
	// LastXID is 0 while a GPU that is watched has raised none.
	LastXID Quantity = "lastXID"
	// These come from the performance counters of Hopper and later, and cover the time since the last sample.
	EngineActive Quantity = "engineActive"
	TensorActive Quantity = "tensorActive"
	DRAMActive   Quantity = "dramActive"
)

// Readings lacks what could not be measured.
type Readings map[Quantity]float64

// Detail says how much a sample is to have.
type Detail int

// Each includes the one before.
const (
	ProcessesOnly Detail = iota
	// Devices adds the readings of the card and of its GPU instances.
	Devices
	// Counters adds the performance counters of a card that is not in MIG mode.
	Counters
)

// Sample is one look at a card.
type Sample struct {
	Readings Readings `json:"readings,omitempty"`
	// Instances is keyed by the IDs of its GPU instances.
	Instances map[int]Readings `json:"instances,omitempty"`
	// Listed is set if Processes is complete, and Utilized if each of them has its Utilization.
	Listed    bool            `json:"listed,omitempty"`
	Utilized  bool            `json:"utilized,omitempty"`
	Processes []ProcessSample `json:"processes,omitempty"`
}

// ProcessSample is a process that has a context on a card.
type ProcessSample struct {
	PID        int      `json:"pid"`
	InstanceID int      `json:"instanceID"`
	ComputeID  int      `json:"computeID"`
	Readings   Readings `json:"readings"`
	// ContainerIDs are those in its cgroup's path, the outermost first.
	ContainerIDs []string `json:"-"`
}
