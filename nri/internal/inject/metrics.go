package inject

import "time"

// Outcome is how CreateContainer answered.
type Outcome string

// The outcomes.
const (
	None     Outcome = "none"
	Injected Outcome = "injected"
	Refused  Outcome = "refused"
)

// Metrics count the answers. They are functions, since the standby does without Prometheus's client.
type Metrics struct {
	Injected, Refused, Blocked func()
	Answered                   func(outcome Outcome, took time.Duration)
}
