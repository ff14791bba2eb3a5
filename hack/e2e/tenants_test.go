//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/internal/audit"
)

// addOversized starts a pod with no claim, and 1.2 MB of environment in each of its 8 containers.
func (w *workloads) addOversized(ctx context.Context, name string) (*corev1.Pod, error) {
	values := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "large"}, Data: map[string]string{}}
	for i := range 6 {
		values.Data[fmt.Sprint("LARGE", i)] = strings.Repeat("x", 100<<10)
	}
	p := pod(name)
	for i := range 8 {
		c := container(fmt.Sprint("large-", i), "trap 'exit 0' TERM; sleep 3600 & wait")
		for _, prefix := range []string{"A", "B"} {
			c.EnvFrom = append(c.EnvFrom, corev1.EnvFromSource{Prefix: prefix, ConfigMapRef: &corev1.ConfigMapEnvSource{LocalObjectReference: corev1.LocalObjectReference{Name: values.Name}}})
		}
		p.Spec.Containers = append(p.Spec.Containers, c)
	}
	if err := create(ctx, node.kube.CoreV1().ConfigMaps(w.namespace).Create, values); err != nil {
		return nil, err
	}
	return w.addPod(ctx, p)
}

// runtimeCrashes counts the panics in the runtime's log. A guest's is in its journal.
func (s scenario) runtimeCrashes() int {
	s.t.Helper()
	if node.VM {
		return strings.Count(s.onNode("journalctl --unit=containerd --output=cat --grep=^panic: || true"), "panic: ")
	}
	log, err := os.ReadFile(node.Log(lab.Runtime))
	require.NoError(s.t, err)
	return strings.Count(string(log), "\npanic: ")
}

func TestOversizedPodNeitherCrashesTheRuntimeNorBlocksTheGPUs(t *testing.T) {
	s := begin(t)
	crashes := s.runtimeCrashes()
	huge, err := s.addOversized(t.Context(), "huge")
	require.NoError(t, err)
	s.phase(huge, corev1.PodRunning)
	named := "pod " + s.namespace + "/huge has"
	s.diagnosis(inDriverPod, "pod-sizes warn: "+named)

	s.unready(s.killDriver().get, named)
	assert.Equal(t, "PodTooLarge", s.event("huge", named).Reason)
	_, gpus := s.run("served", "gpu")
	assert.Len(t, gpus, 1)
	s.running(huge, "large-0")
	assert.Equal(t, crashes, s.runtimeCrashes())
}

// pinned has a limit that the scheduler never sees.
func pinned(name string) *corev1.Pod {
	p := pod(name, withLimit(container("main", stay), 1))
	p.Spec.NodeName = lab.NodeName
	return p
}

func TestContainerThatWouldStartWithoutItsGPUIsRefused(t *testing.T) {
	s := begin(t)
	withDev := func(name string, source corev1.VolumeSource) *corev1.Pod {
		p := pod(name, container("main", stay, "gpu"))
		p.Spec.Volumes = append(p.Spec.Volumes, corev1.Volume{Name: "dev", VolumeSource: source})
		p.Spec.Containers[0].VolumeMounts = append(p.Spec.Containers[0].VolumeMounts, corev1.VolumeMount{Name: "dev", MountPath: "/dev/"})
		return p
	}
	refused := map[string]*corev1.Pod{
		"the volume mounted at /dev would hide": s.start(withDev("hidden", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})),
	}
	// A kubelet that has ever had a device plugin rejects such a pod itself.
	if n, err := node.kube.CoreV1().Nodes().Get(t.Context(), lab.NodeName, metav1.GetOptions{}); assert.NoError(t, err) {
		if _, known := n.Status.Allocatable["nvidia.com/gpu"]; !known {
			refused["nodeSelector kubernetes.io/hostname: "+lab.NodeName] = s.start(pinned("pinned"))
		}
	}
	for message, p := range refused {
		s.event(p.Name, message)
		assert.Contains(t, s.record(p, audit.Refuse).Reason, message)
		reports, err := reportsOf(string(p.UID), "main")
		require.NoError(t, err)
		assert.Empty(t, reports, p.Name)
	}
}

func countedShares(count int64) resourceapi.DeviceClaim {
	claim := oneGPU()
	claim.Requests[0].Exactly.Capacity = &resourceapi.CapacityRequirements{
		Requests: map[resourceapi.QualifiedName]resource.Quantity{"shares": *resource.NewQuantity(count, resource.DecimalSI)},
	}
	return claim
}

func TestAllOfAGPUsSharesStayAllOfIt(t *testing.T) {
	need(t, soundShares, "shares of several GPUs")
	s := begin(t)
	s.undo(reinstall)
	kernel := s.useGPUs("H100:2")
	s.upgrade("--wait", "--set=shares=4")
	s.shared(kernel.GPUs[0], "shares")
	s.template("all", countedShares(4))
	old, gpus := s.run("old", "all")
	taken := kernel.GPUs[s.indexOf(gpus[0])]

	s.upgrade("--wait", "--set=shares=8")
	s.eventually(func(ctx context.Context) error {
		all, err := published(ctx)
		var got []string
		for _, d := range all {
			got = append(got, fmt.Sprint(*d.Attributes["uuid"].StringValue == taken.UUID, new(d.Capacity["shares"].Value).Value()))
		}
		if strings.Join(got, ", ") != "false 8, true 4" {
			return errors.Join(err, fmt.Errorf("the GPUs have %q shares, and only the taken one is to keep 4", got))
		}
		return nil
	})
	_, elsewhere := s.run("elsewhere", "gpu")
	assert.NotEqual(t, gpus, elsewhere)
	if node.since(36) {
		renamed := s.start(pod("renamed", withResource(container("main", stay), "nvidia.com/gpu.shared", 1)))
		assert.Equal(t, elsewhere, s.gpus(renamed, "main"), "that limit gets one share")
	}

	release := s.linger(old)
	s.forceDelete(old)
	s.template("same", oneGPU(hasUUID(taken.UUID)))
	next := s.start(pod("next", container("main", stay, "same")))
	s.event("next", "is still held by container main of pod "+s.namespace+"/old")
	assert.Empty(t, s.records(next, audit.Inject))
	release()
	assert.Equal(t, gpus, s.gpus(next, "main"))
}

func TestMonitoringStartsWhateverTheFaultAndNoOtherClassGetsAMonitor(t *testing.T) {
	s := begin(t, adminLabel, "resource.k8s.io/admin-access=true")
	kernel := s.useGPUs("H100:3")
	require.NoError(t, errors.Join(kernel.RaiseXID(0, 119, false), kernel.Lose(1)))
	s.offered(driverName, 1)
	s.offered("monitor.gpugraft.io", 2)

	// These write no report, as the evidence knows of no monitor.
	s.template("all", devices(resourceapi.DeviceRequest{Name: "all", Exactly: &resourceapi.ExactDeviceRequest{
		DeviceClassName: "monitor.gpugraft.io", AllocationMode: resourceapi.DeviceAllocationModeAll, AdminAccess: new(true),
	}}))
	exporter := pod("exporter", container("main", "exec sleep 3600", "all"))
	exporter.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "all", ResourceClaimTemplateName: new("all")}}
	exporter, err := node.kube.CoreV1().Pods(s.namespace).Create(t.Context(), exporter, metav1.CreateOptions{})
	require.NoError(t, err)
	s.prints(exporter, "main", "ls /dev/nvidia[0-9]* | wc -l", "2\n")
	s.event("exporter", "it starts without")

	s.undo(func(ctx context.Context) error { return remove(ctx, node.dra.DeviceClasses().Delete, s.namespace, nil) })
	require.NoError(t, create(t.Context(), node.dra.DeviceClasses().Create, &resourceapi.DeviceClass{
		ObjectMeta: metav1.ObjectMeta{Name: s.namespace}, Spec: resourceapi.DeviceClassSpec{Selectors: selectors("device.driver == '" + driverName + "'")},
	}))
	own := oneGPU()
	own.Requests[0].Exactly.DeviceClassName = s.namespace
	s.template("own", own)
	first, gpus := s.run("first", "own")
	assert.Equal(t, []string{kernel.GPUs[2].UUID}, gpus)
	second := s.unschedulable(pod("second", container("main", stay, "own")))
	s.delete(first)
	assert.Equal(t, gpus, s.gpus(second(), "main"))
}
