package gpu

import (
	"context"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/gpu/internal/imex"
	"github.com/gpugraft/gpugraft/internal/device"
)

// IMEXOptions say who runs the daemon that IMEX channels need.
type IMEXOptions struct {
	// Enabled is set where claims can have channels.
	Enabled bool
	// HostSocket, unless empty, is the node's path of the socket of its own IMEX service. Otherwise SuperviseIMEX runs one.
	HostSocket string
}

// IMEX asks the node's daemon whether it is ready. It waits for 3 s at most.
func (m *Manager) IMEX(ctx context.Context) device.IMEX { return m.channels.State(ctx) }

// KeepIMEX has the supervisor run a daemon among some peers, or none for the zero value. It neither
// ends nor replaces one while demand has a channel, so call it again when that has changed.
func (m *Manager) KeepIMEX(ctx context.Context, peers device.Peers, demand device.Demand) error {
	return m.channels.Keep(ctx, peers, demand)
}

// RetireIMEX calls end unless demand has a channel, and prepares none until the next supervisor runs.
func (m *Manager) RetireIMEX(ctx context.Context, demand device.Demand, end func() error) error {
	return m.channels.Retire(ctx, demand, end)
}

// SuperviseIMEX runs the daemon that a Manager with the same RunDir asks for, until ctx ends. It needs the node's network.
func SuperviseIMEX(ctx context.Context, runDir string, log logrus.FieldLogger) error {
	return imex.Supervise(ctx, imex.FolderIn(runDir), log)
}
