package main

import (
	"bytes"
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"
)

func (o *options) auditCommand() *cobra.Command {
	var f nodeFlags
	question := func(name, short string, write func(*cobra.Command, [][]byte) error) *cobra.Command {
		cmd := &cobra.Command{Use: name, Short: short, Args: cobra.NoArgs}
		cmd.Flags().String("since", "", "from this `TIME` on, such as 2h or 2026-03-01; in UTC unless it names a zone")
		cmd.Flags().String("until", "", "up to this `TIME`, which is left out")
		if name != "gaps" {
			cmd.Flags().StringSlice("pod", nil, "pods, as NAME, NAMESPACE/NAME or UID; * matches any text")
			cmd.Flags().StringSlice("gpu", nil, "UUIDs, device names or PCI addresses")
		}
		f.register(cmd)
		cmd.RunE = func(cmd *cobra.Command, _ []string) error {
			args := slices.DeleteFunc(ownFlags(cmd), func(arg string) bool { return strings.HasPrefix(arg, "--node") })
			if namespace := o.overrides.Context.Namespace; namespace != "" && name != "gaps" {
				args = append(args, "--namespace="+namespace)
			}
			answers, silent, err := o.askNodes(cmd, f, slices.Concat(slices.Compact([]string{"audit", name}), args, []string{"--output=json"}))
			if err != nil {
				return err
			}
			return errors.Join(write(cmd, answers), silent)
		}
		return cmd
	}
	records := question("audit", "List the audit records of all nodes, or ask who held which GPU", printer[record](o, byTime))
	held := question("held", "List who could reach which GPU, at a moment or in a period", printer[holding](o, asAnswered))
	held.Flags().String("at", "", "the `TIME` to ask about; now, unless --since or --until is set")
	hours := question(hoursCommand, "Add up the GPU-hours that were used and reserved", o.writeHours)
	addGrouping(hours)
	records.AddCommand(held, hours,
		question("gaps", "List the gaps in each node's sequence of records, and fail if there are any", func(cmd *cobra.Command, answers [][]byte) error {
			if err := printer[gap](o, asAnswered)(cmd, answers); err != nil || len(bytes.Join(answers, nil)) == 0 {
				return err
			}
			return errors.New("the audit log has gaps")
		}))
	return records
}
