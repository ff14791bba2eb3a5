package report

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/claims/internal/entitle"
	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
	"github.com/gpugraft/gpugraft/internal/recorddir"
)

// Reserved returns the devices of each pod that has not ended, whether or not it can start. Admin access reserves nothing.
func Reserved(from *state.State) map[device.Pod][]device.Assignment {
	inventory, _ := from.GPUs.Inventory()
	reserved := map[device.Pod][]device.Assignment{}
	for _, found := range from.Entitlements.Live() {
		for _, a := range entitle.InUse([]entitle.Pod{found}, nil) {
			if card, ok := inventory.Holding(a.Device); ok {
				d, _ := card.Device(a.Device)
				a.Profile, a.ParentUUID, a.Model, a.Fraction = d.Partition.ProfileName(), d.Partition.ParentUUID, card.ProductName, card.FractionOf(d, a.Share)
				if d.IsWhole() {
					a.UUID = d.UUID
				}
			}
			reserved[found.Pod] = append(reserved[found.Pod], a)
		}
	}
	return reserved
}

// Reservations writes the audit records that bound the time for which a pod holds its devices.
// Only the leader does, and the disk tells the next one what has been written.
type Reservations struct {
	state *state.State
	audit Auditor
	log   logrus.FieldLogger
	disk  recorddir.Dir[audit.Progress]
	// open is keyed by the pods' UIDs. One that was read from the disk is Recovered until its pod is seen.
	open map[string]audit.Progress
}

// NewReservations does no I/O.
func NewReservations(stateDir string, from *state.State, auditor Auditor, log logrus.FieldLogger) *Reservations {
	return &Reservations{state: from, audit: auditor, log: log, disk: recorddir.New[audit.Progress](filepath.Join(stateDir, "reserved")), open: map[string]audit.Progress{}}
}

// Run returns when ctx ends.
func (r *Reservations) Run(ctx context.Context) {
	if !r.state.Entitlements.Pods.WaitSynced(ctx) {
		return
	}
	uids, _ := r.disk.Keys()
	for _, uid := range uids {
		if said, err := r.disk.Get(uid); err == nil {
			said.Latest.Recovered = true
			r.open[uid] = said
		} else if errors.Is(err, recorddir.ErrDamaged) {
			_ = r.disk.Delete(uid) // A pod that still lives is announced anew.
		}
	}
	failure := condition.New(nil)
	notify.Loop(ctx, 4*notify.Burst, func() time.Duration {
		err := r.update(ctx)
		if failure.Set(err) && err != nil {
			r.log.WithError(err).Error("Cannot record a pod's reservation yet")
		}
		if err != nil {
			return time.Second
		}
		return 0
	}, &r.state.Changes)
}

func (r *Reservations) update(ctx context.Context) error {
	for uid, said := range r.open {
		if pods.Live(r.state.Entitlements.Pods.Get(said.Latest.Pod.Pod)) {
			said.Latest.Recovered = false
			r.open[uid] = said
			continue
		}
		said.Latest.Event = audit.Release
		if err := appendTo(ctx, r.audit, said.Latest); err != nil {
			return err
		}
		delete(r.open, uid)
		_ = r.disk.Delete(uid) // The next leader would only repeat the record.
	}
	if _, err := r.state.GPUs.Inventory(); err != nil {
		return nil // Without it the records would lack their models.
	}
	for pod, devices := range Reserved(r.state) {
		said, known := r.open[pod.UID]
		if !known {
			said.Latest = audit.Record{Event: audit.Reserve, Pod: audit.Pod{Pod: pod}, Since: time.Now().UTC()}
		} else if !said.DueAgain() && len(devices) <= len(said.Latest.Devices) { // The kubelet allocates to one container after another.
			continue
		}
		for _, a := range devices {
			if !slices.ContainsFunc(said.Latest.Devices, func(b device.Assignment) bool { return a.Device == b.Device && a.ShareID == b.ShareID }) {
				said.Latest.Devices = append(said.Latest.Devices, a)
			}
		}
		if err := appendTo(ctx, r.audit, said.Latest); err != nil {
			return err
		}
		said.Written = time.Now()
		r.open[pod.UID] = said
		_ = r.disk.Put(pod.UID, said)
	}
	return nil
}
