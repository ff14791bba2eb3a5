package main

import (
	"cmp"
	"fmt"
	"path"
	"strings"
	"time"
	_ "time/tzdata" // The image has no zone files.

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/gpugraft/gpugraft/internal/auditquery"
)

// auditFlags are the settings of `gpugraft audit` and its subcommands.
type auditFlags struct {
	log, output, zone                 string
	since, until, at                  string
	gpus, pods, namespaces, nodes, by []string
	noSort                            bool
}

func (f *auditFlags) register(flags *pflag.FlagSet) {
	flags.SortFlags = false
	flags.StringVar(&f.log, "audit-log", "/var/log/gpugraft/audit.jsonl", "this node's audit log, which is read if no PATH is given")
	flags.StringVarP(&f.output, "output", "o", "table", "table, or json for one object a line")
	flags.StringVar(&f.zone, "zone", "UTC", "zone of the tables, and of a TIME that names none: UTC, local, +02:00, Europe/Berlin")
	flags.StringVar(&f.since, "since", "", "from this `TIME` on")
	flags.StringVar(&f.until, "until", "", "up to this `TIME`, which is left out")
	flags.StringSliceVar(&f.nodes, "node", nil, "names of nodes; * matches any text")
}

// registerSubjects adds the filters that a gap, which has no pod or GPU, cannot meet.
func (f *auditFlags) registerSubjects(flags *pflag.FlagSet) {
	flags.StringSliceVarP(&f.namespaces, "namespace", "n", nil, "namespaces; * matches any text")
	flags.StringSliceVar(&f.pods, "pod", nil, "pods, as NAME, NAMESPACE/NAME or UID; * matches any text")
	flags.StringSliceVar(&f.gpus, "gpu", nil, "UUIDs, device names or PCI addresses; a GPU includes its partitions")
}

func (f *auditFlags) prepare(cmd *cobra.Command, paths []string, now time.Time) (*auditquery.Query, *auditOutput, error) {
	format := strings.ToLower(f.output)
	if format != "table" && format != "json" && (format != "csv" || cmd.Name() != "hours") {
		return nil, nil, fmt.Errorf("--output must be table or json, or for hours csv, not %q", f.output)
	}
	zone, err := auditquery.ParseZone(f.zone)
	if err != nil {
		return nil, nil, fmt.Errorf("--zone: %w", err)
	}
	now = now.In(zone)
	filter, err := f.filter(now)
	out := newAuditOutput(cmd.OutOrStdout(), cmd.ErrOrStderr(), format == "json", zone)
	source := auditquery.Source{Paths: paths, Stdin: cmd.InOrStdin(), NodeLog: f.log}
	return &auditquery.Query{Source: source, Filter: filter, Now: now, Warn: out.warn}, out, err
}

func (f *auditFlags) filter(now time.Time) (auditquery.Filter, error) {
	since, sinceErr := parseTimeFlag("--since", f.since, now)
	until, untilErr := parseTimeFlag("--until", f.until, now)
	pods, podsErr := parsePatterns("--pod", f.pods)
	namespaces, namespacesErr := parsePatterns("--namespace", f.namespaces)
	nodes, nodesErr := parsePatterns("--node", f.nodes)
	filter := auditquery.Filter{Pods: pods, Namespaces: namespaces, Nodes: nodes, Since: since, Until: until}
	for _, text := range f.gpus {
		gpu, err := auditquery.ParseGPU(text)
		if err != nil {
			return filter, fmt.Errorf("--gpu: %w", err)
		}
		filter.GPUs = append(filter.GPUs, gpu)
	}
	return filter, cmp.Or(sinceErr, untilErr, podsErr, namespacesErr, nodesErr,
		check(until.IsZero() || since.Before(until), "--since must be before --until, but the period is %s",
			since.Format(time.RFC3339)+" to "+until.Format(time.RFC3339)))
}

func parseTimeFlag(flag, text string, now time.Time) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	t, err := auditquery.ParseTime(text, now)
	if err != nil {
		return t, fmt.Errorf("%s: %w", flag, err)
	}
	return t, nil
}

// parsePatterns lowers the case, which every name in Kubernetes has.
func parsePatterns(flag string, texts []string) ([]string, error) {
	var patterns []string
	for _, text := range texts {
		pattern := strings.ToLower(strings.TrimSpace(text))
		if _, err := path.Match(pattern, ""); err != nil || pattern == "" {
			return nil, fmt.Errorf("%s takes names, or patterns such as train-*, not %q", flag, text)
		}
		patterns = append(patterns, pattern)
	}
	return patterns, nil
}
