package why

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpugraft/gpugraft/internal/eventreason"
)

// refusal begins the NRI plugin's errors.
const refusal = "gpugraft refused container"

// onNode is for a pod that has a node, where the kubelet and the driver have the word.
func (q inquiry) onNode() *Answer {
	status, node := q.pod.Status, q.pod.Spec.NodeName
	askOperator := "If that lasts, have an operator run: kubectl gpugraft doctor " + node
	switch {
	case status.Reason == "UnexpectedAdmissionError" || strings.HasPrefix(status.Reason, "OutOf"):
		return because("rejected", "Delete it, and let the scheduler place a new one.", "The kubelet of "+node+" rejected it: "+status.Message)
	case status.Phase == corev1.PodSucceeded || status.Phase == corev1.PodFailed:
		return because("finished", "", "It has finished, and holds no GPU any more")
	}
	started, waiting := false, ""
	for _, c := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses) {
		started = started || c.ContainerID != ""
		for _, message := range failuresOf(c) {
			switch {
			case strings.Contains(message, "gpu-not-injected"):
				return because("driver-away", askOperator, "gpugraft did not answer on "+node+", so container "+c.Name+" waits instead of starting without its GPU")
			case strings.Contains(message, "spec.nodeName"):
				return pinned()
			case strings.Contains(message, refusal):
				_, rest, _ := strings.Cut(message, refusal)
				return because("refused", askOperator, refusal+rest)
			}
		}
		if c.State.Waiting != nil {
			waiting = cmp.Or(waiting, c.State.Waiting.Reason)
		}
	}
	if !started && q.latest("Pulled", "Pulling", "Created").Reason == "" {
		// The driver's own event has the reason without the kubelet's wrapping.
		if message := cmp.Or(q.latest(eventreason.GPUNotReady).Message, q.latest("FailedPrepareDynamicResources").Message); strings.Contains(message, "is not allowed to use ResourceClaim") {
			return pinned()
		} else if message != "" {
			return because("prepare", "The kubelet tries again. "+askOperator, "Its GPU could not be prepared on "+node+": "+message)
		}
	}
	if e := q.latest(eventreason.GPUUnhealthy, eventreason.GPUPartitionLost, eventreason.GPURecovered); e.Reason != "" && e.Reason != eventreason.GPURecovered {
		return because("fault", "Delete the pod, so that the next one gets another GPU.", "Its GPU has failed: "+e.Message)
	}
	if e := q.latest(eventreason.GPUNotInjected); e.Reason != "" && waiting != "" {
		return because("driver-away", askOperator, "A container was created without its GPU: "+e.Message)
	}
	if status.Phase == corev1.PodPending || waiting != "" {
		return because("other", "See kubectl describe pod.", "It has its GPU on "+node+", and waits for something else: "+cmp.Or(waiting, "the kubelet"))
	}
	return because("none", "", "It runs on "+node+", and no trouble with its GPU is known")
}

// failuresOf returns the runtime's messages about a container that does not run.
func failuresOf(c corev1.ContainerStatus) (messages []string) {
	if c.State.Running != nil {
		return nil
	}
	if c.State.Waiting != nil {
		messages = append(messages, c.State.Waiting.Message)
	}
	if ended := cmp.Or(c.State.Terminated, c.LastTerminationState.Terminated); ended != nil && ended.Reason == "StartError" {
		messages = append(messages, ended.Message)
	}
	return messages
}

func pinned() *Answer {
	return because("node-name", "Pin it with the node selector "+corev1.LabelHostname+" instead.", "It sets spec.nodeName, and so skips the scheduler, which alone allocates GPUs under DRA")
}
