package gpu

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"path/filepath"
	"slices"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/gpu/internal/journal"
	"github.com/gpugraft/gpugraft/gpu/internal/mps"
	"github.com/gpugraft/gpugraft/internal/device"
)

// mpsPipes is where a client has its daemon's pipes. It is under /dev, which is
// the container's own tmpfs, so that no volume and no read-only root is in the way.
const mpsPipes = "/dev/cuda-mps"

// daemonLimit is past the supervisor's own limits for a start and a stop.
const daemonLimit = 25 * time.Second

func mpsFolder(runDir string) mps.Folder { return mps.NewFolder(filepath.Join(runDir, "mps")) }

// SuperviseMPS runs the MPS daemons that a Manager with the same RunDir asks for, until ctx ends.
func SuperviseMPS(ctx context.Context, runDir string, log logrus.FieldLogger) error {
	return mps.Supervisor{Folder: mpsFolder(runDir), Log: log}.Run(ctx)
}

// RetireSupervisor calls end if the supervisor has no daemon, and starts none until the next one runs.
func (m *Manager) RetireSupervisor(end func() error) error { return m.mps.Retire(end) }

// withDaemon runs f under a daemon's lock. Daemons share a few, since a lock file cannot be removed safely.
func (m *Manager) withDaemon(ctx context.Context, name string, f func(context.Context) error) error {
	unlock, err := m.journal.Lock(ctx, journal.Key{Device: fmt.Sprint("mps-", crc32.ChecksumIEEE([]byte(name))%64)})
	if err != nil {
		return passing{err}
	}
	defer unlock()
	ctx, cancel := context.WithTimeout(ctx, daemonLimit)
	defer cancel()
	return f(ctx)
}

func (m *Manager) startDaemons(ctx context.Context, s *snapshot, uses []device.Use) error {
	orders := map[string]mps.Order{}
	for _, use := range uses {
		// Two shares of a claim may be of one device.
		if name := use.MPS.Daemon; name != "" && !slices.ContainsFunc(orders[name].Devices, func(d mps.Device) bool { return d.Name == use.Name }) {
			devices := slices.Concat(orders[name].Devices, []mps.Device{{Name: use.Name, UUID: use.UUID, MemoryLimit: use.MPS.MemoryLimit}})
			orders[name] = mps.Order{Files: s.tree.Dir, Devices: devices, ThreadPercentage: use.MPS.ThreadPercentage, MultiUser: use.MPS.MultiUser}
		}
	}
	for name, order := range orders {
		if err := m.withDaemon(ctx, name, func(ctx context.Context) error { return m.mps.Start(ctx, name, order) }); errors.Is(err, mps.ErrNoSupervisor) {
			return passing{err} // After a reboot its pod may be the later one to start.
		} else if err != nil {
			return fmt.Errorf("start MPS on %s: %w", order.Devices[0].Name, err)
		}
	}
	return nil
}

// addMPS makes the container a client of its devices' daemon, if they have one.
func (r request) addMPS(folder mps.Folder, edits *device.Edits) error {
	var daemons []string
	for _, use := range r.uses {
		daemons = append(daemons, use.MPS.Daemon)
	}
	slices.Sort(daemons)
	daemons = slices.Compact(daemons)
	if len(daemons) > 1 && daemons[0] == "" {
		daemons, edits.Warning = daemons[1:], "it has devices both with and without MPS, and CUDA sees only the first kind"
	}
	switch {
	case len(daemons) == 0 || daemons[0] == "":
		return nil
	case len(daemons) > 1:
		return errors.New("its devices are under different MPS daemons, and a process can use only one; put them under one config of one claim")
	}
	if err := folder.Check(daemons[0]); err != nil {
		return err
	}
	writable := func(source, destination string) specs.Mount {
		return specs.Mount{Source: source, Destination: destination, Type: "bind", Options: []string{"bind", "rw", "nosuid", "nodev", "rprivate"}}
	}
	edits.Mounts = append(edits.Mounts, writable(folder.PipeDir(daemons[0]), mpsPipes), writable(folder.ShmDir(daemons[0]), "/dev/shm"))
	edits.Env = append(edits.Env, device.EnvVar{Name: "CUDA_MPS_PIPE_DIRECTORY", Value: mpsPipes})
	return nil
}
