package mps

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/hack/nvidia"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/filelock"
)

// folderVariable makes the test binary a supervisor, which can be frozen by itself.
const folderVariable = "GPUGRAFT_TEST_SUPERVISE"

func TestMain(m *testing.M) {
	if dir := os.Getenv(folderVariable); dir != "" {
		logrus.Fatal(Supervisor{FolderIn(dir), logrus.StandardLogger()}.Run(context.Background()))
	}
	m.Run()
}

func testFrozenSupervisor(t *testing.T, root nvidia.Root) {
	staged := newNode(t, root)
	f, order := FolderIn(t.TempDir()), staged.order(0)
	supervisor := exec.CommandContext(t.Context(), os.Args[0])
	supervisor.Env = append(os.Environ(), folderVariable+"="+filepath.Dir(f.dir))
	require.NoError(t, supervisor.Start())
	staged.eventually(func() bool { return filelock.Exclusive(f.limitsLockPath()) })
	require.NoError(t, f.Start(t.Context(), "first", order))

	staged.freeze(supervisor.Process.Pid)
	require.ErrorIs(t, f.Start(t.Context(), "second", order), ErrFrozenSupervisor)
	require.NoError(t, f.Stop(t.Context(), "second"))
	require.NoError(t, f.Check("first"), "a daemon that runs needs no supervisor")

	require.NoError(t, syscall.Kill(-listenerOf(t, f, "first"), syscall.SIGKILL))
	staged.eventually(func() bool { return errors.Is(f.Check("first"), syscall.ECONNREFUSED) })
	require.ErrorIs(t, f.Start(t.Context(), "first", order), ErrFrozenSupervisor)

	require.NoError(t, supervisor.Process.Signal(syscall.SIGCONT))
	staged.eventually(func() bool { return f.Check("first") == nil })

	staged.freeze(supervisor.Process.Pid)
	require.ErrorIs(t, f.Stop(t.Context(), "first"), ErrFrozenSupervisor)
	require.NoError(t, supervisor.Process.Signal(syscall.SIGCONT))
	staged.eventually(func() bool { homes, _ := os.ReadDir(f.home("")); return len(homes) == 0 })
	assert.NoError(t, supervisor.Process.Kill())
	_ = supervisor.Wait()
}

// freeze waits until each thread of a process has stopped. On a busy machine some run on for a while after the signal.
func (n *node) freeze(pid int) {
	require.NoError(n.t, syscall.Kill(pid, syscall.SIGSTOP))
	n.eventually(func() bool {
		threads, _ := filepath.Glob(fmt.Sprint("/proc/", pid, "/task/*/status"))
		return len(threads) > 0 && !slices.ContainsFunc(threads, func(path string) bool {
			text, _ := os.ReadFile(path)
			return !bytes.Contains(text, []byte("State:\tT"))
		})
	})
}

// listenerOf returns the process that has a daemon's socket.
func listenerOf(t *testing.T, f Folder, name string) int {
	socket, err := syscall.Socket(syscall.AF_UNIX, syscall.SOCK_SEQPACKET, 0)
	require.NoError(t, err)
	defer syscall.Close(socket)
	require.NoError(t, syscall.Connect(socket, &syscall.SockaddrUnix{Name: f.PipeDir(name) + "/control"}))
	peer, err := syscall.GetsockoptUcred(socket, syscall.SOL_SOCKET, syscall.SO_PEERCRED)
	require.NoError(t, err)
	require.Greater(t, int(peer.Pid), 1)
	return int(peer.Pid)
}

func TestFrozenSupervisorVouchesForNothingAndHoldsUpNobody(t *testing.T) {
	simulated(t, sim.DefaultVersion, testFrozenSupervisor)
}
