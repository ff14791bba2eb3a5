// Package serving shows which of a node's two NRI plugins are connected to the runtime.
// Each holds a file lock for as long as it is, which the kernel drops if the process dies.
package serving

import (
	"context"
	"os"
	"path/filepath"
	"time"

	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/filelock"
	"github.com/gpugraft/gpugraft/internal/notify"
)

// Both processes export Count under this name, so that either can tell of the other's absence.
const (
	Metric     = "gpugraft_nri_servers"
	MetricHelp = "How many of the driver and the standby are connected to the runtime. Absent where the standby is switched off."
)

// Server is a process that can give a container its GPU.
type Server string

// The servers.
const (
	Driver  Server = "driver"
	Standby Server = "standby"
)

func (s Server) lock(runDir string) string { return filepath.Join(runDir, "serving", string(s)) }

// Show holds the server's lock whenever it is connected, until ctx ends. Two instances of a rollout share it.
func (s Server) Show(ctx context.Context, runDir string, connected *condition.Condition) {
	var release func()
	letGo := func() {
		if release != nil {
			release()
			release = nil
		}
	}
	defer letGo()
	notify.Loop(ctx, 0, func() time.Duration {
		if connected.Err() != nil {
			letGo()
		} else if release == nil && os.MkdirAll(filepath.Dir(s.lock(runDir)), 0o700) == nil {
			release, _ = filelock.Share(ctx, s.lock(runDir)) // After a failure the server counts as away, until the next pass.
		}
		return 0
	}, &connected.Changes)
}

// Connected reports whether an instance of the server is. It changes nothing.
func (s Server) Connected(runDir string) bool { return filelock.Shared(s.lock(runDir)) }

// Count returns how many of the two are connected.
func Count(runDir string) (count int) {
	for _, server := range []Server{Driver, Standby} {
		if server.Connected(runDir) {
			count++
		}
	}
	return count
}
