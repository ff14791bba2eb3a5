package main

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gpugraft/gpugraft/internal/bill"
)

const hoursCommand = "hours"

// addGrouping has a wrong --by refused before any node is asked.
func addGrouping(cmd *cobra.Command) {
	cmd.Flags().StringSlice("by", []string{"namespace"}, bill.Usage)
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error {
		_, err := groupingOf(cmd)
		return err
	}
}

func groupingOf(cmd *cobra.Command) (bill.Grouping, error) {
	names, _ := cmd.Flags().GetStringSlice("by")
	return bill.ParseGrouping(names)
}

// writeHours adds the nodes' rows up. That is exact, because no device is on two nodes.
func (o *options) writeHours(cmd *cobra.Command, answers [][]byte) error {
	var rows []bill.Row
	for text := range bytes.Lines(bytes.Join(answers, nil)) {
		var row bill.Row
		if err := json.Unmarshal(text, &row); err != nil {
			return fmt.Errorf("read a node's answer: %w", err)
		}
		if row.ReservedHours == 0 { // The node has a release that knows neither weights nor reservations.
			ran := row.GPUHours + row.PartitionHours + row.ShareHours
			row.WeightedHours, row.ReservedHours, row.EstimatedReservedHours, row.UnweightedHours = ran, ran, row.EstimatedHours, ran-row.GPUHours
		}
		rows = append(rows, row)
	}
	by, _ := groupingOf(cmd)
	if rows = bill.Sum(rows); o.output == asCSV {
		return by.WriteCSV(cmd.OutOrStdout(), rows)
	}
	return writeRows(cmd, o.output, by.Header(), rows, by.Cells)
}
