package cri

import (
	"context"
	"time"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/deadline"
)

// timesLimit is how long a record may wait for the runtime's times.
const timesLimit = 500 * time.Millisecond

// FillTimes fills in what an older NRI leaves out of its events. A runtime
// may announce a start or a stop just before its status shows it.
func (c *Client) FillTimes(ctx context.Context, record *audit.Record) {
	ctx, cancel := context.WithTimeout(ctx, timesLimit)
	defer cancel()
	for {
		details, err := c.Inspect(ctx, record.Container.ID)
		if err != nil {
			return
		}
		record.StartedAt = details.StartedAt
		if record.Event == audit.Stop && !details.FinishedAt.IsZero() {
			record.FinishedAt, record.ExitCode = details.FinishedAt, &details.ExitCode
			return
		}
		if record.Event == audit.Start && !details.StartedAt.IsZero() || !deadline.Sleep(ctx, timesLimit/25) {
			return
		}
	}
}
