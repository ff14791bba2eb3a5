package report

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpugraft/gpugraft/claims/internal/events"
	"github.com/gpugraft/gpugraft/claims/internal/hardware"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/eventreason"
	"github.com/gpugraft/gpugraft/internal/notify"
	"github.com/gpugraft/gpugraft/internal/recorddir"
)

// maxUnwritten bounds the records that wait for the audit log's disk.
const maxUnwritten = 1024

// troubles are one GPU's.
type troubles struct {
	Fault      device.Fault `json:"fault,omitzero"`
	Quarantine device.Fault `json:"quarantine,omitzero"`
}

// transition is a record, and its GPU's troubles from then on.
type transition struct {
	record audit.Record
	after  troubles
}

// announcements has the Event of each audit record.
var announcements = map[string]struct{ eventType, reason, what string }{
	string(audit.Fault):      {corev1.EventTypeWarning, eventreason.GPUUnhealthy, "takes no new work"},
	string(audit.Recover):    {corev1.EventTypeNormal, eventreason.GPURecovered, "no longer has its fault"},
	string(audit.Quarantine): {corev1.EventTypeNormal, eventreason.GPUQuarantined, "is in quarantine"},
	string(audit.Clear):      {corev1.EventTypeNormal, eventreason.GPUQuarantineEnded, "has left its quarantine"},
	string(audit.Waiting):    {corev1.EventTypeWarning, eventreason.GPUResetWaiting, "cannot be reset yet"},
	string(audit.Done):       {corev1.EventTypeNormal, eventreason.GPUReset, "has been reset"},
	string(audit.Tested):     {corev1.EventTypeNormal, eventreason.GPUSelfTestPassed, "has passed its self-test"},
	string(audit.Failed):     {corev1.EventTypeWarning, eventreason.GPUResetFailed, "could not be reset"},
}

// History gives the beginning and the end of each fault and quarantine, and each step of a reset, an Event and an audit record.
// Only the leader keeps it, and the disk tells the next one what has been said.
type History struct {
	gpus    hardware.GPUs
	changes notify.Source
	events  *events.Recorder
	audit   Auditor
	log     logrus.FieldLogger
	// noticed fires when a record waits.
	noticed notify.Signal
	disk    recorddir.Dir[troubles]

	mu sync.Mutex
	// announced is by UUID, and nil unless this instance leads.
	announced map[string]troubles
	unwritten []transition
}

// NewHistory takes a nil auditor for no audit log.
func NewHistory(stateDir string, from *state.State, recorder *events.Recorder, auditor Auditor, log logrus.FieldLogger) *History {
	return &History{gpus: from.GPUs, changes: &from.Changes, events: recorder, audit: auditor, log: log, disk: recorddir.NewDurable[troubles](filepath.Join(stateDir, "announced"))}
}

// Run is the leader's, and returns when ctx ends.
func (h *History) Run(ctx context.Context) {
	h.Load()
	failure := condition.New(nil)
	notify.Loop(ctx, notify.Burst, func() time.Duration {
		h.Notice()
		err := h.Write(ctx)
		if failure.Set(err) && err != nil {
			h.log.WithError(err).Error("Cannot record a GPU's fault or quarantine yet")
		}
		if err != nil {
			return time.Second
		}
		return 0
	}, h.changes, &h.noticed)
	_ = h.Write(ctx) // What is left the next leader finds.
}

// Load begins the lead. It takes a record that it cannot read for none: to say a thing twice is the lesser harm.
func (h *History) Load() {
	h.gpus.SyncFaults() // The last leader may have announced what this instance has not read yet.
	announced := map[string]troubles{}
	uuids, _ := h.disk.Keys()
	for _, uuid := range uuids {
		announced[uuid], _ = h.disk.Get(uuid)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.announced = announced
}

// Notice compares the GPUs with what has been said. It does no I/O.
func (h *History) Notice() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.announced == nil {
		return
	}
	inventory, _ := h.gpus.Inventory()
	for _, card := range inventory.All() {
		said := h.announced[card.UUID]
		compare := func(was *device.Fault, now device.Fault, begins, ends audit.Event) {
			// Two instances may have dated one fault differently.
			if was.Kind == now.Kind && was.Reason == now.Reason {
				return
			}
			event, about := begins, now
			if now.Kind == "" {
				event, about = ends, *was
			}
			*was = now
			h.announced[card.UUID] = said
			h.announce(card, audit.Record{Event: event, Kind: about.Kind, Reason: about.Reason, Since: about.Since})
		}
		compare(&said.Fault, card.Fault, audit.Fault, audit.Recover)
		compare(&said.Quarantine, card.Quarantine, audit.Quarantine, audit.Clear)
	}
}

// ResetStep tells of one, after all that has happened before it. It does no I/O.
func (h *History) ResetStep(card device.GPU, outcome audit.Outcome, reason string) {
	h.Notice()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.announce(card, audit.Record{Event: audit.Reset, Outcome: outcome, Reason: reason})
}

// announce takes the lock held.
func (h *History) announce(card device.GPU, record audit.Record) {
	event := announcements[cmp.Or(string(record.Outcome), string(record.Event))]
	if record.Reason != "" {
		event.what += ": " + record.Reason
	}
	h.events.OnNode(event.eventType, event.reason, fmt.Sprintf("%s (%s) %s", card.Name, card.UUID, event.what))
	if len(h.unwritten) == maxUnwritten {
		h.log.WithField("device", card.Name).WithField("event", record.Event).Error("A record is missing from the audit log")
		return
	}
	defer h.noticed.Notify()
	record.Devices = []device.Assignment{{Device: card.Name, UUID: card.UUID}}
	h.unwritten = append(h.unwritten, transition{record, h.announced[card.UUID]})
}

// Write keeps what the audit log does not take for the next call. One goroutine calls it.
func (h *History) Write(ctx context.Context) (err error) {
	for {
		h.mu.Lock()
		waiting := h.unwritten
		h.mu.Unlock()
		if len(waiting) == 0 {
			return err
		}
		if failed := appendTo(ctx, h.audit, waiting[0].record); failed != nil {
			return failed
		}
		h.mu.Lock()
		h.unwritten = h.unwritten[1:]
		h.mu.Unlock()
		if uuid, after := waiting[0].record.Devices[0].UUID, waiting[0].after; after == (troubles{}) {
			err = errors.Join(err, h.disk.Delete(uuid))
		} else {
			err = errors.Join(err, h.disk.Put(uuid, after))
		}
	}
}
