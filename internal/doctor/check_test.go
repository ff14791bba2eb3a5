package doctor

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestCheckThatIgnoresItsDeadlineCostsOnlyItselfAndThoseThatNeedIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		defer close(release)
		takes := func(d time.Duration) func(context.Context) Outcome {
			return func(context.Context) Outcome { time.Sleep(d); return Passed("done") }
		}
		results := Run(t.Context(), 10*time.Second, []Check{
			{Name: "stuck", IfStuck: "kick it", Run: func(context.Context) Outcome { <-release; return Passed("late") }},
			{Name: "needs", Needs: "stuck", Run: takes(0)},
			{Name: "after", After: "stuck", Run: takes(9 * time.Second)},
			{Name: "slow", Limit: time.Minute, Run: takes(30 * time.Second)},
		})
		assert.Equal(t, []Result{
			{"stuck", Failed("no answer within 10s", "kick it")},
			{"needs", Skip("it needs the check stuck, which failed")},
			{"after", Passed("done")},
			{"slow", Passed("done")},
		}, results)
	})
}
