// Command hardware is the kit's program. It tries gpugraft's code on a machine's own
// GPUs, with no cluster and no network, and ends with a report. docs/checking.md describes it.
//
// Each step passes on this condition:
//
//   - discovery: gpugraft finds the GPUs and stages the driver's files.
//   - nvml: every read-only NVML call that gpugraft makes has been recorded.
//   - kernel: the self-test runs on the staged files, with no container.
//   - no-edits: a runc container with no edits has no driver.
//   - one-gpu, all-gpus: the self-test sees exactly the container's GPUs. Where all are in MIG mode, it
//     gets one partition..
//   - processes: gpugraft lists a process while that has a CUDA context, and no longer.
//   - usage: two containers share a GPU. Each is charged its own memory and utilisation, the watchdog stops
//     the one that is over its share, and the other runs on.
//   - mps: under a daemon that gpugraft starts, a client runs out of memory within a limit of 2 GiB, and
//     one without MPS gets 3 GiB.
//   - hidden-driver: a container of the machine's own programs, with no edits, can load no driver.
//   - pytorch, triton, jax, cupy: the framework computes the right result in that container, and every
//     file of the driver that it has loaded is one of gpugraft's mounts.
//   - nccl: the same holds for an all-reduce through PyTorch, on two GPUs if there are two.
//   - egl, vulkan: the same holds for drawing a pixel, or for an empty submission to a queue, and the
//     container sees one GPU.
//   - health: a kernel with a bad pointer raises an XID that gpugraft sees, and takes for no fault of the
//     GPU.
//   - time-slice, with --disruptive: gpugraft sets another time slice, nvidia-smi shows it, and a kernel
//     runs.
//   - compute-mode, with --disruptive: gpugraft makes a GPU exclusive for MPS, NVML shows it, and a client
//     runs a kernel.
//   - power, with --disruptive: gpugraft sets a power limit and locks the clock, NVML shows the limit, and a
//     kernel runs. A lock that was there before is gone afterwards.
//   - mig, with --disruptive: gpugraft makes the smallest partition, and a kernel runs on it. It switches
//     the MIG mode only on a card that needs no reset for that..
//   - settings: compute modes, time slices, power limits, MIG modes and partitions are as they were.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
)

type options struct {
	disruptive, cpu               bool
	only                          []string
	patience                      float64
	output, python, runtime       string
	hostRoot, driverRoot, tempDir string
}

func (o options) scaled(limit time.Duration) time.Duration {
	return time.Duration(float64(limit) * o.patience)
}

// ownMountsVariable is set for the process that has a mount namespace of its own.
const ownMountsVariable = "GPUGRAFT_HARDWARE_OWN_MOUNTS"

var errStepsFailed = errors.New("not every step has passed")

func main() {
	var opts options
	root := &cobra.Command{
		Use: "check", Short: "Try gpugraft on this machine's GPUs, and print a report", Args: cobra.NoArgs,
		SilenceUsage: true, SilenceErrors: true, CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		RunE: func(cmd *cobra.Command, _ []string) error { return run(cmd.Context(), opts) },
	}
	flags := root.Flags()
	flags.SortFlags = false
	flags.BoolVar(&opts.disruptive, "disruptive", false, "also change and restore the time slice, compute mode and MIG mode of one idle GPU")
	flags.StringVar(&opts.output, "output", "hardware-report", "where each run gets a folder with its report, its log and NVML's answers")
	flags.StringVar(&opts.python, "python", "python3", "the Python that has the frameworks")
	flags.StringSliceVar(&opts.only, "only", nil, "take only these steps, and those that they need")
	flags.Float64Var(&opts.patience, "patience", 1, "multiplies each step's time limit")
	flags.StringVar(&opts.runtime, "runtime", os.Getenv("RUNC"), "another OCI runtime than the kit's runc")
	flags.StringVar(&opts.driverRoot, "driver-root", "", "the folder that holds the NVIDIA driver's files; searched for if empty")
	flags.StringVar(&opts.hostRoot, "host-root", "/", "where the machine's root is, with its /proc and /sys")
	flags.StringVar(&opts.tempDir, "temp-dir", "/var/tmp", "where the copy of the driver goes; it must allow exec")
	flags.BoolVar(&opts.cpu, "cpu", false, "run the frameworks on the CPU, to rehearse them on a simulated driver")
	root.AddCommand(&cobra.Command{
		Use: "workload NAME [ARGUMENT]", Hidden: true, Args: cobra.RangeArgs(1, 2),
		RunE: func(_ *cobra.Command, args []string) error { return runWorkload(args[0], append(args, "")[1]) },
	})
	err := root.Execute()
	if exit, ok := errors.AsType[childExit](err); ok {
		os.Exit(int(exit))
	} else if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// childExit is the status of a process that has said all there is to say.
type childExit int

func (c childExit) Error() string { return fmt.Sprint("exit status ", int(c)) }

func run(ctx context.Context, opts options) error {
	chosen, err := choose(opts)
	if err != nil {
		return err
	}
	// A terminal that goes away must not keep a setting from being restored.
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	defer stop()
	var noMounts error
	if os.Getenv(ownMountsVariable) == "" {
		// In a namespace, no mount outlasts the run, however that ends.
		self, err := os.Executable()
		if err != nil {
			return err
		}
		child := exec.CommandContext(ctx, self, os.Args[1:]...)
		child.Env, child.Stdout, child.Stderr = append(os.Environ(), ownMountsVariable+"=1"), os.Stdout, os.Stderr
		child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS, Setsid: true}
		child.Cancel = func() error { return child.Process.Signal(syscall.SIGTERM) }
		if err = child.Start(); err == nil {
			_ = child.Wait() // Its status tells.
			return childExit(child.ProcessState.ExitCode())
		}
		noMounts = notTried("this process may not mount (%v), which takes root with CAP_SYS_ADMIN", errors.Unwrap(err))
	}
	k, err := newKit(ctx, opts, noMounts)
	if err != nil {
		return err
	}
	defer k.close()
	return k.report(k.take(ctx, chosen))
}
