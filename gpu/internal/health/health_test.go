package health

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/internal/device"
)

var card = device.GPU{Name: "gpu", UUID: "GPU-a"}

// ward is one GPU under a book that can be opened anew.
type ward struct {
	*Book
	t     *testing.T
	dir   string
	rules Rules
	epoch string
}

func newWard(t *testing.T, quiet time.Duration) *ward {
	w := &ward{t: t, dir: filepath.Join(t.TempDir(), "health"), rules: Rules{QuietTime: quiet, IgnoredXIDs: []uint64{63}}, epoch: "boot"}
	return w.restart()
}

func (w *ward) restart() *ward { w.Book = NewBook(w.dir, w.rules); return w }

func (w *ward) xid(number uint64) *ward {
	_, err := w.Event(card, probe.Event{Kind: device.FaultXID, XID: number}, w.epoch)
	require.NoError(w.t, err)
	return w
}

// scan returns the GPU's trouble after a scan that begins so much later.
func (w *ward) scan(after time.Duration, symptoms probe.Symptoms) device.FaultKind {
	require.NoError(w.t, w.Scanned([]probe.Card{{GPU: card, Symptoms: symptoms}}, nil, w.epoch, time.Now().Add(after)))
	return w.trouble()
}

func (w *ward) trouble() device.FaultKind {
	trouble, _ := w.Annotate(device.Inventory{GPUs: []device.GPU{card}}).GPUs[0].Trouble()
	return trouble.Kind
}

var none probe.Symptoms

func TestFaultWithNoSignClearsAfterItsQuietTimeOrAReboot(t *testing.T) {
	w := newWard(t, time.Hour)
	assert.Empty(t, w.xid(43).xid(63).scan(0, none))
	assert.Equal(t, device.FaultXID, w.xid(79).restart().scan(59*time.Minute, none))
	assert.Empty(t, w.scan(61*time.Minute, none))

	w = newWard(t, 0)
	assert.Equal(t, device.FaultXID, w.xid(79).scan(1000*time.Hour, none))
	w.rules.NoFaults = true
	require.NoError(t, w.restart().Sync())
	assert.Empty(t, w.trouble(), "with health checks off")
	w.epoch, w.rules.NoFaults = "next boot", false
	assert.Empty(t, w.restart().scan(time.Second, none))
	files, _ := os.ReadDir(w.dir)
	assert.Empty(t, files)
}

func TestSymptomKeepsAFaultAndItsGoingEndsIt(t *testing.T) {
	w := newWard(t, time.Minute)
	assert.Equal(t, device.FaultXID, w.xid(119).scan(time.Hour, probe.Symptoms{NeedsReset: true}))
	assert.Equal(t, device.FaultXID, w.xid(119).scan(-time.Second, none), "that scan began before the event")
	assert.Empty(t, w.scan(time.Second, none))

	w.epoch = "next boot"
	assert.Equal(t, device.FaultECC, w.scan(0, probe.Symptoms{RemapFailed: true}))
}

func TestClearWaivesOnlyThePresentSymptoms(t *testing.T) {
	w := newWard(t, 0)
	require.Equal(t, device.FaultECC, w.scan(0, probe.Symptoms{ECCErrors: 2}))
	require.NoError(t, w.Clear(card))
	assert.Empty(t, w.restart().scan(0, probe.Symptoms{ECCErrors: 2}))
	assert.Equal(t, device.FaultECC, w.scan(0, probe.Symptoms{ECCErrors: 3}))
}

func TestQuarantineOutlastsARebootAndLostCardDoesNot(t *testing.T) {
	w := newWard(t, time.Minute)
	require.NoError(t, w.Quarantine(card, "noisy", w.epoch))
	require.NoError(t, w.Scanned(nil, []device.GPU{card}, w.epoch, time.Now()))
	require.NoError(t, w.restart().Sync())
	lost := w.Annotate(device.Inventory{}).Lost
	require.Len(t, lost, 1)
	assert.Equal(t, device.FaultLost, lost[0].Fault.Kind)
	assert.Empty(t, w.Annotate(device.Inventory{GPUs: []device.GPU{{Name: card.Name, UUID: "GPU-new"}}}).Lost, "another card has its slot")

	w.epoch = "next boot"
	require.NoError(t, w.Scanned(nil, nil, w.epoch, time.Now()))
	assert.Empty(t, w.Annotate(device.Inventory{}).Lost)
	assert.Equal(t, device.FaultQuarantine, w.scan(time.Hour, none))
}

func TestNeitherADamagedRecordNorABrokenDiskHidesAFault(t *testing.T) {
	w := newWard(t, time.Hour).xid(79)
	require.NoError(t, os.Truncate(filepath.Join(w.dir, card.UUID+".json"), 9))
	assert.Equal(t, device.FaultUnknown, w.restart().scan(time.Second, none))

	w = newWard(t, time.Hour)
	require.NoError(t, os.WriteFile(w.dir, nil, 0o600))
	_, err := w.Event(card, probe.Event{Kind: device.FaultECC}, w.epoch)
	require.Error(t, err)
	assert.Equal(t, device.FaultECC, w.trouble())
	require.NoError(t, os.Remove(w.dir))
	require.NoError(t, w.Sync())
	assert.Equal(t, device.FaultECC, w.restart().scan(time.Second, none))
}
