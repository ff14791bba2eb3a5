package report

import (
	"context"
	"encoding/json"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/workqueue"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/claimstatus"
	"github.com/gpugraft/gpugraft/internal/condition"
)

const (
	// reportRetries outlast a restart of the API server.
	reportRetries = 12
	// reportDelay keeps a write from competing with the Prepares that came together with its own.
	reportDelay = 250 * time.Millisecond
)

// StatusWriter writes status.devices, so that no Prepare waits for that. The API
// server drops the entries when the claim is deallocated.
type StatusWriter struct {
	enabled bool
	claims  allocation.Client
	store   *store.Store
	node    string
	log     logrus.FieldLogger
	// queue holds the UIDs of claims, and fresh the objects that Prepare was given, which spare a GET.
	queue   workqueue.TypedRateLimitingInterface[string]
	fresh   sync.Map
	writer  claimstatus.Writer
	failure *condition.Condition
	dropped sync.Once
}

// deviceData is an entry's data. Programs read it, so it only gains fields.
type deviceData struct {
	UUID       string `json:"uuid"`
	PCIAddress string `json:"pciAddress"`
	ParentUUID string `json:"parentUUID,omitempty"`
	Profile    string `json:"profile,omitempty"`
}

// NewStatusWriter returns one that does nothing unless it is enabled.
func NewStatusWriter(enabled bool, client kubernetes.Interface, claims allocation.Client, records *store.Store, node string, log logrus.FieldLogger) *StatusWriter {
	return &StatusWriter{
		enabled: enabled, claims: claims, store: records, node: node, log: log, writer: claimstatus.Writer{Client: client}, failure: condition.New(nil),
		queue: workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](50*time.Millisecond, 30*time.Second)),
	}
}

// Add queues a claim that has been prepared.
func (r *StatusWriter) Add(claim *resourceapi.ResourceClaim) {
	if r.enabled {
		r.fresh.Store(string(claim.UID), claim)
		r.queue.AddAfter(string(claim.UID), reportDelay)
	}
}

// Run first sees to the claims that an earlier instance may not have got to.
func (r *StatusWriter) Run(ctx context.Context) {
	context.AfterFunc(ctx, r.queue.ShutDown)
	if !r.enabled {
		return
	}
	go func() {
		uids, _ := r.store.Claims.Keys()
		for _, uid := range uids {
			r.queue.Add(uid)
		}
	}()
	for {
		uid, closed := r.queue.Get()
		if closed {
			return
		}
		err := r.Write(ctx, uid)
		if !apierrors.IsConflict(err) && r.failure.Set(err) && err != nil && ctx.Err() == nil {
			r.log.WithError(err).Warn("Cannot write a claim's status.devices")
		}
		if err != nil && !apierrors.IsForbidden(err) && r.queue.NumRequeues(uid) < reportRetries {
			r.queue.AddRateLimited(uid)
		} else {
			r.queue.Forget(uid)
		}
		r.queue.Done(uid)
	}
}

// Write brings one claim's status up to date.
func (r *StatusWriter) Write(ctx context.Context, uid string) error {
	object, _ := r.fresh.LoadAndDelete(uid)
	record, prepared := r.store.Prepared(uid)
	if !prepared || record.FromKubelet {
		return nil // Whoever prepares it next reports it.
	}
	claim, known := object.(*resourceapi.ResourceClaim)
	if !known {
		var err error
		if claim, err = r.claims.Get(ctx, record.Namespace, record.Name); apierrors.IsNotFound(err) {
			return nil
		} else if err != nil {
			return err
		}
	}
	if !r.claims.IsLive(claim, record.UID, record.Allocation) {
		return nil
	}
	updated := claim.DeepCopy()
	for _, prepared := range record.Devices {
		if !prepared.IsSlot() {
			r.setEntry(&updated.Status, allocation.DriverOf(claim, r.claims.Driver, prepared.Name), prepared)
		}
	}
	if reflect.DeepEqual(updated.Status, claim.Status) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, allocation.APITimeout)
	defer cancel()
	stored, err := r.writer.Update(ctx, updated, metav1.UpdateOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	}
	if err == nil && len(stored.Status.Devices) == 0 {
		r.dropped.Do(func() {
			r.log.Info("The cluster keeps no status.devices (feature gate DRAResourceClaimDeviceStatus); the audit log has each claim's UUIDs")
		})
	}
	return err
}

func (r *StatusWriter) setEntry(status *resourceapi.ResourceClaimStatus, driver string, prepared store.Device) {
	key := resourceapi.AllocatedDeviceStatus{Driver: driver, Pool: r.node, Device: prepared.Name}
	if prepared.ShareID != "" {
		key.ShareID = &prepared.ShareID
	}
	i := slices.IndexFunc(status.Devices, func(e resourceapi.AllocatedDeviceStatus) bool {
		return e.Driver == key.Driver && e.Pool == key.Pool && e.Device == key.Device && reflect.DeepEqual(e.ShareID, key.ShareID)
	})
	if i < 0 {
		i, status.Devices = len(status.Devices), append(status.Devices, key)
	}
	entry := &status.Devices[i]
	var was deviceData
	data := deviceData{prepared.UUID, prepared.PCIAddress, prepared.Partition.ParentUUID, prepared.Partition.ProfileName()}
	if entry.Data == nil || json.Unmarshal(entry.Data.Raw, &was) != nil || was != data {
		raw, _ := json.Marshal(data) // It has only strings.
		entry.Data = &runtime.RawExtension{Raw: raw}
	}
	meta.SetStatusCondition(&entry.Conditions, metav1.Condition{Type: "Prepared", Status: metav1.ConditionTrue, Reason: "Prepared"})
}
