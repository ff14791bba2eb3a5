package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpugraft/gpugraft/internal/auditquery"
	"github.com/gpugraft/gpugraft/internal/bill"
	"github.com/gpugraft/gpugraft/internal/termsafe"
)

const auditHelp = `

With no PATH it reads this node's log and its rotated files. A PATH is a file, a
folder, or - for standard input. It may be gzipped, and may be the driver's
output as kubectl, the runtime or a log collector keeps it. A record that comes
twice counts once.

A TIME is like 2026-03-01T14:30:00Z, "2026-03-01 14:30", 2026-03-01, 1772375400,
2h, "7d ago", now, today or yesterday. With no zone it is in --zone, by default
UTC. A date means the midnight with which it begins. A time that the log does not
cover gets a warning.`

func newAuditCommand() *cobra.Command {
	var f auditFlags
	question := func(name, short string, answer func(*auditquery.Query, *auditOutput) error) *cobra.Command {
		cmd := &cobra.Command{
			Use: name + " [PATH...]", Short: short, Long: short + "." + auditHelp, Args: cobra.ArbitraryArgs,
			RunE: func(cmd *cobra.Command, paths []string) error {
				query, out, err := f.prepare(cmd, paths, time.Now())
				if err == nil {
					err = answer(query, out)
				}
				if err != nil {
					return errors.New(termsafe.Clean(err.Error())) // It may quote a file's name or content.
				}
				query.WarnOfPeriod()
				return nil
			},
		}
		f.register(cmd.Flags())
		return cmd
	}
	records := question("audit", "List the audit log's records, or ask who held which GPU", f.records)
	held := question("held", "List who could reach which GPU, at a moment or in a period", f.held)
	hours := question("hours", "Add up the GPU-hours that were used and reserved", f.hours)
	gaps := question("gaps", "List the gaps in each node's sequence of records, and fail if there are any", auditGaps)
	for _, cmd := range []*cobra.Command{records, held, hours} {
		f.registerSubjects(cmd.Flags())
	}
	records.Flags().BoolVar(&f.noSort, "no-sort", false, "print each record as it is read, duplicates included, as for kubectl logs --follow")
	hours.Flags().StringSliceVar(&f.by, "by", []string{"namespace"}, bill.Usage)
	hours.Flags().Lookup("output").Usage = "table, csv, or json for one object a line"
	held.Flags().StringVar(&f.at, "at", "", "the `TIME` to ask about; now, unless --since or --until is set")
	records.Example = `  gpugraft audit --namespace research --since 2h
  gpugraft audit held --gpu 0000:1d:00.0 --at "2026-03-01 14:30"
  gpugraft audit hours --since 2026-03-01 --until 2026-04-01 logs/
  kubectl -n gpugraft logs ds/gpugraft | gpugraft audit gaps -`
	records.AddCommand(held, hours, gaps)
	return records
}

func (f *auditFlags) records(query *auditquery.Query, out *auditOutput) error {
	list := query.Records
	if f.noSort {
		list, out.live = query.RecordsAsRead, true
	}
	out.begin("TIME", "NODE", "SEQ", "EVENT", "POD", "CONTAINER", "DEVICES", "DETAIL")
	return out.end(list(out.record))
}

func (f *auditFlags) held(query *auditquery.Query, out *auditOutput) error {
	if filter := &query.Filter; filter.Since.IsZero() && filter.Until.IsZero() {
		at, err := parseTimeFlag("--at", f.at, query.Now)
		if err != nil {
			return err
		}
		if at.IsZero() {
			at = query.Now
		}
		filter.Since, filter.Until = at, at.Add(time.Nanosecond)
		out.note("At " + out.time(at) + ":")
	} else if f.at != "" {
		return errors.New("--at names a moment, and --since and --until a period; use one or the other")
	}
	out.begin("NODE", "DEVICE", "UUID", "ACCESS", "POD", "CONTAINER", "FROM", "UNTIL", "STATE")
	return out.end(query.Held(out.holding))
}

func (f *auditFlags) hours(query *auditquery.Query, out *auditOutput) error {
	by, err := bill.ParseGrouping(f.by)
	if err != nil {
		return err
	}
	rows, err := query.Hours(by)
	if err != nil {
		return err
	}
	from, until := "the first record", query.Now
	if !query.Filter.Since.IsZero() {
		from = out.time(query.Filter.Since)
	}
	if !query.Filter.Until.IsZero() {
		until = query.Filter.Until
	}
	out.note(fmt.Sprintf("From %s to %s:", from, out.time(until)))
	if strings.EqualFold(f.output, "csv") {
		return cmp.Or(by.WriteCSV(out.out, rows), out.out.Flush())
	}
	out.begin(by.Header()...)
	return out.end(emitEach(rows, func(row bill.Row) error {
		if out.json {
			return out.object(json.Marshal(row))
		}
		return out.row(by.Cells(row)...)
	}))
}

func auditGaps(query *auditquery.Query, out *auditOutput) error {
	c, err := query.Gaps()
	if err != nil {
		return err
	}
	out.note(fmt.Sprintf("Records: %d. Nodes: %d. From %s to %s.", c.Records, c.Nodes, out.time(c.First), out.time(c.Last)))
	if c.MissingStart > 0 {
		out.note(fmt.Sprintf("Nodes whose first records are absent, as after rotation: %d. All have begun by %s.", c.MissingStart, out.time(c.CompleteFrom)))
	}
	if len(c.Gaps) == 0 {
		out.note("No gaps.")
		return nil
	}
	out.begin("NODE", "KIND", "COUNT", "AFTER SEQ", "BEFORE SEQ", "FROM", "UNTIL")
	if err := out.end(emitEach(c.Gaps, out.gap)); err != nil {
		return err
	}
	return fmt.Errorf("gaps in the audit log: %d", len(c.Gaps))
}

func emitEach[T bill.Row | auditquery.Gap](rows []T, emit func(T) error) error {
	for _, row := range rows {
		if err := emit(row); err != nil {
			return err
		}
	}
	return nil
}
