package main

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/containerd/nri/pkg/api"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpugraft/gpugraft/hack/internal/figures"
	"github.com/gpugraft/gpugraft/hack/internal/hollow"
	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/nritest"
)

const hookRounds = 400

// visit takes a container through its life, and returns its edits and the time of the call that made them.
func visit(runtime *nritest.Runtime, pod *corev1.Pod) (*api.ContainerAdjustment, time.Duration, error) {
	time.Sleep(settle / 2)
	id, adjustment, took, err := runtime.TimedCreate(hollow.Describe(pod))
	if err != nil {
		return nil, 0, err
	}
	defer runtime.Forget(id)
	return adjustment, took, errors.Join(runtime.Start(id), runtime.Exit(id, 0))
}

// timeHook fails unless the container gets exactly the given devices of c.
func (c *contender) timeHook(runtime *nritest.Runtime, pod *corev1.Pod, series *figures.Series, devices ...string) trial {
	return func() error {
		adjustment, took, err := visit(runtime, pod)
		series.Add(took)
		return errors.Join(err, c.CheckGPUs(adjustment, devices...))
	}
}

// place schedules a workload and prepares its claims.
func (b *bench) place(ctx context.Context, c *contender, w wish) (*corev1.Pod, error) {
	w.node = c.Name
	made, err := b.schedule(ctx, w)
	if err != nil {
		return nil, err
	}
	return made.pod, c.prepareAll(ctx, made.claims)
}

// startReference returns a runtime whose plugin answers as c does for the pod.
func (c *contender) startReference(ctx context.Context, pod *corev1.Pod) (runtime *nritest.Runtime, err error) {
	answer, _, visitErr := visit(c.Runtime, pod)
	data, err := proto.Marshal(answer)
	if err = errors.Join(visitErr, err, os.WriteFile(c.Path("answer"), data, 0o644)); err != nil {
		return nil, err
	}
	if runtime, err = nritest.Listen(ctx, c.Dir); err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, runtime.Close)
	if _, err := hollow.Spawn(ctx, c.Path("reference.log"), nil, "/proc/self/exe", referenceCommand, runtime.NRISocket, c.Path("answer")); err != nil {
		return nil, err
	}
	return runtime, lab.Poll(ctx, time.Minute, func(context.Context) error { return c.timeHook(runtime, pod, &figures.Series{}, c.devices[0])() })
}

func (b *bench) hook(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	c, err := b.hollowDriver(ctx, "hook", "H100:8")
	if err != nil {
		return err
	}
	defer c.Close()
	plain, plainErr := b.place(ctx, c, wish{})
	gpu, err := b.place(ctx, c, wish{devices: c.devices[:1]})
	if err = errors.Join(plainErr, err); err != nil {
		return err
	}
	gpu.Labels = map[string]string{claimant: ""}
	other, err := c.startReference(ctx, gpu)
	if err != nil {
		return err
	}
	pair, err := b.hollowDriver(ctx, "pair", "H100:8", "--standby")
	if err != nil {
		return err
	}
	defer pair.Close()
	_, standbyErr := pair.StartStandby(ctx, b.driver)
	pairedPlain, plainErr := b.place(ctx, pair, wish{})
	pairedGPU, err := b.place(ctx, pair, wish{devices: pair.devices[:1]})
	if err = errors.Join(standbyErr, plainErr, err); err != nil {
		return err
	}
	var ourPlain, ourGPU, referencePlain, referenceGPU, bothPlain, bothGPU figures.Series
	if err := interleave(ctx, hookRounds,
		c.timeHook(c.Runtime, plain, &ourPlain), c.timeHook(other, plain, &referencePlain),
		c.timeHook(c.Runtime, gpu, &ourGPU, c.devices[0]), c.timeHook(other, gpu, &referenceGPU, c.devices[0]),
		pair.timeHook(pair.Runtime, pairedPlain, &bothPlain), pair.timeHook(pair.Runtime, pairedGPU, &bothGPU, pair.devices[0]),
	); err != nil {
		return err
	}
	figures.Heading("The hook's round trip, from the runtime's side of NRI")
	figures.Row("no claim: ready-made answer", referencePlain, "ms")
	figures.Row("no claim: gpugraft", ourPlain, "ms")
	figures.AtMost("no claim: gpugraft / ready-made", ourPlain, referencePlain, 1.3)
	figures.Row("no claim: gpugraft and its standby", bothPlain, "ms")
	figures.Row("a GPU: ready-made answer", referenceGPU, "ms")
	figures.Row("a GPU: gpugraft, with its audit record", ourGPU, "ms")
	figures.AtMost("a GPU: gpugraft / ready-made", ourGPU, referenceGPU, 2)
	figures.Row("a GPU: gpugraft and its standby", bothGPU, "ms")
	return nil
}
