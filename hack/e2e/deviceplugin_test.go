//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
)

func TestDeploymentForNVIDIAsPluginRunsUnchanged(t *testing.T) {
	s := begin(t)
	s.undo(func(ctx context.Context) error {
		return errors.Join(s.clear(ctx), reinstall(ctx))
	})
	s.helm("uninstall", "gpugraft", "--wait")
	s.labelled(nil)
	if !node.since(34) && node.hasDRA {
		serve := func(ctx context.Context, on bool) error {
			return errors.Join(node.Change(ctx, func(o *lab.Options) { o.NoDRA = !on }), node.connect())
		}
		s.undo(func(ctx context.Context) error { return serve(ctx, true) })
		require.NoError(t, serve(t.Context(), false))
		assert.NotContains(t, s.kubectl("api-versions"), "resource.k8s.io")
	}
	s.undo(func(ctx context.Context) error {
		_, err := kubectl(ctx, "", "--namespace", s.namespace, "delete", "deployments", "--all")
		return err
	})
	s.apply(s.read("deploy/examples/device-plugin/deployment.yaml"))
	s.follow(s.guide("docs/device-plugin.md"), "Install")

	var p corev1.Pod
	s.eventually(func(ctx context.Context) error {
		pods, err := node.kube.CoreV1().Pods(s.namespace).List(ctx, metav1.ListOptions{FieldSelector: "status.phase=Running"})
		if err != nil || len(pods.Items) == 0 {
			return errors.Join(err, errors.New("the Deployment has no running pod"))
		}
		p = pods.Items[0]
		return nil
	})
	record := s.record(&p, audit.Inject)
	require.Len(t, record.Devices, 1)
	assert.Equal(t, "nvidia.com/gpu", record.Devices[0].Request)
	assert.Equal(t, 1, strings.Count(s.printed(p.Name, "main", record.Devices[0].UUID), "UUID"))
	s.diagnosis(inDriverPod, "registration ok: device plugin", "rivals ok", "driver ok")
	assert.Contains(t, s.helm("test", "gpugraft", "--logs"), "ran a kernel")
	s.kubectl("--namespace", lab.Namespace, "delete", "pod", "gpugraft-selftest")
}

func TestDevicePluginModeTakesOverFromDRAServesLimitsAndGoesBack(t *testing.T) {
	s := begin(t)
	kernel := s.useGPUs("A100+BRIDGE:4,A100+MIG:1")
	claimant, claimed := s.run("claimant", "gpu")
	history := s.watchOffers()

	s.devicePluginMode()
	s.event(lab.NodeName, "/claimant still has a GPU from DRA mode")
	s.offered(driverName, 0)
	s.crash(claimant, "main")
	assert.Equal(t, claimed, s.reports(claimant, "main", 2)[1].GPUs)
	s.allocatable("nvidia.com/gpu", 0)
	s.delete(claimant)
	s.eventually(func(ctx context.Context) error { return gone(ctx, claimant) })
	s.allocatable("nvidia.com/gpu", 4)
	s.allocatable("nvidia.com/mig-1g.5gb", 2)

	s.checkLimits(kernel)
	s.checkNothingElseGrants(kernel)
	s.checkOutages()
	s.checkPreemptionAndQuota()
	tenant := s.checkConfigs()

	had := s.gpus(tenant, "main")
	s.upgrade()
	s.event(lab.NodeName, tenant.Name+" still has a GPU from device-plugin mode")
	s.crash(tenant, "main")
	assert.Equal(t, had, s.reports(tenant, "main", 2)[1].GPUs)
	s.offered(driverName, 0)
	s.delete(tenant)
	s.offers(kernel.GPUs[0], 1)
	assert.Equal(t, []string{"gpugraft", "plugin", "gpugraft"}, slices.Compact(slices.DeleteFunc(history(), func(state string) bool { return state == "gpugraft+gpugraft" })))
}

func (s scenario) checkLimits(kernel *sim.Kernel) {
	single := s.start(pinned("pinned"))
	require.Len(s.t, s.gpus(single, "main"), 1)
	sidecar := withLimit(container("sidecar", stay), 1)
	sidecar.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
	pair := s.start(withInit(pod("pair", withLimit(container("main", stay), 2), container("plain", stay)), sidecar, withLimit(container("init", report), 2)))
	part := s.start(pod("part", withResource(container("main", stay), "nvidia.com/mig-3g.20gb", 1)))

	linked := s.gpus(pair, "main")
	require.Len(s.t, linked, 2)
	assert.Equal(s.t, s.indexOf(linked[0])/2, s.indexOf(linked[1])/2, "one bridge joins them")
	assert.ElementsMatch(s.t, linked, s.gpus(pair, "init"))
	assert.NotContains(s.t, linked, s.gpus(pair, "sidecar")[0])
	assert.Empty(s.t, s.gpus(pair, "plain"))
	assert.Equal(s.t, "3g.20gb", s.record(part, audit.Inject).Devices[0].Profile)
	assert.Regexp(s.t, linked[0]+` +ok +`+s.namespace+"/pair", s.ask("status"))

	s.ask("quarantine", kernel.GPUs[3].UUID)
	s.allocatable("nvidia.com/gpu", 3)
	s.ask("clear", kernel.GPUs[3].UUID)
	s.allocatable("nvidia.com/gpu", 4)
	require.NoError(s.t, s.clear(s.t.Context()))
}

func (s scenario) checkNothingElseGrants(kernel *sim.Kernel) {
	asks := container("main", stay)
	asks.Env = append(asks.Env, corev1.EnvVar{Name: "NVIDIA_VISIBLE_DEVICES", Value: kernel.GPUs[0].UUID})
	imitates := container("imitates", stay)
	imitates.VolumeMounts = append(imitates.VolumeMounts, corev1.VolumeMount{Name: "reports", MountPath: device.AllocationGuardPath})
	p := pod("forger", asks, withLimit(container("entitled", stay), 1), imitates)
	p.Annotations = map[string]string{"gpugraft.io/sharing": "mps 2"}
	p = s.start(p)
	assert.Empty(s.t, s.gpus(p, "main"))
	assert.Len(s.t, s.gpus(p, "entitled"), 1)
	s.event("forger", "the kubelet has allocated it no GPU")
	s.daemons(0, 0)
	s.delete(p)
}

func (s scenario) checkOutages() {
	static := pod("static", withLimit(container("main", stay), 1))
	static.TypeMeta, static.Namespace = metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, s.namespace
	manifest, err := json.Marshal(static)
	require.NoError(s.t, err)
	path := node.NodePath("/var/lib/kubelet/manifests/gpu.json")
	s.undo(func(context.Context) error { return os.RemoveAll(path) })
	require.NoError(s.t, os.WriteFile(path, manifest, 0o644))
	s.eventually(func(ctx context.Context) error {
		mirror, err := node.kube.CoreV1().Pods(s.namespace).Get(ctx, "static-"+lab.NodeName, metav1.GetOptions{})
		if err == nil {
			static, mirror.UID = mirror, types.UID(mirror.Annotations[corev1.MirrorPodAnnotationKey])
		}
		return err
	})
	p := s.start(pod("survivor", withLimit(container("main", stay), 1)))
	for _, p := range []*corev1.Pod{p, static} {
		require.Len(s.t, s.gpus(p, "main"), 1)
		s.phase(p, corev1.PodRunning)
	}

	require.NoError(s.t, restart(lab.Kubelet)(s.t.Context()))
	s.driverReady()
	s.bothServe()
	restore := s.removeDriver()
	s.crash(p, "main")
	s.crash(static, "main")
	for _, p := range []*corev1.Pod{p, static} {
		assert.Equal(s.t, s.gpus(p, "main"), s.reports(p, "main", 2)[1].GPUs, "from the standby")
	}
	require.NoError(s.t, os.Remove(path))

	back := s.takeOff("gpugraft-standby", findStandby)
	s.crash(p, "main")
	s.event("survivor", device.AllocationGuardPath)
	require.NoError(s.t, back(s.t.Context()))
	restore()
	assert.Equal(s.t, s.gpus(p, "main"), s.reports(p, "main", 3)[2].GPUs, "it never ran without it")
	require.NoError(s.t, s.clear(s.t.Context()))
	s.allocatable("nvidia.com/gpu", 4)
}

func (s scenario) checkPreemptionAndQuota() {
	s.apply(fmt.Sprintf(`{"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": %q}, "value": 1000}`, s.namespace))
	s.undo(func(ctx context.Context) error {
		return remove(ctx, node.kube.SchedulingV1().PriorityClasses().Delete, s.namespace, nil)
	})
	victim := s.start(pod("victim", withLimit(container("main", stay), 4)))
	require.Len(s.t, s.gpus(victim, "main"), 4)
	s.checkPlugin()
	urgent := pod("urgent", withLimit(container("main", stay), 1))
	urgent.Spec.PriorityClassName = s.namespace
	assert.Len(s.t, s.gpus(s.start(urgent), "main"), 1)
	s.event("victim", "Preempted")

	s.kubectl("--namespace", s.namespace, "create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=1")
	s.eventually(func(ctx context.Context) error {
		_, err := node.kube.CoreV1().Pods(s.namespace).Create(ctx, pinned("excess"), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		if !strings.Contains(fmt.Sprint(err), "exceeded quota") {
			return errors.Join(err, errors.New("the quota does not hold"))
		}
		return nil
	})
	s.kubectl("--namespace", s.namespace, "delete", "quota", "gpus")
}

// checkConfigs begins with the pod urgent on one GPU, and returns a pod that it leaves running.
func (s scenario) checkConfigs() *corev1.Pod {
	const shared = "nvidia.com/gpu.shared"
	s.pickConfig("renamed")
	s.allocatable(shared, 3*2) // The GPU that a pod has whole is held back.
	s.event(lab.NodeName, "flags.failOnInitError")
	s.labelled(map[string]string{"gpu.product": "NVIDIA-A100-SXM4-40GB", "gpu.replicas": "2", "mig-1g.5gb.count": "2", "mig.strategy": "mixed"})
	var spread []string
	for i := range 3 {
		spread = append(spread, s.gpus(s.start(pod(fmt.Sprint("replica-", i), withResource(container("main", stay), shared, 1))), "main")...)
	}
	assert.Len(s.t, slices.Compact(slices.Sorted(slices.Values(spread))), 3)
	s.start(pod("greedy", withResource(container("main", stay), shared, 2)))
	s.event("greedy", "a container can have one "+shared)
	s.pickConfig("absent")
	s.event(lab.NodeName, `names the config "absent"`)
	s.allocatable(shared, 3*2)
	require.NoError(s.t, s.clear(s.t.Context()))

	s.pickConfig("mps")
	s.allocatable("nvidia.com/gpu", 4*4)
	first, second := s.start(pod("client-1", withLimit(container("main", stay), 1))), s.start(pod("client-2", withLimit(container("main", stay), 1)))
	require.Equal(s.t, s.gpus(first, "main"), s.gpus(second, "main"), "this config packs")
	s.prints(first, "main", "cuda-check", nodesCUDA)
	s.prints(second, "main", "cuda-check", nodesCUDA)
	daemon := s.daemons(1, 2)[0]
	assert.Equal(s.t, 25, daemon.ThreadPercentage)
	assert.Equal(s.t, map[string]string{s.gpus(first, "main")[0]: "10240M"}, daemon.MemoryLimits)
	s.delete(first)
	s.eventually(func(ctx context.Context) error { return gone(ctx, first) })
	s.prints(second, "main", "cuda-check", nodesCUDA)
	assert.NotZero(s.t, s.state(s.indexOf(s.gpus(second, "main")[0])).ComputeMode, "no process gets past the daemon")
	return second
}
