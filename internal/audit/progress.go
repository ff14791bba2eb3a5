package audit

import (
	"path/filepath"
	"time"
)

// Progress is how far the log has got with one container. It outlasts the
// rotation of that container's records.
type Progress struct {
	// Latest lacks its mounts and env, and the fields that Log fills in.
	Latest  Record    `json:"latest"`
	Written time.Time `json:"written"`
}

// ProgressDir returns the folder in which a log's Progress is kept, by container ID.
func ProgressDir(logPath string) string { return filepath.Join(filepath.Dir(logPath), ".containers") }
