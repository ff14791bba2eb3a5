package hollow

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Usage is what some processes take, with their children.
type Usage struct {
	// PSS is in MiB. Anonymous is the part of it that no file backs, and that the kernel cannot drop.
	PSS, Anonymous float64
	// CPU counts ended children only to the 10 ms.
	CPU       time.Duration
	Processes int
}

// The places in /proc/PID/stat, counted from the one after the command.
const (
	parentField   = 1
	childUserTime = 13
	childSysTime  = 14
)

var pssLine = regexp.MustCompile(`(?ms)^Pss: +(\d+) kB.*^Pss_Anon: +(\d+) kB`)

func readText(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return string(text)
}

func integer(text string) int {
	n, _ := strconv.Atoi(text)
	return n
}

// UsageOf looks at the processes now.
func UsageOf(processes ...*Process) (u Usage) {
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		stat := readText(dir, "stat")
		fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:])
		if len(fields) <= childSysTime || !slices.ContainsFunc(processes, func(p *Process) bool {
			return p.pid == integer(filepath.Base(dir)) || p.pid == integer(fields[parentField])
		}) {
			continue
		}
		if pss := pssLine.FindStringSubmatch(readText(dir, "smaps_rollup")); pss != nil {
			u.Processes++
			u.PSS += float64(integer(pss[1])) / 1024
			u.Anonymous += float64(integer(pss[2])) / 1024
		}
		u.CPU += time.Duration(integer(fields[childUserTime])+integer(fields[childSysTime])) * 10 * time.Millisecond
		threads, _ := filepath.Glob(filepath.Join(dir, "task/*/schedstat"))
		for _, thread := range threads {
			running, _, _ := strings.Cut(readText(thread), " ")
			u.CPU += time.Duration(integer(running))
		}
	}
	return u
}
