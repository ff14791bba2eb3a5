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
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/gpugraft/gpugraft/hack/lab"
)

// labelled waits until the Node has some labels under nvidia.com, or for nil until it has none.
func (s scenario) labelled(want map[string]string) {
	s.t.Helper()
	s.nodeShows(func(n *corev1.Node) error {
		for key, value := range n.Labels {
			if want == nil && strings.HasPrefix(key, "nvidia.com/") {
				return fmt.Errorf("the Node still has the label %s=%s", key, value)
			}
		}
		for key, value := range want {
			if n.Labels["nvidia.com/"+key] != value {
				return fmt.Errorf("the Node's label %s is not %q: %v", key, value, n.Labels)
			}
		}
		return nil
	})
}

// labeller starts a pod that has the name and the volume of NVIDIA's labeller, or of Node Feature Discovery's worker.
func (s scenario) labeller(name, folder string) {
	p := pod(name, container(name, stay))
	p.Spec.Volumes = append(p.Spec.Volumes, corev1.Volume{Name: "features", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: folder}}})
	s.start(p)
}

func TestNodeHasTheLabelsOfItsGPUsUnlessAnotherSetsThem(t *testing.T) {
	s := begin(t)
	s.labelled(map[string]string{
		"gpu.product": "NVIDIA-H100-80GB-HBM3", "gpu.count": fmt.Sprint(len(s.kernel().GPUs)), "gpu.family": "hopper", "gpu.mode": "compute",
		"mig.capable": "true", "cuda.driver-version.full": s.kernel().Version,
	})
	s.undo(func(ctx context.Context) error {
		_, err := kubectl(ctx, "", "annotate", "node", lab.NodeName, "gpugraft.io/exclude-gpus-")
		return err
	})
	const folder = "/var/lib/node-feature-discovery/features.d"
	file := node.NodePath(folder + "/gpugraft")
	require.NoError(t, os.MkdirAll(node.NodePath(folder), 0o755))
	features := func(want string) {
		s.eventually(func(context.Context) error {
			if text, _ := os.ReadFile(file); !strings.Contains(string(text), want) || want == "" && len(text) > 0 {
				return fmt.Errorf("the file for Node Feature Discovery has %q, not %q", text, want)
			}
			return nil
		})
	}
	s.labeller("nfd-worker", folder)
	features("nvidia.com/gpu.product=NVIDIA-H100-80GB-HBM3\n")
	s.kubectl("annotate", "node", lab.NodeName, "gpugraft.io/exclude-gpus=0")
	features(fmt.Sprintf("nvidia.com/gpu.count=%d\n", len(s.kernel().GPUs)-1))

	s.labeller("gpu-feature-discovery", folder)
	features("")
	s.nodeShows(func(n *corev1.Node) error {
		if _, listed := n.Annotations["gpugraft.io/labels"]; listed || n.Labels["nvidia.com/gpu.product"] == "" {
			return errors.New("the labels have not been left to NVIDIA's labeller")
		}
		return nil
	})
	require.NoError(t, s.clear(t.Context()))
	s.kubectl("annotate", "node", lab.NodeName, "gpugraft.io/exclude-gpus-")
	s.labelled(map[string]string{"gpu.count": fmt.Sprint(len(s.kernel().GPUs))})
}

// checkLabelPolicy takes a client with the token of the driver's pod.
func (s scenario) checkLabelPolicy(client kubernetes.Interface) {
	_, err := node.kube.CoreV1().Nodes().Create(s.t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: s.namespace}, Spec: corev1.NodeSpec{Unschedulable: true}}, metav1.CreateOptions{})
	require.NoError(s.t, err)
	patch := func(name, text string) error {
		_, err := client.CoreV1().Nodes().Patch(s.t.Context(), name, types.MergePatchType, []byte(text), metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}})
		return err
	}
	const own = `{"metadata": {"labels": {"nvidia.com/gpu.count": "99", "nvidia.com/gpu.product": null}}}`
	assert.ErrorContains(s.t, patch(s.namespace, own), "only its own node")
	require.NoError(s.t, remove(s.t.Context(), node.kube.CoreV1().Nodes().Delete, s.namespace, nil))
	assert.NoError(s.t, patch(lab.NodeName, own))
	for _, other := range []string{
		`{"metadata": {"labels": {"nvidia.com/gpu.deploy.driver": "false"}}}`, `{"metadata": {"labels": {"kubernetes.io/os": null}}}`,
		`{"metadata": {"annotations": {"gpugraft.io/exclude-gpus": "0"}}}`, `{"metadata": {"finalizers": ["example.com/stay"]}}`, `{"spec": {"unschedulable": true}}`,
	} {
		assert.ErrorContains(s.t, patch(lab.NodeName, other), "only the labels of GPU Feature Discovery", other)
	}
}
