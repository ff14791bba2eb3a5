//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	draclient "k8s.io/dynamic-resource-allocation/client"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/claimstatus"
)

// The lab enforces the baseline Pod Security level, so each install has to label its namespace.
func TestInstallGuideWorksAsWritten(t *testing.T) {
	s := begin(t)
	s.undo(reinstall)
	page := s.guide("docs/install.md")
	require.ElementsMatch(t, slices.Collect(maps.Keys(page)), []string{
		"Install with Helm", "Install with kubectl", "Check", "Try a GPU", "Upgrade", "Uninstall with Helm", "Uninstall with kubectl", "Clean a node",
		"Upgrade after v1beta1 has gone", // In the test of a cluster upgrade.
		"Push the image",                 // The lab has no registry.
	})
	wipe := func() {
		s.follow(page, "Uninstall with Helm")
		s.kubectl("delete", "namespace", lab.Namespace)
	}
	wipe()

	assert.NotContains(t, s.follow(page, "Install with Helm"), "kubectl label")
	s.follow(page, "Check")
	assert.Regexp(t, `GPU-\S+ ran a kernel with CUDA 12\.4`, s.follow(page, "Try a GPU"))
	p, gpus := s.run("workload", "gpu")
	container := s.running(p, "main").id

	// The new checkout differs in its version, which the pods carry as a label.
	chart := node.Lab.NodePath(lab.Chart + "/Chart.yaml")
	released := s.read("deploy/helm/gpugraft/Chart.yaml")
	s.undo(func(context.Context) error { return os.WriteFile(chart, []byte(released), 0o644) })
	version := s.kubectl("--namespace", lab.Namespace, "get", "daemonset/gpugraft", `--output=jsonpath={.metadata.labels.app\.kubernetes\.io/version}`)
	_, err := node.Output(t.Context(), node.TagCommand("localhost/gpugraft:"+version, "localhost/gpugraft:99.0.0")...)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(chart, []byte(strings.ReplaceAll(released, version, "99.0.0")), 0o644))
	old := s.driver()
	s.follow(page, "Upgrade")
	s.driver(old)
	s.offered(driverName, len(s.kernel().GPUs))
	assert.Contains(t, s.follow(page, "Check"), driverName)

	wipe()
	_, err = findDriver(t.Context())
	require.Error(t, err, "the driver has gone")
	output, _ := s.exec(p, "main", "nvidia-smi -L")
	assert.Contains(t, output, gpus[0])
	assert.Equal(t, container, s.running(p, "main").id, "the workload ran throughout")

	s.follow(page, "Install with kubectl")
	s.follow(page, "Check")
	s.crash(p, "main")
	assert.Equal(t, gpus, s.reports(p, "main", 2)[1].GPUs)
	assert.Empty(t, s.records(p, audit.Missed))
	require.NoError(t, s.clear(t.Context()))
	require.NoError(t, verify(t.Context(), s.workloads))
	s.containers = nil

	s.follow(page, "Uninstall with kubectl")
	s.labelled(nil)
	assert.NotContains(t, s.kubectl("get", "--output=name", "namespaces,clusterroles,clusterrolebindings,validatingadmissionpolicies,deviceclasses"), "gpu")
	_, err = node.Output(t.Context(), "bash", "-euc", page["Clean a node"])
	require.NoError(t, err)
	for _, pattern := range []string{stateDir, runDir, "/var/lib/kubelet/plugins/" + driverName, "/var/lib/kubelet/plugins_registry/*"} {
		left, _ := filepath.Glob(node.NodePath(pattern))
		assert.Empty(t, left)
	}
}

func TestTutorialWorksAsWritten(t *testing.T) {
	need(t, 34, "the API of the examples")
	s := begin(t)
	page := s.guide("docs/tutorial.md")
	require.Len(t, page, 8, "two sections start and stop the lab")
	s.undo(func(ctx context.Context) error {
		_, err := kubectl(ctx, "", "delete", "namespace", "tutorial", "--ignore-not-found")
		return err
	})
	assert.Contains(t, s.follow(page, "See what the node offers"), s.kernel().GPUs[0].UUID)
	uuid := regexp.MustCompile(`UUID: (GPU-\S+)\)`).FindAllStringSubmatch(s.follow(page, "Run a pod with a GPU"), -1)
	require.Len(t, uuid, 1)
	assert.Regexp(t, uuid[0][1]+` +ok +tutorial/my-gpu`, s.follow(page, "Find out who has which GPU"))
	assert.Regexp(t, `quarantine(?s:.*)is cleared`, s.follow(page, "Take a GPU out of service"))
	assert.Regexp(t, `inject(?s:.*)start(?s:.*)stop`, s.follow(page, "Delete the pod and read the audit log"))
	assert.Regexp(t, `(?i)ok +nvml`, s.follow(page, "Check the node"))
}

// asDriver returns a client with the driver's account, and a token that is bound to an object.
func (s scenario) asDriver(bound *authenticationv1.BoundObjectReference) kubernetes.Interface {
	token, err := node.kube.CoreV1().ServiceAccounts(lab.Namespace).CreateToken(s.t.Context(), "gpugraft",
		&authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{BoundObjectRef: bound}}, metav1.CreateOptions{})
	require.NoError(s.t, err)
	config := rest.CopyConfig(node.config)
	config.BearerToken = token.Status.Token
	return kubernetes.NewForConfigOrDie(config)
}

func TestOwnNodePoliciesKeepEachPodToItsNode(t *testing.T) {
	s := begin(t)
	pods, err := node.kube.CoreV1().Pods(lab.Namespace).List(t.Context(), driverPods)
	require.NoError(t, err)
	own := pods.Items[0]
	slice := func(driver, nodeName string) *resourceapi.ResourceSlice {
		return &resourceapi.ResourceSlice{ObjectMeta: metav1.ObjectMeta{Name: s.namespace}, Spec: resourceapi.ResourceSliceSpec{
			Driver: driver, NodeName: &nodeName, Pool: resourceapi.ResourcePool{Name: nodeName, ResourceSliceCount: 1},
		}}
	}
	client := s.asDriver(&authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: own.Name, UID: own.UID})
	api := draclient.New(client).ResourceSlices()
	dryRun := metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}
	const refusal = "gpugraft on lab may write only the ResourceSlices of gpu.nvidia.com for that node"

	_, err = api.Create(t.Context(), slice(driverName, lab.NodeName), dryRun)
	assert.NoError(t, err)
	_, err = api.Create(t.Context(), slice(driverName, "other"), dryRun)
	assert.ErrorContains(t, err, refusal)
	_, err = api.Create(t.Context(), slice("other.example.com", lab.NodeName), dryRun)
	assert.ErrorContains(t, err, refusal)
	_, err = draclient.New(s.asDriver(nil)).ResourceSlices().Create(t.Context(), slice(driverName, lab.NodeName), dryRun)
	assert.ErrorContains(t, err, "only with the token of a pod on a node")

	others, err := node.dra.ResourceSlices().Create(t.Context(), slice(driverName, "other"), metav1.CreateOptions{})
	require.NoError(t, err)
	s.undo(func(ctx context.Context) error {
		return remove(ctx, node.dra.ResourceSlices().Delete, others.Name, nil)
	})
	_, err = api.Update(t.Context(), others, metav1.UpdateOptions{})
	assert.ErrorContains(t, err, refusal)
	assert.ErrorContains(t, api.Delete(t.Context(), others.Name, metav1.DeleteOptions{}), refusal)

	assert.ErrorContains(t, client.CoreV1().Pods(lab.Namespace).Delete(t.Context(), own.Name, metav1.DeleteOptions{DryRun: dryRun.DryRun}), "only the MPS pod of its own node")
	s.checkLabelPolicy(client)
	s.claim("theirs", oneGPU())
	s.run("tenant", "theirs")
	claims, writer := draclient.New(client).ResourceClaims(s.namespace), claimstatus.Writer{Client: client}
	s.eventually(func(ctx context.Context) error {
		claim, err := claims.Get(ctx, "theirs", metav1.GetOptions{})
		if err == nil {
			claim.Status.ReservedFor = nil
			_, err = writer.Update(ctx, claim, metav1.UpdateOptions{DryRun: dryRun.DryRun})
		}
		if apierrors.IsConflict(err) {
			return err
		}
		assert.Regexp(t, "only the status.devices|resourceclaims/binding", fmt.Sprint(err)) // From 1.36 the API server is first.
		return nil
	})
}
