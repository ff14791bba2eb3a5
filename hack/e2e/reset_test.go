//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/audit"
)

const resetAllowed = "--set=health.reset=true"

// historyOf returns a function that waits for a GPU's records since the call, or since its own last call.
func (s scenario) historyOf(gpu sim.GPU) (next func(want ...string)) {
	earlier, err := node.audit()
	require.NoError(s.t, err)
	seen := earlier[len(earlier)-1].Seq
	return func(want ...string) {
		s.t.Helper()
		s.eventually(func(context.Context) error {
			records, err := node.audit()
			var got []string
			for _, record := range records {
				if record.Seq > seen && record.Pod.UID == "" && len(record.Devices) == 1 && record.Devices[0].UUID == gpu.UUID {
					got = append(got, strings.TrimSpace(string(record.Event)+" "+string(record.Outcome)))
				}
			}
			if !slices.Equal(got, want) {
				return errors.Join(err, fmt.Errorf("the GPU has the records %q", got))
			}
			seen = records[len(records)-1].Seq
			return nil
		})
	}
}

func (s scenario) needsReboot(want corev1.ConditionStatus, text string) {
	s.t.Helper()
	s.nodeShows(func(n *corev1.Node) error {
		if !slices.ContainsFunc(n.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == "GPURebootRequired" && c.Status == want && strings.Contains(c.Message, text)
		}) {
			return fmt.Errorf("the Node has %v", n.Status.Conditions)
		}
		return nil
	})
}

func TestGPUIsResetOnceItsPodHasGoneAndItsNeighbourRunsOn(t *testing.T) {
	s := begin(t)
	s.undo(reinstall)
	kernel := s.useGPUs("H100+MIG:1,H100:2")
	sick, spare := kernel.GPUs[0], kernel.GPUs[2]
	require.NoError(t, errors.Join(kernel.AddPartition(0, "3g.40gb", 4, 1, 2), kernel.SetPower(0, 300_000, 0)))
	before := s.state(0)
	s.upgrade("--wait", resetAllowed)
	s.template("part", devices(partition("gpu", "1c.3g.40gb")))
	s.template("second", oneGPU(hasUUID(kernel.GPUs[1].UUID)))
	tenant, _ := s.run("tenant", "part")
	neighbour := s.start(pod("neighbour", container("main", report+"exec cuda-check --hold 600 64 busy", "second")))
	s.gpus(neighbour, "main")

	history := s.historyOf(sick)
	require.NoError(t, kernel.RaiseXID(0, 119, false))
	s.event(lab.NodeName, "cannot be reset yet: it is held by the claim "+s.namespace+"/tenant-part-")
	history("fault", "reset waiting")
	_, err := kubectl(t.Context(), "", "--namespace", lab.Namespace, "exec", "daemonset/gpugraft", "--", "gpugraft", "reset", "0")
	require.ErrorContains(t, err, "held by the claim")
	s.delete(tenant)
	began := time.Now()
	history("quarantine", "reset done", "reset tested", "recover", "clear")
	t.Logf("the GPU was reset, tested and offered %s after its pod had gone", time.Since(began).Round(100*time.Millisecond))
	assert.Equal(t, "GPUSelfTestPassed", s.event(lab.NodeName, "has passed its self-test").Reason)
	assert.Equal(t, before, s.state(0))
	tenant, _ = s.run("next", "part")
	s.delete(tenant)

	require.NoError(t, kernel.RaiseXID(0, 119, false))
	s.event(lab.NodeName, "it has failed again within a day of its reset")
	history("fault", "quarantine")
	assert.Contains(t, s.ask("reset", sick.UUID), "it stays in quarantine")
	history("reset done", "reset tested", "recover")
	s.ask("clear", sick.UUID)

	t.Log("the driver is killed in the midst of a reset")
	history = s.historyOf(spare)
	require.NoError(t, errors.Join(kernel.SetPower(2, 350_000, 0), kernel.Inject("gpu-reset", sim.Fault{Delay: time.Hour, After: true, Times: 1}), kernel.RaiseECC(2)))
	history("fault", "quarantine")
	s.spent("gpu-reset")
	s.killDriver()
	history("reset done", "reset tested", "recover", "clear")
	assert.Equal(t, 350_000, s.state(2).PowerLimit)

	s.inject("cuLaunchKernel.gpu2", sim.Fault{Error: sim.Unknown, Times: 1})
	_, err = kubectl(t.Context(), "", "--namespace", lab.Namespace, "exec", "daemonset/gpugraft", "--", "gpugraft", "reset", spare.PCIAddress)
	require.ErrorContains(t, err, "its self-test has failed")
	s.needsReboot(corev1.ConditionTrue, spare.UUID+"): its reset has failed")
	s.checkConditionPolicy()
	s.ask("clear", spare.UUID)
	s.needsReboot(corev1.ConditionFalse, "")
	assert.Empty(t, s.records(neighbour, audit.Stop))
}

func (s scenario) checkConditionPolicy() {
	pods, err := node.kube.CoreV1().Pods(lab.Namespace).List(s.t.Context(), driverPods)
	require.NoError(s.t, err)
	nodes := s.asDriver(&authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pods.Items[0].Name, UID: pods.Items[0].UID}).CoreV1().Nodes()
	patch := func(name, text string) error {
		_, err := nodes.Patch(s.t.Context(), name, types.StrategicMergePatchType, []byte(text), metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}}, "status")
		return err
	}
	const own = `{"status": {"conditions": [{"type": "GPURebootRequired", "status": "Unknown"}]}}`
	_, err = node.kube.CoreV1().Nodes().Create(s.t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: s.namespace}, Spec: corev1.NodeSpec{Unschedulable: true}}, metav1.CreateOptions{})
	require.NoError(s.t, err)
	assert.ErrorContains(s.t, patch(s.namespace, own), "of its own node")
	require.NoError(s.t, remove(s.t.Context(), node.kube.CoreV1().Nodes().Delete, s.namespace, nil))
	assert.NoError(s.t, patch(lab.NodeName, own))
	for _, other := range []string{
		`{"status": {"conditions": [{"type": "Ready", "status": "False"}]}}`, `{"status": {"capacity": {"nvidia.com/gpu": "9"}}}`,
		`{"status": {"addresses": null}}`, `{"metadata": {"labels": {"kubernetes.io/os": null}}}`,
	} {
		assert.ErrorContains(s.t, patch(lab.NodeName, other), "only the condition GPURebootRequired", other)
	}
}
