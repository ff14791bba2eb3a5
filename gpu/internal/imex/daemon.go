package imex

import (
	"bufio"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"time"

	"github.com/google/renameio/v2"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/gpu/internal/driverfiles"
	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	// unused is the address of an index that no node has. Nothing listens there, and no name is left to DNS.
	unused    = "127.0.0.2"
	quitLimit = 5 * time.Second

	configFormat = `DAEMONIZE=0
LOG_FILE_NAME=
STATS_FILE_NAME=/dev/null
LOG_APPEND_TO_LOG=1
BIND_INTERFACE_IP=%s
SERVER_PORT=50000
IMEX_NODE_CONFIG_FILE=/etc/nodes_config.cfg
IMEX_WAIT_FOR_QUORUM=RECOVERY
IMEX_NODE_DISCONNECTED_GRACE_TIME=-1
IMEX_CMD_ENABLED=1
IMEX_CMD_BIND_INTERFACE_IP=127.0.0.1
IMEX_CMD_UNIX_DOMAIN_PATH=%s
`
)

// daemon is one run of the program.
type daemon struct {
	status
	// etc is the folder that it has as /etc.
	etc     string
	process *os.Process
	// signalled is when it last read its peers' addresses.
	signalled time.Time
	quit      context.CancelFunc
	// gone ends with the reason, once the process has.
	gone context.Context
}

// start returns when the program runs or has failed to. It calls exited later.
func start(ctx context.Context, f Folder, order Order, log logrus.FieldLogger, exited func()) *daemon {
	d := &daemon{status: status{Order: order, Started: time.Now()}, etc: filepath.Join(f.Dir, "etc"), signalled: time.Now()}
	ctx, d.quit = context.WithCancel(ctx)
	gone, end := context.WithCancelCause(context.Background())
	d.gone = gone
	cmd := command(ctx, order.Files, Program, "-c", "/etc/config.cfg")
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, quitLimit
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started := make(chan struct{})
	go func() {
		defer exited()
		defer d.quit()
		end(d.run(cmd, f.Socket(), log, started))
	}()
	select {
	case <-started:
		d.process = cmd.Process
	case <-gone.Done():
	}
	return d
}

// run always returns an error.
func (d *daemon) run(cmd *exec.Cmd, socket string, log logrus.FieldLogger, started chan<- struct{}) error {
	files := &driverfiles.Collector{}
	files.Hold(d.Order.Files)
	defer files.Hold("")
	// The mount namespace is this thread's alone, so it is never unlocked and ends with the goroutine.
	runtime.LockOSThread()
	err := errors.Join(d.configure(socket), makeNodes(d.Order), os.RemoveAll(socket), unix.Unshare(unix.CLONE_NEWNS))
	if err == nil {
		err = unix.Mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, "")
	}
	if err == nil {
		err = unix.Mount(d.etc, "/etc", "", unix.MS_BIND, "")
	}
	var output io.Reader
	if err == nil {
		output, err = cmd.StdoutPipe()
	}
	if cmd.Stderr = cmd.Stdout; err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return fmt.Errorf("a failed start: %w", err)
	}
	close(started)
	var last string
	for lines := bufio.NewReader(output); err == nil; {
		var line []byte
		if line, _, err = lines.ReadLine(); len(line) > 0 {
			last = string(line)
			log.WithField("output", last).Info("The IMEX daemon has written")
		}
	}
	_ = cmd.Wait()
	return fmt.Errorf("%s, after writing %.*q", cmd.ProcessState, messageSize, last)
}

func makeNodes(order Order) (err error) {
	for _, node := range order.Nodes {
		err = errors.Join(err, node.EnsureOnHost("/"))
	}
	return err
}

// hostName is the same on all peers, and differs between cliques, so that the daemons of two never take each other for peers.
func hostName(peers device.Peers, index int) string {
	return fmt.Sprintf("imex-%.5x-%04d", sha256.Sum256([]byte(peers.Clique)), index)
}

// configure writes what the daemon reads only at its start. The nodes file has names, so that nodes can come and go later.
func (d *daemon) configure(socket string) error {
	peers := d.Order.Peers
	var names []byte
	for index := range peers.Addresses {
		names = fmt.Appendln(names, hostName(peers, index))
	}
	return errors.Join(
		os.MkdirAll(d.etc, 0o755),
		d.write("config.cfg", fmt.Appendf(nil, configFormat, peers.Addresses[peers.Index], socket)),
		d.write("nodes_config.cfg", names),
		d.write("nsswitch.conf", []byte("hosts: files\n")),
		d.writeHosts(peers),
	)
}

func (d *daemon) write(name string, text []byte) error {
	return renameio.WriteFile(filepath.Join(d.etc, name), text, 0o644, renameio.WithTempDir(d.etc))
}

func (d *daemon) writeHosts(peers device.Peers) error {
	hosts := []byte("127.0.0.1 localhost\n")
	for index, address := range peers.Addresses {
		hosts = fmt.Appendln(hosts, cmp.Or(address, unused), hostName(peers, index))
	}
	return d.write("hosts", hosts)
}

// reconnect has the daemon resolve its peers' names anew, which harms no job.
func (d *daemon) reconnect(peers device.Peers) error {
	if err := d.writeHosts(peers); err != nil {
		return err
	}
	d.Order.Peers, d.signalled = peers, time.Now()
	return d.process.Signal(syscall.SIGUSR1)
}

// ended returns nil while the daemon runs.
func (d *daemon) ended() error { return context.Cause(d.gone) }

func (d *daemon) stop() {
	d.quit()
	<-d.gone.Done()
}
