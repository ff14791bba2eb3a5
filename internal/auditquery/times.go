package auditquery

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var (
	unixSeconds = regexp.MustCompile(`^@?(\d{9,10})(?:\.(\d{1,9}))?$`)
	agoPart     = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?([a-z]+) ?`)
	// dayAndClock splits a time into its day, its time of day and its zone.
	dayAndClock = regexp.MustCompile(`^(\d{4}[-/]\d\d?[-/]\d\d?|\d{8}|today|yesterday)?[t ]?(\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?)? ?(z|utc|gmt|[+-]\d\d(?::?\d\d)?(?: [a-z]+)?)?$`)
)

// ParseTime reads the usual spellings of a time. One that names no zone is in that of now.
func ParseTime(text string, now time.Time) (time.Time, error) {
	lower := strings.ToLower(strings.Join(strings.Fields(text), " "))
	if lower == "now" {
		return now, nil
	}
	if m := unixSeconds.FindStringSubmatch(lower); m != nil {
		seconds, _ := strconv.ParseInt(m[1], 10, 64)
		nanoseconds, _ := strconv.ParseInt((m[2] + "000000000")[:9], 10, 64)
		return time.Unix(seconds, nanoseconds).In(now.Location()), nil
	}
	if ago, ok := parseAgo(lower); ok {
		return now.Add(-ago), nil
	}
	m := dayAndClock.FindStringSubmatch(lower)
	if m == nil || m[1]+m[2] == "" {
		return time.Time{}, fmt.Errorf(`%q is not a time; write it like 2026-03-01T14:30:00Z, "2026-03-01 14:30", 2026-03-01, 1772375400 (Unix seconds), 2h, "7d ago", now, today or yesterday`, text)
	}
	t, err := parseDayAndClock(m[1], m[2], m[3], now)
	if err != nil {
		return time.Time{}, fmt.Errorf("%q is not a time: %w", text, err)
	}
	return t, nil
}

func parseDayAndClock(day, clock, zone string, now time.Time) (time.Time, error) {
	if zone != "" {
		// Go prints the zone's name after its offset.
		offset, _, _ := strings.Cut(zone, " ")
		location, err := ParseZone(offset)
		if err != nil {
			return time.Time{}, err
		}
		now = now.In(location)
	}
	switch day {
	case "", "today":
		day = now.Format(time.DateOnly)
	case "yesterday":
		day = now.AddDate(0, 0, -1).Format(time.DateOnly)
	}
	layout := "20060102"
	if day = strings.ReplaceAll(day, "/", "-"); strings.Contains(day, "-") {
		layout = "2006-1-2"
	}
	layout += []string{" ", " 15:04", " 15:04:05"}[strings.Count(clock, ":")]
	return time.ParseInLocation(layout, day+" "+clock, now.Location())
}

func parseAgo(text string) (time.Duration, bool) {
	const century = 100 * 365 * 24 * time.Hour // A Duration overflows at about three.
	text = strings.TrimSuffix(strings.TrimPrefix(strings.TrimPrefix(text, "now-"), "-"), " ago")
	var total float64
	for {
		m := agoPart.FindStringSubmatch(text)
		if m == nil || unitOf(m[2]) == 0 {
			return 0, false
		}
		count, _ := strconv.ParseFloat(m[1], 64)
		total += count * float64(unitOf(m[2]))
		if text = text[len(m[0]):]; text == "" {
			return time.Duration(total), total < float64(century)
		}
	}
}

func unitOf(name string) time.Duration {
	switch name {
	case "s", "sec", "secs", "second", "seconds":
		return time.Second
	case "m", "min", "mins", "minute", "minutes":
		return time.Minute
	case "h", "hr", "hrs", "hour", "hours":
		return time.Hour
	case "d", "day", "days":
		return 24 * time.Hour
	case "w", "week", "weeks":
		return 7 * 24 * time.Hour
	}
	return 0
}

// ParseZone reads UTC, local, an offset, or a name of the IANA database.
func ParseZone(text string) (*time.Location, error) {
	switch strings.ToLower(text) {
	case "utc", "gmt", "z":
		return time.UTC, nil
	case "local":
		return time.Local, nil
	}
	for _, layout := range []string{"-07:00", "-0700", "-07"} {
		if t, err := time.Parse(layout, text); err == nil {
			_, offset := t.Zone()
			return time.FixedZone(text, offset), nil
		}
	}
	location, err := time.LoadLocation(text)
	if err != nil {
		return nil, fmt.Errorf("%q is not a time zone; write it like UTC, local, +02:00 or Europe/Berlin", text)
	}
	return location, nil
}
