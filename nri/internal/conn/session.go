package conn

import (
	"context"
	"fmt"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/nri/internal/inject"
	"github.com/gpugraft/gpugraft/nri/internal/syncsize"
)

// Role is a plugin's place among gpugraft's on the node.
type Role int

// The roles.
const (
	// Sole is the driver on a node with no standby.
	Sole Role = iota
	// Primary is the driver beside one.
	Primary
	// Standby is called after the driver, and its time-outs fail no container.
	Standby
)

// session is what the stub calls. It keeps a tally of what the runtime has, for the next connection.
type session struct {
	*inject.Session
	stub  stub.Stub
	role  Role
	tally *syncsize.Tally
}

func newSession(opts *inject.Options, role Role) *session {
	return &session{Session: &inject.Session{Options: opts, Synchronized: make(chan struct{}, 1)}, role: role, tally: syncsize.NewTally()}
}

// place has the runtime call the driver first, since it knows more.
func (s *session) place() stub.Option {
	if s.role == Standby {
		return stub.WithPluginIdx("11")
	}
	return stub.WithPluginIdx("10")
}

// failurePolicy has the runtime drop a plugin that does not answer, so that it holds up one call and no more.
// A sole one stays, since every container would be missed without it.
func (s *session) failurePolicy() stub.Option {
	return stub.WithFailurePolicy(&api.FailurePolicy{FailRequest: s.role != Standby, KeepConnected: s.role == Sole})
}

// Configure chooses the events.
func (s *session) Configure(_ context.Context, _, runtime, runtimeVersion string) (api.EventMask, error) {
	s.Runtime = audit.Runtime{Name: runtime, Version: runtimeVersion}
	var events api.EventMask
	events.Set(api.Event_RUN_POD_SANDBOX, api.Event_REMOVE_POD_SANDBOX, api.Event_CREATE_CONTAINER, api.Event_START_CONTAINER,
		api.Event_POST_START_CONTAINER, api.Event_STOP_CONTAINER, api.Event_REMOVE_CONTAINER)
	if s.role != Standby && needsValidator(nriVersionOf(s.Runtime, s.stub.RuntimeNRIVersion())) {
		events.Set(api.Event_VALIDATE_CONTAINER_ADJUSTMENT)
	}
	return events, nil
}

func (s *session) Synchronize(ctx context.Context, pods []*api.PodSandbox, containers []*api.Container) ([]*api.ContainerUpdate, error) {
	for _, pod := range pods {
		s.tally.AddPod(pod)
	}
	for _, ctr := range containers {
		s.tally.AddContainer(ctr, nil)
	}
	return s.Session.Synchronize(ctx, pods, containers)
}

func (s *session) RunPodSandbox(_ context.Context, pod *api.PodSandbox) error {
	s.tally.AddPod(pod)
	return nil
}

func (s *session) RemovePodSandbox(_ context.Context, pod *api.PodSandbox) error {
	s.tally.RemovePod(pod)
	return nil
}

func (s *session) CreateContainer(ctx context.Context, pod *api.PodSandbox, ctr *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	adjustment, updates, err := s.Session.CreateContainer(ctx, pod, ctr)
	if err == nil {
		s.tally.AddContainer(ctr, adjustment)
	}
	return adjustment, updates, err
}

func (s *session) StopContainer(ctx context.Context, pod *api.PodSandbox, ctr *api.Container) ([]*api.ContainerUpdate, error) {
	s.tally.RemoveContainer(ctr)
	return s.Session.StopContainer(ctx, pod, ctr)
}

func (s *session) RemoveContainer(ctx context.Context, pod *api.PodSandbox, ctr *api.Container) error {
	s.tally.RemoveContainer(ctr)
	return s.Session.RemoveContainer(ctx, pod, ctr)
}

// nriVersionOf looks up the version of an NRI that does not state it. The stub has
// tried that too, but finds only runtime versions that begin with a v, and CRI-O's do not.
func nriVersionOf(runtime audit.Runtime, stated string) string {
	if stated != "" && stated != api.DevelVersion && stated != api.UnknownVersion {
		return stated
	}
	number, err := version.ParseGeneric(runtime.Version) // Distributions add suffixes such as ~ds1.
	if err != nil {
		return api.UnknownVersion
	}
	inferred, _ := api.InferVersionFromRuntime(runtime.Name, fmt.Sprintf("v%d.%d.%d", number.Major(), number.Minor(), number.Patch()))
	return inferred
}

// needsValidator reports whether being a validator is the only way to make a
// time-out fail the creation. An older NRI rejects the subscription, and a newer
// one honours the failure policy, which saves a call for each container.
func needsValidator(nriVersion string) bool {
	v, err := version.ParseGeneric(nriVersion)
	return err == nil && v.AtLeast(version.MajorMinor(0, 10)) && v.LessThan(version.MajorMinor(0, 12).WithPatch(5))
}
