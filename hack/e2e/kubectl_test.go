//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/audit"
)

// pluginDir is on the PATH of kubectl.
const pluginDir = "/run/lab/tmp/plugins"

func buildPlugin(t *testing.T) {
	require.NoError(t, checkout.Run(exec.CommandContext(t.Context(), "go", "build", "-ldflags=-s -w", "-o", node.Lab.NodePath(pluginDir)+"/", "../../cmd/kubectl-gpugraft")))
}

func (s scenario) tryPlugin(ctx context.Context, args ...string) (string, error) {
	output, err := node.Lab.Command(ctx, append([]string{"sh", "-c", `PATH=$0:$PATH exec kubectl gpugraft "$@"`, pluginDir}, args...)...).CombinedOutput()
	return string(output), err
}

// plugin waits until the output of kubectl gpugraft has a text, with its columns one space apart.
func (s scenario) plugin(text string, args ...string) (output string) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) (err error) {
		output, err = s.tryPlugin(ctx, append([]string{"--namespace", s.namespace}, args...)...)
		if output = strings.Join(strings.Fields(output), " "); !strings.Contains(output, text) {
			err = errors.Join(err, fmt.Errorf("kubectl gpugraft %v lacks %q: %s", args, text, output))
		}
		return err
	})
	return output
}

// why waits for a cause, and checks its wording.
func (s scenario) why(name, cause, text string, args ...string) string {
	s.t.Helper()
	output := s.plugin(`"cause":"`+cause+`"`, append(args, "why", name, "--output=json")...)
	var answer struct{ Reason, Remedy string }
	require.NoError(s.t, json.Unmarshal([]byte(output), &answer))
	s.t.Logf("%s: %s %s", name, answer.Reason, answer.Remedy)
	assert.Contains(s.t, answer.Reason+answer.Remedy, text, name)
	return output
}

// pending creates a pod that is not to run. A claim of its container is from the template of that name.
func (s scenario) pending(name string, c corev1.Container, edits ...func(*corev1.PodSpec)) {
	s.t.Helper()
	p := pod(name, c)
	for _, use := range c.Resources.Claims {
		p.Spec.ResourceClaims = append(p.Spec.ResourceClaims, corev1.PodResourceClaim{Name: use.Name, ResourceClaimTemplateName: &use.Name})
	}
	for _, edit := range edits {
		edit(&p.Spec)
	}
	require.NoError(s.t, create(s.t.Context(), node.kube.CoreV1().Pods(s.namespace).Create, p))
}

// unmet checks a claim that keeps its pod pending, as the real scheduler confirms.
func (s scenario) unmet(name string, claim resourceapi.DeviceClaim, cause, text string) {
	s.t.Helper()
	s.template(name, claim)
	s.pending(name, container("main", stay, name))
	s.shows(`"type": "PodScheduled"`, "pod", name)
	s.why(name, cause, text)
	assert.Empty(s.t, s.kubectl("--namespace", s.namespace, "get", "pod", name, "--output=jsonpath={.spec.nodeName}"))
	require.NoError(s.t, remove(s.t.Context(), node.kube.CoreV1().Pods(s.namespace).Delete, name, nil))
}

// tenant returns the flag for a user with the viewer role, who administers the namespace.
func (s scenario) tenant() string {
	s.kubectl("--namespace", s.namespace, "create", "rolebinding", "tenant", "--clusterrole=admin", "--user="+s.namespace)
	s.kubectl("create", "clusterrolebinding", s.namespace, "--clusterrole=gpugraft-viewer", "--user="+s.namespace)
	s.undo(func(ctx context.Context) error {
		return remove(ctx, node.kube.RbacV1().ClusterRoleBindings().Delete, s.namespace, nil)
	})
	return "--as=" + s.namespace
}

func TestPluginShowsWhatIsFreeAndWhyAPodIsPending(t *testing.T) {
	need(t, 36, "limits, partitions and device taints")
	buildPlugin(t)
	s := begin(t)
	kernel := s.useGPUs("H100:2,A100+MIG:1")
	other := s.sibling()
	other.run("secret", "gpu")
	attribute := func(name, value string) string {
		return fmt.Sprintf("device.attributes['%s'].%s == '%s'", driverName, name, value)
	}
	small := s.fragment()
	listed := s.plugin("ok 2x 1g.10gb, 5x 1g.5gb, 1x 1g.5gb+me, 1x 2g.10gb "+s.namespace+"/small-", "gpus")
	assert.Contains(t, listed, "ok nothing "+other.namespace+"/secret")
	assert.Contains(t, listed, "NVIDIA H100 80GB HBM3 ok whole -")

	s.unmet("model", oneGPU(attribute("productName", "H100")), "no-such-model", "NVIDIA H100 80GB HBM3")
	s.unmet("profile", devices(partition("gpu", "9g.9gb")), "no-such-profile", "3g.20gb")
	s.unmet("nothing", oneGPU(attribute("architecture", "Volta")), "selector", "matches the selector")
	s.unmet("typo", oneGPU(attribute("arch", "Hopper")), "selector", "no such key: arch")
	s.unmet("three", devices(request("gpu", 3)), "too-many", "more than 2")
	s.unmet("pair", devices(request("gpu", 2)), "taken", other.namespace+"/secret")
	s.unmet("half", devices(partition("gpu", "3g.20gb")), "fragmented", small)
	s.unmet("huge", shareOf("100Gi"), "too-large", "100Gi")
	apart := devices(request("gpu", 2))
	apart.Constraints = []resourceapi.DeviceConstraint{{MatchAttribute: new(resourceapi.FullyQualifiedName(driverName + "/uuid"))}}
	s.unmet("apart", apart, "constraint", "even if it were empty")
	classless := oneGPU()
	classless.Requests[0].Exactly.DeviceClassName = "gpu"
	s.unmet("classless", classless, "no-class", "named gpu")

	s.why(small, "none", "It runs")

	s.checkQuarantine(kernel)
	s.checkOtherCauses()
	s.checkTenant(other)
	s.checkNodeCommands(other, small)
}

// fragment leaves one small partition in each half of the card, and returns the name of one's pod.
func (s scenario) fragment() (name string) {
	s.template("small", devices(partition("gpu", "1g.5gb")))
	var pods []*corev1.Pod
	for i := range 7 {
		pods = append(pods, s.start(pod(fmt.Sprint("small-", i), container("main", stay, "small"))))
	}
	for _, p := range pods {
		s.gpus(p, "main")
		if device := s.record(p, audit.Inject).Devices[0].Device; strings.HasSuffix(device, "-0") || strings.HasSuffix(device, "-4") {
			name = p.Name
		} else {
			s.delete(p)
		}
	}
	return name
}

func (s scenario) checkQuarantine(kernel *sim.Kernel) {
	s.plugin("takes no new work", "quarantine", lab.NodeName, kernel.GPUs[1].UUID, "--reason", "fan; $(reboot) \x1b[2J")
	s.plugin(`fan; $(reboot) \x1b[2J`, "status", lab.NodeName)
	s.plugin("quarantined nothing", "gpus")
	s.unmet("sick", oneGPU(hasUUID(kernel.GPUs[1].UUID)), "device-taint", "gpugraft.io/quarantined")
	s.plugin("is cleared", "clear", lab.NodeName, "1")
	s.plugin("ok whole", "gpus")
}

func (s scenario) checkOtherCauses() {
	limited := withLimit(container("main", stay), 1)
	s.pending("plain", container("main", stay), func(p *corev1.PodSpec) { p.NodeSelector = map[string]string{"absent": "yes"} })
	s.why("plain", "no-request", "asks for no GPU")
	s.pending("orphan", container("main", stay, "absent"))
	s.why("orphan", "no-claim", "ResourceClaimTemplate named absent")
	s.pending("gated", limited, func(p *corev1.PodSpec) { p.SchedulingGates = []corev1.PodSchedulingGate{{Name: "example.com/queue"}} })
	s.why("gated", "gated", "example.com/queue")
	s.pending("elsewhere", limited, func(p *corev1.PodSpec) { p.NodeSelector = map[string]string{"nvidia.com/gpu.product": "Tesla-T4"} })
	s.why("elsewhere", "node-selector", "NVIDIA-H100-80GB-HBM3")
	s.pending("unknown", withResource(container("main", stay), "nvidia.com/h100", 1))
	s.why("unknown", "not-offered", "nvidia.com/h100")
	s.pending("pinned", container("main", stay, "gpu"), func(p *corev1.PodSpec) { p.NodeName = lab.NodeName })
	s.why("pinned", "node-name", "spec.nodeName")

	uncordon := func(ctx context.Context) error { _, err := kubectl(ctx, "", "uncordon", lab.NodeName); return err }
	s.undo(uncordon)
	s.kubectl("cordon", lab.NodeName)
	s.pending("cordoned", limited)
	s.why("cordoned", "node-taint", "node.kubernetes.io/unschedulable")
	s.kubectl("--namespace", s.namespace, "delete", "pods", "cordoned", "pinned", "--force")
	require.NoError(s.t, uncordon(s.t.Context()))

	poor := s.sibling()
	poor.kubectl("--namespace", poor.namespace, "create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=0,count/resourceclaims.resource.k8s.io=0")
	poor.shows(`"used"`, "quota", "gpus")
	poor.pending("claimant", container("main", stay, "gpu"))
	poor.why("claimant", "quota", "gpus")
	poor.apply(`{"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}, "spec": {"template": {"spec": {"restartPolicy": "Never",
		"containers": [{"name": "main", "image": "none", "resources": {"limits": {"nvidia.com/gpu": 1}}}]}}}}`)
	poor.why("job/train", "quota", "requests.nvidia.com/gpu")
	poor.kubectl("--namespace", poor.namespace, "delete", "job", "train")

	s.inject("set-timeslice", sim.Fault{Error: 1})
	s.template("sliced", withConfig(oneGPU(), slicedAt("Long")))
	unprepared := s.start(pod("unprepared", container("main", stay, "sliced")))
	s.why("unprepared", "prepare", "time slice")
	require.NoError(s.t, s.kernel().Inject("set-timeslice", sim.Fault{}))
	s.delete(unprepared)
	s.eventually(func(ctx context.Context) error { return gone(ctx, unprepared) })
}

func (s scenario) checkTenant(other scenario) {
	tenant := s.tenant()
	s.pending("waiting", container("main", stay, "pair"))
	said := s.why("waiting", "taken", "cannot see", tenant) + s.plugin("unknown "+s.namespace+"/small-", tenant, "gpus", "--output=wide") + s.plugin("small-", tenant, "gpus", "--output=json")
	for _, args := range [][]string{{"why", other.namespace + "/secret"}, {"status", lab.NodeName}, {"quarantine", lab.NodeName, "0"}, {"audit"}} {
		output, err := s.tryPlugin(s.t.Context(), append(args, tenant)...)
		assert.Error(s.t, err)
		assert.Contains(s.t, output, "is forbidden")
	}
	assert.NotContains(s.t, said, "secret")
	assert.NotContains(s.t, said, other.namespace)

	// A plain pod's account, even if it may see the drivers' pods.
	s.kubectl("--namespace", lab.Namespace, "create", "rolebinding", s.namespace, "--clusterrole=view", "--serviceaccount="+s.namespace+":default")
	s.undo(func(ctx context.Context) error {
		return node.kube.RbacV1().RoleBindings(lab.Namespace).Delete(ctx, s.namespace, metav1.DeleteOptions{})
	})
	s.eventually(func(ctx context.Context) error {
		output, err := s.tryPlugin(ctx, "audit", "--as=system:serviceaccount:"+s.namespace+":default")
		if err == nil || !strings.Contains(output, "pods/exec") || !strings.Contains(output, "lacks 1 of 1 nodes: "+lab.NodeName) {
			return fmt.Errorf("it was not refused: %s", output)
		}
		return nil
	})
}

func (s scenario) checkNodeCommands(other scenario, small string) {
	s.plugin("registration", "doctor", lab.NodeName)
	s.plugin(`"node": "`+lab.NodeName+`"`, "status", lab.NodeName, "--output=json")
	assert.NotContains(s.t, other.plugin("inject "+other.namespace+"/secret main", "audit", "--since=1h"), "small")
	s.plugin("partition "+s.namespace+"/"+small+" main", "audit", "held", "--pod="+small+",nobody")
	assert.Regexp(s.t, `"partitionHours":0\.\d+,"shareHours":0,`, s.plugin(`{"namespace":"`+s.namespace+`"`, "audit", "hours", "--output=json"))
}

// checkPlugin is for a node in device-plugin mode on which the pod victim has all four GPUs.
func (s scenario) checkPlugin() {
	buildPlugin(s.t)
	s.plugin("nvidia.com/gpu NVIDIA-A100-SXM4-40GB ok 0 of 4 "+s.namespace+"/victim (4)", "gpus")
	s.pending("waiting", withLimit(container("main", stay), 1))
	s.pending("greedy", withLimit(container("main", stay), 5))
	s.why("waiting", "taken", "/victim")
	s.why("waiting", "taken", "No node has enough", s.tenant())
	s.why("greedy", "too-many", "more than 4")
	s.kubectl("--namespace", s.namespace, "delete", "pods", "waiting", "greedy")
}
