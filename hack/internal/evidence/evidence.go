// Package evidence compares three independent accounts of what containers had:
// their own reports, the scheduler's allocations, and the driver's audit log.
package evidence

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpugraft/gpugraft/internal/audit"
)

// Report is what gpu-report printed in one run of a container.
type Report struct {
	GPUs   []string `json:"gpus"`
	Nodes  []string `json:"nodes"`
	Mounts []string `json:"mounts"`
}

// Empty reports whether the container had nothing of the NVIDIA driver.
func (r Report) Empty() bool { return len(r.GPUs)+len(r.Nodes)+len(r.Mounts) == 0 }

func (r Report) String() string {
	return fmt.Sprint(sorted(r.GPUs), sorted(r.Nodes), sorted(r.Mounts))
}

func sorted(list []string) []string { return slices.Compact(slices.Sorted(slices.Values(list))) }

// Container is one container of a pod, over all its restarts.
type Container struct {
	PodUID, Pod, Name string
	Guarded           bool
	// Fleeting is set if it restarts so fast that the kubelet may remove a run
	// that was missed before the driver is back to see it.
	Fleeting bool
	// Allocated holds the UUIDs that the scheduler chose for it.
	Allocated []string
	Reports   []Report
}

// ReadLines reads a file of JSON lines. A missing file has none, and a last
// line that is still being written is left out.
func ReadLines[T any](path string) ([]T, error) {
	data, err := os.ReadFile(path)
	if err != nil && !os.IsNotExist(err) {
		return nil, err
	}
	var values []T
	for line := range bytes.Lines(data[:bytes.LastIndexByte(data, '\n')+1]) {
		var value T
		if err := json.Unmarshal(line, &value); err != nil {
			return nil, fmt.Errorf("%s: %w in %q", path, err, line)
		}
		values = append(values, value)
	}
	return values, nil
}

// ReadAudit returns the records of an audit log and its rotated files, oldest first.
func ReadAudit(path string) ([]audit.Record, error) {
	rotated, _ := filepath.Glob(path + ".*")
	var records []audit.Record
	for age := len(rotated); age >= 0; age-- {
		name := path
		if age > 0 {
			name = fmt.Sprint(path, ".", age)
		}
		more, err := ReadLines[audit.Record](name)
		if err != nil {
			return nil, err
		}
		records = append(records, more...)
	}
	return records, nil
}

// Check returns every disagreement, once all the containers have gone. Records
// of other pods count only for the log's sequence.
func Check(containers []Container, records []audit.Record) []string {
	var problems []string
	type key struct{ podUID, name string }
	byContainer := map[key][]audit.Record{}
	for i, record := range records {
		if i > 0 && record.Seq != records[i-1].Seq+1 {
			problems = append(problems, fmt.Sprintf("record %d follows record %d", record.Seq, records[i-1].Seq))
		}
		k := key{record.Pod.UID, record.Container.Name}
		byContainer[k] = append(byContainer[k], record)
	}
	var relevant []audit.Record
	for _, c := range containers {
		own := byContainer[key{c.PodUID, c.Name}]
		relevant = append(relevant, own...)
		for _, problem := range slices.Concat(checkReports(c, own), checkIntervals(own)) {
			problems = append(problems, fmt.Sprintf("container %s of pod %s %s", c.Name, c.Pod, problem))
		}
	}
	return append(problems, checkExclusive(relevant)...)
}

// checkReports matches each run with a record. A record may lack a report: a
// container can be killed before it has written one.
func checkReports(c Container, records []audit.Record) []string {
	var problems []string
	injected, missed := map[string]int{}, 0
	for _, record := range records {
		if record.Event == audit.Inject {
			promised := promise(record)
			injected[promised.String()]++
			if !slices.Equal(sorted(promised.GPUs), sorted(c.Allocated)) {
				problems = append(problems, fmt.Sprintf("was injected with %v, but was allocated %v", promised.GPUs, c.Allocated))
			}
		} else if record.Event == audit.Missed && record.Outcome != audit.Blocked {
			missed++
		}
	}
	for _, report := range c.Reports {
		switch {
		case report.Empty() && len(c.Allocated) == 0:
		case report.Empty() && c.Guarded:
			problems = append(problems, "is guarded, and ran without its GPU")
		case report.Empty():
			if missed--; missed < 0 && !c.Fleeting {
				problems = append(problems, "ran without its GPU, and the audit log does not say so")
			}
		case !slices.Equal(sorted(report.GPUs), sorted(c.Allocated)):
			problems = append(problems, fmt.Sprintf("saw %v, but was allocated %v", report.GPUs, c.Allocated))
		default:
			if injected[report.String()]--; injected[report.String()] < 0 {
				problems = append(problems, fmt.Sprintf("saw %v, which no record of an injection accounts for", report))
			}
		}
	}
	return problems
}

// promise returns what a container should report after an injection.
func promise(record audit.Record) Report {
	var report Report
	for _, device := range record.Devices {
		if !device.IsSlot() {
			report.GPUs = append(report.GPUs, device.UUID)
		}
	}
	for _, node := range record.DeviceNodes {
		report.Nodes = append(report.Nodes, fmt.Sprintf("%s %d:%d", node.Path, node.Major, node.Minor))
	}
	for _, mount := range record.Mounts {
		// The lab's images link /lib to /usr/lib.
		if strings.HasPrefix(mount.Destination, "/lib/") {
			mount.Destination = "/usr" + mount.Destination
		}
		report.Mounts = append(report.Mounts, mount.Destination)
	}
	return report
}

// checkIntervals wants one injection before anything else of a container, and
// an end to each start. One that has no device must be privileged instead.
func checkIntervals(records []audit.Record) []string {
	events := map[string][]audit.Event{}
	opening := map[string]audit.Event{}
	for _, record := range records {
		id := record.Container.ID
		// A miss ends a privileged container's interval in place of a stop.
		if slices.Contains([]audit.Event{audit.Refuse, audit.Running, audit.Used, audit.Exceed}, record.Event) || record.Event == audit.Missed && !record.Privileged {
			continue
		}
		if len(events[id]) == 0 {
			opening[id] = audit.Inject
			if record.Privileged && len(record.DeviceNodes) == 0 {
				opening[id] = audit.Privileged
			}
		}
		events[id] = append(events[id], record.Event)
	}
	var problems []string
	for _, id := range slices.Sorted(maps.Keys(events)) {
		list := events[id]
		if list[0] != opening[id] || slices.Contains(list[1:], audit.Inject) || slices.Contains(list[1:], opening[id]) || list[len(list)-1] == audit.Start {
			problems = append(problems, fmt.Sprintf("has the records %v for the ID %.13s", list, id))
		}
	}
	return problems
}

// checkExclusive wants no two claims to have run on one device at the same time, except as shares, and no two domains on one channel.
func checkExclusive(records []audit.Record) []string {
	var problems []string
	runs := slices.DeleteFunc(slices.Clone(records), func(r audit.Record) bool {
		return r.Event != audit.Stop || r.StartedAt.IsZero() || r.FinishedAt.IsZero()
	})
	for i, a := range runs {
		for _, b := range runs[:i] {
			if !a.StartedAt.Before(b.FinishedAt) || !b.StartedAt.Before(a.FinishedAt) {
				continue
			}
			for _, x := range a.Devices {
				for _, y := range b.Devices {
					if x.IsSlot() || y.IsSlot() {
						if x.Channel.Number != 0 && x.Channel.Number == y.Channel.Number && x.Channel.DomainUID != y.Channel.DomainUID {
							problems = append(problems, fmt.Sprintf("pods %s and %s of two domains held %s at the same time", a.Pod, b.Pod, x.Channel))
						}
					} else if x.UUID == y.UUID && x.ClaimUID != y.ClaimUID && !x.AdminAccess && !y.AdminAccess && (x.ShareID == "" || y.ShareID == "") {
						problems = append(problems, fmt.Sprintf("pods %s and %s held %s at the same time", a.Pod, b.Pod, x.UUID))
					}
				}
			}
		}
	}
	return problems
}
