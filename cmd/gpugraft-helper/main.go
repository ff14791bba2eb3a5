// Command gpugraft-helper is gpugraft's NVML process, its supervisors and its standby, without
// the memory that Kubernetes' types take. Only gpugraft starts it, with checked arguments.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/gpugraft/gpugraft/cmd/internal/helper"
	"github.com/gpugraft/gpugraft/cmd/internal/service"
	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/internal/logging"
)

func main() {
	debug.SetGCPercent(25) // Go would otherwise let a heap of under 1 MiB grow to 4.
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "gpugraft:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	switch {
	case len(args) == 2 && args[0] == "nvml-probe":
		return gpu.Probe(args[1], os.Stdout)
	case len(args) == 4 && (args[0] == "mps" || args[0] == "imex"):
		log, err := logging.SetUp(args[2], args[3])
		if err != nil {
			return err
		}
		ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
		defer stop()
		signal.Ignore(syscall.SIGPIPE) // When the runtime restarts, the pipe behind the log may break.
		if args[0] == "imex" {
			return gpu.SuperviseIMEX(ctx, args[1], log)
		}
		return gpu.SuperviseMPS(ctx, args[1], log)
	case len(args) == 4 && args[0] == "standby":
		var standby helper.Standby
		log, err := logging.SetUp(args[2], args[3])
		if err = errors.Join(err, json.Unmarshal([]byte(args[1]), &standby)); err != nil {
			return err
		}
		ctx, stop := service.UntilSignalled(context.Background())
		defer stop()
		return standby.Run(ctx, log)
	}
	return errors.New("the helper takes nvml-probe LIBRARY, mps or imex RUN-DIR LOG-FORMAT LOG-LEVEL, or standby SETTINGS LOG-FORMAT LOG-LEVEL")
}
