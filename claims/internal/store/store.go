// Package store is the node's record of prepared claims and checked pods, and
// the locks that guard it. docs/store.md describes the files.
package store

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sync/semaphore"

	"github.com/gpugraft/gpugraft/internal/filelock"
	"github.com/gpugraft/gpugraft/internal/notify"
	"github.com/gpugraft/gpugraft/internal/recorddir"
	"github.com/gpugraft/gpugraft/internal/writable"
)

const (
	// Claims share a fixed set of lock files, because a lock file cannot be
	// removed safely.
	claimLocks = 64
	// keptDamaged bounds the copies of damaged records.
	keptDamaged = 32
)

// Store is safe for concurrent use, also by two processes.
type Store struct {
	// Claims is keyed by claim UID, and written under Lock. Readers share its records.
	Claims recorddir.Dir[Claim]
	// Pods is keyed by pod UID.
	Pods recorddir.Dir[Entitlement]
	// BootID is this boot's. A claim record from another grants nothing and holds nothing.
	BootID string
	// Changes fires when a record has changed, while Watch runs.
	Changes notify.Signal
	// OnDamage is told once of each damaged record, and where its copy is or why there is none.
	OnDamage func(damage error, kept string, keepErr error)

	dir    string
	mirror *recorddir.Mirror[Claim]
	probe  writable.Probe
	turns  [claimLocks]*semaphore.Weighted
}

// New returns the store in dir. It touches nothing, so it cannot fail.
func New(dir, bootID string) *Store {
	claimsDir := filepath.Join(dir, "claims")
	claims := recorddir.NewMemoized[Claim](claimsDir)
	s := &Store{Claims: claims, Pods: recorddir.New[Entitlement](filepath.Join(dir, "pods")), BootID: bootID, dir: dir, mirror: recorddir.NewMirror(claims)}
	s.probe.What, s.probe.Trial = "the store", func() error { return writable.Try(claimsDir, 0o700) }
	for i := range s.turns {
		s.turns[i] = semaphore.NewWeighted(1)
	}
	return s
}

// Ready says why the store would not take a record, or returns nil.
func (s *Store) Ready() error { return s.probe.Err() }

// Watch returns when ctx ends, unless the disk hangs.
func (s *Store) Watch(ctx context.Context) {
	s.Changes.WatchFolders(ctx, filepath.Join(s.dir, "claims"), filepath.Join(s.dir, "pods"))
}

// StandsFor reports whether a record is of the given allocation, in this boot.
func (s *Store) StandsFor(record Claim, digest string) bool {
	return record.Allocation == digest && record.BootID == s.BootID
}

// Prepared returns a claim's record, if that is complete and of this boot.
func (s *Store) Prepared(uid string) (Claim, bool) {
	if record, err := s.Claims.Get(uid); err == nil && !record.Pending && record.BootID == s.BootID {
		return record, true
	}
	return Claim{}, false
}

// HasClaims is for a start: the kubelet has yet to unprepare the claim of a pod that was deleted by force, even after a reboot.
func (s *Store) HasClaims() (claims, monitors, slots bool) {
	_, _ = s.mirror.Each(func(record *Claim) {
		claims = claims || !record.FromKubelet && (!record.HasSlot() || len(record.Holding()) > 0)
		slots = slots || record.HasSlot()
		monitors = monitors || slices.ContainsFunc(record.Devices, func(prepared Device) bool { return prepared.Monitor })
	})
	return claims, monitors, slots
}

// Lock takes a claim's lock and those of the named devices. A caller holds one
// such set at a time, and all take them in one order, so none can deadlock.
func (s *Store) Lock(ctx context.Context, claimUID string, devices ...string) (unlock func(), err error) {
	dir, claim := filepath.Join(s.dir, "locks"), crc32.ChecksumIEEE([]byte(claimUID))%claimLocks
	first, err := filelock.Queue(ctx, s.turns[claim], dir, 0o700, fmt.Sprintf("claim-%02d", claim))
	if err != nil {
		return nil, err
	}
	held := []func(){first}
	unlock = func() {
		for _, release := range held {
			release()
		}
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(devices))) {
		release, err := filelock.AcquireIn(ctx, dir, 0o700, name)
		if err != nil {
			unlock()
			return nil, err
		}
		held = append(held, release)
	}
	return unlock, nil
}

// EachClaim shows visit every readable claim record of this boot, and returns the errors of the others by UID.
// It reads only the files that have changed. visit must neither modify a record nor block.
func (s *Store) EachClaim(visit func(*Claim)) (unreadable map[string]error, err error) {
	return s.mirror.Each(func(record *Claim) {
		if record.BootID == s.BootID {
			visit(record)
		}
	})
}

// FindClaim returns one of those that matches, or nil. It passes over the damaged and the newer ones.
func (s *Store) FindClaim(matches func(*Claim) bool) (found *Claim, err error) {
	unreadable, err := s.EachClaim(func(claim *Claim) {
		if found == nil && matches(claim) {
			found = claim
		}
	})
	for _, problem := range unreadable {
		if !errors.Is(problem, recorddir.ErrDamaged) && !errors.Is(problem, recorddir.ErrNewer) {
			err = problem
		}
	}
	return found, err
}

// NoteDamage sets a damaged record aside and reports it, once. It ignores any other error.
func (s *Store) NoteDamage(err error) {
	if unreadable, ok := errors.AsType[*fs.PathError](err); ok && errors.Is(err, recorddir.ErrDamaged) {
		if kept, keepErr := s.SetAside(unreadable.Path); !errors.Is(keepErr, fs.ErrExist) {
			s.OnDamage(err, kept, keepErr)
		}
	}
}

// SetAside keeps a damaged file for inspection, and returns where. The
// original stays until it is rebuilt or deleted: it marks that work as due,
// even across a crash. A file that has been set aside before gives fs.ErrExist.
func (s *Store) SetAside(path string) (string, error) {
	info, err := os.Stat(path)
	if err != nil {
		return "", err
	}
	dir := filepath.Join(s.dir, "damaged")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	kept := filepath.Join(dir, info.ModTime().UTC().Format("20060102T150405.000Z-")+filepath.Base(filepath.Dir(path))+"-"+filepath.Base(path))
	if err := os.Link(path, kept); err != nil {
		return "", err
	}
	entries, _ := os.ReadDir(dir)
	entries = slices.DeleteFunc(entries, func(entry fs.DirEntry) bool { return entry.Name() == filepath.Base(kept) })
	for _, oldest := range entries[:max(0, len(entries)+1-keptDamaged)] {
		_ = os.Remove(filepath.Join(dir, oldest.Name()))
	}
	return kept, nil
}
