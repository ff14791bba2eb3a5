package status

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/termsafe"
)

const unknown = "unknown"

// WriteTable writes a row for each GPU and partition, more for further claims, and then the notes.
func (n Node) WriteTable(out io.Writer) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	row := func(cells ...string) {
		for i, cell := range cells {
			cells[i] = termsafe.Clean(cell)
		}
		_, _ = fmt.Fprintln(table, strings.Join(cells, "\t")) // Flush has the error.
	}
	rows := func(claims []Claim, cells ...string) {
		if len(claims) == 0 {
			row(append(cells, "-", "-")...)
		}
		for _, claim := range claims {
			row(append(cells, claim.title(), claim.containers())...)
			cells = make([]string, len(cells))
		}
	}

	readiness := "ready"
	if len(n.Problems) > 0 {
		readiness = "not ready"
	}
	row(fmt.Sprintf("Node %s: gpugraft %s is %s. NVIDIA driver: %s.", n.Node, n.Version, readiness, cmp.Or(n.DriverVersion, "none")))
	row()
	row("GPU", "DEVICE", "KIND", "UUID", "HEALTH", "CLAIM", "CONTAINERS")
	notes := n.Problems
	if n.WatchPaused != "" {
		notes = append(notes, "No fault is noticed while "+n.WatchPaused+".")
	}
	for _, gpu := range n.GPUs {
		kind := gpu.ProductName
		if gpu.MIGEnabled {
			kind += " (MIG)"
		} else if gpu.VFIO {
			kind += " (VFIO)"
		}
		index := "-"
		if gpu.Index >= 0 {
			index = strconv.Itoa(gpu.Index)
		}
		rows(gpu.Claims, index, gpu.Name, kind, gpu.UUID, gpu.health())
		for _, p := range gpu.Partitions {
			kind, health := p.Profile, gpu.health()
			if p.HandMade {
				kind += " (hand-made)"
			}
			if p.Lost {
				health = "destroyed"
			}
			rows(p.Claims, "", strings.Replace(p.Name, gpu.Name+"-", "  ", 1), kind, cmp.Or(p.UUID, "-"), health)
		}
		if gpu.health() == unknown && n.WatchPaused == "" && !gpu.VFIO {
			notes = append(notes, gpu.Name+" is not watched: "+gpu.Unwatched)
		}
		notes = append(notes, gpu.notes()...)
	}
	if n.IMEX != nil {
		if notes = append(notes, n.IMEX.note()); len(n.IMEX.Channels) > 0 {
			row()
			row("IMEX", "DOMAIN", "CLAIM", "CONTAINERS")
		}
		for _, channel := range n.IMEX.Channels {
			rows([]Claim{channel.Claim}, channel.String(), channel.Domain)
		}
	}
	if len(notes) > 0 {
		row()
	}
	for _, note := range notes {
		row(note)
	}
	return table.Flush()
}

func (i IMEX) note() string {
	switch {
	case i.Problem != "":
		return "IMEX is not ready: " + i.Problem
	case i.Clique == "":
		return "The GPUs are in no NVLink clique, so pods with a ComputeDomain get no channel."
	}
	return "IMEX is ready in the clique " + i.Clique + "."
}

func (g GPU) health() string {
	switch {
	case g.Fault.Kind != "":
		return "fault: " + string(g.Fault.Kind)
	case g.Quarantine.Kind != "":
		return "quarantined"
	case g.Excluded:
		return "left out"
	case g.Unready != "":
		return "not ready"
	case g.Unwatched != "":
		return unknown
	}
	return "ok"
}

func (g GPU) notes() (notes []string) {
	for _, trouble := range []device.Fault{g.Fault, g.Quarantine} {
		if trouble.Kind != "" {
			notes = append(notes, fmt.Sprintf("%s: %s since %s: %s", g.Name, trouble.Kind, trouble.Since.Format(time.RFC3339), trouble.Reason))
		}
	}
	if g.RecoveryAction != "" {
		notes = append(notes, fmt.Sprintf("%s: its fault needs a %s", g.Name, g.RecoveryAction))
	}
	if g.Shortfall != "" {
		notes = append(notes, g.Name+": "+g.Shortfall)
	}
	return notes
}

func (c Claim) title() string {
	var tags []string
	tag := func(on bool, text string) {
		if on {
			tags = append(tags, text)
		}
	}
	tag(c.State != "prepared", c.State)
	tag(c.AdminAccess, "admin")
	tag(c.Shared, "share")
	tag(c.TimeSlice != "", "time slice "+c.TimeSlice)
	tag(c.MPS, "MPS")
	tag(c.Power.String() != "", c.Power.String())
	title := c.Namespace + "/" + c.Name
	if len(tags) > 0 {
		title += " (" + strings.Join(tags, ", ") + ")"
	}
	return title
}

func (c Claim) containers() string {
	var names []string
	for _, container := range c.Containers {
		names = append(names, container.Pod+"/"+container.Name)
	}
	return cmp.Or(strings.Join(names, " "), "-")
}
