package config

import (
	"encoding/json"
	"os"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
)

// The end-to-end tests hold the chart's admission policy to the same file.
func TestParseGivesTheSharedVerdicts(t *testing.T) {
	text, err := os.ReadFile("testdata/verdicts.json")
	require.NoError(t, err)
	var cases []struct {
		Parameters json.RawMessage `json:"parameters"`
		Accepted   bool            `json:"accepted"`
		Field      string          `json:"field"`
		Allowed    []string        `json:"allowed"`
	}
	require.NoError(t, decodeStrictly(text, &cases))
	require.NotEmpty(t, cases)

	for _, c := range cases {
		raw := string(c.Parameters)
		require.NotEqual(t, c.Accepted, c.Field != "", "a case is accepted or names a field: %s", raw)
		_, err := Parse(allocation.Allocation{Config: []resourceapi.DeviceAllocationConfiguration{fromClaim(raw)}})
		if c.Accepted {
			assert.NoError(t, err, raw)
		} else if assert.Error(t, err, raw) {
			field := regexp.QuoteMeta(c.Field)
			assert.Regexp(t, `[:;] (unknown field "`+field+`"|`+field+`(\[\d+\])?: )`, err.Error(), raw)
			for _, value := range c.Allowed {
				assert.ErrorContains(t, err, value, raw)
			}
		}
	}
}
