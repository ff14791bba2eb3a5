//go:build e2e

package e2e

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/doctor"
)

// The ways to start doctor.
var (
	inDriverPod = []string{"kubectl", "--namespace", lab.Namespace, "exec", "daemonset/gpugraft", "--", "gpugraft", "doctor"}
	inDoctorPod = []string{"kubectl", "--namespace", "gpugraft-doctor", "exec", "gpugraft-doctor", "--", "gpugraft", "doctor"}
)

// bareDoctor copies the binary out of the driver's image.
func (s scenario) bareDoctor(args ...string) []string {
	s.t.Helper()
	const binary = "/run/lab/tmp/gpugraft"
	_, err := node.Output(s.t.Context(), "cp", fmt.Sprintf("/proc/%d/exe", s.driver().PID), binary)
	require.NoError(s.t, err)
	return append([]string{"env", sim.StateVariable + "=/run/lab/sim/state", binary, "doctor"}, args...)
}

// diagnosis waits until doctor gives each verdict, written as "name status: part of the detail".
func (s scenario) diagnosis(command []string, verdicts ...string) (found doctor.Report) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) error {
		output, err := node.Command(ctx, slices.Concat(command, []string{"--output=json"})...).Output()
		if found = (doctor.Report{}); json.Unmarshal(output, &found) != nil {
			return fmt.Errorf("no report: %w", err)
		}
		require.Equal(s.t, found.Status == doctor.Fail, err != nil, "the exit status of\n%s", output)
		for _, verdict := range verdicts {
			head, detail, _ := strings.Cut(verdict, ": ")
			if !slices.ContainsFunc(found.Checks, func(r doctor.Result) bool {
				return r.Name+" "+string(r.Status) == head && strings.Contains(r.Detail, detail)
			}) {
				return fmt.Errorf("no %q in\n%s", verdict, output)
			}
		}
		return nil
	})
	return found
}

// bugReport returns a bundle's files as one text, each after its name.
func (s scenario) bugReport(command []string) string {
	s.t.Helper()
	output, _ := node.Command(s.t.Context(), slices.Concat(command, []string{"--bundle=-"})...).Output()
	unzipped, err := gzip.NewReader(bytes.NewReader(output))
	require.NoError(s.t, err)
	var text strings.Builder
	for archive := tar.NewReader(unzipped); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return text.String()
		}
		require.NoError(s.t, err)
		text.WriteString("\n== " + header.Name + "\n")
		_, err = io.Copy(&text, archive)
		require.NoError(s.t, err)
	}
}

func TestDoctorInTheDriversPodPassesAndItsBundleHasNoSecret(t *testing.T) {
	s := begin(t)
	const secret = "planted-in-env-and-log"
	main := container("main", `echo "$PASSWORD"; `+stay, "gpu")
	main.Env = append(main.Env, corev1.EnvVar{Name: "PASSWORD", Value: secret}, corev1.EnvVar{Name: "LD_LIBRARY_PATH", Value: "/" + secret})
	p := s.start(pod("tenant", main))
	uuid := s.gpus(p, "main")[0]

	healthy := s.diagnosis(inDriverPod, "kernel-modules ok", "driver-root ok: /run/nvidia/driver", "staging ok: are staged", "nvml ok: 8 GPUs",
		"runtime ok", "nri ok", "api ok", "dra ok", "kubelet ok", "registration ok", "rivals ok: no device plugin", "audit-log ok", "driver ok")
	assert.NoError(t, healthy.Err())
	verdict := map[bool]string{true: " ok", false: " warn"}
	gated, late := verdict[node.since(partitionable)], verdict[node.since(36)]
	s.diagnosis(inDriverPod, "partitions"+gated, "device-taints"+gated, "shares"+gated, "extended-resources"+late, "admission-policies"+late)

	text := s.bugReport(inDriverPod)
	for _, want := range []string{
		"/doctor.json", "NVRM version", "/store/pods/" + string(p.UID), "/cluster/slices/", "/runtime/runtime.json", "/logs/gpugraft-", "Found the GPUs", `"event":"inject"`, uuid,
	} {
		assert.Contains(t, text, want)
	}
	token, err := node.Output(t.Context(), "cat", fmt.Sprintf("/proc/%d/root/var/run/secrets/kubernetes.io/serviceaccount/token", s.driver().PID))
	require.NoError(t, err)
	for _, unwanted := range []string{secret, token, "PRIVATE KEY"} {
		assert.NotContains(t, text, unwanted)
	}

	mend := s.breakDisk(stateDir+"/claims", full)
	s.diagnosis(inDriverPod, "store fail: is full")
	mend()
	mend = s.breakDisk(filepath.Dir(auditLog), readOnly)
	s.diagnosis(inDriverPod, "audit-log fail: is read-only")
	s.unready(s.driver().get, "the audit log cannot be written")
	mend()
	mend = s.breakDisk(stateDir+"/driver", noExec)
	s.diagnosis(inDriverPod, "staging fail: noexec")
	mend()
}

func TestDoctorOnTheNodeNamesWhatIsDown(t *testing.T) {
	s := begin(t)
	bare := s.bareDoctor()
	assert.NoError(t, s.diagnosis(bare, "api skipped", "nvml ok", "registration ok").Err())

	start := s.stop(lab.Runtime)
	s.diagnosis(bare, "runtime fail: connection refused", "nri fail", "kubelet ok", "nvml ok")
	start()
	s.driverReady()

	start = s.stop(lab.Kubelet)
	s.diagnosis(slices.Concat(bare, []string{"--kubeconfig=/run/lab/etc/admin.kubeconfig"}), "kubelet fail: no kubelet runs", "runtime ok", "dra ok")
	start()
	s.driverReady()

	kernel := s.kernel()
	s.undo(func(ctx context.Context) error { _, err := kubectl(ctx, "", "uncordon", lab.NodeName); return err })
	s.kubectl("cordon", lab.NodeName)
	s.eventually(func(context.Context) error { return kernel.Unload() })
	s.undo(func(ctx context.Context) error {
		return errors.Join(kernel.Load(), lab.Poll(ctx, patience, driverIsReady))
	})
	s.diagnosis(bare, "kernel-modules fail: not loaded", "nvml skipped")
	s.offered(driverName, 0)
}

func TestDoctorsOwnPodTellsAnAbsentDriverFromOneThatCrashes(t *testing.T) {
	s := begin(t)
	s.undo(reinstall)
	s.removeDriver()
	manifest := s.read("deploy/doctor.yaml")
	s.undo(func(ctx context.Context) error {
		_, err := kubectl(ctx, manifest, "delete", "--wait=false", "--filename=-")
		return err
	})
	_, err := kubectl(t.Context(), manifest, "apply", "--filename=-")
	require.NoError(t, err)
	absent := s.diagnosis(inDoctorPod, "driver skipped: not installed", "registration skipped", "nvml ok: 8 GPUs", "nri ok", "kubelet ok", "dra ok")
	assert.NoError(t, absent.Err())
	if node.since(36) {
		s.diagnosis(inDoctorPod, "partitions ok", "extended-resources ok")
	}
	s.eventually(func(ctx context.Context) error {
		log, err := kubectl(ctx, "", "--namespace=gpugraft-doctor", "logs", "gpugraft-doctor")
		if err == nil && !strings.Contains(log, "NVML lists 8 GPUs") {
			err = fmt.Errorf("the pod's log has no report: %q", log)
		}
		return err
	})
	s.eventually(func(ctx context.Context) error {
		_, err := kubectl(ctx, fmt.Sprintf(`{"apiVersion": "resource.k8s.io/%s", "kind": "DeviceClass", "metadata": {"name": "by-doctor"}, "spec": {}}`, map[bool]string{true: "v1", false: "v1beta1"}[node.since(34)]),
			"create", "--as=system:serviceaccount:gpugraft-doctor:gpugraft-doctor", "--filename=-")
		if err == nil {
			s.kubectl("delete", "deviceclass", "by-doctor") // A new policy takes a moment to hold.
		} else if strings.Contains(err.Error(), "only dry runs") {
			return nil
		}
		return errors.Join(errors.New("doctor's account is not kept to dry runs"), err)
	})

	record := node.NodePath(stateDir + "/pods/torn.json")
	require.NoError(t, errors.Join(os.MkdirAll(filepath.Dir(record), 0o700), os.WriteFile(record, []byte(`{"sha256":`), 0o600)))
	s.undo(func(context.Context) error { return os.RemoveAll(record) })
	s.diagnosis(inDoctorPod, "store fail: torn.json: damaged record")
	require.NoError(t, os.Remove(record))

	setEnv := []string{"--namespace", lab.Namespace, "set", "env", "daemonset/gpugraft"}
	s.undo(func(ctx context.Context) error {
		_, err := kubectl(ctx, "", append(setEnv, "GPUGRAFT_NVML_SCAN_INTERVAL-")...)
		return err
	})
	s.kubectl(append(setEnv, "GPUGRAFT_NVML_SCAN_INTERVAL=1ms")...)
	require.NoError(t, patchDaemonSet(t.Context(), "gpugraft", `{"spec":{"nodeSelector":{"away":null}}}`))
	const cause = "--nvml-scan-interval must be at least 1s"
	s.diagnosis(inDoctorPod, "driver fail: "+cause, "registration fail", "nvml ok")
	assert.Contains(t, s.bugReport(inDoctorPod), "stderr F gpugraft: "+cause)
}

func TestDoctorListsTheClustersWorkloadsThatWouldBreak(t *testing.T) {
	s := begin(t)
	s.admitBadConfig() // As before the install.
	s.template("typo", withConfig(oneGPU(), `{"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "shareing": {}}`))
	s.apply(`apiVersion: apps/v1
kind: Deployment
metadata: {name: shared}
spec:
  replicas: 2
  selector: {matchLabels: {app: shared}}
  template:
    metadata: {labels: {app: shared}}
    spec: {containers: [{name: main, image: ` + lab.WorkloadImage + `, resources: {limits: {nvidia.com/gpu.shared: 1}}}]}
`)
	s.undo(func(ctx context.Context) error {
		return remove(ctx, node.kube.AppsV1().Deployments(s.namespace).Delete, "shared", nil)
	})
	command := s.bareDoctor("--cluster")
	s.eventually(func(context.Context) error {
		var listed []string
		for _, w := range s.diagnosis(command, "workloads fail: would break").Workloads {
			if w.Namespace == s.namespace {
				listed = append(listed, fmt.Sprint(w.Kind, " ", w.Name, " ", w.Pods, " ", w.Problems[0].Name))
			}
		}
		if !slices.Equal(listed, []string{"Deployment shared 2 other-resource", "ResourceClaimTemplate typo 0 config"}) {
			return fmt.Errorf("doctor lists %q", listed)
		}
		return nil
	})
}
