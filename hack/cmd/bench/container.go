package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpugraft/gpugraft/hack/internal/figures"
	"github.com/gpugraft/gpugraft/hack/internal/hollow"
	"github.com/gpugraft/gpugraft/hack/lab"
)

// sandbox is a pod in the lab's containerd.
type sandbox struct {
	runtimeapi.RuntimeServiceClient
	id     string
	config *runtimeapi.PodSandboxConfig
	// capabilities and cdi are for each of its containers, and gpus is how many that should see.
	capabilities string
	cdi          []*runtimeapi.CDIDevice
	gpus         int
	took         figures.Series
}

func (s *sandbox) run(ctx context.Context, pod *corev1.Pod) error {
	s.config = &runtimeapi.PodSandboxConfig{
		Metadata:     &runtimeapi.PodSandboxMetadata{Namespace: pod.Namespace, Name: pod.Name, Uid: string(pod.UID)},
		LogDirectory: "/var/log/pods/" + pod.Name, Hostname: "bench", Linux: &runtimeapi.LinuxPodSandboxConfig{},
	}
	response, err := s.RunPodSandbox(ctx, &runtimeapi.RunPodSandboxRequest{Config: s.config})
	s.id = response.GetPodSandboxId()
	return err
}

// timeContainer also makes sure, in the first round, that the container has what it should.
func (s *sandbox) timeContainer(ctx context.Context) error {
	config := &runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: "main", Attempt: uint32(len(s.took))}, Image: &runtimeapi.ImageSpec{Image: lab.WorkloadImage},
		Command: []string{"sleep", "3600"}, LogPath: fmt.Sprint(len(s.took), ".log"), CDIDevices: s.cdi,
		Envs: []*runtimeapi.KeyValue{{Key: "NVIDIA_DRIVER_CAPABILITIES", Value: []byte(s.capabilities)}},
	}
	var id string
	time.Sleep(settle)
	err := s.took.Time(func() error {
		created, err := s.CreateContainer(ctx, &runtimeapi.CreateContainerRequest{PodSandboxId: s.id, Config: config, SandboxConfig: s.config})
		if id = created.GetContainerId(); err == nil {
			_, err = s.StartContainer(ctx, &runtimeapi.StartContainerRequest{ContainerId: id})
		}
		return err
	})
	if err == nil && len(s.took) == 1 {
		var seen *runtimeapi.ExecSyncResponse
		seen, err = s.ExecSync(ctx, &runtimeapi.ExecSyncRequest{ContainerId: id, Cmd: []string{"sh", "-c", "nvidia-smi -L"}})
		if found := strings.Count(string(seen.GetStdout()), "UUID: GPU-"); err == nil && found != s.gpus {
			err = fmt.Errorf("a container sees %d GPUs, not %d: %s", found, s.gpus, seen.GetStderr())
		}
	}
	if err != nil {
		return err
	}
	_, stopErr := s.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: id})
	_, err = s.RemoveContainer(ctx, &runtimeapi.RemoveContainerRequest{ContainerId: id})
	return errors.Join(stopErr, err)
}

// open runs a pod with the given devices of a contender. The pod is on our node, whose hook sees every container.
func (b *bench) open(ctx context.Context, s *sandbox, c *contender, devices ...string) (release func() error, err error) {
	w := wish{node: b.drivers[ours].Name}
	if c.place == ours {
		w.devices = devices
	}
	made, err := b.schedule(ctx, w)
	if err == nil && c.place != ours {
		made.claims, err = b.allocate(ctx, c, devices...)
	}
	for _, claim := range made.claims {
		ids, prepareErr := c.Prepare(ctx, claim)
		for _, id := range ids {
			s.cdi = append(s.cdi, &runtimeapi.CDIDevice{Name: id})
		}
		err = errors.Join(err, prepareErr)
	}
	if s.gpus = len(devices); err == nil {
		err = s.run(ctx, made.pod)
	}
	return func() error {
		_, err := s.RemovePodSandbox(ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: s.id})
		return errors.Join(err, c.unprepareEach(ctx, made.claims))
	}, err
}

func (b *bench) container(ctx context.Context) (err error) {
	connection, err := hollow.Dial("/run/containerd/containerd.sock")
	if err != nil {
		return err
	}
	defer connection.Close()
	var (
		trials   []trial
		releases []func() error
	)
	add := func(c *contender, capabilities string, devices ...string) *sandbox {
		s := &sandbox{RuntimeServiceClient: runtimeapi.NewRuntimeServiceClient(connection), capabilities: capabilities}
		release, openErr := b.open(ctx, s, c, devices...)
		trials, releases, err = append(trials, func() error { return s.timeContainer(ctx) }), append(releases, release), errors.Join(err, openErr)
		return s
	}
	own, peer := b.drivers[ours], &sandbox{}
	floor, compute, all := add(own, "none"), add(own, "compute,utility", own.devices[0]), add(own, "all", own.devices[1])
	if b.peer != "" {
		peer = add(b.drivers[official], "all", b.drivers[official].devices[2])
	}
	if err == nil {
		err = interleave(ctx, 40, trials...)
	}
	for _, release := range releases {
		err = errors.Join(err, release())
	}
	if err != nil {
		return err
	}
	figures.Heading("A container's create and start, over CRI")
	figures.Row("floor: no GPU", floor.took, "ms")
	figures.Row("added by gpugraft, compute,utility", compute.took.Minus(floor.took), "ms")
	figures.Row("added by gpugraft, all", all.took.Minus(floor.took), "ms")
	figures.Row("added by official", peer.took.Minus(floor.took), "ms")
	figures.AtMost("gpugraft, compute,utility / official", compute.took.Minus(floor.took), peer.took.Minus(floor.took), 1.0/3)
	figures.AtMost("gpugraft, all / official", all.took.Minus(floor.took), peer.took.Minus(floor.took), 1)
	return nil
}
