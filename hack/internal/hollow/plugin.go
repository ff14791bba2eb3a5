package hollow

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	resourceapi "k8s.io/api/resource/v1"
	drapb "k8s.io/kubelet/pkg/apis/dra/v1"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
)

// Plugin is a DRA driver's process, from the kubelet's side.
type Plugin struct {
	*Process
	driver     string
	connection *grpc.ClientConn
}

// Dial connects to a gRPC server's socket.
func Dial(socket string) (*grpc.ClientConn, error) {
	return grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
}

// Register waits for a process's socket in a kubelet's plugins_registry, and accepts it.
func Register(ctx context.Context, process *Process, registry string) (*Plugin, error) {
	return register(ctx, process, registry, Driver)
}

func register(ctx context.Context, process *Process, registry, driver string) (*Plugin, error) {
	p := &Plugin{Process: process, driver: driver}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	err := lab.Poll(ctx, Patience, func(ctx context.Context) error {
		if process.Exited() != nil {
			cancel()
		}
		return p.register(ctx, registry)
	})
	return p, errors.Join(err, process.Exited())
}

// register tries each socket, since a node with MIG has a second one for its monitors.
func (p *Plugin) register(ctx context.Context, registry string) error {
	sockets, _ := filepath.Glob(filepath.Join(registry, "*.sock"))
	err := fmt.Errorf("%s has no socket of %s", registry, p.driver)
	for _, socket := range sockets {
		failure := p.registerAt(ctx, socket)
		if failure == nil {
			return nil
		}
		err = errors.Join(err, failure)
	}
	return err
}

func (p *Plugin) registerAt(ctx context.Context, socket string) error {
	connection, err := Dial(socket)
	if err != nil {
		return err
	}
	defer connection.Close()
	registration := registerapi.NewRegistrationClient(connection)
	info, err := registration.GetInfo(ctx, &registerapi.InfoRequest{})
	if err != nil {
		return err
	}
	if info.GetName() != p.driver {
		return fmt.Errorf("%s belongs to %s", socket, info.GetName())
	}
	if _, err := registration.NotifyRegistrationStatus(ctx, &registerapi.RegistrationStatus{PluginRegistered: true}); err != nil {
		return err
	}
	if p.connection, err = Dial(info.GetEndpoint()); err == nil {
		p.connection.Connect()
	}
	return err
}

// Stop ends the process, if there is one.
func (p *Plugin) Stop() {
	if p == nil {
		return
	}
	if p.connection != nil {
		_ = p.connection.Close()
	}
	p.Process.Stop()
}

func referenceTo(claim *resourceapi.ResourceClaim) []*drapb.Claim {
	return []*drapb.Claim{{Namespace: claim.Namespace, Name: claim.Name, Uid: string(claim.UID)}}
}

// Prepare returns the claim's CDI IDs. It fails unless each allocated device is in the answer.
func (p *Plugin) Prepare(ctx context.Context, claim *resourceapi.ResourceClaim) (ids []string, err error) {
	response, err := drapb.NewDRAPluginClient(p.connection).NodePrepareResources(ctx, &drapb.NodePrepareResourcesRequest{Claims: referenceTo(claim)})
	if err != nil {
		return nil, errors.Join(err, p.Exited())
	}
	result := response.GetClaims()[string(claim.UID)]
	if result.GetError() != "" || len(result.GetDevices()) != len(claim.Status.Allocation.Devices.Results) {
		return nil, fmt.Errorf("prepare %s: %d devices came back: %s", claim.Name, len(result.GetDevices()), result.GetError())
	}
	for _, d := range result.GetDevices() {
		ids = append(ids, d.GetCdiDeviceIds()...)
	}
	return ids, nil
}

// Unprepare gives a claim's devices back.
func (p *Plugin) Unprepare(ctx context.Context, claim *resourceapi.ResourceClaim) error {
	response, err := drapb.NewDRAPluginClient(p.connection).NodeUnprepareResources(ctx, &drapb.NodeUnprepareResourcesRequest{Claims: referenceTo(claim)})
	if text := response.GetClaims()[string(claim.UID)].GetError(); text != "" {
		return fmt.Errorf("unprepare %s: %s", claim.Name, text)
	}
	return err
}
