package report

import (
	"context"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/internal/audit"
)

// Auditor is the audit log. Nil stands for none.
type Auditor interface {
	Append(ctx context.Context, record audit.Record) error
}

// appendTo is seen through at the driver's exit, since a record that is given up on may still be written.
func appendTo(ctx context.Context, auditor Auditor, record audit.Record) error {
	if auditor == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	return auditor.Append(ctx, record)
}

// Write is for records that nothing depends on. It gives up at the first that the audit log does not take.
func Write(ctx context.Context, auditor Auditor, records []audit.Record, log logrus.FieldLogger) {
	for i, record := range records {
		if err := appendTo(ctx, auditor, record); err != nil {
			log.WithError(err).WithField("records", len(records)-i).Error("Records of usage are missing from the audit log")
			return
		}
	}
}
