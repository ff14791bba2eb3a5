//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/google/uuid"
	"github.com/stretchr/testify/require"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
)

// runDir is the driver's folder for what a reboot clears.
const runDir = "/run/gpugraft"

// partitionable is the first release in which the lab has partitionable devices, taints and shares.
const partitionable = 34

// soundShares is the first whose scheduler gives shares of more than a slice's first device.
const soundShares = 35

// sharesUseCounters is the first whose scheduler, as the lab builds it, keeps claims off the devices that overlap a shared one.
const sharesUseCounters = 36

// soundTemplates is the first whose controller manager, as the lab builds it, never loses a claim of a pod with several templates.
const soundTemplates = 35

// useGPUs gives the node other cards until the test ends, as by loading the module anew.
func (s scenario) useGPUs(spec string, edits ...func(*sim.Kernel)) *sim.Kernel {
	s.t.Helper()
	was, kernel := s.kernel(), s.kernel()
	var err error
	kernel.GPUs, err = sim.ParseGPUs(spec)
	require.NoError(s.t, err)
	for _, edit := range edits {
		edit(kernel)
	}
	s.undo(func(ctx context.Context) error {
		// What the driver has changed must be undone by the driver, not by the reload.
		err := errors.Join(s.clear(ctx), lab.Poll(ctx, patience, untouched))
		was.BootID = s.kernel().BootID
		return errors.Join(err, load(ctx, was))
	})
	require.NoError(s.t, load(s.t.Context(), kernel))
	return kernel
}

// load waits until the slices name the kernel's cards and no others.
func load(ctx context.Context, kernel *sim.Kernel) error {
	var before []resourceapi.Device
	// A driver that has just started with other values may still be replacing its slices.
	err := lab.Poll(ctx, patience, func(ctx context.Context) (err error) {
		before, err = publishedWithMonitors(ctx)
		return err
	})
	if err == nil && len(before) > 0 {
		// The slices go in between, or old ones might pass for new.
		absent := *kernel
		absent.UVMMajor = 0
		err = errors.Join(absent.Load(), lab.Poll(ctx, patience, func(ctx context.Context) error {
			if left, err := publishedWithMonitors(ctx); err != nil || len(left) > 0 {
				return errors.Join(err, errors.New("the old cards are still offered"))
			}
			return nil
		}))
	}
	return errors.Join(err, kernel.Load(), lab.Poll(ctx, patience, func(ctx context.Context) error {
		devices, err := publishedWithMonitors(ctx)
		for _, gpu := range kernel.GPUs {
			if len(on(gpu, devices)) == 0 {
				err = fmt.Errorf("%s is not offered", gpu.UUID)
			}
		}
		return err
	}))
}

// untouched returns nil once no change of the driver's stands.
func untouched(context.Context) error {
	changes, _ := filepath.Glob(node.NodePath(runDir + "/changes/*"))
	settings, _ := filepath.Glob(node.NodePath(runDir + "/settings/*"))
	daemons, _ := filepath.Glob(node.NodePath(runDir + "/mps/*/*"))
	if left := slices.Concat(changes, settings, daemons); len(left) > 0 {
		return fmt.Errorf("the driver has left %v", left)
	}
	return nil
}

// published returns the driver's devices, once its pool is complete.
func published(ctx context.Context) ([]resourceapi.Device, error) {
	return publishedAs(ctx, driverName)
}

// publishedWithMonitors also has the cards that offer nothing else.
func publishedWithMonitors(ctx context.Context) ([]resourceapi.Device, error) {
	devices, err := published(ctx)
	monitors, monitorsErr := publishedAs(ctx, "monitor.gpugraft.io")
	return append(devices, monitors...), errors.Join(err, monitorsErr)
}

func publishedAs(ctx context.Context, driver string) (devices []resourceapi.Device, err error) {
	list, err := node.dra.ResourceSlices().List(ctx, metav1.ListOptions{FieldSelector: "spec.driver=" + driver})
	if err != nil {
		return nil, err
	}
	for _, slice := range list.Items {
		if pool := slice.Spec.Pool; pool != list.Items[0].Spec.Pool || int(pool.ResourceSliceCount) != len(list.Items) {
			return nil, errors.New("the pool is not complete")
		}
		devices = append(devices, slice.Spec.Devices...)
	}
	return devices, nil
}

func on(gpu sim.GPU, devices []resourceapi.Device) []resourceapi.Device {
	return slices.DeleteFunc(slices.Clone(devices), func(d resourceapi.Device) bool { return !strings.HasPrefix(d.Name, sim.DeviceName(gpu.PCIAddress)) })
}

// usable leaves out what is tainted.
func usable(devices []resourceapi.Device) []resourceapi.Device {
	return slices.DeleteFunc(slices.Clone(devices), func(d resourceapi.Device) bool { return len(d.Taints) > 0 })
}

// offers waits until a card has the given number of usable devices, and returns all that it has.
func (s scenario) offers(gpu sim.GPU, want int) (devices []resourceapi.Device) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) error {
		all, err := published(ctx)
		if devices = on(gpu, all); err == nil && len(usable(devices)) != want {
			err = fmt.Errorf("%s offers %d devices, not %d", gpu.PCIAddress, len(usable(devices)), want)
		}
		return err
	})
	return devices
}

// hasPartitions waits until a card has exactly the given ones, each as "profile@start".
func (s scenario) hasPartitions(gpu int, want ...string) {
	s.t.Helper()
	s.eventually(func(context.Context) error {
		partitions, err := s.kernel().Partitions(gpu)
		var got []string
		for _, p := range partitions {
			got = append(got, fmt.Sprint(p.Profile, "@", p.Start))
		}
		if err == nil && !slices.Equal(got, want) {
			err = fmt.Errorf("GPU %d has the partitions %v, not %v", gpu, got, want)
		}
		return err
	})
}

func (s scenario) state(gpu int) sim.GPUState {
	s.t.Helper()
	state, err := s.kernel().State(gpu)
	require.NoError(s.t, err)
	return state
}

// indexOf returns the card that has a UUID.
func (s scenario) indexOf(uuid string) int {
	s.t.Helper()
	i := slices.IndexFunc(s.kernel().GPUs, func(gpu sim.GPU) bool { return gpu.UUID == uuid })
	require.GreaterOrEqual(s.t, i, 0, uuid)
	return i
}

var partitionName = regexp.MustCompile(`^-mig-(\dc-)?(\dg)-(\d+gb)(-me)?-(\d)(?:-(\d))?$`)

// uuidOf tells from the simulated hardware what a device's name stands for, or returns "".
func uuidOf(kernel *sim.Kernel, device string) string {
	for i, gpu := range kernel.GPUs {
		rest, ok := strings.CutPrefix(device, sim.DeviceName(gpu.PCIAddress))
		if ok && rest == "" {
			return gpu.UUID
		} else if ok && rest == "-vfio" {
			return uuid.NewSHA1(uuid.NameSpaceDNS, []byte(gpu.PCIAddress)).String()
		}
		match := partitionName.FindStringSubmatch(rest)
		if !ok || match == nil {
			continue
		}
		start, _ := strconv.Atoi(match[5])
		if match[1] == "" {
			return gpu.PartitionUUID(match[2]+"."+match[3]+strings.Replace(match[4], "-", "+", 1), start)
		}
		part, _ := strconv.Atoi(match[6])
		partitions, _ := kernel.Partitions(i)
		for _, p := range partitions {
			if p.Start == start && part < len(p.UUIDs) {
				return p.UUIDs[part]
			}
		}
	}
	return ""
}

func partition(name, profile string, expressions ...string) resourceapi.DeviceRequest {
	r := request(name, 1, append(expressions, fmt.Sprintf("device.attributes['%s'].profile == '%s'", driverName, profile))...)
	r.Exactly.DeviceClassName = "mig.nvidia.com"
	return r
}

func hasParent(gpu sim.GPU) string {
	return fmt.Sprintf("device.attributes['%s'].parentUUID == '%s'", driverName, gpu.UUID)
}
