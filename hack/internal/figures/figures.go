// Package figures sums up measurements, and prints them beside their goals.
package figures

import (
	"fmt"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"
)

// Series holds repeated measurements of one thing.
type Series []float64

// Add notes a time, in milliseconds.
func (s *Series) Add(d time.Duration) { *s = append(*s, float64(d)/float64(time.Millisecond)) }

// Time notes how long f takes.
func (s *Series) Time(f func() error) error {
	began := time.Now()
	err := f()
	s.Add(time.Since(began))
	return err
}

// Quantile interpolates between the two nearest values. The series must not be empty.
func (s Series) Quantile(q float64) float64 {
	sorted := slices.Sorted(slices.Values(s))
	place := q * float64(len(sorted)-1)
	below := int(place)
	return sorted[below] + (place-float64(below))*(sorted[min(below+1, len(sorted)-1)]-sorted[below])
}

// Median is the middle value.
func (s Series) Median() float64 { return s.Quantile(0.5) }

// Minus returns the differences from another series, round by round.
func (s Series) Minus(floor Series) (differences Series) {
	for i, value := range s {
		differences = append(differences, value-floor[i])
	}
	return differences
}

func number(value float64) string {
	if value >= 100 {
		return fmt.Sprintf("%.0f", value)
	}
	return fmt.Sprintf("%.3g", value)
}

// Heading begins a section.
func Heading(format string, args ...any) { fmt.Printf("\n"+format+"\n", args...) }

// Line prints one row.
func Line(name, format string, args ...any) {
	fmt.Printf("  %-52s %s\n", name, fmt.Sprintf(format, args...))
}

// Row prints a median and its spread. It skips an empty series.
func Row(name string, s Series, unit string) {
	if len(s) == 1 {
		Line(name, "%s %s", number(s[0]), unit)
	} else if len(s) > 1 {
		Line(name, "%s %s  (quartiles %s and %s, n=%d)", number(s.Median()), unit, number(s.Quantile(0.25)), number(s.Quantile(0.75)), len(s))
	}
}

// Verdict words the outcome of a goal.
func Verdict(met bool) string {
	if met {
		return "met"
	}
	return "MISSED"
}

// AtMost prints the ratio of two medians beside its goal, unless a series is empty.
func AtMost(name string, a, b Series, goal float64) {
	if len(a) > 0 && len(b) > 0 {
		Line(name, "%s  (goal: at most %.2g; %s)", number(a.Median()/b.Median()), goal, Verdict(a.Median() <= goal*b.Median()))
	}
}

// AtLeast is AtMost for a ratio that should be high.
func AtLeast(name string, a, b Series, goal float64) {
	if len(a) > 0 && len(b) > 0 {
		Line(name, "%s  (goal: at least %g; %s)", number(a.Median()/b.Median()), goal, Verdict(a.Median() >= goal*b.Median()))
	}
}

// Machine describes what the figures are measured on.
func Machine() string {
	cpus, _ := os.ReadFile("/proc/cpuinfo")
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	model := runtime.GOARCH
	if match := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(cpus); match != nil {
		model = string(match[1])
	}
	return fmt.Sprintf("%d cores of %s, Linux %s, simulated GPUs", runtime.NumCPU(), model, strings.TrimSpace(string(kernel)))
}
