package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpugraft/gpugraft/internal/control"
	"github.com/gpugraft/gpugraft/internal/status"
)

// resetLimit is above the limits of all of a reset's steps together, with the default --nvml-timeout.
const resetLimit = 30 * time.Minute

// askDriver gives a command the flag that finds the running driver, and returns the way to ask that.
func askDriver(cmd *cobra.Command, limit time.Duration) func(method, path string) ([]byte, error) {
	stateDir := cmd.Flags().String("state-dir", defaultStateDir, "the running driver's state folder")
	return func(method, path string) ([]byte, error) {
		return control.CallWithin(cmd.Context(), limit, *stateDir, method, path)
	}
}

func newStatusCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show this node's GPUs and partitions, with their health, claims and containers", Args: cobra.NoArgs}
	ask, format := askDriver(cmd, control.CallLimit), cmd.Flags().StringP("output", "o", "text", "text or json")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *format != "text" && *format != "table" && *format != "json" {
			return fmt.Errorf("--output must be text or json, not %q", *format)
		}
		answer, err := ask(http.MethodGet, "/status")
		if err != nil {
			return err
		}
		if *format == "json" {
			var indented bytes.Buffer
			if err = json.Indent(&indented, answer, "", "  "); err == nil {
				_, err = indented.WriteTo(cmd.OutOrStdout())
			}
			return err
		}
		var node status.Node
		if err := json.Unmarshal(answer, &node); err != nil {
			return fmt.Errorf("read the driver's answer: %w", err)
		}
		return node.WriteTable(cmd.OutOrStdout())
	}
	return cmd
}

func newTopCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "top", Short: "Print what this node's pods use of their GPUs, as JSON for kubectl gpugraft top", Args: cobra.NoArgs}
	ask := askDriver(cmd, control.CallLimit)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		answer, err := ask(http.MethodGet, "/top")
		if err == nil {
			_, err = cmd.OutOrStdout().Write(answer)
		}
		return err
	}
	return cmd
}

// newGPUCommand returns a command that has the running driver act on one GPU.
func newGPUCommand(verb, short string, limit time.Duration) *cobra.Command {
	cmd := &cobra.Command{Use: verb + " GPU", Short: short, Long: short + ".\n\nGPU is an index, UUID, device name or PCI address.", Args: cobra.ExactArgs(1)}
	ask, reason := askDriver(cmd, limit), new("")
	if verb == "quarantine" {
		reason = cmd.Flags().String("reason", "set by an operator", "why, for gpugraft status")
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		answer, err := ask(http.MethodPost, "/"+verb+"?"+url.Values{"gpu": args, "reason": {*reason}}.Encode())
		if err == nil {
			_, err = cmd.OutOrStdout().Write(answer)
		}
		return err
	}
	return cmd
}
