// Package eventreason has the reasons of gpugraft's Kubernetes Events.
package eventreason

// docs/reference.md is generated from the comments.
const (
	BadAnnotation         = "BadAnnotation"         // It is on the Node, if its annotation gpugraft.io/exclude-gpus has an entry that is no name of a GPU.
	ComputeDomainNotReady = "ComputeDomainNotReady" // It is on a ComputeDomain that cannot work, and on its pods, and gives the reason.
	ConfigIgnored         = "ConfigIgnored"         // It is on the Node, if the device plugin's config has fields that have no effect, or has become unreadable.
	DamagedRecord         = "DamagedRecord"         // It is on the Node, when a record of the store has been found damaged and set aside.
	GPUChangeFailed       = "GPUChangeFailed"       // It is on the Node, while a leftover change cannot be undone or a layout cannot be made.
	GPUDriverTooOld       = "GPUDriverTooOld"       // It is on a pod whose image needs a newer NVIDIA driver than the node has.
	GPUHealthWatchPaused  = "GPUHealthWatchPaused"  // It is on the Node, when gpugraft lets go of the GPUs for maintenance.
	GPUHealthWatchResumed = "GPUHealthWatchResumed" // It is on the Node, when that pause ends.
	GPUMemoryExceeded     = "GPUMemoryExceeded"     // It is on a pod whose claim uses more memory than its share.
	GPUNotInjected        = "GPUNotInjected"        // It is on a pod with a container that asks for a GPU and was created without it.
	GPUNotOffered         = "GPUNotOffered"         // It is on the Node, when a GPU offers less than it could.
	GPUNotReady           = "GPUNotReady"           // It is on a pod whose claim has waited 3 s to be prepared, and gives the reason.
	GPUPartitionLost      = "GPUPartitionLost"      // It is on a pod whose MIG partition has been destroyed by another tool or a reset.
	GPUQuarantined        = "GPUQuarantined"        // It is on the Node, when a GPU is put in quarantine: by an operator, for its reset, or for failing again after one.
	GPUQuarantineEnded    = "GPUQuarantineEnded"    // It is on the Node, when that quarantine is cleared.
	GPURecovered          = "GPURecovered"          // It is on the Node and the GPU's pods, when a fault ends.
	GPUReset              = "GPUReset"              // It is on the Node, when a GPU has been reset.
	GPUResetFailed        = "GPUResetFailed"        // It is on the Node, when a GPU's reset or the self-test after it has failed.
	GPUResetWaiting       = "GPUResetWaiting"       // It is on the Node, while a GPU cannot be reset yet, and names what holds it.
	GPUSelfTestPassed     = "GPUSelfTestPassed"     // It is on the Node, when a GPU that has been reset has run a kernel.
	GPUSettingIgnored     = "GPUSettingIgnored"     // It is on a pod that starts without something that it asked for.
	GPUSharingFailed      = "GPUSharingFailed"      // It is on a pod whose MPS daemon or server has failed, or whose share the kernel cannot limit.
	GPUUnhealthy          = "GPUUnhealthy"          // It is on the Node and the GPU's pods, when a fault begins.
	GPUsUnavailable       = "GPUsUnavailable"       // It is on the Node, while the NVIDIA driver cannot be used.
	GPUsWithheld          = "GPUsWithheld"          // It is on the Node, while gpugraft offers none of its working GPUs, as beside another driver.
	IMEXRestarted         = "IMEXRestarted"         // It is on a pod with a channel, when its node's IMEX daemon has started anew.
	LabelsNotSet          = "LabelsNotSet"          // It is on the Node, while its labels cannot be written.
	PodTooLarge           = "PodTooLarge"           // It is on a pod whose size keeps gpugraft from connecting to the container runtime.
)
