package hollow

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// Process is a program that runs until it is stopped, or until this one ends.
type Process struct {
	pid  int
	log  string
	stop context.CancelFunc
	done chan struct{}
}

// Spawn starts a program, with more variables, and appends its output to the file log.
func Spawn(ctx context.Context, log string, env []string, args ...string) (*Process, error) {
	output, err := os.OpenFile(log, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return nil, err
	}
	defer output.Close()
	ctx, stop := context.WithCancel(ctx)
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), env...), output, output
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay, cmd.SysProcAttr = 10*time.Second, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		stop()
		return nil, err
	}
	p := &Process{pid: cmd.Process.Pid, log: log, stop: stop, done: make(chan struct{})}
	go func() { _ = cmd.Wait(); close(p.done) }()
	return p, nil
}

// Stop returns when the process has ended.
func (p *Process) Stop() {
	if p != nil {
		p.stop()
		<-p.done
	}
}

// Exited returns the end of the log of a process that has ended, or else nil.
func (p *Process) Exited() error {
	select {
	case <-p.done:
		text, _ := os.ReadFile(p.log)
		return fmt.Errorf("the process has exited; %s ends with:\n%s", p.log, text[max(0, len(text)-2000):])
	default:
		return nil
	}
}
