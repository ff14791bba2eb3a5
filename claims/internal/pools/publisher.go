package pools

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	draclient "k8s.io/dynamic-resource-allocation/client"
	"k8s.io/dynamic-resource-allocation/resourceslice"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/otherdrivers"
	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	// syncDelay is how long slices stay away when the kubelet wipes them, as it
	// does on each start. The controller's default is 30 s.
	syncDelay = 2 * time.Second
)

// The reasons why a Publisher cannot start, as opposed to failed calls.
var (
	ErrNoDRA = errors.New("the API server does not serve DRA; it takes Kubernetes 1.32 or later, and before 1.34 " +
		"--runtime-config=resource.k8s.io/v1beta1=true on the API server and the feature gate DynamicResourceAllocation on every component")
	ErrOtherDriversSlices = errors.New("NVIDIA's DRA driver still has ResourceSlices for this node")
)

// Publisher keeps one node's slices on the API server, or off it. One
// goroutine uses it.
//
// The slice controller takes every slice under its driver's name for its own.
// So while nothing is offered none runs, and it cannot fight NVIDIA's.
type Publisher struct {
	Client       kubernetes.Interface
	Driver, Node string
	Log          logrus.FieldLogger
	// Rejected is called, from another goroutine, when the API server has not kept a slice as it was.
	Rejected func()

	controller *resourceslice.Controller
	cancel     context.CancelFunc
	owner      types.UID
	resources  *resourceslice.DriverResources
	// withdrawn says that the last Withdraw still stands, and besideSameName how it was called.
	withdrawn, besideSameName bool
}

// Publish makes resources the node's slices, from now until Stop, Withdraw or the
// end of ctx. It takes the same pointer for no change.
func (p *Publisher) Publish(ctx context.Context, node *corev1.Node, resources *resourceslice.DriverResources) error {
	if p.controller != nil && p.owner == node.UID {
		if p.resources != resources && !reflect.DeepEqual(p.resources, resources) {
			p.controller.Update(resources)
		}
		p.resources = resources
		return nil
	}
	p.Stop() // A Node that was made anew does not own the old one's slices.
	existing, err := p.list(ctx)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(existing, func(s resourceapi.ResourceSlice) bool {
		return s.Spec.Driver == otherdrivers.OfficialDriver && p.Driver != otherdrivers.OfficialDriver && p.Driver != allocation.MonitorDriver && p.Driver != device.ChannelDriver
	}) {
		return errors.Join(ErrOtherDriversSlices, p.remove(ctx, existing, false))
	}
	// The controller takes a second to start, in which a pod could be given a device that is gone.
	if slices.ContainsFunc(existing, func(s resourceapi.ResourceSlice) bool { return s.Spec.Driver == p.Driver && !isOwn(s) }) {
		if err := p.remove(ctx, existing, false); err != nil {
			return err
		}
	}

	ctx, p.cancel = context.WithCancel(ctx)
	giveUp := time.AfterFunc(allocation.APITimeout, p.cancel) // The start waits for the API server.
	p.owner, p.resources, p.withdrawn = node.UID, resources, false
	p.controller, err = resourceslice.StartController(ctx, resourceslice.Options{
		DriverName: p.Driver, KubeClient: p.Client, Resources: resources, SyncDelay: new(syncDelay),
		Owner: &resourceslice.Owner{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID},
		ErrorHandler: func(ctx context.Context, err error, _ string) {
			if _, dropped := errors.AsType[*resourceslice.DroppedFieldsError](err); dropped || apierrors.IsInvalid(err) {
				p.Rejected()
			}
			if ctx.Err() == nil {
				p.Log.WithError(err).Error("Cannot publish the GPUs")
			}
		},
	})
	if !giveUp.Stop() || err != nil {
		p.Stop()
		return errors.Join(errors.New("the API server did not list the node's ResourceSlices in time"), err)
	}
	return nil
}

// Stop leaves the slices as they are, for the next instance.
func (p *Publisher) Stop() {
	if p.cancel != nil {
		p.cancel()
		p.controller.Stop()
	}
	p.controller, p.cancel = nil, nil
}

// Withdraw deletes the node's slices of this driver name. Beside
// NVIDIA's driver under that name, it spares that one's. Repeating a call
// that has succeeded costs nothing.
func (p *Publisher) Withdraw(ctx context.Context, besideSameName bool) error {
	if p.Stop(); p.withdrawn && p.besideSameName == besideSameName {
		return nil
	}
	existing, err := p.list(ctx)
	if err == nil {
		err = p.remove(ctx, existing, besideSameName)
	}
	p.withdrawn, p.besideSameName = err == nil, besideSameName
	return err
}

func (p *Publisher) remove(ctx context.Context, existing []resourceapi.ResourceSlice, besideSameName bool) (err error) {
	ctx, cancel := context.WithTimeout(ctx, allocation.APITimeout)
	defer cancel()
	for _, slice := range existing {
		if slice.Spec.Driver != p.Driver || besideSameName && !isOwn(slice) {
			continue
		}
		// NVIDIA's driver may be about to write its devices into this very slice.
		unchanged := metav1.DeleteOptions{Preconditions: &metav1.Preconditions{ResourceVersion: &slice.ResourceVersion}}
		if deleteErr := draclient.New(p.Client).ResourceSlices().Delete(ctx, slice.Name, unchanged); deleteErr != nil && !apierrors.IsNotFound(deleteErr) {
			err = fmt.Errorf("delete the ResourceSlice %s: %w", slice.Name, deleteErr)
		}
	}
	return err
}

// isOwn tells gpugraft's slices from those that NVIDIA's driver has made under the same name.
func isOwn(slice resourceapi.ResourceSlice) bool {
	if slice.Spec.Driver == device.ChannelDriver {
		return len(slice.Spec.Devices) > 0 && device.IsSlot(slice.Spec.Devices[0].Name)
	}
	if sets := slice.Spec.SharedCounters; len(sets) > 0 {
		return !device.IsForeign(sets[0].Name)
	}
	return len(slice.Spec.Devices) > 0 && !device.IsForeign(slice.Spec.Devices[0].Name)
}

// list returns the node's slices, of all drivers.
func (p *Publisher) list(ctx context.Context) ([]resourceapi.ResourceSlice, error) {
	ctx, cancel := context.WithTimeout(ctx, allocation.APITimeout)
	defer cancel()
	list, err := draclient.New(p.Client).ResourceSlices().List(ctx, metav1.ListOptions{
		FieldSelector: fields.OneTermEqualSelector(resourceapi.ResourceSliceSelectorNodeName, p.Node).String(),
	})
	switch {
	case apierrors.IsNotFound(err):
		return nil, ErrNoDRA
	case err != nil:
		return nil, fmt.Errorf("list the node's ResourceSlices: %w", err)
	}
	return list.Items, nil
}
