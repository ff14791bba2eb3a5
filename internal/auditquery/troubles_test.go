package auditquery

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/bill"
	"github.com/gpugraft/gpugraft/internal/device"
)

func TestRecordsOfAGPUHaveNoPodAndHoldNothing(t *testing.T) {
	h := history{node: "a"}
	fault := audit.Record{Devices: []device.Assignment{gpuA}, Kind: device.FaultXID, Reason: "XID 79"}
	tenant := h.start(1, named("team/web/main", gpuA))
	h.add(audit.Fault, 2, fault)
	h.stop(3, tenant)
	h.add(audit.Recover, 4, fault)
	h.add(audit.Quarantine, 5, audit.Record{Devices: []device.Assignment{gpuB}})
	assert.Contains(t, h.lines[1], `"pod":{"namespace":"","name":"","uid":""}`, "readers of format 1 count on the field")
	assert.Empty(t, fault.Pod.String())

	byUUID, err := ParseGPU(gpuA.UUID)
	require.NoError(t, err)
	assert.Equal(t, []uint64{1, 2, 3, 4, 5}, ask(h.text(), Filter{}).seqs(t))
	assert.Equal(t, []uint64{1, 2, 3, 4}, ask(h.text(), Filter{GPUs: []GPU{byUUID}}).seqs(t))
	assert.Equal(t, []uint64{1, 3}, ask(h.text(), Filter{Namespaces: []string{"*"}}).seqs(t))
	assert.Equal(t, []uint64{1, 3}, ask(h.text(), Filter{Pods: []string{"*"}}).seqs(t))
	assert.Equal(t, []string{"team/web/main gpu ended"}, ask(h.text(), Filter{}).holders(t))

	usage, err := ask(h.text(), Filter{}).Hours(byNamespace)
	require.NoError(t, err)
	assert.Equal(t, []bill.Row{{Group: bill.Group{Namespace: "team"}, GPUHours: 2, WeightedHours: 2, ReservedHours: 2}}, usage)
	coverage, err := ask(h.text(), Filter{}).Gaps()
	require.NoError(t, err)
	assert.Empty(t, coverage.Gaps)
	assert.Equal(t, 5, coverage.Records)
}
