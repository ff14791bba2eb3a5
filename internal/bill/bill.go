// Package bill has the rows of `gpugraft audit hours`, which the kubectl plugin adds up over the nodes.
package bill

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/gpugraft/gpugraft/internal/termsafe"
)

// Group is what the hours of a Row have in common. It has only the fields of the Grouping.
type Group struct {
	Namespace string `json:"namespace"`
	Pod       string `json:"pod,omitempty"`
	Model     string `json:"model,omitempty"`
	Profile   string `json:"profile,omitempty"`
}

// Row has the hours of a Group.
type Row struct {
	Group
	// These are the times for which containers ran, with each device counted as one.
	GPUHours       float64 `json:"gpuHours"`
	PartitionHours float64 `json:"partitionHours"`
	ShareHours     float64 `json:"shareHours"`
	// EstimatedHours is the part of the three that comes from runs with no known end.
	EstimatedHours float64 `json:"estimatedHours"`

	// WeightedHours is that time with each device counted as its part of a card. ReservedHours adds the time for which pods held it besides.
	WeightedHours float64 `json:"weightedHours"`
	ReservedHours float64 `json:"reservedHours"`
	// These are the parts of ReservedHours that have no known end, and that count as a whole card for want of a size.
	EstimatedReservedHours float64 `json:"estimatedReservedHours"`
	UnweightedHours        float64 `json:"unweightedHours"`
}

func (r *Row) hours() []*float64 {
	return []*float64{&r.GPUHours, &r.PartitionHours, &r.ShareHours, &r.EstimatedHours, &r.WeightedHours, &r.ReservedHours, &r.EstimatedReservedHours, &r.UnweightedHours}
}

// Sum returns one row for each group, in their order.
func Sum(rows []Row) (sums []Row) {
	slices.SortStableFunc(rows, func(a, b Row) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Pod, b.Pod), cmp.Compare(a.Model, b.Model), cmp.Compare(a.Profile, b.Profile))
	})
	for _, row := range rows {
		if len(sums) == 0 || sums[len(sums)-1].Group != row.Group {
			sums = append(sums, Row{Group: row.Group})
		}
		for i, sum := range sums[len(sums)-1].hours() {
			*sum += *row.hours()[i]
		}
	}
	return sums
}

// Grouping lists some of a Group's fields, by their names in JSON.
type Grouping []string

var fields = Grouping{"namespace", "pod", "model", "profile"}

// Usage describes the flag --by.
const Usage = "what to group by: any of namespace, pod, model and profile"

// ParseGrouping takes names in any order and letter case. A pod brings its namespace along.
func ParseGrouping(names []string) (Grouping, error) {
	chosen := map[string]bool{"namespace": len(names) == 0}
	for _, text := range names {
		name := strings.TrimSuffix(strings.ToLower(strings.TrimSpace(text)), "s")
		if chosen[name] = true; !slices.Contains(fields, name) {
			return nil, fmt.Errorf("--by takes %s, not %q", strings.Join(fields, ", "), text)
		}
	}
	chosen["namespace"] = chosen["namespace"] || chosen["pod"]
	return slices.DeleteFunc(slices.Clone(fields), func(name string) bool { return !chosen[name] }), nil
}

func (g *Group) fields() []*string { return []*string{&g.Namespace, &g.Pod, &g.Model, &g.Profile} }

// Of clears the fields that are not in the grouping.
func (by Grouping) Of(group Group) Group {
	for i, field := range group.fields() {
		if !slices.Contains(by, fields[i]) {
			*field = ""
		}
	}
	return group
}

// Header names the Cells.
func (by Grouping) Header() []string {
	return append(strings.Fields(strings.ToUpper(strings.Join(by, " "))),
		"GPU-HOURS", "PARTITION-HOURS", "SHARE-HOURS", "OF WHICH ESTIMATED", "WEIGHTED", "RESERVED", "RESERVED-ESTIMATED", "RESERVED-UNWEIGHTED")
}

// Cells returns a row for a table or a CSV file.
func (by Grouping) Cells(row Row) (cells []string) {
	for _, name := range by {
		cells = append(cells, *row.fields()[slices.Index(fields, name)])
	}
	for _, hours := range row.hours() {
		cells = append(cells, strconv.FormatFloat(*hours, 'f', 3, 64))
	}
	return cells
}

// WriteCSV writes the header even if there is no row.
func (by Grouping) WriteCSV(out io.Writer, rows []Row) error {
	table := [][]string{by.Header()}
	for _, row := range rows {
		table = append(table, by.Cells(row))
	}
	return termsafe.WriteCSV(out, table)
}
