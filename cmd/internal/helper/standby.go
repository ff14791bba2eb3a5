// Package helper has the standby's wiring, which gpugraft and gpugraft-helper share. It links nothing of Kubernetes.
package helper

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/claims/recorded"
	"github.com/gpugraft/gpugraft/cmd/internal/service"
	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/nri/standby"
)

// Standby holds the checked flags of `gpugraft standby`. They reach the helper as JSON.
type Standby struct {
	NodeName, DriverName                               string
	HostRoot, StateDir, StagingDir, RunDir, KubeletDir string
	NRISocket, HTTPAddress                             string
	RefusedHandlers                                    *regexp.Regexp

	AuditLog      string
	AuditFileSize int64
	AuditFiles    int
	AuditStdout   bool

	// Preflight is a command that exits with 0 once the standby can connect.
	Preflight []string
}

// Run serves containers until ctx ends or a part fails.
func (s Standby) Run(ctx context.Context, log logrus.FieldLogger) error {
	auditOptions := audit.Options{Path: s.AuditLog, MaxFileSize: s.AuditFileSize, MaxFiles: s.AuditFiles, Node: s.NodeName, Log: log}
	if s.AuditStdout {
		auditOptions.Mirror = os.Stdout
	}
	auditLog, auditErr := audit.New(auditOptions)
	bootID, err := service.BootID(s.HostRoot)
	if err = errors.Join(auditErr, err); err != nil {
		return err
	}
	gpus := gpu.NewManager(gpu.Options{HostRoot: s.HostRoot, StagingDir: s.StagingDir, RunDir: s.RunDir, Recorded: true, Log: log})
	plugin := standby.New(standby.Options{
		Socket: s.NRISocket, RunDir: s.RunDir, RefusedHandlers: s.RefusedHandlers, Preflight: s.preflight, Audit: auditLog, Log: log,
		Resolver: recorded.New(recorded.Options{
			DriverName: s.DriverName, BootID: bootID, StateDir: s.StateDir, KubeletDir: filepath.Join(s.HostRoot, s.KubeletDir), HostRoot: s.HostRoot,
			Grant: gpus.GrantRecorded,
		}),
	})
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", s.HTTPAddress)
	if err != nil {
		return fmt.Errorf("--http-address: %w", err)
	}
	handler := service.Handler(plugin.Ready, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; version=0.0.4")
		plugin.WriteMetrics(w)
	}))
	return service.Run(ctx, service.StopLimit,
		plugin.Run,
		func(ctx context.Context) error { auditLog.Run(ctx); return nil },
		func(ctx context.Context) error { return service.Serve(ctx, listener, handler) },
	)
}

// preflight takes a process of its own, since a CRI client would double this one's memory for good.
func (s Standby) preflight(ctx context.Context) error {
	cmd := exec.CommandContext(ctx, s.Preflight[0], s.Preflight[1:]...)
	cmd.Stderr, cmd.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s: %w", strings.Join(s.Preflight, " "), err)
	}
	return nil
}
