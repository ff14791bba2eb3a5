package integration

import (
	"encoding/json"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
)

var digest = "sha256:" + strings.Repeat("ab", 32)

// daemonSets renders the chart, and returns them by name. It refuses a key that is there twice.
func daemonSets(t *testing.T, values ...string) map[string]appsv1.DaemonSet {
	t.Helper()
	manifests, err := render(t, "1.37.0", values...)
	require.NoError(t, err)
	sets := map[string]appsv1.DaemonSet{}
	for document := range strings.SplitSeq(manifests, "\n---\n") {
		if strings.Contains(document, "\nkind: DaemonSet\n") {
			var set appsv1.DaemonSet
			require.NoError(t, yaml.UnmarshalStrict([]byte(document), &set))
			sets[set.Name] = set
		}
	}
	return sets
}

func TestChartIsAConditionalSubchart(t *testing.T) {
	parent := t.TempDir()
	require.NoError(t, checkout.WriteFiles(parent, map[string]string{
		"Chart.yaml": "{apiVersion: v2, name: parent, version: 1.0.0, dependencies: [{name: gpugraft, version: '*', condition: gpugraft.enabled}]}",
		"charts/":    "",
	}))
	mustShell(t, "../..", `cp -r deploy/helm/gpugraft "$1"`, filepath.Join(parent, "charts"))
	helm, err := helmDir()
	require.NoError(t, err)
	template := func(values string) string {
		manifests, err := checkout.Output(exec.CommandContext(t.Context(), helm+"/helm", "template", "stack", parent, "--kube-version=1.37.0", "--set", values))
		require.NoError(t, err)
		return manifests
	}
	assert.Empty(t, template("gpugraft.enabled=false"))
	manifests := template("gpugraft.enabled=true,global.imageRegistry=mirror.example.com,global.imagePullSecrets={mirror},global.other=1")
	assert.Equal(t, 3, strings.Count(manifests, `image: "mirror.example.com/gpugraft:`))
	assert.Equal(t, 3, strings.Count(manifests, "- name: mirror\n"))

	_, err = render(t, "1.37.0", "enabled=false")
	assert.Contains(t, complaint(err), "only as the condition of a dependency")
}

func TestEveryPodRunsTheImageThatTheValuesName(t *testing.T) {
	for values, want := range map[string]string{
		"image.digest=" + digest:              "localhost/gpugraft@" + digest,
		"image.tag=v1,image.digest=" + digest: "localhost/gpugraft:v1@" + digest,
		"image.tag=v1,global.imageRegistry=m.io/cache/,image.repository=a.io:5000/team/gpugraft": "m.io/cache/team/gpugraft:v1",
		"image.tag=v1,global.imageRegistry=m.io,image.repository=team/gpugraft":                  "m.io/team/gpugraft:v1",
	} {
		sets := daemonSets(t, values)
		for _, name := range []string{"gpugraft", "gpugraft-mps"} {
			assert.Equal(t, want, sets[name].Spec.Template.Spec.Containers[0].Image, values)
		}
	}
	sets := daemonSets(t, "image.digest="+digest, `--set-json=nodePools=[{"name":"canary","nodeSelector":{"a":"b"},"image":{"tag":"next"}}]`)
	assert.Equal(t, "localhost/gpugraft:next", sets["gpugraft-canary"].Spec.Template.Spec.Containers[0].Image)
	assert.Equal(t, "localhost/gpugraft@"+digest, sets["gpugraft"].Spec.Template.Spec.Containers[0].Image)
}

func TestLabelsAndVariablesReachTheirObjects(t *testing.T) {
	values := []string{
		`commonLabels.team=ml,commonLabels.tier=all,commonLabels.app\.kubernetes\.io/managed-by=flux,podLabels.tier=pod`,
		"monitoring.podMonitor=true,monitoring.prometheusRule=true,monitoring.dashboard=true,openshift.scc=privileged,criticalPodQuota.create=true",
		`--set-json=extraEnv=[{"name":"HTTPS_PROXY","value":"http://proxy: 1"}]`,
	}
	manifests, err := render(t, "1.37.0", values...)
	require.NoError(t, err)
	for document := range strings.SplitSeq(manifests, "\n---\n") {
		var object metav1.PartialObjectMetadata
		require.NoError(t, yaml.Unmarshal([]byte(document), &object))
		assert.Subset(t, object.Labels, map[string]string{"team": "ml", "tier": "all", "app.kubernetes.io/managed-by": "flux"}, "%s %s", object.Kind, object.Name)
	}
	plain, sets := daemonSets(t), daemonSets(t, values...)
	require.Len(t, sets, 3)
	for name, set := range sets {
		assert.Subset(t, set.Spec.Template.Labels, map[string]string{"team": "ml", "tier": "pod"}, name)
		assert.Subset(t, set.Spec.Template.Labels, set.Spec.Selector.MatchLabels, name)
		assert.Equal(t, plain[name].Spec.Selector, set.Spec.Selector, "a selector cannot be changed")
	}
	assert.Contains(t, sets["gpugraft"].Spec.Template.Spec.Containers[0].Env, corev1.EnvVar{Name: "HTTPS_PROXY", Value: "http://proxy: 1"})

	// The driver replaces the MPS pod only if this changes.
	const revision = "gpugraft.io/mps-revision"
	assert.NotEqual(t, plain["gpugraft-mps"].Spec.Template.Annotations[revision], daemonSets(t, "podLabels.a=b")["gpugraft-mps"].Spec.Template.Annotations[revision])
}

func TestExtraEnvCannotRepeatAVariableOfTheChart(t *testing.T) {
	own := daemonSets(t)["gpugraft"].Spec.Template.Spec.Containers[0].Env
	list, err := json.Marshal(own)
	require.NoError(t, err)
	_, err = render(t, "1.37.0", "--set-json=extraEnv="+string(list))
	for _, variable := range own {
		assert.Contains(t, complaint(err), "the chart decides "+variable.Name)
	}
}

func TestUpdateStrategyIsAlwaysOneThatKubernetesTakes(t *testing.T) {
	for values, want := range map[string]string{
		"updateStrategy.type=RollingUpdate":             `{"type":"RollingUpdate","rollingUpdate":{"maxSurge":"10%","maxUnavailable":0}}`,
		"updateStrategy.rollingUpdate.maxSurge=3":       `{"type":"RollingUpdate","rollingUpdate":{"maxSurge":3,"maxUnavailable":0}}`,
		"updateStrategy.rollingUpdate.maxUnavailable=1": `{"type":"RollingUpdate","rollingUpdate":{"maxSurge":0,"maxUnavailable":1}}`,
		"updateStrategy.type=OnDelete":                  `{"type":"OnDelete"}`,
	} {
		sets := daemonSets(t, values)
		got, err := json.Marshal(sets["gpugraft"].Spec.UpdateStrategy)
		require.NoError(t, err)
		assert.JSONEq(t, want, string(got), values)
		assert.Equal(t, appsv1.OnDeleteDaemonSetStrategyType, sets["gpugraft-mps"].Spec.UpdateStrategy.Type, values)
		assert.Zero(t, sets["gpugraft-standby"].Spec.UpdateStrategy.RollingUpdate.MaxUnavailable.IntValue(), values)
	}
}

func TestStandbyThatIsSwitchedOffLeavesNothing(t *testing.T) {
	manifests, err := render(t, "1.37.0", "standby.enabled=false", "monitoring.podMonitor=true")
	require.NoError(t, err)
	assert.NotContains(t, manifests, "gpugraft-standby")
	assert.Contains(t, manifests, `{name: GPUGRAFT_STANDBY, value: "false"}`)
}

func TestChartRefusesUsualValuesThatCannotWork(t *testing.T) {
	_, err := render(t, "1.37.0", `--set-json={"image":{"digest":"abc"},"global":{"imageRegistry":"https://m.io"},"podLabels":{"app.kubernetes.io/name":"x"},
		"extraEnv":[{"name":"GPUGRAFT_LOG_LEVEL","value":"debug"},{"name":"GPUGRAFT_NVML_TIMEOUT","value":"5"}],
		"updateStrategy":{"rollingUpdate":{"maxSurge":1,"maxUnavailable":"5%"}},
		"nodePools":[{"name":"a","nodeSelector":{"a":"b"},"updateStrategy":{"rollingUpdate":{"maxSurge":"half"}}}]}`)
	for _, want := range []string{
		"image.digest must be sha256:", "global.imageRegistry must be a registry's host with no scheme", "podLabels must not have app.kubernetes.io/name",
		"GPUGRAFT_LOG_LEVEL; set the value log.level", "GPUGRAFT_NVML_TIMEOUT must be a duration",
		"exactly one of maxSurge and maxUnavailable", "'/nodePools/0/updateStrategy/rollingUpdate/maxSurge': maxSurge must be a number of nodes",
	} {
		assert.Contains(t, complaint(err), want)
	}
}
