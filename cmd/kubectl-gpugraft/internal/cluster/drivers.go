package cluster

import (
	"context"
	"fmt"
	"io"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"

	"github.com/gpugraft/gpugraft/internal/paged"
)

// program is the name of the driver's binary, and of its container.
const program = "gpugraft"

// Drivers runs gpugraft's commands in the drivers' pods. The API server allows that only to those who may exec there.
type Drivers struct {
	Cluster
	Config *rest.Config
	// In is the drivers' namespace.
	In string
}

// Pods returns the driver of each node, or of the one named. During a rollout it prefers one that is ready.
func (d Drivers) Pods(ctx context.Context, node string) (map[string]*corev1.Pod, error) {
	pods := map[string]*corev1.Pod{}
	err := paged.Each(ctx, "drivers' pods", paged.Selecting(d.Kube.CoreV1().Pods(d.In).List, "app.kubernetes.io/name="+program, ""), func(pod *corev1.Pod) {
		on := pod.Spec.NodeName
		if other := pods[on]; on != "" && (node == "" || on == node) && (other == nil || fitness(pod) > fitness(other)) {
			pods[on] = pod.DeepCopy()
		}
	})
	switch {
	case err != nil || len(pods) > 0:
		return pods, err
	case node != "":
		return nil, fmt.Errorf("the namespace %s has no driver's pod on a node named %q; check the name, or set --driver-namespace", d.In, node)
	}
	return nil, fmt.Errorf("the namespace %s has no driver's pod; set --driver-namespace", d.In)
}

func fitness(pod *corev1.Pod) (points int) {
	for _, status := range pod.Status.ContainerStatuses {
		for _, good := range []bool{status.State.Running != nil, status.Ready, status.Ready && pod.DeletionTimestamp == nil} {
			if good {
				points++
			}
		}
	}
	return points
}

// Run passes its arguments as they are, with no shell.
func (d Drivers) Run(ctx context.Context, pod *corev1.Pod, args []string, out, messages io.Writer) error {
	url := d.Kube.CoreV1().RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("exec").
		VersionedParams(&corev1.PodExecOptions{Container: program, Command: append([]string{program}, args...), Stdout: true, Stderr: true}, scheme.ParameterCodec).URL()
	executor, err := remotecommand.NewSPDYExecutor(d.Config, "POST", url)
	if err != nil {
		return err
	}
	return executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: out, Stderr: messages})
}
