package audit

import (
	"path/filepath"
	"time"
)

// Progress is how far the log has got with one container, or one pod's reservation. It outlasts the
// rotation of their records.
type Progress struct {
	// Latest lacks its mounts and env, and the fields that Log fills in.
	Latest  Record    `json:"latest"`
	Written time.Time `json:"written"`
}

// DueAgain reports whether Latest was written before today, in UTC. Each day's records then show all that went on during it.
func (p Progress) DueAgain() bool { return p.Written.Before(time.Now().Truncate(24 * time.Hour)) }

// ProgressDir returns the folder in which a log's Progress is kept, by container ID.
func ProgressDir(logPath string) string { return filepath.Join(filepath.Dir(logPath), ".containers") }
