package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpugraft/gpugraft/cmd/internal/helper"
	"github.com/gpugraft/gpugraft/cmd/internal/service"
	"github.com/gpugraft/gpugraft/internal/control"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/nri"
)

func newStandbyCommand() *cobra.Command {
	var flags runFlags
	cmd := &cobra.Command{
		Use:   "standby",
		Short: "Give containers their GPUs from the node's store while the driver is away",
		Long:  "Give containers their GPUs from the node's store while the driver is away.\n\nIt takes the flags of `gpugraft run`, so that the two can be given the same, and ignores those that it has no use for.",
		Args:  cobra.NoArgs,
	}
	flags.register(cmd.Flags())
	preflight := cmd.Flags().Bool("preflight", false, "exit once connecting to the runtime would do no harm")
	cmd.Flags().Lookup("preflight").Hidden = true
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		log, logErr := flags.logging.setUp()
		self, err := os.Executable()
		if err = errors.Join(logErr, err, flags.validate()); err != nil {
			return err
		}
		ctx, stop := service.UntilSignalled(cmd.Context())
		defer stop()
		if *preflight {
			return nri.Preflight(ctx, nri.Options{CRISockets: flags.criSockets(), MaxConnectWait: flags.maxConnectWait, Log: log}, flags.askTerminating)
		}
		standby := helper.Standby{
			NodeName: flags.nodeName, DriverName: flags.driverName, NRISocket: flags.onNode(flags.nriSocket), HTTPAddress: flags.httpAddress, RefusedHandlers: flags.handlers(),
			HostRoot: flags.hostRoot, StateDir: flags.stateDir, StagingDir: flags.stagingDir(), RunDir: flags.runDir, KubeletDir: flags.kubeletDir,
			AuditLog: flags.auditLog, AuditFileSize: flags.auditFileSize.Value(), AuditFiles: flags.auditFiles, AuditStdout: flags.auditStdout,
			Preflight: append(append([]string{self}, os.Args[1:]...), "--preflight"),
		}
		log.WithField("version", currentStamp().version).Info("Starting")
		if flags.helper == "" {
			return standby.Run(ctx, log)
		}
		settings, err := json.Marshal(standby)
		if err == nil {
			err = syscall.Exec(flags.helper, []string{flags.helper, "standby", string(settings), flags.logging.format, flags.logging.level}, os.Environ())
		}
		return fmt.Errorf("--helper %s: %w", flags.helper, err)
	}
	return cmd
}

// askTerminating asks the driver, which watches the pods. With none to ask, no pod is known to be stopping.
func (f *runFlags) askTerminating(ctx context.Context, pod device.Pod) (time.Time, bool) {
	var answer termination
	query := url.Values{"namespace": {pod.Namespace}, "name": {pod.Name}, "uid": {pod.UID}}
	body, err := control.Call(ctx, f.stateDir, http.MethodGet, "/terminating?"+query.Encode())
	if err != nil || json.Unmarshal(body, &answer) != nil {
		return time.Time{}, false
	}
	return answer.Deadline, answer.Terminating
}
