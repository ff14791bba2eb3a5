package integration

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/internal/doctor"
)

func (c *clinic) bugReport() map[string]string {
	report, parts := c.examine()
	var packed bytes.Buffer
	require.NoError(c.t, doctor.WriteBundle(c.t.Context(), &packed, c.limit, report, parts))
	unzipped, err := gzip.NewReader(&packed)
	require.NoError(c.t, err)
	files := map[string]string{}
	for archive := tar.NewReader(unzipped); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		require.NoError(c.t, err)
		data, err := io.ReadAll(archive)
		require.NoError(c.t, err)
		files[strings.TrimPrefix(header.Name, "gpugraft-doctor/")] = string(data)
	}
}

func TestDoctorsBundleHasWhatItListsAndNoSecret(t *testing.T) {
	const secret = "PLANTED"
	c := newClinic(t)
	c.record("claims/a.json", `{"version":1}`)
	c.write(clinicAudit, `{"seq":1}`+"\n")
	c.write("/etc/containerd/config.toml", `[plugins."io.containerd.nri.v1.nri"]
  plugin_request_timeout = "5s" # PLANTED
  token = "PLANTED"
[plugins."io.containerd.grpc.v1.cri".registry.configs."example.com".auth]
  password = "PLANTED"
  disable = "PLANTED"
`)
	c.cri.config = `{"registry": {"auths": {"example.com": {"password": "PLANTED"}}}}`
	for _, name := range []string{"/proc/cmdline", "/proc/1/environ", clinicKubelet + "/kubeconfig", clinicKubelet + "/config.json", clinicState + "/notes.json", "/clinic/log/other.log", "/etc/shadow"} {
		c.write(name, secret)
	}
	require.NoError(t, os.Symlink(c.path("/etc/shadow"), c.path(clinicState+"/claims/link.json")))
	c.addPod("tenant", "tenant")
	c.addRun("tenant", "gpugraft", secret, 0)
	c.addRun("gpugraft-abcde", "sidecar", secret, 0)
	annotated := metav1.ObjectMeta{Name: "ours", Annotations: map[string]string{"token": secret}}
	c.editNode(func(n *corev1.Node) { n.Annotations = annotated.Annotations })
	c.add(
		&resourceapi.ResourceSlice{ObjectMeta: annotated, Spec: resourceapi.ResourceSliceSpec{Driver: "gpu.nvidia.com"}},
		&resourceapi.ResourceSlice{ObjectMeta: metav1.ObjectMeta{Name: secret}, Spec: resourceapi.ResourceSliceSpec{Driver: "nic.example.com"}},
		&corev1.Pod{ObjectMeta: annotated, Spec: corev1.PodSpec{Containers: []corev1.Container{{Env: []corev1.EnvVar{{Name: "TOKEN", Value: secret}}}}}},
	)

	files := c.bugReport()
	assert.ElementsMatch(t, []string{
		"doctor.json", "version.txt", "missing.txt", "runtime/runtime.json", "audit/audit.jsonl", "store/claims/a.json",
		"kernel/proc/devices", "kernel/proc/driver/nvidia/version", "kernel/proc/driver/nvidia/params",
		"kernel/proc/driver/nvidia/gpus/0000:19:00.0/information", "kernel/proc/driver/nvidia/gpus/0000:1a:00.0/information",
		"driver/readyz.txt", "driver/status.json", "driver/metrics.txt", "logs/gpugraft-abcde.0.log", "cluster/versions.json", "cluster/slices/ours.json",
	}, slices.Collect(maps.Keys(files)))
	assert.Contains(t, files["runtime/runtime.json"], `"value": "5s"`)
	assert.Equal(t, "answer to /status\n", files["driver/status.json"])
	assert.Empty(t, files["missing.txt"])
	for name, text := range files {
		assert.NotContains(t, text, secret, name)
	}
}

func TestDoctorsBundleKeepsToItsLimitsAndSaysWhatItLacks(t *testing.T) {
	c := newClinic(t)
	c.killDriver()
	c.write(clinicAudit, strings.Repeat("a record\n", doctor.MaxFileSize/4)+"the last\n")
	require.NoError(t, unix.Mkfifo(c.path(clinicAudit+".1"), 0o600))
	for i := range 6 {
		c.write(fmt.Sprint(clinicState, "/damaged/", i, ".json"), strings.Repeat("x", doctor.MaxFileSize))
	}
	files := c.bugReport()
	log := files["audit/audit.jsonl"]
	assert.LessOrEqual(t, len(log), doctor.MaxFileSize)
	assert.True(t, strings.HasPrefix(log, "a record\n") && strings.HasSuffix(log, "the last\n"))
	assert.Contains(t, slices.Collect(maps.Keys(files)), "store/damaged/3.json")
	assert.NotContains(t, slices.Collect(maps.Keys(files)), "store/damaged/4.json")
	for _, reason := range []string{"audit.jsonl.1 is not a regular file", "driver: no driver answers", "4.json and all after it are past the limit"} {
		assert.Contains(t, files["missing.txt"], reason)
	}
}
