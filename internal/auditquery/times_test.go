package auditquery

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestUsualSpellingsOfTimes(t *testing.T) {
	now := time.Date(2026, 3, 10, 12, 0, 0, 0, time.FixedZone("", 2*3600))
	for want, spellings := range map[string][]string{
		"2026-03-01T14:30:00Z": {
			"2026-03-01T14:30:00Z", "2026-03-01t14:30z", "2026-03-01T09:30:00-05:00", "2026-03-01 16:30", " 2026/3/1  16:30:00 ",
			"2026-03-01 14:30 UTC", "2026-03-01 15:30:00 +0100 CET", "2026-03-01 15:30+01", "1772375400", "@1772375400",
		},
		"2026-03-01T14:30:00.25Z": {"2026-03-01T14:30:00.25Z", "1772375400.25"},
		"2026-03-09T22:00:00Z":    {"2026-03-10", "20260310", "Today", "12h", "12 hours ago", "0.5d", "11h60m", "now-12h", "-12h"},
		"2026-03-08T22:00:00Z":    {"yesterday", "1d 12h ago"},
		"2026-03-09T07:05:00Z":    {"yesterday 9:05"},
		"2026-03-10T10:00:00Z":    {"now", "12:00"},
	} {
		for _, text := range spellings {
			got, err := ParseTime(text, now)
			assert.NoError(t, err)
			assert.Equal(t, want, got.UTC().Format(time.RFC3339Nano), text)
		}
	}
	for _, text := range []string{"", "utc", "01/02/2026", "2026", "5", "1772375400000", "2026-02-30", "2026-03-01 25:00", "2026-03-01 14:30 CST", "3mo", "99999w"} {
		_, err := ParseTime(text, now)
		assert.ErrorContains(t, err, "is not a time", text)
	}
}
