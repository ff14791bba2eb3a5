package main

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/internal/doctor"
)

// runDoctor looks at a node that has nothing at all.
func runDoctor(t *testing.T, args ...string) (stdout, stderr *bytes.Buffer, err error) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	root := t.TempDir()
	stdout, stderr = &bytes.Buffer{}, &bytes.Buffer{}
	cmd := newDoctorCommand()
	cmd.SilenceErrors, cmd.SilenceUsage = true, true
	cmd.SetOut(stdout)
	cmd.SetErr(stderr)
	cmd.SetArgs(append([]string{"--node-name=node", "--host-root=" + root, "--state-dir=" + root, "--kubelet-dir=" + root, "--audit-log=" + root + "/audit.jsonl"}, args...))
	return stdout, stderr, cmd.ExecuteContext(t.Context())
}

func TestDoctorNamesBadSettings(t *testing.T) {
	for message, args := range map[string][]string{
		"--output must be text or json":        {"-o", "yaml"},
		"--timeout must be above zero":         {"--timeout=0s"},
		"--linger must not be negative":        {"--linger=-1s"},
		"--state-dir must be an absolute path": {"--state-dir=state"},
		"needs --cluster or --kubeconfig":      {"--context=other"},
		"does not go with --cluster":           {"--cluster", "--bundle=-"},
		"in a pod, use --bundle -":             {"--bundle=" + t.TempDir() + "/absent/bundle.tar.gz"},
	} {
		_, _, err := runDoctor(t, args...)
		assert.ErrorContains(t, err, message)
	}
}

func TestDoctorFailsWithItsReportAndItsBundle(t *testing.T) {
	stdout, stderr, err := runDoctor(t, "--output=json", "--bundle=-")
	assert.EqualError(t, err, "failed checks: kernel-modules, runtime, nri, kubelet")
	var report doctor.Report
	require.NoError(t, json.Unmarshal(stderr.Bytes(), &report))
	assert.Equal(t, doctor.Fail, report.Status)
	archive, err := gzip.NewReader(stdout)
	require.NoError(t, err)
	files, err := io.ReadAll(archive)
	require.NoError(t, err, "nothing may follow the archive")
	assert.Contains(t, string(files), stderr.String())

	manual, err := os.ReadFile("../../docs/doctor.md")
	require.NoError(t, err)
	for _, check := range report.Checks {
		assert.True(t, bytes.Contains(manual, []byte("`"+check.Name+"`")), "docs/doctor.md lacks the check %s", check.Name)
	}

	path := filepath.Join(t.TempDir(), "bundle.tar.gz")
	stdout, _, _ = runDoctor(t, "--bundle="+path)
	assert.Regexp(t, `FAIL +kubelet .*\n +remedy: `, stdout.String())
	info, err := os.Stat(path)
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), info.Mode())
}

func TestDoctorFindsTheClusterAsKubectlDoes(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/version" {
			http.NotFound(w, r)
			return
		}
		_, _ = io.WriteString(w, `{"gitVersion": "v1.33.4"}`)
	}))
	defer server.Close()
	kubeconfig := filepath.Join(t.TempDir(), "config")
	t.Setenv("KUBECONFIG", kubeconfig)
	stdout, _, err := runDoctor(t, "--cluster")
	assert.EqualError(t, err, "failed checks: api")
	assert.Contains(t, stdout.String(), "there is no kubeconfig")

	require.NoError(t, os.WriteFile(kubeconfig, fmt.Appendf(nil, "clusters: [{name: c, cluster: {server: %q}}]\ncontexts: [{name: test, context: {cluster: c}}]\n", server.URL), 0o600))
	stdout, _, err = runDoctor(t, "--cluster", "--context=test")
	assert.EqualError(t, err, "failed checks: dra")
	assert.Contains(t, stdout.String(), "Kubernetes v1.33.4 answers")

	stdout, _, _ = runDoctor(t)
	assert.Regexp(t, `skipped +api `, stdout.String(), "a node's check takes no kubeconfig unasked")
}
