package ledger

import (
	"context"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/internal/audit"
)

const (
	// backlog is the number of starts and stops that may wait for the audit
	// log. The sweep finds those that did not fit.
	backlog = 1024
	// recordLimit is how long one may wait for the ledger's lock and the log.
	recordLimit = 10 * time.Second
)

// Queue takes injections, starts and stops from the NRI handlers to the ledger.
type Queue struct {
	ledger   *Ledger
	times    func(context.Context, *audit.Record)
	log      logrus.FieldLogger
	observed chan audit.Record
}

// NewQueue writes nothing until Run is called. times, unless nil, completes a record that lacks the runtime's.
func NewQueue(ledger *Ledger, times func(context.Context, *audit.Record), log logrus.FieldLogger) *Queue {
	return &Queue{ledger, times, log, make(chan audit.Record, backlog)}
}

// Add never waits.
func (q *Queue) Add(record audit.Record) {
	select {
	case q.observed <- record:
	default:
	}
}

// Drain writes what is left after Run.
func (q *Queue) Drain() {
	for range len(q.observed) {
		q.record(<-q.observed)
	}
}

// Run returns when ctx ends, unless the audit disk hangs.
func (q *Queue) Run(ctx context.Context) {
	for {
		select {
		case record := <-q.observed:
			q.record(record)
		case <-ctx.Done():
			return
		}
	}
}

func (q *Queue) record(record audit.Record) {
	ctx, cancel := context.WithTimeout(context.Background(), recordLimit)
	defer cancel()
	if record.Event == audit.Inject {
		_ = q.ledger.Injected(ctx, record) // The container's start makes up for a failure.
		return
	}
	if record.StartedAt.IsZero() && q.times != nil {
		q.times(ctx, &record)
	}
	if _, err := q.ledger.Observe(ctx, record); err != nil {
		q.log.WithError(err).WithField("pod", record.Pod.String()).Errorf("Cannot audit a container's %s yet", record.Event)
	}
}
