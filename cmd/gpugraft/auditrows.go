package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/gpugraft/gpugraft/internal/auditquery"
)

func (o *auditOutput) record(e auditquery.Entry) error {
	if o.json {
		return o.object(e.JSON, nil)
	}
	var devices, details []string
	for _, a := range e.Devices {
		title := a.Title()
		if a.AdminAccess {
			title += "(admin)"
		}
		devices = append(devices, title)
	}
	if e.Privileged {
		devices = append(devices, "all(privileged)")
	}
	if e.Outcome != "" {
		details = append(details, string(e.Outcome))
	}
	if e.ExitCode != nil {
		details = append(details, fmt.Sprint("exit ", *e.ExitCode))
	}
	if e.Recovered {
		details = append(details, "recovered")
	}
	if e.Count > 1 {
		details = append(details, fmt.Sprint(e.Count, " times"))
	}
	if e.Reason != "" {
		details = append(details, e.Reason)
	}
	return o.row(o.time(e.Time), e.Node, fmt.Sprint(e.Seq), string(e.Event), e.Pod.String(), e.Container.Name, strings.Join(devices, ","), strings.Join(details, ", "))
}

func (o *auditOutput) holding(h auditquery.Holding) error {
	if o.json {
		return o.object(json.Marshal(h))
	}
	return o.row(h.Node, cmp.Or(h.Device.Title(), "all"), h.Device.UUID, string(h.Access), h.Pod.String(), h.Container.Name, o.time(h.From), o.time(h.Until), string(h.State))
}

func (o *auditOutput) gap(g auditquery.Gap) error {
	if o.json {
		return o.object(json.Marshal(g))
	}
	count := "unknown"
	if g.Kind == auditquery.Missing {
		count = fmt.Sprint(g.Count)
	}
	return o.row(g.Node, string(g.Kind), count, fmt.Sprint(g.After.Seq), fmt.Sprint(g.Before.Seq), o.time(g.After.Time), o.time(g.Before.Time))
}
