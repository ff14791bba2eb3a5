package claims

import (
	"context"
	"errors"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/sirupsen/logrus"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"

	"github.com/gpugraft/gpugraft/claims/internal/controller"
	"github.com/gpugraft/gpugraft/claims/internal/member"
	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Domains holds a node's settings for ComputeDomains. They need GPUs that have the IMEX methods of a *gpu.Manager.
type Domains struct {
	// Namespace is the controller's. It is empty where the feature is off.
	Namespace string
	// HostManaged is set where the node's own service is the IMEX daemon.
	HostManaged bool
}

var _ member.IMEX = (*gpu.Manager)(nil)

// join sets up the node's part in compute domains.
func (d *Driver) join(opts Options, otherDriver *condition.Condition) error {
	imex, ok := opts.GPUs.(member.IMEX)
	if !ok {
		return errors.New("these GPUs have no IMEX channels")
	}
	d.member = member.New(member.Options{
		Client: opts.Client, Namespace: opts.Domains.Namespace, NodeName: opts.NodeName, Supervised: !opts.Domains.HostManaged, State: d.state, IMEX: imex,
		Demand: func() ([]device.Use, error) { return d.preparer.Demand() }, OtherDriver: otherDriver, Events: d.events, Log: opts.Log,
	})
	if opts.Metrics != nil {
		opts.Metrics.MustRegister(d.member)
	}
	return nil
}

// ControllerOptions configure a Controller.
type ControllerOptions struct {
	Client  kubernetes.Interface
	Dynamic dynamic.Interface
	// Namespace has its Lease and its records. Identity differs for each process.
	Namespace, Identity string
	// CliqueSize is the most nodes that a clique can have with a daemon that gpugraft runs.
	CliqueSize int
	// AllChannelsNamespaces are those whose domains may have every channel.
	AllChannelsNamespaces []string

	Log     logrus.FieldLogger
	Metrics prometheus.Registerer
}

// Controller gives the cluster's ComputeDomains their channels, templates and status. Of several, one is elected.
type Controller struct{ inner *controller.Controller }

// NewController does no I/O.
func NewController(opts ControllerOptions) *Controller {
	return &Controller{controller.New(controller.Options(opts))}
}

// Run returns nil when ctx ends, and an error if it has lost the lead. The process must then exit.
func (c *Controller) Run(ctx context.Context) error { return c.inner.Run(ctx) }
