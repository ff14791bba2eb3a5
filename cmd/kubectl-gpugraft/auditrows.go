package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpugraft/gpugraft/internal/device"
)

// row is what the tables need of a line of `gpugraft audit -o json`. The nodes may run other releases than the plugin.
type row interface {
	header() []string
	cells() []string
}

// line keeps the text, so that JSON output has the fields that this release does not know.
type line[R row] struct {
	row  R
	text json.RawMessage
}

// printer returns a function that joins the nodes' answers and prints them.
func printer[R row](o *options, join func([]line[R]) ([]line[R], error)) func(*cobra.Command, [][]byte) error {
	return func(cmd *cobra.Command, answers [][]byte) (err error) {
		var lines []line[R]
		for _, answer := range answers {
			for text := range bytes.Lines(answer) {
				l := line[R]{text: text}
				if err := json.Unmarshal(text, &l.row); err != nil {
					return fmt.Errorf("read a node's answer: %w", err)
				}
				lines = append(lines, l)
			}
		}
		if lines, err = join(lines); err != nil {
			return err
		}
		var rows [][]string
		for _, l := range lines {
			if o.output != asJSON {
				rows = append(rows, l.row.cells())
			} else if err := writeJSON(cmd.OutOrStdout(), l.text); err != nil {
				return err
			}
		}
		if len(lines) == 0 && o.output != asJSON {
			writeLines(cmd.ErrOrStderr(), "", "Nothing found.")
		}
		if len(rows) == 0 {
			return nil
		}
		return writeTable(cmd.OutOrStdout(), lines[0].row.header(), rows)
	}
}

func asAnswered[R row](lines []line[R]) ([]line[R], error) { return lines, nil }

func showTime(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.UTC().Format(time.RFC3339)
}

// subject is what a record or a holding is about.
type subject struct {
	Node      string
	Pod       device.Pod
	Container struct{ Name string }
}

type record struct {
	subject
	Time          time.Time
	Event, Reason string
	Devices       []device.Assignment
}

func (record) header() []string {
	return []string{"TIME", "NODE", "EVENT", "POD", "CONTAINER", "DEVICES", "REASON"}
}

func (r record) cells() []string {
	var devices []string
	for _, d := range r.Devices {
		devices = append(devices, d.Device)
	}
	return []string{showTime(r.Time), r.Node, r.Event, strings.Trim(r.Pod.String(), "/"), r.Container.Name, strings.Join(devices, ","), r.Reason}
}

func byTime(lines []line[record]) ([]line[record], error) {
	slices.SortStableFunc(lines, func(a, b line[record]) int { return a.row.Time.Compare(b.row.Time) })
	return lines, nil
}

type holding struct {
	subject
	Device        device.Assignment
	Access, State string
	From, Until   time.Time
}

func (holding) header() []string {
	return []string{"NODE", "DEVICE", "ACCESS", "POD", "CONTAINER", "FROM", "UNTIL", "STATE"}
}

func (h holding) cells() []string {
	return []string{h.Node, cmp.Or(h.Device.Device, "all"), h.Access, h.Pod.String(), h.Container.Name, showTime(h.From), showTime(h.Until), h.State}
}

type usage struct {
	Namespace      string  `json:"namespace"`
	GPUHours       float64 `json:"gpuHours"`
	PartitionHours float64 `json:"partitionHours"`
	ShareHours     float64 `json:"shareHours"`
	EstimatedHours float64 `json:"estimatedHours"`
}

func (usage) header() []string {
	return []string{"NAMESPACE", "GPU-HOURS", "PARTITION-HOURS", "SHARE-HOURS", "OF WHICH ESTIMATED"}
}

func (u usage) cells() []string {
	cells := []string{u.Namespace}
	for _, hours := range []float64{u.GPUHours, u.PartitionHours, u.ShareHours, u.EstimatedHours} {
		cells = append(cells, fmt.Sprintf("%.3f", hours))
	}
	return cells
}

// sumByNamespace is exact, because no device is on two nodes.
func sumByNamespace(lines []line[usage]) (sums []line[usage], err error) {
	slices.SortStableFunc(lines, func(a, b line[usage]) int { return cmp.Compare(a.row.Namespace, b.row.Namespace) })
	for _, l := range lines {
		if len(sums) == 0 || sums[len(sums)-1].row.Namespace != l.row.Namespace {
			sums = append(sums, line[usage]{})
		}
		sum, u := &sums[len(sums)-1], l.row
		sum.row = usage{u.Namespace, sum.row.GPUHours + u.GPUHours, sum.row.PartitionHours + u.PartitionHours, sum.row.ShareHours + u.ShareHours, sum.row.EstimatedHours + u.EstimatedHours}
		if sum.text, err = json.Marshal(sum.row); err != nil {
			return nil, err
		}
	}
	return sums, nil
}

type gap struct {
	Node, Kind    string
	After, Before struct {
		Seq  uint64
		Time time.Time
	}
}

func (gap) header() []string {
	return []string{"NODE", "KIND", "AFTER SEQ", "BEFORE SEQ", "FROM", "UNTIL"}
}

func (g gap) cells() []string {
	return []string{g.Node, g.Kind, fmt.Sprint(g.After.Seq), fmt.Sprint(g.Before.Seq), showTime(g.After.Time), showTime(g.Before.Time)}
}
