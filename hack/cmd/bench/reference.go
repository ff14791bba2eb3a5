package main

import (
	"context"
	"os"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
	"google.golang.org/protobuf/proto"
)

// referenceCommand makes this program the reference plugin.
const referenceCommand = "reference"

// claimant is the label of a pod to which the reference gives its answer.
const claimant = "claimant"

// reference is the least that an NRI plugin with the driver's subscriptions can do.
type reference struct{ answer *api.ContainerAdjustment }

var _ stub.CreateContainerInterface = reference{}

func serveReference(ctx context.Context, socket, answerFile string) error {
	r := reference{&api.ContainerAdjustment{}}
	data, err := os.ReadFile(answerFile)
	if err == nil {
		err = proto.Unmarshal(data, r.answer)
	}
	if err != nil {
		return err
	}
	plugin, err := stub.New(r, stub.WithPluginName(referenceCommand), stub.WithPluginIdx("10"), stub.WithSocketPath(socket),
		stub.WithFailurePolicy(&api.FailurePolicy{FailRequest: true, KeepConnected: true}))
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, plugin.Stop)
	return plugin.Run(ctx)
}

func (r reference) CreateContainer(_ context.Context, pod *api.PodSandbox, _ *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	if _, claims := pod.GetLabels()[claimant]; claims {
		return r.answer, nil, nil
	}
	return nil, nil, nil
}

func (reference) StartContainer(context.Context, *api.PodSandbox, *api.Container) error { return nil }

func (reference) PostStartContainer(context.Context, *api.PodSandbox, *api.Container) error {
	return nil
}

func (reference) StopContainer(context.Context, *api.PodSandbox, *api.Container) ([]*api.ContainerUpdate, error) {
	return nil, nil
}

func (reference) RemoveContainer(context.Context, *api.PodSandbox, *api.Container) error { return nil }
