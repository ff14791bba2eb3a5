// Package dra answers the kubelet's calls.
package dra

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/events"
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/claims/internal/prepare"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/eventreason"
)

const (
	// The kubelet gives a call 45 s. Giving up a little earlier gets the real
	// reason into the pod's events, in place of a bare time-out.
	callLimit   = 42 * time.Second
	replyMargin = 500 * time.Millisecond

	// silence is how long a Prepare waits before it tells the pod why.
	silence = 3 * time.Second
)

// Plugin is a kubeletplugin.DRAPlugin.
type Plugin struct {
	DriverName, NodeName string
	// RegisteredAs is DriverName, or the driver name of the monitors or the channels.
	RegisteredAs string
	Preparer     *prepare.Preparer
	State        *state.State
	Events       *events.Recorder
	Durations    Durations
	Log          logrus.FieldLogger
	// Fail ends the driver.
	Fail context.CancelCauseFunc
}

// Durations times Prepare by its outcome.
type Durations struct{ prepared, failed prometheus.Observer }

// NewDurations registers the metric, unless registerer is nil.
func NewDurations(registerer prometheus.Registerer) Durations {
	prepares := promauto.With(registerer).NewHistogramVec(prometheus.HistogramOpts{
		Name: "gpugraft_prepare_duration_seconds", Help: "Time to prepare a claim, with waits and changes to the hardware.",
		Buckets: []float64{.002, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 20, 45},
	}, []string{"outcome"})
	return Durations{prepares.WithLabelValues("ok"), prepares.WithLabelValues("error")}
}

// PrepareResourceClaims prepares each claim on its own. It returns no CDI IDs.
func (p Plugin) PrepareResourceClaims(ctx context.Context, claims []*resourceapi.ResourceClaim) (map[types.UID]kubeletplugin.PrepareResult, error) {
	var (
		mu      sync.Mutex
		calls   sync.WaitGroup
		results = make(map[types.UID]kubeletplugin.PrepareResult, len(claims))
	)
	for i, claim := range claims {
		call := func() {
			result := p.answer(ctx, claim)
			mu.Lock()
			defer mu.Unlock()
			results[claim.UID] = result
		}
		if i < len(claims)-1 {
			calls.Go(call)
		} else {
			call() // Most calls have one claim, and are spared waking another thread.
		}
	}
	calls.Wait()
	return results, nil
}

func (p Plugin) answer(ctx context.Context, claim *resourceapi.ResourceClaim) (result kubeletplugin.PrepareResult) {
	began := time.Now()
	if p.RegisteredAs == device.ChannelDriver && allocation.HasForeignChannel(claim) {
		return kubeletplugin.PrepareResult{Err: errors.New("its channel was allocated from NVIDIA's driver, which no longer serves this node; recreate the pod")}
	}
	record, err := p.preparePatiently(ctx, claim)
	if err != nil {
		p.Log.WithError(err).WithField("claim", claim.Namespace+"/"+claim.Name).Error("Cannot prepare a claim")
		p.Durations.failed.Observe(time.Since(began).Seconds())
		return kubeletplugin.PrepareResult{Err: err}
	}
	p.Durations.prepared.Observe(time.Since(began).Seconds())
	for _, d := range record.Devices {
		if allocation.DriverOf(claim, p.DriverName, d.Name) != p.RegisteredAs {
			continue
		}
		prepared := kubeletplugin.Device{Requests: []string{d.Request}, PoolName: p.NodeName, DeviceName: d.Name}
		if d.ShareID != "" {
			prepared.ShareID = new(types.UID(d.ShareID))
		}
		result.Devices = append(result.Devices, prepared)
	}
	return result
}

func (p Plugin) preparePatiently(ctx context.Context, claim *resourceapi.ResourceClaim) (store.Claim, error) {
	// The last attempt may be abandoned in the midst of its undoing, so the one before has to speak for it.
	var reason atomic.Pointer[error]
	defer time.AfterFunc(silence, func() {
		if last := reason.Load(); last != nil && *last != nil {
			p.WarnUsers(claim, eventreason.GPUNotReady, fmt.Sprintf("The claim %s has to wait: %v", claim.Name, *last))
		}
	}).Stop()
	record, err := deadline.Run(ctx, timeLeft(ctx), func(ctx context.Context) (record store.Claim, err error) {
		err = prepare.RetryTransient(ctx, func() error {
			attempt, err := p.Preparer.Prepare(ctx, claim)
			record = attempt
			reason.Store(&err)
			return err
		})
		return record, err
	})
	if last := reason.Load(); errors.Is(err, deadline.ErrAbandoned) && last != nil && *last != nil {
		err = *last
	} else if errors.Is(err, deadline.ErrAbandoned) {
		err = fmt.Errorf("the GPU or the store is slow; the work goes on: %w", err)
	}
	return record, err
}

// WarnUsers goes by the node's pods, since a claim may be reserved for a PodGroup, or for pods elsewhere.
func (p Plugin) WarnUsers(claim *resourceapi.ResourceClaim, reason, message string) {
	for _, pod := range p.State.Entitlements.Pods.All() {
		if pod.Namespace != claim.Namespace || pods.Finished(pod) {
			continue
		}
		uses, _ := pods.Uses(pod)
		if slices.ContainsFunc(uses, func(use pods.Use) bool { return use.Claim == claim.Name }) {
			p.Events.OnPod(pods.Identify(pod), corev1.EventTypeWarning, reason, message)
		}
	}
}

func timeLeft(ctx context.Context) time.Duration {
	if end, ok := ctx.Deadline(); ok {
		return min(callLimit, time.Until(end)-replyMargin)
	}
	return callLimit
}

// UnprepareResourceClaims succeeds with neither NVML, the runtime nor the API server.
func (p Plugin) UnprepareResourceClaims(ctx context.Context, claims []kubeletplugin.NamespacedObject) (map[types.UID]error, error) {
	results := make(map[types.UID]error, len(claims))
	var releases sync.WaitGroup
	defer releases.Wait()
	for _, claim := range claims {
		log := p.Log.WithField("claim", claim.NamespacedName.String())
		removed, release, err := p.Preparer.Unprepare(ctx, string(claim.UID))
		if err != nil {
			log.WithError(err).Error("Cannot unprepare a claim")
		} else if removed {
			log.Info("Unprepared a claim")
		}
		if release != nil {
			releases.Go(func() {
				_ = deadline.Do(ctx, timeLeft(ctx), func(ctx context.Context) error { release(ctx); return nil })
			})
		}
		results[claim.UID] = err
	}
	return results, nil
}

// HandleError ends the driver on an error that the helper cannot recover from.
func (p Plugin) HandleError(_ context.Context, err error, msg string) {
	if errors.Is(err, kubeletplugin.ErrRecoverable) {
		p.Log.WithError(err).Error(msg)
		return
	}
	p.Fail(fmt.Errorf("%s: %w", msg, err))
}
