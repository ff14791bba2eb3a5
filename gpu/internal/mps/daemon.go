package mps

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/gpu/internal/driverfiles"
	"github.com/gpugraft/gpugraft/internal/deadline"
)

const (
	program    = "nvidia-cuda-mps-control"
	startLimit = 20 * time.Second
	quitLimit  = 3 * time.Second
	// messageSize is how much of a daemon's last words is passed on.
	messageSize = 400
)

// daemon is one run of the control daemon, with the servers that it starts.
type daemon struct {
	Folder
	name  string
	order Order
}

func (d daemon) logDir() string { return filepath.Join(d.home(d.name), "log") }

// furnish gives the daemon a tmpfs of its own, so that its clients cannot fill the node's /run.
func (d daemon) furnish() error {
	home := d.home(d.name)
	if _, err := os.Stat(d.logDir()); err == nil {
		return nil
	}
	if err := os.MkdirAll(home, 0o700); err != nil {
		return err
	}
	if err := unix.Mount("tmpfs", home, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755"); err != nil {
		return fmt.Errorf("mount a tmpfs on %s: %w", home, err)
	}
	// The server runs as its first client's user, who may be anybody.
	for _, dir := range []string{d.PipeDir(d.name), d.ShmDir(d.name), d.logDir()} {
		if err := errors.Join(os.Mkdir(dir, 0o700), os.Chmod(dir, 0o777|os.ModeSticky)); err != nil {
			return err
		}
	}
	return nil
}

// command is for a process that sees the daemon's tmpfs at home.
func (d daemon) command(ctx context.Context, home string, args ...string) *exec.Cmd {
	var uuids []string
	for _, device := range d.order.Devices {
		uuids = append(uuids, device.UUID)
	}
	bin := filepath.Join(d.order.Files, driverfiles.BinDir)
	cmd := exec.CommandContext(ctx, filepath.Join(bin, program), args...)
	cmd.Env = append(os.Environ(), "PATH="+bin, "LD_LIBRARY_PATH="+filepath.Join(d.order.Files, driverfiles.LibDir),
		"CUDA_VISIBLE_DEVICES="+strings.Join(uuids, ","), "CUDA_MPS_PIPE_DIRECTORY="+filepath.Join(home, "pipe"), "CUDA_MPS_LOG_DIRECTORY="+filepath.Join(home, "log"))
	cmd.WaitDelay = time.Second
	return cmd
}

// tell sends the daemon commands.
func (d daemon) tell(ctx context.Context, commands string) error {
	cmd := d.command(ctx, d.home(d.name))
	cmd.Stdin = strings.NewReader(commands)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %.*s", program, err, messageSize, strings.TrimSpace(string(output)))
	}
	return nil
}

func (o Order) commands() string {
	commands := []byte("get_default_active_thread_percentage\n") // So that there is an answer to wait for.
	if o.ThreadPercentage != nil && *o.ThreadPercentage > 0 {
		commands = fmt.Appendln(commands, "set_default_active_thread_percentage", *o.ThreadPercentage)
	}
	for _, device := range o.Devices {
		if device.MemoryLimit > 0 {
			commands = fmt.Appendf(commands, "set_default_device_pinned_mem_limit %s %dM\n", device.UUID, device.MemoryLimit>>20)
		}
	}
	return string(commands)
}

// run returns when the daemon and its servers have gone, with the reason.
func (d daemon) run(ctx context.Context, ready func()) error {
	if err := d.furnish(); err != nil {
		return err
	}
	files := &driverfiles.Collector{}
	files.Hold(d.order.Files)
	defer files.Hold("")

	alive, kill := context.WithCancelCause(context.WithoutCancel(ctx))
	defer kill(nil)
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		kill(d.execute(alive))
	}()

	starting, cancel := context.WithTimeout(alive, startLimit)
	defer cancel()
	err := d.tell(starting, d.order.commands())
	for err != nil && ctx.Err() == nil && deadline.Sleep(starting, pollInterval) {
		err = d.tell(starting, d.order.commands())
	}
	if err != nil {
		kill(fmt.Errorf("the MPS daemon does not answer: %w", err))
	} else {
		ready()
	}
	select {
	case <-exited:
	case <-ctx.Done():
		polite, cancel := context.WithTimeout(alive, quitLimit)
		defer cancel()
		_ = d.tell(polite, "quit\n")
		<-polite.Done()
		kill(nil)
		<-exited
	}
	return context.Cause(alive)
}

// execute runs the program with its own /dev/shm, and always returns an error.
func (d daemon) execute(ctx context.Context) error {
	// The mount namespace is this thread's alone, so it is never unlocked and ends with the goroutine.
	runtime.LockOSThread()
	err := unix.Unshare(unix.CLONE_NEWNS)
	if err == nil {
		err = unix.Mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, "")
	}
	if err == nil {
		// Its tmpfs covers the folder above, which a server that is not root could not pass through.
		err = errors.Join(unix.Mount(d.ShmDir(d.name), "/dev/shm", "", unix.MS_BIND, ""), unix.Mount(d.home(d.name), d.dir, "", unix.MS_BIND, ""))
	}
	if err != nil {
		return fmt.Errorf("give the MPS daemon its own /dev/shm: %w", err)
	}
	cmd := d.command(ctx, d.dir, "-f")
	if d.order.MultiUser {
		cmd.Args = append(cmd.Args, "-M")
	}
	var words lastWords
	cmd.Stdout, cmd.Stderr = &words, &words
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("start the MPS daemon; is the driver's package with %s installed? %w", program, err)
	}
	// The servers go too. Until the daemon is reaped, its group's number cannot be reused.
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Waitid(unix.P_PID, cmd.Process.Pid, &unix.Siginfo{}, unix.WEXITED|unix.WNOWAIT, nil)
	}
	_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
	_ = cmd.Wait()
	return fmt.Errorf("the MPS daemon has ended with %s: %s", cmd.ProcessState, strings.Join(strings.Fields(string(words)), " "))
}

// lastWords keeps the end of a program's output.
type lastWords []byte

func (w *lastWords) Write(data []byte) (int, error) {
	*w = append(*w, data...)
	*w = (*w)[max(0, len(*w)-messageSize):]
	return len(data), nil
}
