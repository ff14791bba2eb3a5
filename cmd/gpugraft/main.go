// Command gpugraft is a Kubernetes DRA driver that gives NVIDIA GPUs to
// containers through NRI.
package main

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/internal/control"
)

// version is set by the linker.
var version = "devel"

// The subcommands that `run` starts as its children: for NVML, and for a write to sysfs that may never return.
const (
	probeName  = "nvml-probe"
	rebindName = "pci-rebind"
)

func main() {
	if err := newRootCommand().Execute(); err != nil {
		fmt.Fprintln(os.Stderr, "gpugraft:", err)
		os.Exit(1)
	}
}

func newSelfTestCommand() *cobra.Command {
	var count uint8
	cmd := &cobra.Command{
		Use:   "selftest",
		Short: "Inside a container, run nvidia-smi and a small CUDA kernel on each of its GPUs",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return gpu.SelfTest(cmd.Context(), int(count), cmd.OutOrStdout())
		},
	}
	cmd.Flags().Uint8Var(&count, "expect-gpus", 0, "fail unless the container has exactly this many GPUs; 0 for any")
	return cmd
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "gpugraft",
		Short:         "A Kubernetes DRA driver that gives NVIDIA GPUs to containers through NRI",
		SilenceUsage:  true,
		SilenceErrors: true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			if !cmd.HasParent() {
				return nil // GPUGRAFT_VERSION is a script's variable, and no setting.
			}
			return applyEnvironment(cmd.Flags())
		},
	}
	addVersionFlag(root)
	root.AddCommand(
		newRunCommand(),
		newStandbyCommand(),
		newSupervisorCommand("mps", "Run the MPS daemons that this node's driver asks for", gpu.SuperviseMPS),
		newSupervisorCommand("imex", "Run the IMEX daemon that this node's driver asks for", gpu.SuperviseIMEX),
		newControllerCommand(),
		newStatusCommand(),
		newTopCommand(),
		newDoctorCommand(),
		newGPUCommand("quarantine", "Keep new work off a GPU", control.CallLimit),
		newGPUCommand("clear", "End a GPU's quarantine, and forget its fault", control.CallLimit),
		newGPUCommand("reset", "Reset a GPU that nothing holds, test it, and end its fault", resetLimit),
		newAuditCommand(),
		newSpecCommand(),
		newSelfTestCommand(),
		newUnlabelCommand(),
		newVersionCommand(),
		&cobra.Command{Use: rebindName + " ROOT DRIVER ADDRESS...", Hidden: true, RunE: func(_ *cobra.Command, args []string) error { return gpu.Rebind(args) }},
		&cobra.Command{
			Use:    probeName + " LIBRARY",
			Hidden: true,
			Args:   cobra.ExactArgs(1),
			RunE:   func(cmd *cobra.Command, args []string) error { return gpu.Probe(args[0], cmd.OutOrStdout()) },
		},
	)
	return root
}
