// Command lab runs a cluster with simulated GPUs. hack/lab.sh builds and starts it.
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
	"github.com/spf13/pflag"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
}

func run() error {
	switch args := os.Args[1:]; {
	case filepath.Base(os.Args[0]) == lab.RuncFront:
		return lab.RunRunc(args)
	case len(args) > 0 && args[0] == lab.NodeCommand:
		return lab.RunNode(args[1:])
	case len(args) == 2 && args[0] == lab.GuestCommand:
		return lab.RunGuest(args[1])
	case len(args) == 1 && args[0] == lab.SetUpGuestCommand:
		return lab.SetUpGuest()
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
	up.Flags().StringVar(&opts.GPUs, "gpus", "H100:8", "MODEL:COUNT, or several with commas; the models are A100, A100-80GB, H100 and L4, and take +MIG, +BRIDGE, +NVSWITCH and +CLIQUE")
	up.Flags().StringVar(&opts.DriverVersion, "driver-version", "", "version of the simulated NVIDIA driver, such as 580.82")
	up.Flags().StringVar(&opts.Runtime, "runtime", "containerd", "containerd, or crio with crio and pinns in --bin-dir")
	up.Flags().StringVar(&opts.Kubernetes, "kubernetes", "", "1.30, or 1.32 to 1.36, in place of the pinned release; up to 1.34 it needs micromamba")
	up.Flags().StringArrayVar(&opts.BinDirs, "bin-dir", nil, "folder with Kubernetes or runtime programs to use in place of the pinned ones")
	up.Flags().StringVar(&opts.Crun, "crun", "", "path of crun, to use in place of runc")
	up.Flags().StringVar(&opts.Toolkit, "toolkit", "", "path of NVIDIA's nvidia-container-runtime, to be the default runtime")
	up.Flags().StringVar(&opts.DriverRoot, "driver-root", "", "folder with NVIDIA files to use in place of the simulated ones")
	up.Flags().StringArrayVar(&opts.Set, "set", nil, "chart value, as KEY=VALUE")
	up.Flags().BoolVar(&opts.NoInstall, "no-install", false, "load the driver's image, but do not install the chart")
	up.Flags().BoolVar(&opts.NoDRA, "no-dra", false, "leave DRA off before 1.34, for --set mode=device-plugin")
	up.Flags().BoolVar(&opts.VM, "vm", false, "make the nodes Debian guests in QEMU, with systemd and cgroup v2")
	up.Flags().IntVar(&opts.Nodes, "nodes", 1, "how many guests there are: lab, lab-2, and so on")
	up.Flags().IntVar(&opts.NodesWithoutGPUs, "nodes-without-gpus", 0, "how many of the last guests have no GPU")
	up.Flags().BoolVar(&opts.KVM, "kvm", true, "run the guests on KVM if this machine has it; otherwise they are emulated")
	up.Flags().BoolVar(&opts.SELinux, "selinux", false, "have the guests enforce Debian's SELinux policy")
	up.Flags().BoolVar(&opts.IOMMU, "iommu", false, "give the guests an IOMMU, and a PCI device for each card, which the kernel's own VFIO can take")

	onNode := func(use, short string, act func(*lab.Node, context.Context) error) *cobra.Command {
		return &cobra.Command{Use: use + " NAME", Short: short, Args: cobra.ExactArgs(1), RunE: func(cmd *cobra.Command, args []string) error {
			node, err := l.Node(args[0])
			if err != nil {
				return err
			}
			return act(node, cmd.Context())
		}}
	}
	root := &cobra.Command{
		Use: "hack/lab.sh", SilenceUsage: true, SilenceErrors: true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.AddCommand(up,
		&cobra.Command{
			Use: "exec [--node NAME] COMMAND...", Short: "Run a command with kubectl and helm set up, or on the named node", DisableFlagParsing: true,
			RunE: func(cmd *cobra.Command, args []string) error { return execute(cmd.Context(), l, args) },
		},
		&cobra.Command{
			Use: "stop COMPONENT", Short: "Stop the kubelet, the runtime, kube-scheduler or another of the node's programs", Args: cobra.ExactArgs(1),
			RunE: func(cmd *cobra.Command, args []string) error {
				node, err := l.Node(lab.NodeName)
				if err != nil {
					return err
				}
				return node.Stop(cmd.Context(), args[0])
			},
		},
		newFaultCommand(func(name string) (*sim.Kernel, error) {
			node, err := l.Node(name)
			if err != nil {
				return nil, err
			}
			if !node.HasGPUs {
				return nil, fmt.Errorf("the node %s has no GPU", name)
			}
			return node.Kernel()
		}),
		onNode("reboot", "Reboot a node, or start a guest that is off, and wait until it is ready", (*lab.Node).Reboot),
		onNode("power-off", "Cut a guest's power", (*lab.Node).PowerOff),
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
	flags := pflag.NewFlagSet("exec", pflag.ContinueOnError)
	flags.SetInterspersed(false)
	name := flags.String("node", "", "the node to run the command on")
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() == 0 {
		return errors.New("exec needs a command")
	}
	cmd := l.Command(ctx, flags.Args()...)
	if flags.Changed("node") {
		node, err := l.Node(*name)
		if err != nil {
			return err
		}
		cmd = node.Exec(ctx, flags.Args()...)
	}
	if cmd.Err != nil {
		return cmd.Err
	}
	return syscall.Exec(cmd.Path, cmd.Args, cmd.Environ())
}
