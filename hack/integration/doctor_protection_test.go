package integration

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/serving"
)

// serve shows servers as connected, until the test ends.
func (c *clinic) serve(servers ...serving.Server) {
	c.runtime.RunDir = c.path("/run/gpugraft")
	for _, server := range servers {
		go server.Show(c.t.Context(), c.runtime.RunDir, condition.New(nil))
		require.Eventually(c.t, func() bool { return server.Connected(c.runtime.RunDir) }, time.Minute, time.Millisecond)
	}
}

func TestDoctorSaysHowANodeIsProtected(t *testing.T) {
	c := newClinic(t)
	c.expect("standby skipped: a guarded container fails to start")
	c.serve(serving.Driver)
	c.expect("standby warn: the standby is not connected")
	c.serve(serving.Standby)
	c.write("/etc/containerd/config.toml", "[plugins.\"io.containerd.nri.v1.nri\".default_validator]\nenable = true\n")
	c.expect("standby ok: a guarded container waits")
}

func TestDoctorSaysHowEachNodeAndNamespaceIsProtected(t *testing.T) {
	c := newClinicAPI(t)
	pod := func(name, app, node, ready string) string {
		return fmt.Sprintf("v1 Pod %s metadata: {labels: {app.kubernetes.io/name: %s}, ownerReferences: [{kind: DaemonSet, controller: true}]}, "+
			"spec: {nodeName: %s}, status: {conditions: [{type: Ready, status: '%s'}]}\n", name, app, node, ready)
	}
	c.populate(pod("a", "gpugraft", "sound", "True") + pod("b", "gpugraft-standby", "sound", "True") + pod("c", "gpugraft", "bare", "True") +
		pod("d", "gpugraft-standby", "unready", "False") + `v1 Namespace strict metadata: {labels: {gpugraft.io/guard: enabled}}
		v1 Namespace usual metadata: {}
		v1 Namespace out metadata: {labels: {gpugraft.io/guard: disabled}}`)
	for name, text := range map[string]string{"gpugraft-guard": "gpugraft.io/guard=enabled", "gpugraft-guard-limits": "gpugraft.io/guard notin (enabled, disabled)"} {
		selector, err := metav1.ParseToLabelSelector(text)
		require.NoError(t, err)
		c.add(&admissionv1.MutatingAdmissionPolicyBinding{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Spec:       admissionv1.MutatingAdmissionPolicyBindingSpec{MatchResources: &admissionv1.MatchResources{NamespaceSelector: selector}},
		})
	}
	report, _ := c.survey()
	details := map[string]string{}
	for _, result := range report.Checks {
		details[result.Name+" "+string(result.Status)] = result.Detail
	}
	assert.Contains(t, details["standbys warn"], "no standby is ready on 2 nodes (bare, unready)")
	assert.Equal(t, "every claim and GPU limit is guarded in 1 namespace (strict); gpugraft's claims and limits are guarded in 1 namespace (usual); "+
		"nothing is guarded in 1 namespace (out)", details["guard ok"])
}
