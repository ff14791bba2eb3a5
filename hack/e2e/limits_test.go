//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
)

const configLabel = "nvidia.com/device-plugin.config"

// pluginValues has a config for each way of sharing.
const pluginValues = `mode: device-plugin
devicePlugin:
  config:
    default: whole
    map:
      whole: "version: v1"
      sliced: {sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 4}]}}}
      renamed: |
        version: v1
        flags: {failOnInitError: true}
        sharing:
          timeSlicing:
            renameByDefault: true
            failRequestsGreaterThanOne: true
            resources: [{name: nvidia.com/gpu, replicas: 2}]
      mps: |
        flags: {plugin: {sharedDevicesAllocationPolicy: packed}}
        sharing: {mps: {resources: [{name: nvidia.com/gpu, replicas: 4}]}}
`

// devicePluginMode begins a rollout to that mode, which lasts until the test ends.
func (s scenario) devicePluginMode(args ...string) {
	s.t.Helper()
	const values = "/run/lab/tmp/device-plugin.yaml"
	require.NoError(s.t, os.WriteFile(node.Lab.NodePath(values), []byte(pluginValues), 0o644))
	s.undo(func(ctx context.Context) error {
		_, err := kubectl(ctx, "", "label", "node", lab.NodeName, configLabel+"-")
		return errors.Join(err, s.clear(ctx), reinstall(ctx))
	})
	s.upgrade(append(args, "--values", values, "--values", lab.Checkout+"/deploy/examples/values/layouts.yaml")...)
	s.byKubelet = true
}

func (s scenario) pickConfig(name string) {
	s.t.Helper()
	s.kubectl("label", "--overwrite", "node", lab.NodeName, configLabel+"="+name)
}

// nodeShows waits until the Node passes a check.
func (s scenario) nodeShows(check func(*corev1.Node) error) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) error {
		n, err := node.kube.CoreV1().Nodes().Get(ctx, lab.NodeName, metav1.GetOptions{})
		if err != nil {
			return err
		}
		return check(n)
	})
}

func (s scenario) allocatable(name corev1.ResourceName, want int) {
	s.t.Helper()
	s.nodeShows(func(n *corev1.Node) error {
		if amount := n.Status.Allocatable[name]; amount.Value() != int64(want) {
			return fmt.Errorf("the Node offers %s %s, not %d", &amount, name, want)
		}
		return nil
	})
}

func withResource(c corev1.Container, name corev1.ResourceName, count int64) corev1.Container {
	c.Resources.Limits = corev1.ResourceList{name: *resource.NewQuantity(count, resource.DecimalSI)}
	return c
}

// admitted returns the UUIDs that the kubelet has allocated to a container, with none of the driver's code.
func admitted(p *corev1.Pod, c corev1.Container) (uuids []string, err error) {
	var checkpoint struct {
		Data struct {
			PodDeviceEntries []struct {
				PodUID, ContainerName string
				DeviceIDs             map[string][]string
			}
		}
	}
	text, err := os.ReadFile(node.NodePath("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"))
	if err = errors.Join(err, json.Unmarshal(text, &checkpoint)); err != nil {
		return nil, err
	}
	for _, entry := range checkpoint.Data.PodDeviceEntries {
		for _, ids := range entry.DeviceIDs {
			for _, id := range ids {
				if uuid, _, _ := strings.Cut(id, "::"); entry.PodUID == string(p.UID) && entry.ContainerName == c.Name && !slices.Contains(uuids, uuid) {
					uuids = append(uuids, uuid)
				}
			}
		}
	}
	if len(uuids) == 0 && p.Status.Phase != corev1.PodFailed {
		return nil, fmt.Errorf("the kubelet has not admitted pod %s", p.Name)
	}
	return uuids, nil
}
