package lab

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/filelock"
)

const (
	startLimit = 3 * time.Minute
	// destroyDelay is shorter than a real card's, but long enough for races to show.
	destroyDelay = 200 * time.Millisecond
)

func progress(text string) { fmt.Fprintln(os.Stderr, "lab:", text) }

// Up starts the lab, and returns when the GPUs are published. If it fails it
// leaves nothing behind.
func (l *Lab) Up(ctx context.Context, opts Options) error {
	kernel, err := newKernel(l.SimRoot(), opts)
	if err != nil {
		return err
	}
	if err := opts.normalize(); err != nil {
		return err
	}
	lockCtx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	release, err := filelock.Acquire(lockCtx, l.Dir+".lock")
	if err != nil {
		return fmt.Errorf("another lab is starting: %w", err)
	}
	defer release()
	if _, err := l.pid(); err == nil {
		return errors.New("a lab is up already; end it with hack/lab.sh down")
	}
	if err := l.Down(); err != nil {
		return err
	}
	if err := l.up(ctx, opts, kernel); err != nil {
		l.printLogTails()
		return errors.Join(err, l.Down())
	}
	progress("up; try: hack/lab.sh exec kubectl get resourceslices")
	return nil
}

func newKernel(root string, opts Options) (*sim.Kernel, error) {
	kernel, err := sim.NewKernel(root, opts.GPUs)
	if err != nil {
		return nil, fmt.Errorf("--gpus: %w", err)
	}
	if opts.IOMMU {
		moveToTestDevices(kernel)
	}
	kernel.DestroyDelay, kernel.Version = destroyDelay, cmp.Or(opts.DriverVersion, kernel.Version)
	return kernel, nil
}

func (l *Lab) up(ctx context.Context, opts Options, kernel *sim.Kernel) error {
	root, err := checkout.Root()
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	// The folder holds the cluster's keys.
	if err := errors.Join(os.Mkdir(l.Dir, 0o711), checkout.WriteFiles(l.Dir, map[string]string{
		"bin/": "", "log/": "", "tmp/": "", "images/": "", "var/lib/": "", "var/log/": "", "hold/": "", "pids/": "",
	}), os.Mkdir(l.path("etc"), 0o700), l.saveOptions(opts)); err != nil {
		return err
	}
	if err := errors.Join(l.linkTools(ctx, opts), l.link(ctx, map[string]string{"lab": self, RuncFront: self})); err != nil {
		return err
	}
	// A copy, since the checkout may lie under a folder that the node has covered.
	if err := os.CopyFS(l.path("checkout/deploy"), os.DirFS(filepath.Join(root, "deploy"))); err != nil {
		return err
	}
	progress("building the driver, its image and the simulated GPUs")
	if err := errors.Join(kernel.Load(), sim.InstallFiles(ctx, l.path("driver"), kernel.Version), l.buildImages(ctx, root)); err != nil {
		return err
	}
	if err := errors.Join(l.configureCluster(opts), l.configureToolkit(opts, kernel), l.writeCommands(ctx, opts), runtimes[opts.Runtime].configure(ctx, l, opts)); err != nil {
		return err
	}
	if err := l.configureGuests(ctx, opts); err != nil {
		return err
	}
	progress("starting the cluster")
	if err := l.boot(ctx); err != nil {
		return err
	}
	for _, n := range l.nodes(opts) {
		if err := n.loadImages(ctx); err != nil {
			return err
		}
	}
	if opts.NoInstall {
		return nil
	}
	progress("installing the chart")
	return l.Install(ctx)
}

// boot starts the lab's namespaces, and waits until the nodes take pods.
func (l *Lab) boot(ctx context.Context) error {
	opts, err := l.Options()
	if err != nil {
		return err
	}
	log, err := os.OpenFile(l.Log("node"), os.O_WRONLY|os.O_TRUNC|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	node := exec.CommandContext(context.WithoutCancel(ctx), l.path("bin/lab"), NodeCommand, l.Dir)
	node.Stdout, node.Stderr, node.Dir = log, log, "/"
	node.Env = []string{"PATH=" + home + "/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "TMPDIR=" + home + "/tmp"}
	node.SysProcAttr = &syscall.SysProcAttr{
		Setsid:     true,
		Cloneflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWNET | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC | syscall.CLONE_NEWPID,
	}
	_ = os.Remove(l.path("pids", APIServer))
	if err := node.Start(); err != nil {
		return fmt.Errorf("start the node in namespaces of its own: %w", err)
	}
	if err := os.WriteFile(l.path("node.pid"), []byte(strconv.Itoa(node.Process.Pid)), 0o644); err != nil {
		return errors.Join(err, node.Process.Kill())
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() { _ = node.Wait(); cancel() }()

	return Poll(ctx, opts.limit(startLimit), func(ctx context.Context) error {
		// A few exits are usual while the components wait for each other.
		if exits, _ := os.ReadFile(l.Log("node")); strings.Count(string(exits), exitedSuffix) > 30 {
			cancel()
		}
		// Until the node has set up its mounts, a command would see the host's.
		if _, err := os.Stat(l.path("pids", APIServer)); err != nil {
			return errors.New("the node has not started the API server")
		}
		for _, n := range l.nodes(opts) {
			if err := n.ready(ctx); err != nil {
				return err
			}
		}
		return l.expect(ctx, "default", "get", "serviceaccount", "default", "-o=name")
	})
}

// expect returns an error unless kubectl's output has the given text.
func (l *Lab) expect(ctx context.Context, text string, args ...string) error {
	out, err := l.Output(ctx, append([]string{"kubectl"}, args...)...)
	if err == nil && !strings.Contains(out, text) {
		err = fmt.Errorf("kubectl %s printed %q, not %q", strings.Join(args, " "), out, text)
	}
	return err
}

// Install installs the chart with the lab's values, and waits for the GPUs.
func (l *Lab) Install(ctx context.Context) error {
	opts, err := l.Options()
	if err != nil {
		return err
	}
	args := []string{"helm", "upgrade", "--install", "--reset-values", "--take-ownership", "--force-conflicts", "gpugraft", Chart, "--namespace", Namespace, "--create-namespace"}
	for _, value := range opts.Set {
		args = append(args, "--set", value)
	}
	if _, err := l.Output(ctx, args...); err != nil {
		return err
	}
	nodes := l.nodes(opts)
	err = Poll(ctx, opts.limit(time.Minute), func(ctx context.Context) error {
		err := l.expect(ctx, strconv.Itoa(len(nodes)), "-n", Namespace, "get", "daemonset", "gpugraft", "-o=jsonpath={.status.numberReady}")
		if err == nil && !slices.Contains(opts.Set, "standby.enabled=false") {
			err = l.expect(ctx, strconv.Itoa(len(nodes)), "-n", Namespace, "get", "daemonset", "gpugraft-standby", "-o=jsonpath={.status.numberReady}")
		}
		for _, n := range nodes {
			if err == nil && n.HasGPUs && !slices.Contains(opts.Set, "mode=device-plugin") {
				err = l.expect(ctx, "resourceslice", "get", "resourceslices", "--field-selector=spec.nodeName="+n.Name, "-o=name")
			}
		}
		return err
	})
	if err != nil {
		pods, _ := l.Output(ctx, "kubectl", "-n", Namespace, "describe", "pods")
		log, _ := l.Output(ctx, "kubectl", "-n", Namespace, "logs", "daemonset/gpugraft")
		return fmt.Errorf("the driver did not publish its GPUs: %w\n%s\n%s", err, pods, log)
	}
	return nil
}

func (l *Lab) printLogTails() {
	logs, _ := filepath.Glob(l.Log("*"))
	for _, log := range logs {
		text, _ := os.ReadFile(log)
		lines := strings.Split(strings.TrimSpace(string(text)), "\n")
		fmt.Fprintln(os.Stderr, "--- the end of", filepath.Base(log))
		for _, line := range lines[max(0, len(lines)-4):] {
			fmt.Fprintf(os.Stderr, "%.300s\n", line)
		}
	}
}

// Down ends the lab and removes its cgroups and state. It does nothing if there is none.
func (l *Lab) Down() error {
	if err := l.powerOff(); err != nil {
		return err
	}
	return os.RemoveAll(l.Dir)
}

func (l *Lab) powerOff() error {
	if pid, err := l.pid(); err == nil {
		if err := syscall.Kill(pid, syscall.SIGKILL); err != nil {
			return err
		}
	}
	// A cgroup can be removed once its last process has gone.
	return Poll(context.Background(), time.Minute, func(context.Context) error { return removeCgroups(l.Dir) })
}
