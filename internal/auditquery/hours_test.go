package auditquery

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/bill"
	"github.com/gpugraft/gpugraft/internal/device"
)

var byNamespace = bill.Grouping{"namespace"}

func (a asking) bill(t *testing.T, names ...string) []string {
	by, err := bill.ParseGrouping(names)
	require.NoError(t, err)
	rows, err := a.Hours(by)
	require.NoError(t, err)
	var text strings.Builder
	require.NoError(t, by.WriteCSV(&text, rows))
	return strings.Split(strings.TrimSpace(strings.ReplaceAll(text.String(), ".000", "")), "\n")[1:]
}

func sized(a device.Assignment, model, share string, fraction float64) device.Assignment {
	a.Model, a.ShareID, a.Fraction = model, share, fraction
	return a
}

func (h *history) reserve(event audit.Event, at, since int, r audit.Record) {
	r.Container, r.Since = audit.Container{}, hour(since)
	h.add(event, at, r)
}

func TestBillWeighsSharesAndCountsTheTimeThatWasReserved(t *testing.T) {
	h := &history{node: "n"}
	for _, share := range []string{"1", "2", "3", "4"} {
		h.stop(4, h.start(0, named("small/p"+share+"/c", sized(gpuA, "H100", share, 0.125))))
	}
	large := named("large/p/c", sized(gpuA, "H100", "5", 0.5))
	h.reserve(audit.Reserve, 0, 0, large)
	h.stop(5, h.start(1, large))
	h.reserve(audit.Release, 6, 0, large)
	// Two pods of one claim, of which the second never starts.
	h.stop(4, h.start(2, named("=cmd/first/c", sized(gpuB, "L4", "", 1))))
	h.reserve(audit.Release, 9, 3, named("=cmd/stuck/c", sized(gpuB, "L4", "", 1)))

	asked := ask(h.text()+h.text(), Filter{})
	assert.Equal(t, []string{"'=cmd,2,0,0,0,2,7,0,0", "large,0,0,4,0,2,3,0,0", "small,0,0,16,0,2,2,0,0"}, asked.bill(t))
	assert.Empty(t, asked.warnings.String())
	assert.Equal(t, []string{"H100,0,0,20,0,4,5,0,0", "L4,2,0,0,0,2,7,0,0"}, ask(h.text(), Filter{}).bill(t, " Models"))
	assert.Equal(t, []string{"'=cmd,first,2,0,0,0,2,2,0,0", "'=cmd,stuck,0,0,0,0,0,5,0,0"}, ask(h.text(), Filter{Namespaces: []string{"=*"}}).bill(t, "pod"))
	assert.Len(t, ask(h.text(), Filter{}).holders(t), 6, "a reservation reaches no GPU")
	_, err := bill.ParseGrouping([]string{"team"})
	assert.ErrorContains(t, err, `not "team"`)
}

func TestPodThatRunsThroughThePeriodIsChargedFromThatPeriodsRecordsAlone(t *testing.T) {
	h, long := &history{node: "n"}, named("a/long/c", sized(partition, "A100", "", 0.25))
	long.StartedAt = hour(-100)
	h.add(audit.Running, 0, long)
	h.reserve(audit.Reserve, 0, -101, named("a/long/c", long.Devices...))
	assert.Equal(t, []string{"A100,1g.5gb,0,12,0,12,3,3,3,0"}, ask(h.text(), Filter{Since: hour(0), Until: hour(12)}).bill(t, "profile", "model"))
}

func TestOldRecordsCountAndSayWhatTheyLack(t *testing.T) {
	h, counted := &history{node: "n"}, sized(gpuB, "", "1", 0)
	counted.Share = device.Share{Count: 1, Total: 4}
	h.stop(4, h.start(0, named("a/p/c", partition, counted)))
	asked := ask(h.text(), Filter{})
	assert.Equal(t, []string{"unknown,0,4,4,0,5,5,0,4"}, asked.bill(t, "model"))
	assert.Contains(t, asked.warnings.String(), "they name no model and no time of reservation")
}
