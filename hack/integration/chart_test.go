package integration

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
)

var helmDir = sync.OnceValues(func() (string, error) {
	return checkout.Output(exec.CommandContext(context.Background(), "../tools/build.sh", "helm"))
})

// render runs the pinned Helm, which it builds if need be. It takes KEY=VALUE, and Helm's flags.
func render(t *testing.T, kubeVersion string, values ...string) (string, error) {
	t.Helper()
	dir, err := helmDir()
	require.NoError(t, err)
	args := []string{"template", "gpugraft", "../../deploy/helm/gpugraft", "--kube-version", kubeVersion}
	for _, value := range values {
		if !strings.HasPrefix(value, "--") {
			args = append(args, "--set")
		}
		args = append(args, value)
	}
	return checkout.Output(exec.CommandContext(t.Context(), dir+"/helm", args...))
}

func TestChartFollowsItsValuesAndTheCluster(t *testing.T) {
	manifests, err := render(t, "1.37.0", "driverName=gpu.example.com", "node.kubeletDir=/k/", "deviceClasses.extendedResourceName=")
	require.NoError(t, err)
	for _, want := range []string{"device.driver == 'gpu.example.com'", "path: /k/plugins/gpu.example.com,", "kind: MutatingAdmissionPolicy\n"} {
		assert.Contains(t, manifests, want)
	}
	assert.NotContains(t, manifests, "extendedResourceName")
}

// kubectl would start such a pod at once, and could never update it.
func TestTemplateLeavesOutTheTestPod(t *testing.T) {
	manifests, err := render(t, "1.37.0")
	require.NoError(t, err)
	assert.NotContains(t, manifests, "helm.sh/hook")
	assert.NotContains(t, manifests, "kind: Pod\n")
}

func TestChartEmitsWhatEachVersionServes(t *testing.T) {
	for version, want := range map[string]struct {
		api            string
		limits, policy bool
	}{
		"1.32.3": {api: "v1beta1"}, "1.33.0+k3s1": {api: "v1beta1"}, "1.34.0": {api: "v1", limits: true}, "1.35.2-gke.1": {api: "v1", limits: true},
		"1.36.0-eks-1": {"v1", true, true}, "1.37.2": {"v1", true, true},
	} {
		manifests, err := render(t, version)
		require.NoError(t, err)
		assert.Contains(t, manifests, "apiVersion: resource.k8s.io/"+want.api+"\nkind: DeviceClass", version)
		assert.Equal(t, want.limits, strings.Contains(manifests, "extendedResourceName"), version)
		assert.Equal(t, want.policy, strings.Contains(manifests, "MutatingAdmissionPolicy"), version)
	}
	_, err := render(t, "1.31.9")
	assert.ErrorContains(t, err, "needs Kubernetes 1.32 or later, and this cluster has v1.31.9")
}

func TestGuardIsNoLocalStorageAndCoversTheLimitsThatAreServed(t *testing.T) {
	policy, err := render(t, "1.37.0", "--show-only=templates/guard.yaml",
		"deviceClasses.extendedResourceName=example.com/gpu,deviceClasses.migResources={1g.10gb+me},guard.extraResources={example.com/h100}")
	require.NoError(t, err)
	assert.Contains(t, policy, `["example.com/gpu","nvidia.com/mig-1g.10gb.me","example.com/h100"]`)
	for _, text := range []string{policy, textOf(t, "../../deploy/examples/guard-by-hand.yaml")} {
		assert.Contains(t, text, "downwardAPI: ")
		assert.NotContains(t, text, "emptyDir: ")
	}
}

func TestExampleQuotaNamesEveryClassOfTheChart(t *testing.T) {
	manifests, err := render(t, "1.37.0", "--show-only=templates/deviceclasses.yaml", "shares=4")
	require.NoError(t, err)
	names := func(pattern, text string) (found []string) {
		for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
			found = append(found, match[1])
		}
		require.NotEmpty(t, found)
		return found
	}
	assert.ElementsMatch(t, names(`(?m)^  name: (\S+)`, manifests),
		names(`(\S+)\.deviceclass\.resource\.k8s\.io/devices: `, textOf(t, "../../deploy/examples/quotas/team.yaml")))
}

func TestChartMakesANamespaceOfItsOwnButNeverABuiltInOne(t *testing.T) {
	for flag, want := range map[string]struct {
		namespace string
		made      bool
	}{
		"--namespace=default": {"gpugraft", true}, "--namespace=gpus": {"gpus", true}, "--namespace=kube-system": {"kube-system", false},
		"namespace.name=default": {"default", false}, "namespace.create=false": {"gpugraft", false},
	} {
		manifests, err := render(t, "1.37.0", flag)
		require.NoError(t, err)
		for _, match := range regexp.MustCompile(`namespace: "(.*)"|serviceaccount:(.*):`).FindAllStringSubmatch(manifests, -1) {
			assert.Equal(t, want.namespace, match[1]+match[2], flag)
		}
		assert.Equal(t, want.made, strings.Contains(manifests, "pod-security.kubernetes.io/enforce: privileged"), flag)
	}
}

func TestPoolOverridesOnlyWhatItNames(t *testing.T) {
	manifests, err := render(t, "1.37.0", "--show-only=templates/daemonset.yaml", "node.stateDir=/state",
		`--set-json=nodePools=[{"name":"quiet","nodeSelector":{"a":"b"},"node":{"kubeletDir":"/k"},"audit":{"stdout":false}}]`)
	require.NoError(t, err)
	pool, rest, _ := strings.Cut(manifests, "\n---\n")
	for _, want := range []string{"name: gpugraft-quiet", `KUBELET_DIR, value: "/k"`, `STATE_DIR, value: "/state"`, "--audit-stdout=false", "--audit-max-files=5\n", "kubernetes.io/os: linux"} {
		assert.Contains(t, pool, want)
	}
	for _, want := range []string{`KUBELET_DIR, value: "/var/lib/kubelet"`, `STATE_DIR, value: "/state"`, "--audit-stdout=true", "operator: NotIn"} {
		assert.Contains(t, rest, want)
	}
}

func TestEachPoolHasItsOwnLayoutsSharesAndMPS(t *testing.T) {
	manifests, err := render(t, "1.32.0", "shares=memory", "excludeGPUs={0,0000:19:00.0}", `--set-json=nodePools=[{"name":"mps","nodeSelector":{"a":"b"},"shares":4,
		"mps":{"enabled":false},"health":{"enabled":false},"mig":{"layouts":[{"model":"A100 80GB","partitions":{"1g.10gb":2,"3g.40gb":1}}]}}]`)
	require.NoError(t, err)
	sets := map[string]string{}
	for document := range strings.SplitSeq(manifests, "\n---\n") {
		if match := regexp.MustCompile(`kind: DaemonSet\nmetadata:\n  name: (\S+)`).FindStringSubmatch(document); match != nil {
			require.NotContains(t, sets, match[1])
			sets[match[1]] = strings.Join(regexp.MustCompile(`"--[^"]*"`).FindAllString(document, -1), " ")
		}
	}
	assert.Equal(t, map[string]string{
		"gpugraft-mps": `"--mig-layout=A100 80GB=1g.10gb:2,3g.40gb:1" "--shares=4" "--exclude-gpus=0,0000:19:00.0" "--health-checks=false"`,
		"gpugraft":     `"--shares=memory" "--exclude-gpus=0,0000:19:00.0"`,
		"mps-gpugraft": "", "gpugraft-standby": "", "gpugraft-standby-mps": "",
	}, sets)
}

// Under --reuse-values, Helm gives the chart only the values that the earlier release had.
func TestValuesOfAnEarlierReleaseStillRender(t *testing.T) {
	manifests, err := render(t, "1.37.0", "mig=null,shares=null,mps=null,health=null,excludeGPUs=null,claimStatus=null,configPolicy=null,monitoring=null,extraEnv=null,updateStrategy=null,podLabels=null,commonLabels=null,image.digest=null,guard.extraResources=null,deviceClasses.migResources=null")
	require.NoError(t, err)
	assert.Contains(t, manifests, "name: gpugraft-mps\n")
	assert.Contains(t, manifests, "resourceclaims/status")
}

func TestChartRefusesTyposAndBadValues(t *testing.T) {
	const pools = "--set-json=nodePools="
	var wide []string
	for i := range 7 {
		wide = append(wide, fmt.Sprintf(`{"name":"p%d","nodeSelector":{"a":"%[1]d","b":"%[1]d"}}`, i))
	}
	for value, message := range map[string]string{
		"audit.maxfiles=3": "maxfiles", "log.format=xml": "/log/format", "node.stateDir=relative": "/node/stateDir",
		"resources.limit.cpu=1": "limit", "tolerations[0].efect=NoSchedule": "efect", "affinity.nodeAfinity.a=b": "nodeAfinity",
		"mig.profiles={1g5gb}": "/mig/profiles/0", "shares=1": "/shares", "shares=half": "/shares", "health.quietTime=15": "/health/quietTime",
		"excludeGPUs={first}": "/excludeGPUs/0", "mig.switchmode=true": "switchmode",
		`--set-json=mig.layouts=[{"model":"A100","partitions":{"1g.5gb":7,"2g.10gb":2}}]`: "has 9 partitions",
		`--set-json=mig.layouts=[{"model":"A100","partitions":{"small":1}}]`:              "small",
		pools + `[{"name":"a"}]`: "nodeSelector",
		pools + `[{"name":"a","nodeSelector":{"a":"b"},"node":{"kubeletdir":"/k"}}]`:            "kubeletdir",
		pools + `[{"name":"a","nodeSelector":{"a":"b"}},{"name":"a","nodeSelector":{"a":"c"}}]`: "the name a is used twice",
		pools + `[{"name":"a","nodeSelector":{"kubernetes.io/os":"windows"}}]`:                  "nodeSelector wants kubernetes.io/os=linux",
		pools + "[" + strings.Join(wide, ",") + "]":                                             "the limit is 64",
	} {
		_, err := render(t, "1.37.0", value)
		assert.Contains(t, complaint(err), message)
	}
}

func TestValuesMeanTheSameFromAnyEditor(t *testing.T) {
	renderText := func(text string) (string, error) {
		path := filepath.Join(t.TempDir(), "values.yaml")
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		return render(t, "1.37.0", "--values="+path)
	}
	files, _ := filepath.Glob("../../deploy/platforms/*.yaml")
	examples, _ := filepath.Glob("../../deploy/examples/values/*.yaml")
	require.NotEmpty(t, files)
	require.NotEmpty(t, examples)
	for _, file := range append(append(files, examples...), "../../deploy/helm/gpugraft/values.yaml", "../../deploy/platforms/gpu-operator/gpugraft.yaml") {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		want, err := renderText(string(text))
		require.NoError(t, err)
		got, err := renderText("\uFEFF" + strings.ReplaceAll(string(text), "\n", "\r\n"))
		require.NoError(t, err, file)
		assert.Equal(t, want, got, file)
	}
	for text, message := range map[string]string{
		`audit: {maxFiles: "5"}`: "'/audit/maxFiles': got string, want integer",
		`node: {stateDir: }`:     "'/node': missing property 'stateDir'",
		`image: {tag: 1.10}`:     "'/image/tag': got number, want string",
	} {
		_, err := renderText(text)
		assert.ErrorContains(t, err, message)
	}
}
