package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpugraft/gpugraft/internal/status"
)

func (o *options) topCommand() *cobra.Command {
	var f nodeFlags
	cmd := &cobra.Command{Use: "top", Short: "Show what each pod or namespace uses of the GPUs that it holds", Args: cobra.NoArgs}
	by := cmd.Flags().String("by", "pod", "pod or namespace")
	idle := cmd.Flags().Duration("idle", 0, "list only the pods that have done nothing for this long, such as 1h")
	f.register(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		group := strings.TrimSuffix(strings.ToLower(strings.TrimSpace(*by)), "s")
		if group != "pod" && group != "namespace" {
			return fmt.Errorf("--by takes pod or namespace, not %q", *by)
		} else if *idle < 0 {
			return fmt.Errorf("--idle must not be negative, as %s is", *idle)
		}
		answers, silent, err := o.askNodes(cmd, f, []string{"top"})
		if err != nil {
			return err
		}
		var all []status.PodUsage
		for _, answer := range answers {
			var pods []status.PodUsage
			if err := json.Unmarshal(answer, &pods); err != nil {
				return fmt.Errorf("read a node's answer: %w", err)
			}
			all = append(all, pods...)
		}
		return errors.Join(o.writeTop(cmd, all, group == "namespace", *idle), silent)
	}
	return cmd
}

func (o *options) writeTop(cmd *cobra.Command, pods []status.PodUsage, byNamespace bool, idle time.Duration) error {
	namespace, unsure := o.overrides.Context.Namespace, 0
	pods = slices.DeleteFunc(pods, func(p status.PodUsage) bool {
		other, short := namespace != "" && p.Namespace != namespace, p.IdleSeconds < idle.Seconds()
		if !other && short && p.IdleSeconds == p.SampledSeconds {
			unsure++
		}
		return other || short
	})
	if unsure > 0 {
		writeLines(cmd.ErrOrStderr(), "warning: ", fmt.Sprintf("pods that have not been seen busy, but were sampled for less than %s: %d. A node samples only while something scrapes its metrics.", idle, unsure))
	}
	slices.SortFunc(pods, func(a, b status.PodUsage) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Pod, b.Pod))
	})
	header := []string{"NAMESPACE", "POD", "NODE"}
	if byNamespace {
		pods, header = sumByNamespace(pods), header[:1]
	}
	return writeRows(cmd, o.output, slices.Concat(header, []string{"GPUS", "BUSY", "MEMORY", "IDLE"}), pods, func(p status.PodUsage) []string {
		busy, memory, idle := "unknown", "unknown", ""
		if p.BusyGPUs != nil {
			busy = fmt.Sprintf("%.2f", *p.BusyGPUs)
		}
		if p.MemoryBytes != nil {
			memory = fmt.Sprintf("%.0fMi", *p.MemoryBytes/(1<<20))
		}
		if p.IdleSeconds >= 1 {
			idle = (time.Duration(p.IdleSeconds) * time.Second).String()
		}
		return append([]string{p.Namespace, p.Pod, p.Node}[:len(header)], fmt.Sprintf("%.2f", p.GPUs), busy, memory, idle)
	})
}

// sumByNamespace takes sorted pods. A sum is unknown if any of its parts is.
func sumByNamespace(pods []status.PodUsage) (sums []status.PodUsage) {
	add := func(a, b *float64) *float64 {
		if a == nil || b == nil {
			return nil
		}
		return new(*a + *b)
	}
	for _, p := range pods {
		if p.Pod, p.Node = "", ""; len(sums) == 0 || sums[len(sums)-1].Namespace != p.Namespace {
			sums = append(sums, p)
			continue
		}
		sum := &sums[len(sums)-1]
		sum.GPUs, sum.BusyGPUs, sum.MemoryBytes = sum.GPUs+p.GPUs, add(sum.BusyGPUs, p.BusyGPUs), add(sum.MemoryBytes, p.MemoryBytes)
		sum.IdleSeconds, sum.SampledSeconds = min(sum.IdleSeconds, p.IdleSeconds), min(sum.SampledSeconds, p.SampledSeconds)
	}
	return sums
}
