package claims

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/deadline"
)

// outdatedSupervisor returns the node's MPS pod, if the chart has changed that
// since. One that is younger than this pod may well be the newer of the two.
func (d *Driver) outdatedSupervisor() *corev1.Pod {
	own := d.pins.pods.ByUID(d.opts.InstanceID)
	if own == nil || own.Annotations[pods.WantedMPSRevision] == "" {
		return nil
	}
	for _, pod := range d.pins.pods.All() {
		revision := pod.Annotations[pods.MPSRevision]
		if pod.Namespace == own.Namespace && pod.DeletionTimestamp == nil && !own.CreationTimestamp.Before(&pod.CreationTimestamp) &&
			revision != "" && revision != own.Annotations[pods.WantedMPSRevision] {
			return pod
		}
	}
	return nil
}

// keepSupervisorCurrent is the leader's. The MPS DaemonSet replaces no pod by itself,
// since clients die with their daemon. This replaces it once the node has no daemon.
func (d *Driver) keepSupervisorCurrent(ctx context.Context) {
	var deleted *corev1.Pod
	for failure := condition.New(nil); deadline.Tick(ctx, upkeepInterval); {
		pod := d.outdatedSupervisor()
		if pod == nil || deleted != nil && deleted.UID == pod.UID {
			continue
		}
		err := d.hardware.RetireSupervisor(func() error {
			ctx, cancel := context.WithTimeout(ctx, apiTimeout)
			defer cancel()
			err := d.opts.Client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, *metav1.NewPreconditionDeleteOptions(string(pod.UID)))
			if err != nil && !apierrors.IsNotFound(err) {
				return err
			}
			deleted = pod
			d.opts.Log.WithField("pod", pod.Name).Info("Replacing the idle MPS pod with the chart's new one")
			return nil
		})
		if failure.Set(err) && err != nil && ctx.Err() == nil {
			d.opts.Log.WithError(err).Warn("Cannot replace the outdated MPS pod")
		}
		if err != nil {
			deadline.Sleep(ctx, orphanInterval)
		}
	}
}
