package doctor

import (
	"encoding/json"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/gpugraft/gpugraft/internal/termsafe"
)

// maxDetail is in bytes. A detail may quote a log or a claim's config.
const maxDetail = 2000

// Report is what `gpugraft doctor` prints. Programs read it, so it only gains fields.
type Report struct {
	Version string    `json:"version"`
	Time    time.Time `json:"time"`
	// Node is empty in a report on a cluster.
	Node string `json:"node,omitempty"`
	// Status is the worst of all: OK, Warn or Fail.
	Status    Status     `json:"status"`
	Checks    []Result   `json:"checks"`
	Workloads []Workload `json:"workloads,omitempty"`
	// OtherMode is for a cluster, and has no bearing on Status.
	OtherMode *OtherMode `json:"otherMode,omitempty"`
}

// The ways in which a node can offer its GPUs.
const (
	DRAMode          = "dra"
	DevicePluginMode = "device-plugin"
)

// OtherMode has what would break in the mode that was not asked about.
type OtherMode struct {
	Mode      string     `json:"mode"`
	Workloads []Workload `json:"workloads"`
}

// Compare adds that to the report.
func (r *Report) Compare(other OtherMode) {
	r.OtherMode = &OtherMode{other.Mode, append([]Workload{}, NewReport("", "", nil, other.Workloads).Workloads...)}
}

// Workload is an object that moving to gpugraft affects. Pods count under their owner.
type Workload struct {
	Kind      string   `json:"kind"`
	Namespace string   `json:"namespace,omitempty"`
	Name      string   `json:"name"`
	Pods      int      `json:"pods"`
	Problems  []Result `json:"problems"`
}

// NewReport sums the findings up, and makes the text that others wrote safe for
// a terminal. JSON needs that too, as it escapes only some control characters.
func NewReport(version, node string, checks []Result, workloads []Workload) Report {
	r := Report{Version: version, Time: time.Now().UTC().Truncate(time.Second), Node: node, Status: OK}
	r.Checks = r.admit(checks)
	for _, w := range workloads {
		r.Workloads = append(r.Workloads, Workload{clean(w.Kind), clean(w.Namespace), clean(w.Name), w.Pods, r.admit(w.Problems)})
	}
	return r
}

func (r *Report) admit(results []Result) []Result {
	results = slices.Clone(results)
	for i, result := range results {
		results[i].Detail, results[i].Remedy = clean(result.Detail), clean(result.Remedy)
		if result.Status == Fail || result.Status == Warn && r.Status == OK {
			r.Status = result.Status
		}
	}
	return results
}

func clean(text string) string {
	if len(text) > maxDetail {
		text = strings.ToValidUTF8(text[:maxDetail], "") + "..."
	}
	return termsafe.Clean(strings.ReplaceAll(strings.TrimSpace(text), "\n", "; "))
}

// Err names the checks that failed, or is nil.
func (r Report) Err() error {
	var failed []string
	for _, check := range r.Checks {
		if check.Status == Fail {
			failed = append(failed, check.Name)
		}
	}
	if len(failed) == 0 {
		return nil
	}
	return fmt.Errorf("failed checks: %s", strings.Join(failed, ", "))
}

// WriteJSON writes the report as one object.
func (r Report) WriteJSON(out io.Writer) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(r)
}

// WriteText writes a line for each check and each problem, and one for its remedy.
func (r Report) WriteText(out io.Writer) error {
	var text []byte
	if r.Node != "" {
		text = fmt.Appendf(text, "gpugraft %s, node %s\n\n", r.Version, r.Node)
	}
	text = appendResults(text, "", r.Checks)
	text = appendWorkloads(text, r.Workloads)
	if other := r.OtherMode; other != nil && len(other.Workloads) == 0 {
		text = fmt.Appendf(text, "\nWith --mode=%s, no workload would break.\n", other.Mode)
	} else if other != nil {
		text = appendWorkloads(fmt.Appendf(text, "\nWith --mode=%s, the list would be:\n", other.Mode), other.Workloads)
	}
	tally := map[Status]int{}
	for _, check := range r.Checks {
		tally[check.Status]++
	}
	text = fmt.Appendf(text, "\n%d ok, %s, %d failed, %d skipped\n", tally[OK], Count(tally[Warn], "warning"), tally[Fail], tally[Skipped])
	_, err := out.Write(text)
	return err
}

func appendWorkloads(text []byte, workloads []Workload) []byte {
	for _, w := range workloads {
		text = fmt.Appendf(text, "\n%s %s", w.Kind, path.Join(w.Namespace, w.Name))
		if w.Pods > 0 && w.Kind != "Pod" {
			text = fmt.Appendf(text, " (%s)", Count(w.Pods, "pod"))
		}
		text = appendResults(append(text, '\n'), "  ", w.Problems)
	}
	return text
}

func appendResults(text []byte, indent string, results []Result) []byte {
	const line = "%s%-7s  %-18s  %s\n"
	for _, result := range results {
		status := string(result.Status)
		if result.Remedy != "" {
			status = strings.ToUpper(status)
		}
		text = fmt.Appendf(text, line, indent, status, result.Name, result.Detail)
		if result.Remedy != "" {
			text = fmt.Appendf(text, line, indent, "", "", "remedy: "+result.Remedy)
		}
	}
	return text
}

// Count returns "1 pod" or "2 pods".
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}
