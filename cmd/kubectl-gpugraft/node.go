package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/util/exec"
)

// nodeCommands run the driver's own commands on one node.
func (o *options) nodeCommands() []*cobra.Command {
	onNode := func(use, short string, hasJSON bool) *cobra.Command {
		cmd := &cobra.Command{Use: use, Short: short, Args: cobra.ExactArgs(strings.Count(use, " "))}
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			remote := append([]string{cmd.Name()}, ownFlags(cmd)...)
			if o.output == asJSON {
				if !hasJSON {
					return fmt.Errorf("%s has no JSON output", cmd.Name())
				}
				remote = append(remote, "--output=json")
			}
			return o.runOn(cmd, args[0], append(append(remote, "--"), args[1:]...))
		}
		return cmd
	}
	quarantine := onNode("quarantine NODE GPU", "Keep new work off a GPU, named by its index, UUID, device name or PCI address", false)
	quarantine.Flags().String("reason", "", "why, for the node's status")
	return []*cobra.Command{
		onNode("status NODE", "Show a node's GPUs and partitions, with their health, claims and containers", true),
		onNode("doctor NODE", "Check a node, and say how to mend what is wrong", true),
		onNode("clear NODE GPU", "End a GPU's quarantine, and forget its fault", false),
		onNode("reset NODE GPU", "Reset a GPU that nothing holds, test it, and end its fault", false),
		quarantine,
	}
}

// ownFlags returns those that the user has set, and that are not kubectl's.
func ownFlags(cmd *cobra.Command) (args []string) {
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		value := flag.Value.String()
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			value = strings.Join(list.GetSlice(), ",")
		}
		if flag.Changed {
			args = append(args, "--"+flag.Name+"="+value)
		}
	})
	return args
}

func (o *options) runOn(cmd *cobra.Command, node string, args []string) error {
	drivers, err := o.connect()
	if err != nil {
		return err
	}
	if node = strings.TrimPrefix(strings.ToLower(strings.TrimSpace(node)), "node/"); node == "" {
		return errors.New("the node's name is empty")
	}
	pods, err := drivers.Pods(cmd.Context(), node)
	if err != nil {
		return err
	}
	var out, messages strings.Builder
	err = drivers.Run(cmd.Context(), pods[node], args, &out, &messages)
	writeLines(cmd.OutOrStdout(), "", out.String())
	writeLines(cmd.ErrOrStderr(), "", messages.String())
	if _, ran := errors.AsType[exec.CodeExitError](err); ran {
		return fmt.Errorf("%s failed on %s", cmd.Name(), node)
	} else if err != nil {
		return fmt.Errorf("the driver on %s did not answer: %w", node, err)
	}
	return nil
}
