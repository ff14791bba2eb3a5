//go:build e2e

package e2e

import (
	"context"
	"flag"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

var programs = flag.String("programs", "", "folder with kueue, vc-scheduler, cluster-autoscaler, kube-state-metrics and prometheus, and with the first two's CRDs in crds")

const adminConfig = "/run/lab/etc/admin.kubeconfig"

func beginBeside(t *testing.T) scenario {
	if *programs == "" {
		t.Skip("it needs other projects' programs, so it runs only with -programs")
	}
	need(t, 36, "extended resources through DRA")
	s := begin(t)
	s.kubectl("apply", "--server-side", "--filename", filepath.Join(*programs, "crds"))
	s.kubectl("wait", "--for=condition=Established", "--all", "crds")
	return s
}

// beside runs a script beside the control plane until the test ends, with the programs on its path.
func (s scenario) beside(script string, args ...string) {
	s.t.Helper()
	log, err := os.Create(filepath.Join(s.t.TempDir(), "log"))
	require.NoError(s.t, err)
	cmd := node.Lab.Command(context.Background(), append([]string{"unshare", "--mount", "sh", "-ec", `export PATH=$0:$PATH KUBECONFIG=` + adminConfig + "; " + script, *programs}, args...)...)
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = log, log, &syscall.SysProcAttr{Setpgid: true}
	require.NoError(s.t, cmd.Start())
	s.t.Cleanup(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		_, _ = cmd.Wait(), log.Close()
		if text, _ := os.ReadFile(log.Name()); s.t.Failed() {
			s.t.Logf("%s", text[max(0, len(text)-5000):])
		}
	})
}
