package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/gpugraft/gpugraft/cmd/kubectl-gpugraft/internal/gpus"
)

// shownHolders is how many a table names for one GPU, unless it is wide.
const shownHolders = 3

func (o *options) gpusCommand() *cobra.Command {
	return &cobra.Command{
		Use: "gpus", Short: "List every GPU, with what is free of it and who holds the rest", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			c, err := o.connect()
			if err != nil {
				return err
			}
			list, err := gpus.Read(cmd.Context(), c.Cluster)
			if err != nil {
				return err
			}
			if o.output == asJSON {
				return writeJSON(cmd.OutOrStdout(), list)
			}
			if list.Namespace != "" {
				writeLines(cmd.ErrOrStderr(), "", "You may see only the holders in the namespace "+list.Namespace+", so what is free is unknown.")
			}
			if list.NodesHidden {
				writeLines(cmd.ErrOrStderr(), "", "You may not list Nodes, so those in device-plugin mode are left out.")
			}
			if len(list.GPUs) == 0 {
				writeLines(cmd.ErrOrStderr(), "", "No GPUs found.")
				return nil
			}
			header, rows := []string{"NODE", "GPU", "MODEL", "HEALTH", "FREE", "HELD BY"}, make([][]string, len(list.GPUs))
			if o.output == wide {
				header = slices.Insert(header, 2, "UUID")
			}
			for i, gpu := range list.GPUs {
				rows[i] = []string{gpu.Node, gpu.Name, gpu.Model, gpu.Health, describeFree(gpu), o.describeHolders(gpu.Holders)}
				if o.output == wide {
					rows[i] = slices.Insert(rows[i], 2, gpu.UUID)
				}
			}
			return writeTable(cmd.OutOrStdout(), header, rows)
		},
	}
}

func describeFree(gpu gpus.GPU) string {
	free := gpu.Free
	switch {
	case free == nil:
		return "unknown"
	case gpu.Count > 0:
		return fmt.Sprintf("%d of %d", free.Count, gpu.Count)
	case free.Whole && len(free.Partitions) > 0:
		return "whole, or any partition"
	case free.Whole:
		return "whole"
	}
	parts := describeShare(free.MemoryBytes, free.Shares)
	for _, profile := range slices.Sorted(maps.Keys(free.Partitions)) {
		parts = append(parts, fmt.Sprintf("%dx %s", free.Partitions[profile], profile))
	}
	return cmp.Or(strings.Join(parts, ", "), "nothing")
}

func describeShare(memoryBytes, shares int64) (parts []string) {
	if memoryBytes >= 1<<30 {
		// Rounding down keeps what is shown as free within reach of a claim.
		parts = append(parts, fmt.Sprintf("%gGi", float64(memoryBytes*10>>30)/10))
	} else if memoryBytes > 0 {
		parts = append(parts, fmt.Sprintf("%dMi", memoryBytes>>20))
	}
	if shares == 1 {
		parts = append(parts, "1 share")
	} else if shares > 0 {
		parts = append(parts, fmt.Sprint(shares, " shares"))
	}
	return parts
}

func (o *options) describeHolders(holders []gpus.Holder) string {
	var names []string
	for _, h := range holders {
		name, details := h.Namespace+"/"+strings.Join(h.Pods, "+"), describeShare(h.MemoryBytes, h.Shares)
		if len(h.Pods) == 0 {
			name = "claim " + name + h.Claim
		}
		if h.Profile != "" {
			details = slices.Insert(details, 0, h.Profile)
		}
		if h.Count > 0 {
			details = append(details, fmt.Sprint(h.Count))
		}
		if len(details) > 0 {
			name += " (" + strings.Join(details, ", ") + ")"
		}
		names = append(names, name)
	}
	if o.output != wide && len(names) > shownHolders {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shownHolders], ", "), len(names)-shownHolders)
	}
	return strings.Join(names, ", ")
}
