// Command lab runs a one-node cluster with simulated GPUs. hack/lab.sh builds and starts it.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/gpugraft/gpugraft/hack/lab"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
}

func run() error {
	if len(os.Args) > 1 && os.Args[1] == lab.NodeCommand {
		return lab.RunNode(os.Args[2:])
	}
	if filepath.Base(os.Args[0]) == lab.RuncFront {
		return lab.RunRunc(os.Args[1:])
	}
	l, err := lab.Locate()
	if err != nil {
		return err
	}
	var opts lab.Options
	up := &cobra.Command{
		Use: "up", Short: "Build what is missing, start the cluster and install the chart", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return l.Up(cmd.Context(), opts) },
	}
	up.Flags().StringVar(&opts.GPUs, "gpus", "H100:8", "MODEL:COUNT, or several with commas; the models are A100, A100-80GB, H100 and L4, and take +MIG, +BRIDGE and +NVSWITCH")
	up.Flags().StringVar(&opts.Runtime, "runtime", "containerd", "containerd, or crio with crio and pinns in --bin-dir")
	up.Flags().StringVar(&opts.Kubernetes, "kubernetes", "", "1.32, 1.33 or 1.34 in place of the pinned release; it needs micromamba")
	up.Flags().StringArrayVar(&opts.BinDirs, "bin-dir", nil, "folder with Kubernetes or runtime programs to use in place of the pinned ones")
	up.Flags().StringVar(&opts.Crun, "crun", "", "path of crun, to use in place of runc")
	up.Flags().StringVar(&opts.Toolkit, "toolkit", "", "path of NVIDIA's nvidia-container-runtime, to be the default runtime")
	up.Flags().StringVar(&opts.DriverRoot, "driver-root", "", "folder with NVIDIA files to use in place of the simulated ones")
	up.Flags().StringArrayVar(&opts.Set, "set", nil, "chart value, as KEY=VALUE")
	up.Flags().BoolVar(&opts.NoInstall, "no-install", false, "load the driver's image, but do not install the chart")

	root := &cobra.Command{
		Use: "hack/lab.sh", SilenceUsage: true, SilenceErrors: true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.AddCommand(up,
		&cobra.Command{
			Use: "exec COMMAND...", Short: "Run a command on the node, with kubectl and helm set up", DisableFlagParsing: true,
			RunE: func(cmd *cobra.Command, args []string) error { return execute(cmd.Context(), l, args) },
		},
		&cobra.Command{
			Use: "stop COMPONENT", Short: "Stop the kubelet, the runtime, kube-scheduler or another of the node's programs", Args: cobra.ExactArgs(1),
			RunE: func(cmd *cobra.Command, args []string) error { return l.Stop(cmd.Context(), args[0]) },
		},
		&cobra.Command{
			Use: "down", Short: "End all that up started, and remove its state", Args: cobra.NoArgs,
			RunE: func(*cobra.Command, []string) error { return l.Down() },
		},
	)
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	return root.ExecuteContext(ctx)
}

// execute replaces this process, so that signals, stdin and the exit status pass through.
func execute(ctx context.Context, l *lab.Lab, args []string) error {
	if len(args) > 0 && args[0] == "--" {
		args = args[1:]
	}
	if len(args) == 0 {
		return errors.New("exec needs a command")
	}
	cmd := l.Command(ctx, args...)
	if cmd.Err != nil {
		return cmd.Err
	}
	return syscall.Exec(cmd.Path, cmd.Args, cmd.Env)
}
