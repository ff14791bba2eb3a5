package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/hack/image"
	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/internal/figures"
	"github.com/gpugraft/gpugraft/hack/internal/hollow"
	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
)

// The programs of NVIDIA's DRA driver.
const (
	peerPlugin = "gpu-kubelet-plugin"
	peerHook   = "nvidia-cdi-hook"
)

// The contenders' places in bench.drivers, and in results.
const (
	ours = iota
	official
	raised
)

// results holds one figure of each contender. An absent one's series stays empty.
type results [raised + 1]figures.Series

var titles = [raised + 1]string{"gpugraft", "official", "official, rate limit raised"}

func (r results) print(unit string) {
	for i, series := range r {
		figures.Row(titles[i], series, unit)
	}
}

// contender is a driver on a node of its own.
type contender struct {
	*hollow.Node
	place   int
	launch  func(context.Context) error
	devices []string
	// others are its further processes, the standby first.
	others []*hollow.Process
}

func (b *bench) findPeer() (err error) {
	if b.peer == "" {
		return nil
	}
	b.peer, err = filepath.Abs(b.peer)
	for _, program := range []string{peerPlugin, peerHook} {
		if _, missing := exec.LookPath(filepath.Join(b.peer, program)); missing != nil {
			err = errors.Join(err, fmt.Errorf("PEER must be a folder with %s: %w", program, missing))
		}
	}
	return err
}

// newContender returns one whose driver has yet to be launched. It is ours, unless launch is replaced.
func (b *bench) newContender(ctx context.Context, name, gpus string, flags ...string) (*contender, error) {
	node, err := b.NewNode(ctx, name, gpus, b.Config)
	return &contender{Node: node, launch: func(ctx context.Context) error { return node.Start(ctx, b.driver, flags...) }}, err
}

// enter launches a driver, and waits for its devices.
func (b *bench) enter(ctx context.Context, c *contender) error {
	if err := c.launch(ctx); err != nil {
		return err
	}
	pool, err := b.Pool(ctx, c.Name)
	c.devices = nil
	for _, slice := range pool {
		for _, d := range slice.Spec.Devices {
			c.devices = append(c.devices, d.Name)
		}
	}
	return errors.Join(err, c.Exited())
}

// hollowDriver runs ours on cards of its own, with a stand-in for the runtime.
func (b *bench) hollowDriver(ctx context.Context, name, gpus string, flags ...string) (*contender, error) {
	c, err := b.newContender(ctx, name, gpus, flags...)
	if err != nil {
		return nil, err
	}
	return c, b.enter(ctx, c)
}

// summon starts ours with all that the chart runs by default, and the peer if there is one.
func (b *bench) summon(ctx context.Context) error {
	c, err := b.newContender(ctx, "ours", "", "--standby", "--node-labels")
	if err != nil {
		return err
	}
	supervisor, err := hollow.Spawn(ctx, c.Path("mps.log"), []string{image.Processors}, b.driver, "mps", "--helper="+b.driver+"-helper", "--run-dir="+c.RunDir())
	standby, standbyErr := c.StartStandby(ctx, b.driver)
	b.drivers, c.others = []*contender{c}, []*hollow.Process{standby, supervisor}
	if err = errors.Join(err, standbyErr, b.enter(ctx, c)); err != nil || b.peer == "" {
		return err
	}
	return errors.Join(makeDeviceNodes(c.Kernel), keepDeviceFiles(), b.summonPeer(ctx, "official"), b.summonPeer(ctx, "raised", "--kube-api-qps=10000", "--kube-api-burst=10000"))
}

func (b *bench) summonPeer(ctx context.Context, name string, flags ...string) error {
	c, err := b.newContender(ctx, name, "")
	if err != nil {
		return err
	}
	program, err := ownCopy(ctx, filepath.Join(b.peer, peerPlugin), c.Dir)
	if err != nil {
		return err
	}
	c.place, b.drivers = len(b.drivers), append(b.drivers, c)
	c.launch = func(ctx context.Context) error {
		process, err := hollow.Spawn(ctx, c.Path("log"), c.Env(), append([]string{
			program, "--node-name=" + name, "--kubeconfig=" + c.Path("kubeconfig"), "--image-name=none", "--cdi-root=/run/cdi",
			"--nvidia-driver-root=" + lab.DriverHome, "--container-driver-root=" + lab.DriverHome, "--nvidia-cdi-hook-path=" + filepath.Join(b.peer, peerHook),
			"--kubelet-registrar-directory-path=" + c.Path("plugins_registry"), "--kubelet-plugins-directory-path=" + c.Path("plugins"),
		}, flags...)...)
		if err == nil {
			c.Plugin, err = hollow.Register(ctx, process, c.Path("plugins_registry"))
		}
		return err
	}
	return b.enter(ctx, c)
}

// ownCopy makes PSS comparable. It depends on who else runs a file, and on how that got into the page cache.
func ownCopy(ctx context.Context, program, dir string) (string, error) {
	return filepath.Join(dir, filepath.Base(program)), checkout.Run(exec.CommandContext(ctx, "cp", program, dir))
}

// makeDeviceNodes fills the lab's own /dev, since CDI takes a container's nodes from there.
func makeDeviceNodes(kernel *sim.Kernel) (err error) {
	add := func(name string, major, minor int) {
		if made := unix.Mknod("/dev/"+name, unix.S_IFCHR|0o666, int(unix.Mkdev(uint32(major), uint32(minor)))); !errors.Is(made, os.ErrExist) {
			err = errors.Join(err, made)
		}
	}
	for _, gpu := range kernel.GPUs {
		add(fmt.Sprint("nvidia", gpu.Minor), kernel.Major, gpu.Minor)
	}
	add("nvidiactl", kernel.Major, 255)
	add("nvidia-modeset", kernel.Major, 254)
	add("nvidia-uvm", kernel.UVMMajor, 0)
	add("nvidia-uvm-tools", kernel.UVMMajor, 1)
	return err
}

// keepDeviceFiles sets the module's option NVreg_ModifyDeviceFiles=0. Otherwise the peer's
// hook mounts a copy of these parameters over a file that no container in the lab has.
func keepDeviceFiles() error {
	const path = lab.SimHome + "/proc/driver/nvidia/params"
	params, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return os.WriteFile(path, bytes.Replace(params, []byte("ModifyDeviceFiles: 1"), []byte("ModifyDeviceFiles: 0"), 1), 0o644)
}

func (b *bench) dismiss() {
	for _, c := range b.drivers {
		c.Close()
		for _, other := range c.others {
			other.Stop()
		}
	}
	b.drivers = nil
}

// trials makes one for each contender, but for those that it skips.
func (b *bench) trials(f func(*contender) error, skip int) (trials []trial) {
	for _, c := range b.drivers {
		if c.place != skip {
			trials = append(trials, func() error { return f(c) })
		}
	}
	return trials
}

// nobody is the place of no contender.
const nobody = -1
