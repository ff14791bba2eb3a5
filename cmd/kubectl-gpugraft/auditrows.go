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

func (l line[R]) MarshalJSON() ([]byte, error) { return l.text, nil }

// printer returns a function that joins the nodes' answers and prints them.
func printer[R row](o *options, join func([]line[R]) []line[R]) func(*cobra.Command, [][]byte) error {
	return func(cmd *cobra.Command, answers [][]byte) error {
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
		var none R
		return writeRows(cmd, o.output, none.header(), join(lines), func(l line[R]) []string { return l.row.cells() })
	}
}

func asAnswered[R row](lines []line[R]) []line[R] { return lines }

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
		devices = append(devices, d.Title())
	}
	return []string{showTime(r.Time), r.Node, r.Event, strings.Trim(r.Pod.String(), "/"), r.Container.Name, strings.Join(devices, ","), r.Reason}
}

func byTime(lines []line[record]) []line[record] {
	slices.SortStableFunc(lines, func(a, b line[record]) int { return a.row.Time.Compare(b.row.Time) })
	return lines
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
	return []string{h.Node, cmp.Or(h.Device.Title(), "all"), h.Access, h.Pod.String(), h.Container.Name, showTime(h.From), showTime(h.Until), h.State}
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
