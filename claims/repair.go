package claims

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/claims/internal/pods"
	"github.com/gpugraft/gpugraft/claims/internal/store"
	"github.com/gpugraft/gpugraft/internal/recorddir"
)

const (
	repairInterval = 5 * time.Second
	// orphanInterval spaces out the questions about a record that no pod uses.
	orphanInterval = time.Minute
)

// repairer mends the store in the background. A pass over a sound store reads
// the disk and nothing else.
type repairer struct {
	*Driver
	// asked holds when the API server was last asked about each orphan.
	asked map[string]time.Time
	// reported holds the problems of the last pass, so that each is logged once.
	reported map[string]bool
}

func newRepairer(d *Driver) *repairer {
	return &repairer{Driver: d, asked: map[string]time.Time{}}
}

func (r *repairer) pass(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	// Without the pods and the holders, nothing can be told to be unused.
	if r.runtime.WaitConnected(ctx) != nil || !r.pins.pods.WaitSynced(ctx) {
		return
	}
	problems := []error{r.repairPins()}
	uids, err := r.store.Claims.Keys()
	problems = append(problems, err)
	for _, uid := range uids {
		problems = append(problems, r.repairClaim(ctx, uid))
	}
	for uid := range r.asked {
		if !slices.Contains(uids, uid) {
			delete(r.asked, uid)
		}
	}

	reported := map[string]bool{}
	for _, problem := range problems {
		if problem == nil || errors.Is(problem, context.Canceled) {
			continue
		}
		if reported[problem.Error()] = true; !r.reported[problem.Error()] {
			r.opts.Log.WithError(problem).Error("Cannot repair the store")
		}
	}
	r.reported = reported
}

// repairPins writes pins back from memory, and clears away those of pods that have gone.
func (r *repairer) repairPins() error {
	for _, found := range r.pins.all() {
		if _, err := r.store.Pins.Get(found.Pod.UID); err != nil && !errors.Is(err, recorddir.ErrNewer) && r.pins.pods.Get(found.Pod) != nil {
			r.noteDamage(err)
			r.pins.save(found)
		}
	}
	uids, err := r.store.Pins.Keys()
	for _, uid := range uids {
		switch stored, readErr := r.store.Pins.Get(uid); {
		case errors.Is(readErr, recorddir.ErrDamaged):
			r.noteDamage(readErr)
			err = errors.Join(err, r.store.Pins.Delete(uid))
		case errors.Is(readErr, recorddir.ErrNewer):
			err = errors.Join(err, readErr)
		case readErr == nil && r.pins.pods.Get(stored.Pod) == nil:
			r.pins.remember(pin{Pin: stored})
			r.pins.queue.Add(stored.Pod)
		}
	}
	return err
}

func (r *repairer) repairClaim(ctx context.Context, uid string) error {
	record, err := r.store.Claims.Get(uid)
	user, used := r.userOf(uid)
	switch damaged := errors.Is(err, recorddir.ErrDamaged); {
	case damaged && used:
		r.noteDamage(err)
		_, err = r.recordFor(ctx, user, uid)
	case damaged && r.pins.queue.Len() == 0:
		// If a pod turns out to use it after all, its hook rebuilds the record.
		_, err = r.forget(ctx, uid, func(_ store.Claim, err error) bool { return errors.Is(err, recorddir.ErrDamaged) })
	case damaged, errors.Is(err, fs.ErrNotExist):
		return nil
	case err == nil && !used && !r.held(uid) && time.Since(r.asked[uid]) >= orphanInterval:
		// The kubelet unprepares what it remembers. This is for what it forgot.
		if err = r.evict(ctx, record); errors.Is(err, errStillAllocated) {
			r.asked[uid] = time.Now()
			return nil
		}
	}
	return err
}

// userOf returns the pin of a pod that may still start a container with the claim.
func (r *repairer) userOf(claimUID string) (store.Pin, bool) {
	for _, found := range r.pins.all() {
		if _, uses := found.Claims[claimUID]; uses && pods.Live(r.pins.pods.Get(found.Pod)) {
			return found.Pin, true
		}
	}
	return store.Pin{}, false
}

// noteDamage sets a damaged record aside and reports it, once. It ignores any
// other error.
func (d *Driver) noteDamage(err error) {
	unreadable, ok := errors.AsType[*fs.PathError](err)
	if !ok || !errors.Is(err, recorddir.ErrDamaged) {
		return
	}
	kept, keepErr := d.store.SetAside(unreadable.Path)
	if errors.Is(keepErr, fs.ErrExist) {
		return
	}
	d.metrics.damaged.Inc()
	d.opts.Log.WithError(errors.Join(err, keepErr)).WithField("copy", kept).Error("Found a damaged record; it is rebuilt if it is still needed")
	d.warnNode("DamagedRecord", err)
}
