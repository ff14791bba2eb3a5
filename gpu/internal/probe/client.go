package probe

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/gpugraft/gpugraft/internal/deadline"
)

// linger is how long a child that watches nothing waits for another request.
// Until it exits it holds the kernel module.
const linger = time.Second

// command returns a child that loads the library at path, and dies with this process.
func command(ctx context.Context, args []string, path string, stderr io.Writer) *exec.Cmd {
	cmd := exec.CommandContext(ctx, args[0], slices.Concat(args[1:], []string{path})...)
	cmd.Env = append(os.Environ(), "LD_LIBRARY_PATH="+filepath.Dir(path))
	cmd.SysProcAttr, cmd.Stderr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}, stderr
	return cmd
}

// firstLine keeps the first thing that a child complains of.
type firstLine struct{ text []byte }

func (f *firstLine) Write(data []byte) (int, error) {
	f.text = append(f.text, data[:min(len(data), 1024-len(f.text))]...)
	return len(data), nil
}

func (f *firstLine) blame(exit error) error {
	cause, _, _ := strings.Cut(strings.TrimSpace(string(f.text)), "\n")
	return fmt.Errorf("NVML failed (%w): %s", exit, cause)
}

func timedOut(timeout time.Duration) error {
	return fmt.Errorf("NVML did not answer within %s; check dmesg and nvidia-smi on the node", timeout)
}

// Run lists the GPUs in a child of its own, and kills that after timeout.
func Run(ctx context.Context, args []string, path string, timeout time.Duration) (Report, error) {
	// A child that is stuck in the kernel does not die when killed, so it is
	// not waited for either.
	report, err := deadline.Run(ctx, timeout, func(ctx context.Context) (report Report, err error) {
		var stderr firstLine
		output, err := command(ctx, args, path, &stderr).Output()
		if ctx.Err() != nil {
			return Report{}, ctx.Err()
		}
		if err != nil {
			return Report{}, stderr.blame(err)
		}
		// The report is the last line: NVML may print warnings of its own.
		output = bytes.TrimSpace(output)
		if err := json.Unmarshal(output[bytes.LastIndexByte(output, '\n')+1:], &report); err != nil {
			return Report{}, fmt.Errorf("read the NVML process's report: %w", err)
		}
		return report, nil
	})
	if errors.Is(err, context.DeadlineExceeded) || errors.Is(err, deadline.ErrAbandoned) {
		return Report{}, timedOut(timeout)
	}
	return report, err
}

// Client sends requests to a child that it starts when needed. It is safe for concurrent use.
type Client struct {
	Command []string
	// Timeout is how long a request may take before the child is killed.
	Timeout time.Duration

	mu      sync.Mutex
	current *child
	serial  uint64
}

// child's fields below done belong to the Client's lock.
type child struct {
	path  string
	input io.WriteCloser
	kill  context.CancelFunc
	// done is closed when it has exited, for the reason err.
	done chan struct{}
	err  error

	waiting  map[uint64]func(Reply)
	idle     *time.Timer
	watching bool
}

func (c *Client) start(path string) (*child, error) {
	ctx, kill := context.WithCancel(context.Background())
	var stderr firstLine
	cmd := command(ctx, c.Command, path, &stderr)
	input, inputErr := cmd.StdinPipe()
	output, outputErr := cmd.StdoutPipe()
	err := errors.Join(inputErr, outputErr)
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		kill()
		return nil, fmt.Errorf("start the NVML process: %w", err)
	}
	p := &child{path: path, input: input, kill: kill, done: make(chan struct{}), waiting: map[uint64]func(Reply){}}
	p.idle = time.AfterFunc(linger, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(p.waiting) == 0 {
			c.retire(p)
		}
	})
	go func() {
		defer kill()
		c.deliver(p, bufio.NewReader(output))
		exit := cmd.Wait()
		if exit == nil {
			exit = errors.New("its process has exited")
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.retire(p)
		p.err = stderr.blame(exit)
		close(p.done)
	}()
	return p, nil
}

// deliver reads to the end, and skips the lines that are warnings of NVML's own.
func (c *Client) deliver(p *child, lines *bufio.Reader) {
	for {
		line, err := lines.ReadBytes('\n')
		if err != nil {
			return
		}
		var reply Reply
		if json.Unmarshal(line, &reply) != nil {
			continue
		}
		c.mu.Lock()
		receive := p.waiting[reply.ID]
		c.mu.Unlock()
		if receive != nil {
			receive(reply)
		}
	}
}

// retire lets a child finish its requests and exit. It takes the lock held.
func (c *Client) retire(p *child) {
	if c.current == p {
		c.current = nil
	}
	_ = p.input.Close()
}

// Retire makes the next request start a new child, which sees the hardware afresh. A watch goes on.
func (c *Client) Retire() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current != nil && !c.current.watching {
		c.retire(c.current)
	}
	c.current = nil
}

// send returns the child that has the request, and a function to call when that is over.
func (c *Client) send(path string, request Request, receive func(Reply)) (p *child, over func(), err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if p = c.current; p == nil || p.path != path || request.Op == watch {
		if p, err = c.start(path); err != nil {
			return nil, nil, err
		}
		c.current, p.watching = p, request.Op == watch // The one before retires when it is idle.
	}
	c.serial++
	request.ID = c.serial
	p.waiting[request.ID] = receive
	if json.NewEncoder(p.input).Encode(request) != nil {
		p.kill() // Its exit tells the cause.
	}
	return p, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if delete(p.waiting, request.ID); request.Op == watch {
			c.retire(p)
		}
		p.idle.Reset(linger)
	}, nil
}

func (c *Client) abandon(p *child) error {
	p.kill()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.retire(p)
	return timedOut(c.Timeout)
}

// Call cannot be cancelled: the caller's locks have to outlast a change to the hardware.
func (c *Client) Call(path string, request Request) (Reply, error) {
	replies := make(chan Reply, 1)
	p, over, err := c.send(path, request, func(reply Reply) { replies <- reply })
	if err != nil {
		return Reply{}, err
	}
	defer over()
	timeout := time.NewTimer(c.Timeout)
	defer timeout.Stop()
	var reply Reply
	select {
	case reply = <-replies:
	case <-timeout.C:
		return Reply{}, c.abandon(p)
	case <-p.done:
		if len(replies) == 0 {
			return Reply{}, p.err
		}
		reply = <-replies
	}
	if reply.Failure != nil {
		return Reply{}, reply.Failure
	}
	return reply, nil
}

// Watch starts a child that stays until ctx ends or it fails, and that serves
// calls meanwhile. The first zero Event says that it is watching.
func (c *Client) Watch(ctx context.Context, path string, uuids []string, notify func(Event)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	replies := make(chan Reply)
	p, over, err := c.send(path, Request{Op: watch, Watch: uuids}, func(reply Reply) {
		select {
		case replies <- reply:
		case <-ctx.Done():
		}
	})
	if err != nil {
		return err
	}
	defer over()
	for {
		select {
		case reply := <-replies:
			notify(reply.Event)
		case <-time.After(c.Timeout + 2*heartbeat):
			return c.abandon(p)
		case <-p.done:
			return p.err
		case <-ctx.Done():
			return nil
		}
	}
}
