package sim_test

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/hack/nritest"
	"github.com/gpugraft/gpugraft/hack/sim"
)

// imexNode has a module, and the stand-in for nvidia-imex once that is started.
type imexNode struct {
	*sim.Kernel
	t      *testing.T
	daemon *exec.Cmd
	output *bufio.Scanner
}

func newIMEXNode(t *testing.T, version string) *imexNode {
	kernel, err := sim.NewKernel(nritest.ShortTempDir(t), "H100+CLIQUE:1")
	require.NoError(t, err)
	kernel.Version = version
	require.NoError(t, kernel.Load())
	require.NoError(t, sim.InstallFiles(t.Context(), kernel.Root, version))
	return &imexNode{Kernel: kernel, t: t}
}

// start returns the daemon's first line.
func (n *imexNode) start(own string, nodes ...string) string {
	config, nodesFile := filepath.Join(n.Root, "config"), filepath.Join(n.Root, "nodes")
	require.NoError(n.t, os.WriteFile(nodesFile, []byte(strings.Join(nodes, "\n")), 0o644))
	require.NoError(n.t, os.WriteFile(config, fmt.Appendf(nil, "DAEMONIZE=0\nSERVER_PORT=30050\nBIND_INTERFACE_IP=%s\nIMEX_NODE_CONFIG_FILE=%s\n", own, nodesFile), 0o644))
	daemon := exec.CommandContext(n.t.Context(), filepath.Join(n.Root, "usr/bin/nvidia-imex"), "-c", config)
	daemon.Env = []string{sim.StateVariable + "=" + n.StateDir()}
	output, err := daemon.StderrPipe()
	require.NoError(n.t, err)
	require.NoError(n.t, daemon.Start())
	n.t.Cleanup(func() { _ = daemon.Wait() })
	n.daemon, n.output = daemon, bufio.NewScanner(output)
	return n.line()
}

// refusal is start for a daemon that exits, and only then gives up its session.
func (n *imexNode) refusal(own string, nodes ...string) string {
	line := n.start(own, nodes...)
	require.Error(n.t, n.daemon.Wait())
	return line
}

func (n *imexNode) line() string {
	n.output.Scan()
	return n.output.Text()
}

func (n *imexNode) stop() {
	require.NoError(n.t, n.daemon.Process.Signal(syscall.SIGTERM))
	require.NoError(n.t, n.daemon.Wait())
}

// ask speaks as CUDA does, over a connection that stays open.
func (n *imexNode) ask(request string) string {
	connection, err := new(net.Dialer).DialContext(n.t.Context(), "unix", filepath.Join(n.StateDir(), "imex/kernel"))
	require.NoError(n.t, err)
	n.t.Cleanup(func() { _ = connection.Close() })
	_, err = fmt.Fprintln(connection, request)
	require.NoError(n.t, err)
	reply, err := bufio.NewReader(connection).ReadString('\n')
	require.NoError(n.t, err)
	return strings.TrimSpace(reply)
}

func TestIMEXStandInIsAsStrictAsTheGuide(t *testing.T) {
	const one, two = "127.3.0.1", "127.3.0.2"
	a, b := newIMEXNode(t, sim.DefaultVersion), newIMEXNode(t, sim.DefaultVersion)
	assert.Contains(t, a.refusal(one, one, "localhost"), "Invalid IP address localhost")
	assert.Contains(t, a.refusal(one, two), "Cannot listen")
	require.Equal(t, "Node 0 of 2 is ready", a.start(one, one, two))
	assert.Contains(t, (&imexNode{Kernel: a.Kernel, t: t}).refusal(two, one, two), "session: it is in use")
	handle := strings.TrimPrefix(a.ask("export 7 hello"), "0 ")

	require.Equal(t, "Node 1 of 3 is ready", b.start(two, one, two, "127.3.0.3"))
	assert.Equal(t, "801", b.ask("import 7 "+handle))
	assert.Contains(t, a.line(), "node config file or clique differs")
	b.stop()
	b.start(two, one, two)
	assert.Equal(t, "0 hello", b.ask("import 7 "+handle))
	assert.Equal(t, "800", b.ask("import 8 "+handle))

	for _, want := range []string{"Reconnecting to all nodes", "Ignoring SIGUSR1, which has come too soon"} {
		require.NoError(t, a.daemon.Process.Signal(syscall.SIGUSR1))
		assert.Equal(t, want, a.line())
	}
	assert.Equal(t, "0 hello", b.ask("import 7 "+handle))
	a.stop()
	a.start(one, one, two)
	assert.Equal(t, "400", b.ask("import 7 "+handle))
}
