//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
)

func TestGuardLetsANodeDrainAndSparesWhatAsksForNoGPU(t *testing.T) {
	s := begin(t, guardLabel)
	isGuard := func(v corev1.Volume) bool { return v.Name == "gpugraft-guard" }
	p := pod("tenant", container("main", stay, "gpu"))
	p.Labels = map[string]string{"drained": s.namespace}
	p = s.start(p)
	require.True(t, slices.ContainsFunc(p.Spec.Volumes, isGuard))
	require.Len(t, s.gpus(p, "main"), 1)

	s.undo(func(ctx context.Context) error {
		_, err := kubectl(ctx, "", "uncordon", lab.NodeName)
		return err
	})
	// The pod has no controller, which is all that --force excuses.
	s.kubectl("drain", lab.NodeName, "--force", "--pod-selector=drained="+s.namespace, "--timeout="+patience.String())
	require.NoError(t, gone(t.Context(), p))
	s.kubectl("uncordon", lab.NodeName)

	if !node.since(36) {
		return // There is no policy.
	}
	amount := func(name corev1.ResourceName, text string) corev1.ResourceList {
		return corev1.ResourceList{name: resource.MustParse(text)}
	}
	const class = "deviceclass.resource.kubernetes.io/"
	for _, c := range []struct {
		resources corev1.ResourceRequirements
		guarded   bool
	}{
		{corev1.ResourceRequirements{Limits: amount("nvidia.com/gpu", "2")}, true},
		{corev1.ResourceRequirements{Limits: amount("nvidia.com/mig-1g.5gb", "1")}, true},
		{corev1.ResourceRequirements{Requests: amount(class+"mig.nvidia.com", "1")}, true},
		{corev1.ResourceRequirements{Limits: amount("nvidia.com/gpu", "0")}, false},
		{corev1.ResourceRequirements{Limits: amount("nvidia.com/hostdev", "1")}, false},
		{corev1.ResourceRequirements{Limits: amount(class+"rdma", "1")}, false},
		{corev1.ResourceRequirements{Limits: amount("cpu", "500m")}, false},
	} {
		main := container("main", stay)
		main.Resources = c.resources
		admitted, err := node.kube.CoreV1().Pods(s.namespace).Create(t.Context(), pod("trial", main), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		require.NoError(t, err)
		assert.Equal(t, c.guarded, slices.ContainsFunc(admitted.Spec.Volumes, isGuard), c.resources.String())
	}
}

func TestClusterScopeGuardsOnlyWhatIsSurelyOurs(t *testing.T) {
	need(t, 36, "mutating admission policies")
	s := begin(t)
	s.undo(reinstall)
	optedOut := s.sibling("gpugraft.io/guard=disabled")
	nic := request("nic", 1)
	nic.Exactly.DeviceClassName = "nic.example.com"
	either := resourceapi.DeviceRequest{Name: "either", FirstAvailable: []resourceapi.DeviceSubRequest{{Name: "a", DeviceClassName: driverName}, {Name: "b", DeviceClassName: "tpu.example.com"}}}
	s.template("mixed", devices(request("gpu", 1), nic))
	s.template("nic", devices(nic))
	s.template("either", devices(either))
	s.claim("named", oneGPU())
	s.upgrade("--set=guard.scope=cluster")

	long := strings.Repeat("x", 54)
	trial := func(in scenario, containers ...corev1.Container) (guarded, required []string) {
		p := withInit(pod("trial", containers[1:]...), containers[0])
		for _, c := range containers {
			for _, use := range c.Resources.Claims {
				entry := corev1.PodResourceClaim{Name: use.Name, ResourceClaimTemplateName: &use.Name}
				if use.Name == "named" {
					entry = corev1.PodResourceClaim{Name: use.Name, ResourceClaimName: &use.Name}
				}
				if !slices.ContainsFunc(p.Spec.ResourceClaims, func(e corev1.PodResourceClaim) bool { return e.Name == use.Name }) {
					p.Spec.ResourceClaims = append(p.Spec.ResourceClaims, entry)
				}
			}
		}
		admitted, err := node.kube.CoreV1().Pods(in.namespace).Create(t.Context(), p, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		require.NoError(t, err)
		for _, c := range slices.Concat(admitted.Spec.InitContainers, admitted.Spec.Containers) {
			if slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == "gpugraft-guard" }) {
				guarded = append(guarded, c.Name)
			}
			if admitted.Annotations["required-plugins.noderesource.dev/container."+c.Name] == `["gpugraft"]` {
				required = append(required, c.Name)
			}
		}
		return guarded, required
	}
	s.eventually(func(context.Context) error {
		guarded, required := trial(s,
			container("init", stay, "gpu"), container("whole", stay, "mixed"), container("its-gpu", stay, "mixed/gpu"), container("its-nic", stay, "mixed/nic"),
			container("nic", stay, "nic"), container("either", stay, "either"), container("named", stay, "named"), limitOrClaim("limit", stay), container("plain", stay),
			container(long, stay, "gpu"))
		if want := []string{"init", "whole", "its-gpu", "named", "limit"}; !slices.Equal(required, want) || !slices.Equal(guarded, append(want, long)) {
			return fmt.Errorf("%v are guarded, and %v require the plugin", guarded, required)
		}
		return nil
	})
	guarded, required := trial(optedOut, container("init", stay, "gpu"), limitOrClaim("limit", stay))
	assert.Empty(t, slices.Concat(guarded, required))

	p, gpus := s.run("guarded", "gpu")
	assert.Len(t, gpus, 1)
	assert.Contains(t, p.Annotations, "required-plugins.noderesource.dev/container.main")
	s.diagnosis(s.bareDoctor("--cluster"), "standbys ok", "guard ok: nothing is guarded in 1 namespace ("+optedOut.namespace+")")
}

func TestGuardedContainerWaitsWhereTheRuntimeHasItsValidatorOn(t *testing.T) {
	need(t, 36, "mutating admission policies")
	if node.runtime != "containerd" || node.VM || !node.hasValidators() {
		t.Skip("it edits the config of the lab's own containerd, which must be 2.2 or later")
	}
	s := begin(t, guardLabel)
	config := node.NodePath(lab.ContainerdConfig)
	plain, err := os.ReadFile(config)
	require.NoError(t, err)
	configure := func(ctx context.Context, more string) error {
		return errors.Join(os.WriteFile(config, append(slices.Clone(plain), more...), 0o644), restart(lab.Runtime)(ctx))
	}
	s.undo(func(ctx context.Context) error { return configure(ctx, "") })
	require.NoError(t, configure(t.Context(), "[plugins.\"io.containerd.nri.v1.nri\".default_validator]\nenable = true\n"))
	staged := func(name string) *corev1.Pod {
		p := s.start(once(withInit(pod(name, container("main", stay, "gpu")), container("gate", gate))))
		s.running(p, "gate")
		return p
	}
	first, second := staged("first"), staged("second")
	s.bothServe()

	restore := s.removeDriver()
	s.open(first)
	assert.Len(t, s.gpus(first, "main"), 1, "the standby meets the demand for gpugraft")
	s.removeStandby()
	s.open(second)
	s.event("second", `required plugin "gpugraft" not present`)
	restore()
	assert.Len(t, s.gpus(second, "main"), 1, "its pod has not failed, though it may not restart")
}
