//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// examples returns the paths of those that this cluster can run with no other driver.
func examples(t *testing.T) []string {
	folder := "deploy/examples/"
	if !node.since(34) {
		folder += "v1beta1/"
	}
	paths, _ := filepath.Glob("../../" + folder + "*.yaml")
	require.NotEmpty(t, paths)
	for i, path := range paths {
		paths[i] = folder + filepath.Base(path)
	}
	return slices.DeleteFunc(paths, func(path string) bool { return strings.HasSuffix(path, "/limit.yaml") && !node.since(36) })
}

// logs waits for a pod's success, and returns what each of its containers wrote.
func (s scenario) logs(name string) (logs []string) {
	s.t.Helper()
	pods := node.kube.CoreV1().Pods(s.namespace)
	p, err := pods.Get(s.t.Context(), name, metav1.GetOptions{})
	require.NoError(s.t, err)
	s.phase(p, corev1.PodSucceeded)
	for _, c := range p.Spec.Containers {
		log, err := pods.GetLogs(name, &corev1.PodLogOptions{Container: c.Name}).DoRaw(s.t.Context())
		require.NoError(s.t, err)
		logs = append(logs, string(log))
	}
	return logs
}

// printed waits until a container has written the given text, and returns all that it has.
func (s scenario) printed(pod, container, text string) string {
	s.t.Helper()
	var log []byte
	s.eventually(func(ctx context.Context) (err error) {
		log, err = node.kube.CoreV1().Pods(s.namespace).GetLogs(pod, &corev1.PodLogOptions{Container: container}).DoRaw(ctx)
		if err == nil && !strings.Contains(string(log), text) {
			err = fmt.Errorf("container %s of pod %s has written %q, without %q", container, pod, log, text)
		}
		return err
	})
	return string(log)
}

func TestExamplesRunAsTheyStand(t *testing.T) {
	s := begin(t)
	for _, example := range examples(t) {
		s.apply(s.read(example))
	}
	for _, example := range examples(t) {
		for _, log := range s.logs(strings.TrimSuffix(filepath.Base(example), ".yaml")) {
			assert.Contains(t, log, "NVIDIA H100", example)
		}
	}
}

func TestExamplesMeanTheSameFromAnyEditor(t *testing.T) {
	s := begin(t)
	stored := func(manifest string) (string, error) {
		output, err := kubectl(t.Context(), manifest, "--namespace", s.namespace, "create", "--dry-run=server", "--filename=-", "--output=jsonpath={.spec}")
		return regexp.MustCompile(`kube-api-access-\w+`).ReplaceAllString(output, ""), err
	}
	for _, example := range examples(t) {
		text := s.read(example)
		want, err := stored(text)
		require.NoError(t, err)
		got, err := stored("\uFEFF" + strings.ReplaceAll(text, "\n", "\r\n"))
		require.NoError(t, err, example)
		assert.Equal(t, want, got, example)

		if got, err = stored(regexp.MustCompile(`(?m): (\d+)$`).ReplaceAllString(text, `: "$1"`)); err != nil {
			assert.Regexp(t, `string into .*count of type int`, err.Error())
		} else {
			assert.Equal(t, want, got, example)
		}
	}
}
