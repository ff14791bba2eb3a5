package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/gpugraft/gpugraft/internal/termsafe"
)

type format string

const (
	table  format = "table"
	wide   format = "wide"
	asJSON format = "json"
	asCSV  format = "csv"
)

func (f *format) String() string { return string(*f) }
func (*format) Type() string     { return "format" }

func (f *format) Set(text string) error {
	if *f = format(strings.ToLower(strings.TrimSpace(text))); !slices.Contains([]format{table, wide, asJSON, asCSV}, *f) {
		return errors.New("it must be table, wide or json, or for audit hours csv")
	}
	return nil
}

func writeJSON[T any](out io.Writer, value T) error {
	text, err := json.Marshal(value)
	if err == nil {
		_, err = out.Write(append(termsafe.JSON(text), '\n'))
	}
	return err
}

func writeTable(out io.Writer, header []string, rows [][]string) error {
	columns := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, cells := range slices.Insert(rows, 0, header) {
		for i, cell := range cells {
			cells[i] = termsafe.Clean(cmp.Or(cell, "-"))
		}
		fmt.Fprintln(columns, strings.Join(cells, "\t"))
	}
	return columns.Flush()
}

// writeRows writes a table, or one line of JSON for each row.
func writeRows[R any](cmd *cobra.Command, as format, header []string, rows []R, cells func(R) []string) error {
	var table [][]string
	for _, row := range rows {
		if as != asJSON {
			table = append(table, cells(row))
		} else if err := writeJSON(cmd.OutOrStdout(), row); err != nil {
			return err
		}
	}
	if len(table) > 0 {
		return writeTable(cmd.OutOrStdout(), header, table)
	} else if as != asJSON {
		writeLines(cmd.ErrOrStderr(), "", "Nothing found.")
	}
	return nil
}

// writeLines is for text that others wrote.
func writeLines(out io.Writer, prefix, text string) {
	for line := range strings.Lines(text) {
		fmt.Fprintln(out, termsafe.Clean(prefix+strings.TrimSuffix(line, "\n")))
	}
}
