// Package doctor runs checks of a node or a cluster, reports their results, and
// packs what a bug report needs. docs/doctor.md describes all three.
//
// The checks themselves live with the code that knows their subject. None may
// leave a change behind, and any may hang: it is then abandoned, so what it
// hands to later checks must be safe for concurrent use.
package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/internal/deadline"
)

// Status is the verdict of a check.
type Status string

// The verdicts. Only Fail changes the exit status.
const (
	OK      Status = "ok"
	Warn    Status = "warn"
	Fail    Status = "fail"
	Skipped Status = "skipped"
)

// Outcome is what a check found. A warning and a failure have a Remedy.
type Outcome struct {
	Status Status `json:"status"`
	Detail string `json:"detail"`
	Remedy string `json:"remedy,omitempty"`
}

// Passed says what was seen to work.
func Passed(detail string) Outcome { return Outcome{Status: OK, Detail: detail} }

// Skip says why there was nothing to check.
func Skip(why string) Outcome { return Outcome{Status: Skipped, Detail: why} }

// Warned is for what costs a feature, or will fail later.
func Warned(detail, remedy string) Outcome { return Outcome{Warn, detail, remedy} }

// Failed is for what keeps pods from their GPUs, or gives them others.
func Failed(detail, remedy string) Outcome { return Outcome{Fail, detail, remedy} }

// FailedWith is Failed for an error, which may be the user's and not the node's.
func FailedWith(err error, remedy string) Outcome {
	if errors.Is(err, fs.ErrPermission) && os.Geteuid() != 0 {
		remedy = "Run gpugraft doctor as root."
	}
	return Failed(err.Error(), remedy)
}

// Check is one question about a node or a cluster.
type Check struct {
	Name string
	// Needs names an earlier check that must be ok or a warning, or else this
	// one is skipped. After names one that only has to be over.
	Needs, After string
	// Limit, unless zero, replaces the usual time limit.
	Limit time.Duration
	// IfStuck is the remedy for running past the limit.
	IfStuck string
	Run     func(context.Context) Outcome
}

// Result is a check's outcome.
type Result struct {
	Name string `json:"name"`
	Outcome
}

// Run runs the checks side by side, and returns their results in order. Each
// has limit from the end of those that it waits for.
func Run(ctx context.Context, limit time.Duration, checks []Check) []Result {
	results, over := make([]Result, len(checks)), make([]chan struct{}, len(checks))
	for i, check := range checks {
		over[i] = make(chan struct{})
		await := func(name string) Status {
			earlier := slices.IndexFunc(checks[:i], func(c Check) bool { return c.Name == name })
			if earlier < 0 {
				return OK
			}
			<-over[earlier]
			return results[earlier].Status
		}
		go func() {
			defer close(over[i])
			await(check.After)
			results[i].Name = check.Name
			switch await(check.Needs) {
			case Fail:
				results[i].Outcome = Skip(fmt.Sprintf("it needs the check %s, which failed", check.Needs))
			case Skipped:
				results[i].Outcome = Skip(fmt.Sprintf("it needs the check %s, which was skipped", check.Needs))
			default:
				results[i].Outcome = check.within(ctx, cmp.Or(check.Limit, limit))
			}
		}()
	}
	for _, done := range over {
		<-done
	}
	return results
}

func (c Check) within(ctx context.Context, limit time.Duration) Outcome {
	outcome, err := deadline.Run(ctx, limit, func(ctx context.Context) (Outcome, error) {
		outcome := c.Run(ctx)
		// A call that was cut short looks like a refusal, and has another remedy. Some
		// notice the deadline an instant before their context does.
		if end, _ := ctx.Deadline(); !time.Now().Before(end) {
			return outcome, context.DeadlineExceeded
		}
		return outcome, nil
	})
	if err != nil {
		return Failed(fmt.Sprintf("no answer within %s", limit), c.IfStuck)
	}
	return outcome
}
