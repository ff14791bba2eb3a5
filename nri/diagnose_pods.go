package nri

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpugraft/gpugraft/internal/doctor"
	"github.com/gpugraft/gpugraft/nri/internal/containers"
	"github.com/gpugraft/gpugraft/nri/internal/cri"
)

// DriverPods lists the driver's own pods. The runtime knows them without the API
// server, and also while their container is down.
func (d *Diagnosis) DriverPods(ctx context.Context) ([]doctor.Pod, error) {
	runtime := d.runtime.Load()
	if runtime == nil {
		return nil, errors.New("no container runtime answers")
	}
	sandboxes, err := runtime.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{Filter: &runtimeapi.PodSandboxFilter{
		LabelSelector: map[string]string{"app.kubernetes.io/name": "gpugraft"},
	}})
	if err != nil {
		return nil, fmt.Errorf("list the pod sandboxes: %w", err)
	}
	var pods []doctor.Pod
	for _, sandbox := range sandboxes.GetItems() {
		// The chart's test pod may have that label too, but no DaemonSet made it.
		if sandbox.GetState() != runtimeapi.PodSandboxState_SANDBOX_READY || sandbox.GetLabels()["controller-revision-hash"] == "" {
			continue
		}
		runs, err := runtime.driverRuns(ctx, sandbox.GetId())
		if err != nil {
			return nil, err
		}
		pods = append(pods, doctor.Pod{Namespace: sandbox.GetMetadata().GetNamespace(), Name: sandbox.GetMetadata().GetName(), Runs: runs})
	}
	return pods, nil
}

func (r *foundRuntime) driverRuns(ctx context.Context, sandbox string) (runs []doctor.ContainerRun, err error) {
	listed, err := r.ListContainers(ctx, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{PodSandboxId: sandbox}})
	if err != nil {
		return nil, fmt.Errorf("list the driver's containers: %w", err)
	}
	for _, container := range listed.GetContainers() {
		if container.GetMetadata().GetName() != "gpugraft" {
			continue
		}
		response, err := r.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: container.GetId()})
		if err != nil {
			continue // The kubelet removes old runs as new ones end.
		}
		status := response.GetStatus()
		runs = append(runs, doctor.ContainerRun{
			Attempt: container.GetMetadata().GetAttempt(), Running: status.GetState() == cri.Running,
			ExitCode: status.GetExitCode(), FinishedAt: containers.Time(status.GetFinishedAt()), Log: status.GetLogPath(),
		})
	}
	slices.SortFunc(runs, func(a, b doctor.ContainerRun) int { return cmp.Compare(b.Attempt, a.Attempt) })
	return runs, nil
}
