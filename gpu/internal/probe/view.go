package probe

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// View is what a process gets of the driver.
type View struct {
	// Library is the path of libnvidia-ml.
	Library string
	// Hidden are the minors of the GPUs that it must not open, in order. NVML opens
	// every GPU that it can as it starts, and keeps it until the process ends. A GPU
	// that is open can neither be reset nor switch its MIG mode.
	Hidden []int
}

func (v View) String() string { return fmt.Sprint(v.Library, v.Hidden) }

// Env is this process's environment, for a child that is to load the library. Its work is calls that
// block, which get threads of their own. With a second processor, Go would watch each for 10 ms.
func (v View) Env() []string {
	return append(os.Environ(), "LD_LIBRARY_PATH="+filepath.Dir(v.Library), "GOMAXPROCS=1")
}

// holders are the running processes that use NVML. Each channel is closed when its process has ended.
type holders struct {
	mu    sync.Mutex
	views map[chan struct{}]View
}

func (h *holders) add(view View) (remove func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.views == nil {
		h.views = map[chan struct{}]View{}
	}
	ended := make(chan struct{})
	h.views[ended] = view
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.views, ended)
		close(ended)
	}
}

func (h *holders) of(minor int) (ends []chan struct{}) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for ended, view := range h.views {
		if !slices.Contains(view.Hidden, minor) {
			ends = append(ends, ended)
		}
	}
	return ends
}

// LetGo waits until the processes that have a GPU open have ended, or ctx has.
// A watch is its caller's to end.
func (c *Client) LetGo(ctx context.Context, minor int) {
	c.Retire()
	for _, ended := range c.holders.of(minor) {
		select {
		case <-ended:
		case <-ctx.Done():
		}
	}
}

// Within calls run, which starts a process and waits for it. That process has the given view.
func (c *Client) Within(view View, run func()) {
	defer c.holders.add(view)()
	if len(view.Hidden) > 0 {
		err := c.Apart(view, func() error { run(); return nil })
		if err == nil {
			return
		}
		c.warned.Do(func() {
			c.Log.WithError(err).Warn("Cannot keep NVML off single GPUs, so a reset or a switch of MIG mode may find them in use")
		})
	}
	// A child dies with the thread that has started it, so that must not become a spare one.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	run()
}

// Apart is Within for a process that must not see the hidden GPUs. run has a mount namespace and a /dev of its own.
func (c *Client) Apart(view View, run func() error) error {
	defer c.holders.add(view)()
	return onSpareThread(func() error {
		if err := hide(view.Hidden); err != nil {
			return err
		}
		return run()
	})
}

// onSpareThread calls f on a thread that ends afterwards.
func onSpareThread(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != os.Getpid() {
			result <- f()
			return
		}
		// The main thread never ends, and /proc/self shows its mounts.
		defer runtime.UnlockOSThread()
		result <- onSpareThread(f)
	}()
	return <-result
}

// hide gives this thread a copy of /dev in which some GPUs' nodes are /dev/null. They
// have to be mounts: NVML replaces any other wrong node, and makes a missing one.
func hide(minors []int) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w", err)
	}
	if err := mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, ""); err != nil {
		return err
	}
	dev, err := os.Open("/dev")
	if err != nil {
		return err
	}
	defer dev.Close()
	names, err := dev.Readdirnames(0)
	if err != nil {
		return err
	}
	if err := mount("tmpfs", "/dev", "tmpfs", unix.MS_NOSUID, "mode=755"); err != nil {
		return err
	}
	for _, name := range names {
		if err := copyEntry(fmt.Sprintf("/proc/self/fd/%d/%s", dev.Fd(), name), "/dev/"+name); err != nil && !errors.Is(err, os.ErrNotExist) {
			return err
		}
	}
	for _, minor := range minors {
		node := fmt.Sprint("/dev/nvidia", minor)
		if err := unix.Mknod(node, unix.S_IFREG, 0); err != nil && !errors.Is(err, unix.EEXIST) {
			return &os.PathError{Op: "mknod", Path: node, Err: err}
		}
		if err := mount(os.DevNull, node, "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	return nil
}

// copyEntry copies a character device or a link, and mounts a folder. NVML needs nothing else.
func copyEntry(from, to string) error {
	var entry unix.Stat_t
	if err := unix.Lstat(from, &entry); err != nil {
		return err
	}
	switch entry.Mode & unix.S_IFMT {
	case unix.S_IFCHR:
		return errors.Join(unix.Mknod(to, entry.Mode, int(entry.Rdev)), unix.Chmod(to, entry.Mode&0o777))
	case unix.S_IFLNK:
		target, err := os.Readlink(from)
		return errors.Join(err, os.Symlink(target, to))
	case unix.S_IFDIR:
		return errors.Join(os.Mkdir(to, 0o755), mount(from, to, "", unix.MS_BIND|unix.MS_REC, ""))
	}
	return nil
}

func mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return &os.PathError{Op: "mount", Path: target, Err: err}
	}
	return nil
}
