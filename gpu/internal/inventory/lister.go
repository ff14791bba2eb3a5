package inventory

import (
	"context"
	"reflect"
	"slices"

	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/internal/device"
)

// maxRepeats is how many scans in a row take the watch's word. It bounds the age of anything that NVML reads only as it starts.
const maxRepeats = 9

// lister has NVML list the GPUs. Starting NVML takes most of a scan's time, so a routine one first
// asks the watch. Its answer only ever confirms the last one. One goroutine uses it.
type lister struct {
	client *probe.Client
	cards  *Cards
	// last is from a new process, and has been confirmed repeats times.
	last    probe.Report
	repeats int
}

func (l *lister) list(ctx context.Context, view probe.View, routine bool) (report probe.Report, err error) {
	// Only a new process is sure to see that a partition has been replaced, or that a card has been reset.
	inventory, _ := l.cards.Inventory()
	unsure := slices.ContainsFunc(inventory.All(), func(card device.GPU) bool { return card.InMIGMode() || card.Fault.Kind != "" })
	if routine && !unsure && l.repeats < maxRepeats {
		if report, ok := l.client.ListFromWatch(ctx, view); ok && reflect.DeepEqual(report, l.last) {
			l.repeats++
			return report, nil
		}
	}
	l.last, err = l.client.Scan(ctx, view)
	l.repeats = 0
	return l.last, err
}
