//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/gpugraft/gpugraft/hack/lab"
)

// addNodes creates the Node objects of a platform. No kubelet stands behind them.
func (s scenario) addNodes(platform string) (nodes []corev1.Node, drop func()) {
	s.t.Helper()
	api := node.kube.CoreV1()
	for document := range strings.SplitSeq(s.read("hack/e2e/testdata/nodes/"+platform+".yaml"), "\n---\n") {
		var n corev1.Node
		require.NoError(s.t, yaml.UnmarshalStrict([]byte(document), &n))
		n.Status.Capacity = corev1.ResourceList{"cpu": resource.MustParse("8"), "memory": resource.MustParse("32Gi"), "pods": resource.MustParse("110")}
		require.NoError(s.t, create(s.t.Context(), api.Nodes().Create, &n))
		nodes = append(nodes, n)
	}
	undo := func(ctx context.Context) (err error) {
		for _, n := range nodes {
			err = errors.Join(err, remove(ctx, api.Nodes().Delete, n.Name, nil))
		}
		// Nobody else would finish off their pods for 40 s.
		return errors.Join(err, lab.Poll(ctx, patience, func(ctx context.Context) error {
			others := metav1.ListOptions{FieldSelector: "spec.nodeName!=" + lab.NodeName}
			if left, err := api.Pods(lab.Namespace).List(ctx, others); err != nil || len(left.Items) == 0 {
				return err
			}
			return errors.Join(errors.New("pods are left"), api.Pods(lab.Namespace).DeleteCollection(ctx, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}, others))
		}))
	}
	s.undo(undo)
	return nodes, func() { require.NoError(s.t, undo(s.t.Context())) }
}

// lands waits until each node has a pod of the DaemonSet that want names for it,
// and the DaemonSets wish for no others.
func (s scenario) lands(want map[string]string) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) error {
		sets, err := node.kube.AppsV1().DaemonSets(lab.Namespace).List(ctx, driverPods)
		pods, podsErr := node.kube.CoreV1().Pods(lab.Namespace).List(ctx, driverPods)
		if err = errors.Join(err, podsErr); err != nil {
			return err
		}
		desired, got := 0, map[string]string{}
		for _, set := range sets.Items {
			if set.Status.ObservedGeneration != set.Generation {
				return fmt.Errorf("%s has not been looked at", set.Name)
			}
			desired += int(set.Status.DesiredNumberScheduled)
		}
		for _, p := range pods.Items {
			if p.DeletionTimestamp == nil {
				got[p.Spec.NodeName] += p.OwnerReferences[0].Name
			}
		}
		if desired != len(want) || !maps.Equal(got, want) {
			return fmt.Errorf("%d pods are desired, and they are on %v, not on %v", desired, got, want)
		}
		return nil
	})
}

func TestI1PlatformValuesPlacePodsOnExactlyTheNVIDIANodes(t *testing.T) {
	s := begin(t)
	s.undo(reinstall)
	files, _ := filepath.Glob("../../deploy/platforms/*.yaml")
	require.NotEmpty(t, files)
	for _, file := range files {
		platform := strings.TrimSuffix(filepath.Base(file), ".yaml")
		s.upgrade("--values", lab.Checkout+"/deploy/platforms/"+platform+".yaml")
		s.lands(nil)
		nodes, drop := s.addNodes(platform)
		want := map[string]string{}
		for _, n := range nodes {
			if n.Annotations["gpugraft.test/expect"] == "driver" {
				want[n.Name] = "gpugraft"
			}
		}
		require.NotEmpty(t, want, platform)
		require.Less(t, len(want), len(nodes), platform)
		s.lands(want)
		drop()
	}
}

func TestI3DefaultsCoverEveryLinuxNodeAndPoolsSplitThem(t *testing.T) {
	s := begin(t)
	s.undo(reinstall)
	// The spot node matches both pools.
	s.upgrade("--set-json", `nodePools=[
		{"name": "spot", "nodeSelector": {"kubernetes.azure.com/scalesetpriority": "spot", "kubernetes.azure.com/accelerator": "nvidia"}, "node": {"kubeletDir": "/k"}},
		{"name": "gpu", "nodeSelector": {"kubernetes.azure.com/accelerator": "nvidia"}}]`)
	nodes, _ := s.addNodes("aks")
	want := map[string]string{lab.NodeName: "gpugraft"}
	for _, n := range nodes {
		if n.Labels[corev1.LabelOSStable] == "linux" {
			want[n.Name] = "gpugraft"
		}
	}
	require.Less(t, len(want), 1+len(nodes), "one of them has Windows")
	want["aks-nvidia"], want["aks-nvidia-spot"] = "gpugraft-gpu", "gpugraft-spot"
	s.lands(want)

	pods, err := node.kube.CoreV1().Pods(lab.Namespace).List(t.Context(), driverPods)
	require.NoError(t, err)
	for _, p := range pods.Items {
		assert.Equal(t, p.Spec.NodeName == "aks-nvidia-spot", slices.Contains(p.Spec.Containers[0].Env, corev1.EnvVar{Name: "GPUGRAFT_KUBELET_DIR", Value: "/k"}), p.Spec.NodeName)
	}
}
