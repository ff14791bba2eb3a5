package status

// PodUsage is a line of `gpugraft top`.
type PodUsage struct {
	Namespace string `json:"namespace"`
	Pod       string `json:"pod,omitempty"`
	Node      string `json:"node,omitempty"`
	// GPUs is what it holds, and BusyGPUs how much it keeps busy. In both a whole card is 1.
	GPUs     float64  `json:"gpus"`
	BusyGPUs *float64 `json:"busyGPUs,omitempty"`
	// MemoryBytes and BusyGPUs are nil where they cannot be measured.
	MemoryBytes *float64 `json:"memoryBytes,omitempty"`
	// IdleSeconds is how long it is known to have done nothing, which is SampledSeconds at most.
	IdleSeconds    float64 `json:"idleSeconds"`
	SampledSeconds float64 `json:"sampledSeconds"`
}
