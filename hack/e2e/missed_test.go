//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/internal/audit"
)

func TestR1MissedContainersAreStoppedAuditedAndReported(t *testing.T) {
	s := begin(t)
	restarting, gpus := s.run("restarting", "gpu")
	final := s.start(once(withInit(pod("final", container("main", stay, "gpu")), container("gate", gate))))
	brief := s.start(once(withInit(pod("brief", container("main", report, "gpu")), container("gate", gate))))
	bystander, _ := s.run("bystander", "gpu")
	s.running(final, "gate")
	s.running(brief, "gate")

	s.removeStandby()
	restore := s.removeDriver()
	s.crash(restarting, "main")
	s.open(final)
	s.open(brief)
	require.True(t, s.reports(restarting, "main", 2)[1].Empty(), "NRI fails open")
	require.True(t, s.reports(final, "main", 1)[0].Empty())
	require.True(t, s.reports(brief, "main", 1)[0].Empty())
	driver := restore()

	for p, outcome := range map[*corev1.Pod]audit.Outcome{restarting: audit.Stopped, final: audit.Stopped, brief: audit.Exited} {
		record := s.record(p, audit.Missed)
		assert.Equal(t, outcome, record.Outcome, p.Name)
		assert.Equal(t, "GPUNotInjected", s.event(p.Name, "did not get its GPU").Reason)
		// The record is written once the container has been stopped.
		took := record.Time.Sub(driver.startedAt)
		t.Logf("pod %s was dealt with %s after the driver's start", p.Name, took)
		assert.Less(t, took, allow(5*time.Second))
	}
	assert.Equal(t, gpus, s.regains(restarting, 2).GPUs)
	s.phase(final, corev1.PodFailed)
	assert.Empty(t, s.records(bystander, audit.Stop))
	assert.Regexp(t, s.namespace+`/brief .*exited`, s.runbook("Containers ran without their GPU"))

	s.killDriver()
	s.driverReady()
	assert.Len(t, s.records(brief, audit.Missed), 1, "the next driver does not tell of it again")
}

func TestR1GuardedContainersNeverRunWithoutTheirGPU(t *testing.T) {
	s := begin(t, guardLabel)
	claimed := s.start(pod("claimed", container("main", stay, "gpu"), container("plain", stay)))
	limited := s.start(pod("limited", limitOrClaim("main", stay)))
	staged := s.start(withInit(pod("staged", container("idle", stay)), container("gate", gate), container("main", report, "gpu")))

	unlabelled := s.sibling()
	unlabelled.guarded = true
	byHand := unlabelled.start(guardByHand(pod("by-hand", container("main", stay, "gpu"))))

	restarted := []*corev1.Pod{claimed, limited, byHand}
	for _, p := range restarted {
		require.Len(t, s.gpus(p, "main"), 1)
	}
	s.running(staged, "gate")
	s.removeStandby()
	restore := s.removeDriver()
	for _, p := range restarted {
		s.crash(p, "main")
	}
	s.open(staged)
	s.crash(claimed, "plain")
	s.reports(claimed, "plain", 2) // A container with no claim is not guarded.
	for _, name := range []string{"claimed", "limited", "staged"} {
		s.event(name, "/proc/gpu-not-injected")
	}
	unlabelled.event("by-hand", "/proc/gpu-not-injected")
	// It shows that the driver's nodeSelector leaves the node out, and restore widens that.
	assert.Regexp(t, `(?s)pod/claimed .*daemonset.apps/gpugraft +0 +0 [^\n]*away=yes`, s.runbook("Pods are stuck on the guard"))

	restore()
	for _, p := range restarted {
		assert.Equal(t, s.gpus(p, "main"), s.reports(p, "main", 2)[1].GPUs, p.Name)
	}
	assert.Len(t, s.gpus(staged, "main"), 1)
}

func TestGuardPassesTheRestrictedLevel(t *testing.T) {
	s := begin(t, guardLabel, "pod-security.kubernetes.io/enforce=restricted")
	main := container("main", "exec sleep 3600", "gpu")
	main.VolumeMounts = nil
	main.SecurityContext = &corev1.SecurityContext{
		RunAsNonRoot: new(true), RunAsUser: new(int64(4321)), AllowPrivilegeEscalation: new(false),
		Capabilities:   &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
		SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
	}
	p := pod("restricted", main)
	p.Spec.Volumes = nil
	p = s.start(p)
	require.Equal(t, []corev1.VolumeMount{{Name: "gpugraft-guard", MountPath: "/proc/gpu-not-injected"}}, p.Spec.Containers[0].VolumeMounts)
	output, status := s.exec(p, "main", "nvidia-smi -L")
	assert.Zero(t, status, output)

	again := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "again"}, Spec: p.Spec}
	again, err := node.kube.CoreV1().Pods(s.namespace).Create(t.Context(), again, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	require.NoError(t, err)
	assert.Equal(t, p.Spec, again.Spec, "a pod that is guarded already is left as it is")
}

// createByHand makes another container named main in a pod, as the kubelet would.
// It must have a log path: the kubelet later deletes whatever matches LOGPATH*.
func createByHand(ctx context.Context, p *corev1.Pod, sandbox string, attempt uint32) (string, error) {
	linux := &runtimeapi.LinuxPodSandboxConfig{}
	if node.VM { // The systemd cgroup driver takes only a slice.
		linux.CgroupParent = "/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod" + strings.ReplaceAll(string(p.UID), "-", "_") + ".slice"
	}
	response, err := withCRI(func(cri runtimeapi.RuntimeServiceClient) (*runtimeapi.CreateContainerResponse, error) {
		return cri.CreateContainer(ctx, &runtimeapi.CreateContainerRequest{
			PodSandboxId: sandbox,
			SandboxConfig: &runtimeapi.PodSandboxConfig{
				Metadata: &runtimeapi.PodSandboxMetadata{Name: p.Name, Namespace: p.Namespace, Uid: string(p.UID)}, Linux: linux,
				LogDirectory: fmt.Sprintf("/var/log/pods/%s_%s_%s", p.Namespace, p.Name, p.UID),
			},
			Config: &runtimeapi.ContainerConfig{
				Metadata: &runtimeapi.ContainerMetadata{Name: "main", Attempt: attempt},
				Linux: &runtimeapi.LinuxContainerConfig{SecurityContext: &runtimeapi.LinuxContainerSecurityContext{
					NamespaceOptions: &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER},
				}},
				Image: &runtimeapi.ImageSpec{Image: lab.WorkloadImage, UserSpecifiedImage: lab.WorkloadImage}, Command: []string{"sleep", "3600"}, LogPath: fmt.Sprintf("main/%d.log", attempt),
				Labels: map[string]string{
					"io.kubernetes.pod.uid": string(p.UID), "io.kubernetes.pod.name": p.Name, "io.kubernetes.pod.namespace": p.Namespace, "io.kubernetes.container.name": "main",
				},
			},
		})
	})
	return response.GetContainerId(), err
}

func TestHungDriverFailsACreationAndRefusesTheStartOfWhatSlipped(t *testing.T) {
	s := begin(t)
	p, _ := s.run("victim", "gpu")
	s.record(p, audit.Start)
	s.removeStandby()
	sandbox, driver := s.running(p, "main").sandbox, s.driver()
	s.stop(lab.Kubelet) // The test takes its place, to choose the order of events.
	s.undo(func(ctx context.Context) error { return driver.signal(ctx, "CONT") })
	require.NoError(t, driver.signal(t.Context(), "STOP"))

	id, err := createByHand(t.Context(), p, sandbox, 1)
	if node.hasValidators() {
		require.ErrorContains(t, err, "validator plugin 10-gpugraft", "a time-out fails the creation")
		id, err = createByHand(t.Context(), p, sandbox, 2)
	}
	require.NoError(t, err, "the runtime has dropped the plugin")

	require.NoError(t, driver.signal(t.Context(), "CONT"))
	s.eventually(func(context.Context) error {
		_, later, _ := strings.Cut(driver.log()[strings.LastIndex(driver.log(), "Prepared a claim"):], "closed the NRI connection")
		if !strings.Contains(later, "Connected to the container runtime") {
			return errors.New("the driver has not reconnected")
		}
		return nil
	})
	_, err = withCRI(func(cri runtimeapi.RuntimeServiceClient) (*runtimeapi.StartContainerResponse, error) {
		return cri.StartContainer(t.Context(), &runtimeapi.StartContainerRequest{ContainerId: id})
	})
	if node.runtime == "crio" {
		require.NoError(t, err, "CRI-O ignores the refusal")
		assert.Equal(t, audit.Stopped, s.record(p, audit.Missed).Outcome)
	} else {
		require.ErrorContains(t, err, "was created while the driver was away")
		assert.Equal(t, audit.Blocked, s.record(p, audit.Missed).Outcome)
	}
}
