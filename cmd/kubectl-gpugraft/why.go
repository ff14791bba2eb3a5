package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpugraft/gpugraft/cmd/kubectl-gpugraft/internal/why"
	"github.com/gpugraft/gpugraft/internal/termsafe"
)

func (o *options) whyCommand() *cobra.Command {
	return &cobra.Command{
		Use: "why POD", Short: "Say why a pod is pending or without its GPU, and what to do", Args: cobra.ExactArgs(1),
		Long: "Say why a pod is pending or without its GPU, and what to do.\n\nPOD is NAME, pod/NAME or NAMESPACE/NAME. If a quota has refused the pod, name its Deployment, StatefulSet or Job.",
		RunE: func(cmd *cobra.Command, args []string) error {
			c, err := o.connect()
			if err != nil {
				return err
			}
			name := strings.ToLower(strings.TrimSpace(args[0]))
			if prefix, rest, found := strings.Cut(name, "/"); found {
				kind, _, _ := strings.Cut(prefix, ".")
				switch name = rest; strings.TrimSuffix(kind, "s") {
				case "pod", "po", "deployment", "deploy", "statefulset", "job":
				default:
					c.Namespace = prefix
				}
			}
			answer, err := why.Ask(cmd.Context(), c.Cluster, name)
			if err != nil {
				return err
			}
			if o.output == asJSON {
				return writeJSON(cmd.OutOrStdout(), answer)
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), strings.TrimSpace(termsafe.Clean(answer.Reason)+"\n"+termsafe.Clean(answer.Remedy)))
			return err
		},
	}
}
