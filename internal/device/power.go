package device

import (
	"fmt"
	"strings"
)

// PowerSettings are for a GPU that one claim has alone. Each is 0 to leave the GPU as it is.
type PowerSettings struct {
	LimitWatts int `json:"powerLimitWatts,omitempty"`
	ClockMHz   int `json:"gpuClockMHz,omitempty"`
}

// String is such as "300 W, 1200 MHz".
func (p PowerSettings) String() string {
	var parts []string
	if p.LimitWatts != 0 {
		parts = append(parts, fmt.Sprint(p.LimitWatts, " W"))
	}
	if p.ClockMHz != 0 {
		parts = append(parts, fmt.Sprint(p.ClockMHz, " MHz"))
	}
	return strings.Join(parts, ", ")
}

// Range includes both its ends. One that is 0 is open.
type Range struct {
	Min int `json:"min"`
	Max int `json:"max"`
}

// Has reports whether a value is in the range.
func (r Range) Has(value int) bool { return value >= r.Min && (r.Max == 0 || value <= r.Max) }

// String is such as "from 200 to 700".
func (r Range) String() string {
	switch {
	case r.Max == 0:
		return fmt.Sprint("at least ", r.Min)
	case r.Min == 0:
		return fmt.Sprint("at most ", r.Max)
	}
	return fmt.Sprintf("from %d to %d", r.Min, r.Max)
}
