// Package journal remembers what gpugraft has changed on the GPUs, so that it
// undoes that and nothing else.
//
// An entry is written before its change. Its name alone says what was changed,
// so a damaged one still marks the change as gpugraft's. The folder is on a
// tmpfs: like the changes, it is gone after a reboot.
package journal

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/filelock"
	"github.com/gpugraft/gpugraft/internal/recorddir"
)

// Setting is something about a whole card.
type Setting string

// The settings.
const (
	MIGMode     Setting = "mig-mode"
	ComputeMode Setting = "compute-mode"
	TimeSlice   Setting = "time-slice"
	PowerLimit  Setting = "power-limit"
	GPUClock    Setting = "gpu-clock"
	pciDriver   Setting = "pci-driver"
	daemon      Setting = "mps"
)

// Key names a change: a partition's device, or a card and a Setting.
type Key struct {
	Device  string
	Setting Setting
}

func (k Key) String() string {
	if k.Setting == "" {
		return k.Device
	}
	return k.Device + "." + string(k.Setting)
}

// ModeKey names the MIG mode of a card.
func ModeKey(card string) Key { return Key{card, MIGMode} }

// DriverKey names the binding of a card to a VFIO driver.
func DriverKey(card string) Key { return Key{card, pciDriver} }

// DaemonKey names an MPS daemon, which has a lock here and no entry.
func DaemonKey(name string) Key { return Key{name, daemon} }

// OnCardOf reports whether the change is on the card of a use.
func (k Key) OnCardOf(use device.Use) bool { return device.CardOf(k.Device) == device.CardOf(use.Name) }

// Entry is what else is known of a change. It is zero for a damaged one.
type Entry struct {
	// Was is a setting's earlier value. Zero stands for NVIDIA's default.
	Was int `json:"was,omitempty"`
	// UUID is a partition's, once it has been made.
	UUID string `json:"uuid,omitempty"`

	// These are for a card that is rebound. Persistent is set if nvidia-persistenced had it, and Companions are its other functions' addresses.
	Card       device.GPU   `json:"card,omitzero"`
	Setup      device.Setup `json:"setup,omitzero"`
	Persistent bool         `json:"persistent,omitempty"`
	Companions []string     `json:"companions,omitempty"`
}

// Journal is safe for concurrent use, also by two processes.
type Journal struct {
	dir string
	// The first release would take any setting in entries that it does not know for a time slice. So those are in settings.
	entries, settings recorddir.Dir[Entry]
}

// New returns the journal in dir. With no dir it is empty, and takes no entry.
func New(dir string) Journal {
	if dir == "" {
		return Journal{}
	}
	return Journal{dir: dir, entries: recorddir.New[Entry](filepath.Join(dir, "changes")), settings: recorddir.New[Entry](filepath.Join(dir, "settings"))}
}

func (j Journal) folderOf(key Key) recorddir.Dir[Entry] {
	if slices.Contains([]Setting{"", MIGMode, ComputeMode, TimeSlice}, key.Setting) {
		return j.entries
	}
	return j.settings
}

// file returns the path of a file in a folder that it makes.
func (j Journal) file(folder, name string) (string, error) {
	if j.dir == "" {
		return "", errors.New("no GPU can be changed without a folder in which to note that")
	}
	return filepath.Join(j.dir, folder, name), os.MkdirAll(filepath.Join(j.dir, folder), 0o700)
}

// Folders returns those in which the other instance's changes show.
func (j Journal) Folders() []string {
	return []string{filepath.Join(j.dir, "changes"), filepath.Join(j.dir, "switching")}
}

func (j Journal) lock(ctx context.Context, name string, acquire func(context.Context, string) (func(), error)) (unlock func(), err error) {
	path, err := j.file("locks", name)
	if err != nil {
		return nil, err
	}
	return acquire(ctx, path)
}

// Lock guards one change. A caller holds one such lock at a time.
func (j Journal) Lock(ctx context.Context, key Key) (unlock func(), err error) {
	if key.Setting == daemon { // Daemons share a few, since a lock file cannot be removed safely.
		key = Key{Device: fmt.Sprint("mps-", crc32.ChecksumIEEE([]byte(key.Device))%64)}
	}
	return j.lock(ctx, key.String(), filelock.Acquire)
}

// LockScan keeps a scan apart from switches of a MIG mode: an open card
// cannot be switched, and a scan cannot describe one in the midst of that.
func (j Journal) LockScan(ctx context.Context) (unlock func(), err error) {
	return j.lock(ctx, "turn", filelock.Acquire)
}

// LockSwitch is the other side of LockScan. Switches can run together, each under its own Lock.
func (j Journal) LockSwitch(ctx context.Context) (unlock func(), err error) {
	return j.lock(ctx, "turn", filelock.Share)
}

// LockReset keeps the resets of a node's cards apart.
func (j Journal) LockReset(ctx context.Context) (unlock func(), err error) {
	return j.lock(ctx, "reset", filelock.Acquire)
}

// Switch tells both instances to let go of a card, until over is called or this
// process ends. It takes the lock of the card's mode held.
func (j Journal) Switch(ctx context.Context, card string) (over func(), err error) {
	path, err := j.file("switching", card)
	if err != nil {
		return nil, err
	}
	release, err := filelock.Acquire(ctx, path)
	if err != nil {
		return nil, err
	}
	return func() { _ = os.Remove(path); release() }, nil
}

// LockRebind returns a file to hand to the process that rebinds a card. While that has it, even past
// this one's end, the card counts as Switching and the call fails. Remove the file before closing it.
func (j Journal) LockRebind(card string) (*os.File, error) {
	path, err := j.file("switching", DriverKey(card).String())
	if err != nil {
		return nil, err
	}
	lock, err := os.OpenFile(path, os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return nil, err
	}
	// Switching has the lock for a moment, too.
	for tries := 0; unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil; time.Sleep(10 * time.Millisecond) {
		if tries++; tries == 10 {
			return nil, errors.Join(errors.New("its last rebinding has not ended; the kernel waits for whatever has the GPU open"), lock.Close())
		}
	}
	return lock, nil
}

// Switching returns the names of the cards that are under a Switch, or are being rebound.
func (j Journal) Switching() (cards []string) {
	if j.dir == "" {
		return nil
	}
	entries, _ := os.ReadDir(filepath.Join(j.dir, "switching"))
	for _, entry := range entries {
		lock := flock.New(filepath.Join(j.dir, "switching", entry.Name()), flock.SetFlag(os.O_RDONLY))
		if free, err := lock.TryRLock(); !free && err == nil {
			card, _, _ := strings.Cut(entry.Name(), ".")
			cards = append(cards, card)
		}
		_ = lock.Close()
	}
	return cards
}

// Keys lists the changes that stand.
func (j Journal) Keys() (keys []Key, err error) {
	if j.dir == "" {
		return nil, nil
	}
	names, err := j.entries.Keys()
	more, moreErr := j.settings.Keys()
	for _, name := range append(names, more...) {
		card, setting, _ := strings.Cut(name, ".")
		keys = append(keys, Key{card, Setting(setting)})
	}
	return keys, errors.Join(err, moreErr)
}

// Get reports false if the change does not stand.
func (j Journal) Get(key Key) (Entry, bool, error) {
	if j.dir == "" {
		return Entry{}, false, nil
	}
	switch entry, err := j.folderOf(key).Get(key.String()); {
	case errors.Is(err, fs.ErrNotExist):
		return Entry{}, false, nil
	case errors.Is(err, recorddir.ErrDamaged):
		return Entry{}, true, nil
	default:
		return entry, true, err
	}
}

// IfStands returns a function that calls revert with a change's entry, unless that has gone by then.
func (j Journal) IfStands(key Key, revert func(context.Context, Entry) error) func(context.Context) error {
	return func(ctx context.Context) error {
		entry, stands, err := j.Get(key)
		if !stands || err != nil {
			return err
		}
		return revert(ctx, entry)
	}
}

// Put notes a change. It takes the change's lock held, as does Delete.
func (j Journal) Put(key Key, entry Entry) error {
	if err := j.touch(key); err != nil {
		return err
	}
	return j.folderOf(key).Put(key.String(), entry)
}

// PutFirst notes the value from which a setting is changed. An entry that stands has an earlier one, and stays.
func (j Journal) PutFirst(key Key, was int) error {
	if _, stands, err := j.Get(key); stands || err != nil {
		return err
	}
	return j.Put(key, Entry{Was: was})
}

// Delete forgets a change that has been undone.
func (j Journal) Delete(key Key) error {
	if err := j.touch(key); err != nil {
		return err
	}
	return j.folderOf(key).Delete(key.String())
}

func (j Journal) touch(key Key) error {
	path, err := j.file("touched", key.String())
	if err != nil {
		return err
	}
	// The kernel's own time for a file is coarse, and may be before the call.
	return errors.Join(os.WriteFile(path, nil, 0o600), os.Chtimes(path, time.Time{}, time.Now()))
}

// Touched returns when an entry was last written or deleted, or zero if never.
// It tells a scan which of its findings were in flux.
func (j Journal) Touched(key Key) time.Time {
	if info, err := os.Stat(filepath.Join(j.dir, "touched", key.String())); err == nil && j.dir != "" {
		return info.ModTime()
	}
	return time.Time{}
}

func idsName(d device.Device) Key {
	return Key{device.CardOf(d.Name), Setting(fmt.Sprintf("gi%d-ci%d", d.Partition.InstanceID, d.Partition.ComputeID))}
}

// SetIDOwner notes which partition has its pair of IDs now. Device nodes go by those
// IDs, and the driver gives them to the next partition when one is destroyed.
func (j Journal) SetIDOwner(d device.Device) error {
	path, err := j.file("seats", idsName(d).String())
	if err != nil {
		return err
	}
	err = renameio.WriteFile(path, []byte(d.Name+" "+d.UUID), 0o600, renameio.WithTempDir(filepath.Dir(path)))
	return errors.Join(err, os.Chtimes(path, time.Time{}, time.Now()))
}

// OwnsIDs returns since when a partition is known to have its IDs, and false if another has taken them.
func (j Journal) OwnsIDs(d device.Device) (time.Time, bool) {
	path := filepath.Join(j.dir, "seats", idsName(d).String())
	text, _ := os.ReadFile(path)
	info, err := os.Stat(path)
	if err != nil || string(text) != d.Name+" "+d.UUID {
		return time.Time{}, false
	}
	return info.ModTime(), true
}
