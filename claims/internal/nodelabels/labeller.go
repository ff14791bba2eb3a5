package nodelabels

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/google/renameio/v2"
	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/events"
	"github.com/gpugraft/gpugraft/claims/internal/otherdrivers"
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/claims/internal/publish"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/eventreason"
	"github.com/gpugraft/gpugraft/internal/notify"
)

const (
	delay         = 500 * time.Millisecond
	farewellLimit = 2 * time.Second
)

var (
	errNVIDIA = errors.New("GPU Feature Discovery runs on this node")
	errNFD    = errors.New("Node Feature Discovery runs on this node")
)

// Labeller is the leader's.
type Labeller struct {
	Client    kubernetes.Interface
	State     *state.State
	Publisher *publish.Publisher
	Sysfs     fs.FS
	// WritableRoot is where this process can write to the node's root. DaemonSet is NAMESPACE/NAME, or empty.
	WritableRoot, DaemonSet string
	Events                  *events.Recorder
	Log                     logrus.FieldLogger

	// The sightings outlast a rollout of either.
	nvidia, nfd otherdrivers.Sighting
	// featureFile is empty until Node Feature Discovery has been seen.
	featureFile string
	// described are the labels that timestamp goes with.
	described map[string]string
	timestamp string
}

// Run returns when ctx ends.
func (l *Labeller) Run(ctx context.Context) {
	defer l.farewell(ctx)
	if !l.State.Entitlements.Pods.WaitSynced(ctx) {
		return
	}
	failure, retry := condition.New(nil), deadline.Backoff(time.Second, notify.Resync)
	notify.Loop(ctx, delay, func() time.Duration {
		limited, cancel := context.WithTimeout(ctx, allocation.APITimeout)
		defer cancel()
		again, err := l.pass(limited)
		if err == nil {
			_ = failure.Set(nil)
			retry.Reset()
			return again
		}
		if !apierrors.IsConflict(err) && failure.Set(err) && ctx.Err() == nil {
			l.Log.WithError(err).Warn("Cannot label the Node")
			l.Events.WarnNode(eventreason.LabelsNotSet, err)
		}
		deadline.Sleep(ctx, retry.NextBackOff())
		return delay
	}, &l.State.Changes, &l.Publisher.Changes)
}

func (l *Labeller) pass(ctx context.Context) (again time.Duration, err error) {
	now := l.State.Snapshot()
	if now.Node == nil || !now.Scanned {
		return 0, nil
	}
	seenNVIDIA, seenNFD := l.lookAround()
	nvidia, nfd := l.nvidia.Update(seenNVIDIA) != nil, l.nfd.Update(seenNFD) != nil
	if nvidia && seenNVIDIA == nil || nfd && seenNFD == nil {
		again = time.Second
	}
	if nvidia {
		var handOver change // The labels stay, as it sets the same.
		handOver.list(now.Node, "")
		return again, errors.Join(l.writeFeatures(nil), handOver.apply(ctx, l.Client, now.Node))
	}
	// The labels outlast a reload of the NVIDIA driver, and another plugin's turn on the node.
	description, known := l.Publisher.Description()
	if now.InventoryErr != nil || len(now.Inventory.All()) > 0 && !known {
		return again, nil
	}
	wanted := l.stamp(now.Node, Node{Inventory: now.Inventory, Cards: description.Cards, Config: description.Config, Sysfs: l.Sysfs}.Labels())
	if nfd {
		err = l.writeFeatures(wanted)
	}
	// Labels that were patched in before Node Feature Discovery came are still gpugraft's to remove.
	if _, listed := now.Node.Annotations[Annotation]; listed || !nfd && len(wanted) > 0 {
		err = cmp.Or(err, changeTo(now.Node, wanted).apply(ctx, l.Client, now.Node))
	}
	return again, err
}

func (l *Labeller) lookAround() (nvidia, nfd error) {
	for _, pod := range l.State.Entitlements.Pods.All() {
		if !pods.Live(pod) {
			continue
		}
		if pods.RunsGPUFeatureDiscovery(pod) {
			nvidia = errNVIDIA
		} else if dir := pods.FeatureFolder(pod); dir != "" {
			nfd, l.featureFile = errNFD, filepath.Join(l.WritableRoot, dir, "gpugraft")
		}
	}
	return nvidia, nfd
}

// stamp adds the time of the last change, so that a restart writes nothing.
func (l *Labeller) stamp(node *corev1.Node, wanted map[string]string) map[string]string {
	if len(wanted) == 0 {
		return nil
	}
	if !maps.Equal(wanted, l.described) {
		l.described, l.timestamp = wanted, node.Labels[timestampKey]
		changed := changeTo(node, wanted).Labels
		if delete(changed, timestampKey); len(changed) > 0 || l.timestamp == "" {
			l.timestamp = fmt.Sprint(time.Now().Unix())
		}
	}
	stamped := maps.Clone(wanted)
	stamped[timestampKey] = l.timestamp
	return stamped
}

// writeFeatures leaves it to Node Feature Discovery to set and remove the labels. That skips files whose names begin with a dot.
func (l *Labeller) writeFeatures(wanted map[string]string) (err error) {
	var text []byte
	for _, key := range slices.Sorted(maps.Keys(wanted)) {
		text = fmt.Appendf(text, "%s=%s\n", key, wanted[key])
	}
	switch was, _ := os.ReadFile(l.featureFile); {
	case string(was) == string(text):
	case len(text) == 0:
		err = os.Remove(l.featureFile)
	default:
		err = renameio.WriteFile(l.featureFile, text, 0o644, renameio.WithTempDir(filepath.Dir(l.featureFile)))
	}
	if err != nil {
		return fmt.Errorf("write the labels for Node Feature Discovery: %w", err)
	}
	return nil
}

// farewell removes the labels if no other instance is to come.
func (l *Labeller) farewell(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), farewellLimit)
	defer cancel()
	node := l.State.Node.Get()
	if node == nil || !l.uninstalled(ctx) && !l.Publisher.Left(ctx) {
		return
	}
	// Helm takes the driver's rights away first, and has a job remove the labels.
	if err := errors.Join(l.writeFeatures(nil), Remove(ctx, l.Client, node)); err != nil && !isRefusal(err) {
		l.Log.WithError(err).Warn("Cannot remove the Node's labels")
	}
}

func isRefusal(err error) bool { return apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) }

func (l *Labeller) uninstalled(ctx context.Context) bool {
	namespace, name, ok := strings.Cut(l.DaemonSet, "/")
	if !ok {
		return false
	}
	set, err := l.Client.AppsV1().DaemonSets(namespace).Get(ctx, name, metav1.GetOptions{})
	return apierrors.IsNotFound(err) || isRefusal(err) || err == nil && set.DeletionTimestamp != nil
}
