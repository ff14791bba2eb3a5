package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"
)

func newSupervisorCommand(name, short string, supervise func(ctx context.Context, runDir string, log logrus.FieldLogger) error) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, Args: cobra.NoArgs}
	runDir := cmd.Flags().String("run-dir", defaultRunDir, runDirUsage)
	helper := cmd.Flags().String("helper", "", helperUsage)
	var logging logFlags
	logging.register(cmd.Flags())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		log, err := logging.setUp()
		if err = errors.Join(err, check(filepath.IsAbs(*runDir), "--run-dir must be an absolute path, not %q", *runDir)); err != nil {
			return err
		}
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
		defer stop()
		signal.Ignore(syscall.SIGPIPE) // When the runtime restarts, the pipe behind the log may break.
		log.WithField("version", currentStamp().version).Info("Starting")
		if *helper != "" {
			return fmt.Errorf("--helper %s: %w", *helper, syscall.Exec(*helper, []string{*helper, name, *runDir, logging.format, logging.level}, os.Environ()))
		}
		return supervise(ctx, *runDir, log)
	}
	return cmd
}
