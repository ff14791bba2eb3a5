package auditquery

import (
	"errors"
	"io/fs"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/recorddir"
)

// living returns the starts of the containers that a node's driver knows to be
// running. A long run outlasts the rotation of all its records.
func living(nodeLog string) ([]audit.Record, error) {
	dir := recorddir.New[audit.Progress](audit.ProgressDir(nodeLog))
	ids, err := dir.Keys()
	var starts []audit.Record
	for _, id := range ids {
		switch progress, readErr := dir.Get(id); {
		case readErr == nil && progress.Latest.Event == audit.Start:
			progress.Latest.Time = progress.Written
			starts = append(starts, progress.Latest)
		case readErr != nil && !errors.Is(readErr, fs.ErrNotExist):
			err = readErr
		}
	}
	return starts, err
}
