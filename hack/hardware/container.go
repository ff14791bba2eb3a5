package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpugraft/gpugraft/internal/bundle"
	"github.com/gpugraft/gpugraft/internal/device"
)

// selfInside is where a container has this program.
const selfInside = "/gpugraft-check"

// container is one to run. With no uses it gets no edits.
type container struct {
	root      string
	args, env []string
	uses      []device.Use
	// id, unless empty, is its name, and so that of its cgroup.
	id string
	// edits are those that it was given.
	edits device.Edits
}

func usesOf(devices ...device.Device) (uses []device.Use) {
	for _, d := range devices {
		uses = append(uses, device.Use{Device: d})
	}
	return uses
}

// config is close to a pod's container: namespaces of its own, few capabilities, and no device that is not granted.
func (k *kit) config(c *container, name string) specs.Spec {
	capabilities := []string{"CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_KILL", "CAP_SETGID", "CAP_SETUID"}
	mount := func(kind, destination string, options ...string) specs.Mount {
		return specs.Mount{Type: kind, Source: kind, Destination: destination, Options: options}
	}
	spec := specs.Spec{
		Version: "1.0.2", Hostname: "localhost", Root: &specs.Root{Path: c.root},
		Process: &specs.Process{
			Args: c.args, Env: c.env, Cwd: "/", NoNewPrivileges: true,
			Capabilities: &specs.LinuxCapabilities{Bounding: capabilities, Effective: capabilities, Permitted: capabilities},
		},
		Mounts: []specs.Mount{
			mount("proc", "/proc"), mount("sysfs", "/sys", "ro"), mount("tmpfs", "/dev", "mode=755"), mount("tmpfs", "/dev/shm", "mode=1777"),
			mount("devpts", "/dev/pts", "newinstance", "ptmxmode=0666"),
			{Type: "bind", Source: k.self, Destination: selfInside, Options: []string{"bind", "ro"}},
		},
		Linux: &specs.Linux{CgroupsPath: "/" + name, Resources: &specs.LinuxResources{Devices: []specs.LinuxDeviceCgroup{{Access: "rwm"}}}},
	}
	for _, kind := range []specs.LinuxNamespaceType{specs.PIDNamespace, specs.NetworkNamespace, specs.IPCNamespace, specs.UTSNamespace, specs.MountNamespace} {
		spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: kind})
	}
	return spec
}

// run edits the container's config with the code of `gpugraft spec --bundle`, and waits for its end.
func (k *kit) run(ctx context.Context, c *container) (output, error) {
	name := cmp.Or(c.id, fmt.Sprintf("%s-%d", filepath.Base(k.work), k.containers.Add(1)))
	dir := filepath.Join(k.work, name)
	text, err := json.Marshal(k.config(c, name))
	if err = errors.Join(err, os.Mkdir(dir, 0o700), os.WriteFile(filepath.Join(dir, "config.json"), text, 0o600)); err != nil {
		return "", err
	}
	if len(c.uses) > 0 {
		config, err := bundle.Read(filepath.Join(dir, "config.json"))
		if err == nil {
			c.edits, err = k.manager.Grant(c.uses, config.Container)
		}
		if err == nil {
			err = config.Apply(c.edits, c.uses[0].UUID)
		}
		if err != nil {
			return "", err
		}
		if warning := strings.TrimSpace(c.edits.Warning + " " + c.edits.DriverTooOld); warning != "" {
			k.say("gpugraft warns: %s", warning)
		}
	}
	state := k.runtimeRoot()
	defer func() {
		// A container outlives a runtime that is killed.
		if ctx.Err() != nil {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTime)
			defer cancel()
			_, _ = k.collect(command(ctx, nil, k.runtime, "--root", state, "delete", "--force", name))
		}
	}()
	fmt.Fprintln(k, "in a container:", strings.Join(c.args, " "))
	return k.collect(command(ctx, nil, k.runtime, "--root", state, "run", "--bundle", dir, name))
}

func (k *kit) runtimeRoot() string { return filepath.Join(k.work, "runc") }

// inImage runs a program in gpugraft's own image.
func (k *kit) inImage(ctx context.Context, uses []device.Use, args ...string) (output, error) {
	return k.run(ctx, &container{root: k.image, args: args, env: []string{"PATH=/usr/bin"}, uses: uses})
}

// hasNoDriver judges the output of the workload "search".
func hasNoDriver(searched output) error {
	if found := slices.Concat(strings.Fields(searched.result()), driverFilesOf(searched)); len(found) > 0 {
		return fmt.Errorf("a container with no edits has %s", strings.Join(found, ", "))
	}
	return nil
}

// noEdits is the first container, so it also finds out whether any can run.
func (k *kit) noEdits(ctx context.Context) (string, error) {
	if k.noMounts != nil {
		k.noContainers = k.noMounts
		return "", k.noContainers
	}
	searched, err := k.inImage(ctx, nil, selfInside, "workload", "search")
	if err != nil {
		k.noContainers = notTried("no container can run here: see no-edits")
		return "", notTried("no container can run here: %v", err)
	}
	k.noContainers = nil
	return "a container with no edits has no driver", hasNoDriver(searched)
}

// selfTest requires a container to have exactly some devices, and to run a kernel on the first.
func (k *kit) selfTest(ctx context.Context, uses []device.Use) error {
	printed, err := k.inImage(ctx, uses, "gpugraft", "selftest", fmt.Sprint("--expect-gpus=", len(uses)))
	if err == nil && !slices.ContainsFunc(uses, func(use device.Use) bool { return len(printed.lines(use.UUID+" ran a kernel")) > 0 }) {
		err = errors.New("the container has another GPU than it was given")
	}
	return err
}

func (k *kit) oneGPU(ctx context.Context) (string, error) {
	if err := cmp.Or(k.noDriver, k.noContainers); err != nil {
		return "", err
	}
	return "a container has its one device alone, and runs a kernel", k.selfTest(ctx, usesOf(k.chosen))
}

// together returns the devices that one process can use: CUDA takes whole GPUs, or else one partition.
func (k *kit) together() []device.Device {
	if whole := slices.DeleteFunc(slices.Clone(k.devices), device.Device.IsPartition); len(whole) > 0 {
		return whole
	}
	return []device.Device{k.chosen}
}

func (k *kit) allGPUs(ctx context.Context) (string, error) {
	if err := cmp.Or(k.noDriver, k.noContainers); err != nil {
		return "", err
	}
	return fmt.Sprintf("a container runs a kernel on each of its %d devices", len(k.together())), k.selfTest(ctx, usesOf(k.together()...))
}

func (k *kit) kernelOnMachine(ctx context.Context) (string, error) {
	if k.noDriver != nil {
		return "", k.noDriver
	}
	_, err := k.collect(command(ctx, k.stagedEnv(), k.gpugraft, "selftest"))
	return "the self-test runs on gpugraft's copy of the driver, with no container", err
}
