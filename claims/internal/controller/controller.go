// Package controller is the one writer of the ComputeDomains' channels, claim templates and status, and of the nodes' places in their cliques.
//
// Each pass works out all of that from its caches, and writes what differs. Every write names the
// version that it started from, so a stale cache or a second leader costs a retry and nothing else.
package controller

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	draclient "k8s.io/dynamic-resource-allocation/client"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/events"
	"github.com/gpugraft/gpugraft/claims/internal/informer"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/domain"
	"github.com/gpugraft/gpugraft/internal/notify"
)

// LeaseName is that of the Lease by which one is elected.
const LeaseName = "gpugraft-controller"

const (
	// writers is how many calls are under way at once.
	writers               = 8
	firstRetry, lastRetry = 200 * time.Millisecond, 30 * time.Second
)

// Options are documented by package claims.
type Options struct {
	Client                kubernetes.Interface
	Dynamic               dynamic.Interface
	Namespace, Identity   string
	CliqueSize            int
	AllChannelsNamespaces []string
	Log                   logrus.FieldLogger
	Metrics               prometheus.Registerer
}

// Controller is run once.
type Controller struct {
	opts       Options
	dra        *draclient.Client
	configMaps typedcorev1.ConfigMapInterface
	events     *events.Recorder
	metrics    metrics
	changes    notify.Signal

	domains   *informer.Informer[*domain.ComputeDomain]
	templates *informer.Informer[*resourceapi.ResourceClaimTemplate]
	claims    *informer.Informer[*claim]
	classes   *informer.Informer[*resourceapi.DeviceClass]
	records   *informer.Informer[*corev1.ConfigMap]

	// refused holds, for a while, why each template could not be created.
	refused *cache.Expiring
	// dropsConditions is set while the definition is one of NVIDIA's that has none.
	dropsConditions bool
	mu              sync.Mutex
	// told holds the last warning of each domain and pod.
	told map[corev1.ObjectReference]string
}

// New does no I/O.
func New(opts Options) *Controller {
	c := &Controller{
		opts: opts, dra: draclient.New(opts.Client), configMaps: opts.Client.CoreV1().ConfigMaps(opts.Namespace),
		events: events.New(opts.Client, ""), metrics: newMetrics(opts.Metrics), refused: cache.NewExpiring(),
	}
	all := informer.Selection{}
	c.domains = informer.New(opts.Client, opts.Dynamic.Resource(domain.Resource), all, &unstructured.Unstructured{}, typed, wake[*domain.ComputeDomain](c))
	c.templates = informer.New(opts.Client, c.dra.ResourceClaimTemplates(""), all, &resourceapi.ResourceClaimTemplate{}, trimTemplate, wake[*resourceapi.ResourceClaimTemplate](c))
	c.classes = informer.New(opts.Client, c.dra.DeviceClasses(), all, &resourceapi.DeviceClass{}, informer.Whole, wake[*resourceapi.DeviceClass](c))
	c.records = informer.New(opts.Client, c.configMaps, informer.Selection{Labels: domain.RecordLabel}, &corev1.ConfigMap{}, informer.Whole, wake[*corev1.ConfigMap](c))
	c.claims = informer.New(opts.Client, c.dra.ResourceClaims(""), all, &resourceapi.ResourceClaim{}, trimClaim, func(changed *claim) {
		if len(changed.slots) > 0 {
			c.changes.Notify()
		}
	})
	return c
}

func wake[T metav1.Object](c *Controller) func(T) { return func(T) { c.changes.Notify() } }

// typed leaves the spec of a domain empty if it does not fit, which its status then says.
func typed(object *unstructured.Unstructured) *domain.ComputeDomain {
	d := &domain.ComputeDomain{}
	if runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, d) != nil {
		d.Spec = domain.Spec{}
	}
	d.ManagedFields = nil
	return d
}

// Run is documented by package claims.
func (c *Controller) Run(ctx context.Context) error {
	defer c.events.Start()()
	elector, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Lock: &resourcelock.LeaseLock{
			LeaseMeta: metav1.ObjectMeta{Namespace: c.opts.Namespace, Name: LeaseName}, Client: c.opts.Client.CoordinationV1(),
			LockConfig: resourcelock.ResourceLockConfig{Identity: c.opts.Identity},
		},
		LeaseDuration: 15 * time.Second, RenewDeadline: 10 * time.Second, RetryPeriod: 2 * time.Second, ReleaseOnCancel: true,
		Callbacks: leaderelection.LeaderCallbacks{OnStartedLeading: c.lead, OnStoppedLeading: func() {}},
	})
	if err != nil {
		return err
	}
	if elector.Run(ctx); ctx.Err() == nil {
		return fmt.Errorf("the Lease %s could not be renewed, so another controller may lead", LeaseName)
	}
	return nil
}

// start fills the caches, and reports false if ctx ends first.
func (c *Controller) start(ctx context.Context) bool {
	return c.domains.Start(ctx) && c.templates.Start(ctx) && c.claims.Start(ctx) && c.classes.Start(ctx) && c.records.Start(ctx)
}

func (c *Controller) lead(ctx context.Context) {
	if !c.start(ctx) {
		return
	}
	c.opts.Log.Info("Looking after the ComputeDomains")
	failure, retry := condition.New(nil), deadline.Backoff(firstRetry, lastRetry)
	notify.Loop(ctx, 2*notify.Burst, func() time.Duration {
		err := c.pass(ctx)
		if domain.IsStale(err) {
			return firstRetry
		}
		if failure.Set(err) && err != nil && ctx.Err() == nil {
			c.opts.Log.WithError(err).Error("Cannot look after the ComputeDomains")
		}
		if err != nil {
			c.metrics.working.Set(0)
			return retry.NextBackOff()
		}
		c.metrics.working.Set(1)
		retry.Reset()
		return refusalMemory
	}, &c.changes)
}

// cluster is what one pass starts from.
type cluster struct {
	// domains leaves out those that are being deleted. The oldest is first, and has the first right to a channel or a name.
	domains []*domain.ComputeDomain
	living  map[domainKey]*domain.ComputeDomain
	// claims are the allocated ones, by their namespace and the domain that their config names.
	claims  map[domainKey][]*claim
	reports map[string]domain.Report
	// cliques and assigned are filled in as the pass goes.
	cliques  map[string]domain.Clique
	assigned map[channelKey]domain.Assignment
}

type domainKey struct{ namespace, uid string }

func keyOf(d *domain.ComputeDomain) domainKey { return domainKey{d.Namespace, string(d.UID)} }

func (c *Controller) look() *cluster {
	now := &cluster{living: map[domainKey]*domain.ComputeDomain{}, claims: map[domainKey][]*claim{}}
	now.domains = slices.DeleteFunc(c.domains.All(), func(d *domain.ComputeDomain) bool { return d.DeletionTimestamp != nil })
	slices.SortFunc(now.domains, func(a, b *domain.ComputeDomain) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.UID, b.UID))
	})
	for _, d := range now.domains {
		now.living[keyOf(d)] = d
	}
	for _, found := range c.claims.All() {
		for _, slot := range found.slots {
			key := domainKey{found.Namespace, slot.domainUID}
			now.claims[key] = append(now.claims[key], found)
		}
	}
	now.reports, _ = reportsIn(c.records.All())
	return now
}

// reportsIn returns them by node. Its error is that of one that cannot be read.
func reportsIn(records []*corev1.ConfigMap) (reports map[string]domain.Report, err error) {
	reports = map[string]domain.Report{}
	for _, record := range records {
		if node, ok := strings.CutPrefix(record.Name, domain.ReportPrefix); ok {
			report, damage := domain.Decode[domain.Report](record)
			if reports[node], err = report, cmp.Or(err, damage); damage != nil {
				reports[node] = domain.Report{Problem: damage.Error()}
			}
		}
	}
	return reports, err
}

func (c *Controller) pass(ctx context.Context) error {
	for _, class := range c.classes.All() {
		if domain.IsNVIDIAsClass(class) {
			return fmt.Errorf("the DeviceClass %s is not gpugraft's, so NVIDIA's controller may be running; switch its compute domains off, and upgrade gpugraft's release again", class.Name)
		}
	}
	now := c.look()
	placeErr := c.placeNodes(ctx, now)
	// A template is made only once its channel is stored, so no claim comes too early.
	if err := c.assignChannels(ctx, now); err != nil {
		return errors.Join(err, placeErr)
	}
	tidyErr := c.tidy(ctx, now)
	return errors.Join(c.serve(ctx, now), placeErr, tidyErr)
}

// each makes calls side by side. An object that has gone or changed meanwhile is no failure, since its watch brings another pass.
func each[T metav1.Object](ctx context.Context, objects []T, call func(context.Context, T) error) error {
	var calls errgroup.Group
	calls.SetLimit(writers)
	for _, object := range objects {
		calls.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, allocation.APITimeout)
			defer cancel()
			if err := call(ctx, object); err != nil && !apierrors.IsNotFound(err) && !domain.IsStale(err) && !errors.Is(err, errLeftover) {
				return fmt.Errorf("%s/%s: %w", object.GetNamespace(), object.GetName(), err)
			}
			return nil
		})
	}
	return calls.Wait()
}
