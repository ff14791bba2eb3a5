package probe

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/internal/deadline"
)

// linger is how long a child that watches nothing waits for another request.
// Until it exits it holds the kernel module.
const linger = time.Second

// command returns a child that loads the view's library, and dies with this process.
func (c *Client) command(ctx context.Context, view View, stderr io.Writer) *exec.Cmd {
	cmd := exec.CommandContext(ctx, c.Command[0], slices.Concat(c.Command[1:], []string{view.Library})...)
	cmd.Env, cmd.SysProcAttr, cmd.Stderr = view.Env(), &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}, stderr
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

var errHang = errors.New("NVML did not answer")

func (c *Client) timedOut() error {
	return fmt.Errorf("%w within %s; check dmesg and nvidia-smi on the node", errHang, c.Timeout)
}

// Scan lists the GPUs of a view, in a child of its own. Their indexes count only those.
func (c *Client) Scan(ctx context.Context, view View) (Report, error) {
	// A child that is stuck in the kernel does not die when killed, so it is
	// not waited for either.
	report, err := deadline.Run(ctx, c.Timeout, func(ctx context.Context) (report Report, err error) {
		var (
			stderr firstLine
			output []byte
		)
		c.Within(view, func() { output, err = c.command(ctx, view, &stderr).Output() })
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
		return Report{}, c.timedOut()
	}
	return report, err
}

// listLimit is how long a watch may take to list its GPUs, before a scan does that.
const listLimit = 2 * time.Second

// ListFromWatch is Scan in the child that watches a view, which has NVML open already. It reports
// false if there is none, or it fails. That child may remember partitions that have been replaced.
func (c *Client) ListFromWatch(ctx context.Context, view View) (Report, bool) {
	c.mu.Lock()
	p := c.current[view.String()]
	c.mu.Unlock()
	if p == nil || !p.watching {
		return Report{}, false
	}
	reply, err := deadline.Run(ctx, listLimit, func(context.Context) (Reply, error) { return c.call(view, Request{Op: list}) })
	return reply.Report, err == nil
}

// Client sends requests to children that it starts when needed.
// The requests of one View share a child, except those on instances. It is safe for concurrent use.
type Client struct {
	Command []string
	// Timeout is how long a request may take from its turn, before the child is killed.
	Timeout time.Duration
	Log     logrus.FieldLogger

	queue   queue
	holders holders
	warned  sync.Once

	mu sync.Mutex
	// current has the children that take requests, by their views.
	current map[string]*child
	serial  uint64
}

// child's fields below done belong to the Client's lock.
type child struct {
	view  View
	input io.WriteCloser
	kill  context.CancelFunc
	// done is closed when it has exited, for the reason err.
	done chan struct{}
	err  error

	waiting  map[uint64]func(Reply)
	idle     *time.Timer
	watching bool
}

func (c *Client) start(view View) (*child, error) {
	ctx, kill := context.WithCancel(context.Background())
	var stderr firstLine
	cmd := c.command(ctx, view, &stderr)
	input, inputErr := cmd.StdinPipe()
	output, outputErr := cmd.StdoutPipe()
	p := &child{view: view, input: input, kill: kill, done: make(chan struct{}), waiting: map[uint64]func(Reply){}}
	err := errors.Join(inputErr, outputErr)
	if err == nil {
		started := make(chan error)
		go c.Within(view, func() {
			err := cmd.Start()
			if started <- err; err == nil {
				c.deliver(p, bufio.NewReader(output))
				c.bury(p, stderr.blame(cmp.Or(cmd.Wait(), errors.New("its process has exited"))))
			}
		})
		err = <-started
	}
	if err != nil {
		kill()
		return nil, fmt.Errorf("start the NVML process: %w", err)
	}
	p.idle = time.AfterFunc(linger, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if len(p.waiting) == 0 {
			c.retire(p)
		}
	})
	return p, nil
}

func (c *Client) bury(p *child, cause error) {
	defer p.kill()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.retire(p)
	p.err = cause
	close(p.done)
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
	if c.current[p.view.String()] == p {
		delete(c.current, p.view.String())
	}
	_ = p.input.Close()
}

// Retire makes the next request start a new child, which sees the hardware afresh. A watch goes on.
func (c *Client) Retire() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range c.current {
		if !p.watching {
			c.retire(p)
		}
	}
	clear(c.current)
}

// send returns the child that has the request, and a function to call when that is over.
func (c *Client) send(view View, request Request, receive func(Reply)) (p *child, over func(), err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if p = c.current[view.String()]; p == nil || request.Op == watch || request.Op.OnInstances() {
		if p, err = c.start(view); err != nil {
			return nil, nil, err
		}
		p.watching = request.Op == watch
	}
	if c.current == nil {
		c.current = map[string]*child{}
	}
	if !request.Op.OnInstances() {
		c.current[view.String()] = p // The one before retires when it is idle.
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
		if delete(p.waiting, request.ID); request.Op == watch || request.Op.OnInstances() {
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
	return c.timedOut()
}

// Call cannot be cancelled: the caller's locks have to outlast a change to the hardware.
// It asks for the view when the request has its turn.
func (c *Client) Call(view func() View, request Request) (reply Reply, err error) {
	if !request.Op.OnInstances() {
		return c.call(view(), request)
	}
	if err := c.queue.enter(); err != nil {
		return Reply{}, err
	}
	if reply, err = c.call(view(), request); errors.Is(err, errHang) {
		c.queue.leave(err)
	} else {
		c.queue.leave(nil)
	}
	return reply, err
}

func (c *Client) call(view View, request Request) (Reply, error) {
	replies := make(chan Reply, 1)
	p, over, err := c.send(view, request, func(reply Reply) { replies <- reply })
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
func (c *Client) Watch(ctx context.Context, view View, uuids []string, notify func(Event)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	replies := make(chan Reply)
	p, over, err := c.send(view, Request{Op: watch, Watch: uuids}, func(reply Reply) {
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
		case <-time.After(c.Timeout + Heartbeat):
			return c.abandon(p)
		case <-p.done:
			return p.err
		case <-ctx.Done():
			return nil
		}
	}
}
