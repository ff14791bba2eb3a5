package claims

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/gpugraft/gpugraft/claims/internal/kubelet"
	"github.com/gpugraft/gpugraft/claims/internal/otherdrivers"
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/doctor"
)

// checkOtherDrivers looks for what makes the driver withhold the node's GPUs.
func (d *Diagnosis) checkOtherDrivers(ctx context.Context) doctor.Outcome {
	signs := otherdrivers.DevicePlugin(ctx, string(d.opts.Host))
	for _, name := range slices.Compact([]string{otherdrivers.OfficialDriver, d.opts.DriverName}) {
		for _, socket := range otherdrivers.DRASockets(d.registry(), name) {
			if !kubelet.IsDead(ctx, socket) {
				signs = errors.Join(signs, fmt.Errorf("another DRA driver named %s serves this node, on the socket %s", name, filepath.Base(socket)))
			}
		}
	}
	unasked := errors.New("the API server was not asked")
	if server := d.server.Load(); server != nil {
		var recorded []error
		recorded, unasked = d.otherDriversOnRecord(ctx, server)
		signs = errors.Join(signs, errors.Join(recorded...))
	}
	switch {
	case signs != nil:
		return doctor.Failed(signs.Error(), "gpugraft offers no GPU beside another driver or its pods. Drain the node, and take that driver off it: see docs/migration.md.")
	case unasked != nil:
		return doctor.Passed("no other GPU driver has a socket here; " + unasked.Error())
	}
	return doctor.Passed("no device plugin or other DRA driver serves the GPUs")
}

// otherDriversOnRecord returns the signs that outlast another driver's process. Some may be nil.
func (d *Diagnosis) otherDriversOnRecord(ctx context.Context, server *diagnosedServer) (signs []error, err error) {
	if !d.opts.DevicePlugin {
		signs = append(signs, otherdrivers.Allocatable(server.node))
	}
	published, err := server.slices(ctx)
	if apierrors.IsNotFound(err) {
		err = nil // Without DRA there are none.
	}
	for _, slice := range published {
		foreign := slices.ContainsFunc(slice.Spec.Devices, func(d resourceapi.Device) bool { return device.IsForeign(d.Name) })
		if slice.Spec.Driver == otherdrivers.OfficialDriver && (foreign || d.opts.DriverName != otherdrivers.OfficialDriver) {
			signs = append(signs, fmt.Errorf("NVIDIA's DRA driver has the ResourceSlice %s", slice.Name))
		}
	}
	local, listErr := server.CoreV1().Pods("").List(ctx, metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", server.node.Name).String()})
	if listErr != nil {
		return signs, errors.Join(err, fmt.Errorf("list the node's pods: %w", listErr))
	}
	living := map[string]string{}
	for _, pod := range local.Items {
		if pods.Live(&pod) {
			living[string(pod.UID)] = pod.Namespace + "/" + pod.Name
		}
	}
	foreign, own := otherdrivers.DevicePluginUsers(string(d.opts.Host), func(uid string) string { return living[uid] })
	if !d.opts.DevicePlugin {
		signs = append(signs, own)
	}
	return append(signs, foreign), err
}
