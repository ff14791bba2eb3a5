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
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/claims/internal/rivals"
	"github.com/gpugraft/gpugraft/internal/doctor"
)

// checkRivals looks for what makes the driver withhold the node's GPUs.
func (d *Diagnosis) checkRivals(ctx context.Context) doctor.Outcome {
	plugins := d.opts.Host.Path(rivals.DevicePluginDir)
	signs := rivals.DevicePlugin(ctx, plugins)
	for _, name := range slices.Compact([]string{rivals.OfficialDriver, d.opts.DriverName}) {
		for _, socket := range rivals.DRASockets(d.registry(), name) {
			if !kubelet.IsDead(ctx, socket) {
				signs = errors.Join(signs, fmt.Errorf("another DRA driver named %s serves this node, on the socket %s", name, filepath.Base(socket)))
			}
		}
	}
	unasked := errors.New("the API server was not asked")
	if server := d.server.Load(); server != nil {
		var recorded []error
		recorded, unasked = d.rivalsOnRecord(ctx, server, plugins)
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

// rivalsOnRecord returns the signs that outlast a rival's process. Some may be nil.
func (d *Diagnosis) rivalsOnRecord(ctx context.Context, server *diagnosedServer, plugins string) (signs []error, err error) {
	signs = append(signs, rivals.Allocatable(server.node))
	published, err := server.slices(ctx)
	if apierrors.IsNotFound(err) {
		err = nil // Without DRA there are none.
	}
	for _, slice := range published {
		foreign := slices.ContainsFunc(slice.Spec.Devices, func(device resourceapi.Device) bool { return rivals.IsForeignDevice(device.Name) })
		if slice.Spec.Driver == rivals.OfficialDriver && (foreign || d.opts.DriverName != rivals.OfficialDriver) {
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
	return append(signs, rivals.DevicePluginUsers(plugins, func(uid string) string { return living[uid] })), err
}
