package main

import (
	"github.com/spf13/cobra"

	"github.com/gpugraft/gpugraft/claims"
)

func newUnlabelCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "unlabel", Short: "Remove the labels that gpugraft has put on the cluster's Nodes", Args: cobra.NoArgs}
	kubeconfig := cmd.Flags().String("kubeconfig", "", "kubeconfig file, in place of the pod's service account")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		client, err := newClient(*kubeconfig)
		if err != nil {
			return err
		}
		return claims.RemoveNodeLabels(cmd.Context(), client)
	}
	return cmd
}
