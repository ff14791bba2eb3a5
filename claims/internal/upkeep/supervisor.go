package upkeep

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/notify"
)

// Supervisor is a pod that runs NVIDIA's daemons. Its DaemonSet replaces no pod by itself, since jobs die with their daemon.
type Supervisor struct {
	// Name is for the log.
	Name string
	pods.Revision
	// Retire calls end unless a job needs the pod.
	Retire func(ctx context.Context, end func() error) error
}

// outdated returns the node's pod of a supervisor, if the chart has changed that
// since. One that is younger than this pod may well be the newer of the two.
func (k *Keeper) outdated(s Supervisor) *corev1.Pod {
	own := k.State.Entitlements.Pods.ByUID(k.InstanceID)
	if own == nil || own.Annotations[s.Wanted] == "" {
		return nil
	}
	for _, pod := range k.State.Entitlements.Pods.All() {
		revision := pod.Annotations[s.Own]
		if pod.Namespace == own.Namespace && pod.DeletionTimestamp == nil && !own.CreationTimestamp.Before(&pod.CreationTimestamp) &&
			revision != "" && revision != own.Annotations[s.Wanted] {
			return pod
		}
	}
	return nil
}

// Replacing returns a worker that replaces an outdated supervisor once it is idle.
func (k *Keeper) Replacing(s Supervisor) func(context.Context) {
	return func(ctx context.Context) {
		var deleted *corev1.Pod
		failure := condition.New(nil)
		notify.Loop(ctx, delay, func() time.Duration {
			pod := k.outdated(s)
			if pod == nil || deleted != nil && deleted.UID == pod.UID {
				return 0
			}
			log := k.Log.WithField("pod", pod.Name)
			err := s.Retire(ctx, func() error {
				ctx, cancel := context.WithTimeout(ctx, allocation.APITimeout)
				defer cancel()
				err := k.Client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, *metav1.NewPreconditionDeleteOptions(string(pod.UID)))
				if err != nil && !apierrors.IsNotFound(err) {
					return err
				}
				deleted = pod
				log.Infof("Replacing the idle %s pod with the chart's new one", s.Name)
				return nil
			})
			if failure.Set(err) && err != nil && ctx.Err() == nil {
				log.WithError(err).Warnf("Cannot replace the outdated %s pod", s.Name)
			}
			if err != nil {
				deadline.Sleep(ctx, notify.Resync)
				return delay
			}
			return 0
		}, &k.State.Changes, &k.Store.Changes)
	}
}
