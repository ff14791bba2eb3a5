package auditquery

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/internal/audit"
)

// threeRecords has a record that Docker and a CRI runtime would split.
func threeRecords() *history {
	h := &history{node: "n"}
	for i, reason := range []string{"short", strings.Repeat("long ", 8000), "short"} {
		r := named("a/p/c", gpuA)
		r.Reason = reason
		h.add(audit.Refuse, i, r)
	}
	return h
}

func zipped(text string) string {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, _ = w.Write([]byte(text))
	_ = w.Close()
	return out.String()
}

func TestEachCollectedFormGivesTheSameRecords(t *testing.T) {
	const stamp, textLog, jsonLog = "2026-03-01T00:00:00.5Z ", `time="2026-03-01T00:00:00Z" level=info msg=Connected`, `{"level":"info","msg":"x","time":"2026-03-01T00:00:00Z"}`
	split := func(line string, format func(chunk []byte, tag string) string) (out string) {
		chunks := slices.Collect(slices.Chunk([]byte(line), dockerChunk))
		for _, chunk := range chunks[:len(chunks)-1] {
			out += format(chunk, "P")
		}
		return out + format(chunks[len(chunks)-1], "F")
	}
	h := threeRecords()
	for name, collect := range map[string]func(line string) string{
		"CRLF and BOM": func(l string) string { return "\ufeff" + l + "\r\n\r\n" },
		"kubectl": func(l string) string {
			return "[pod/g-1/driver] " + stamp + l + "\n[pod/g-1/driver] " + stamp + textLog + "\n" + jsonLog + "\n"
		},
		"CRI": func(l string) string {
			return split(l, func(c []byte, tag string) string {
				return fmt.Sprintf("%sstdout %s %s\n%[1]sstderr F %[4]s\n", stamp, tag, c, textLog)
			})
		},
		"Docker": func(l string) string {
			return split(l+"\n", func(c []byte, _ string) string { return fmt.Sprintf(`{"log":%q,"stream":"stdout"}`+"\n", c) })
		},
		"Fluent Bit": func(l string) string {
			return split(l, func(c []byte, tag string) string { return fmt.Sprintf(`{"date":1.5,"_p":%q,"log":%q}`+"\n", tag, c) })
		},
		"CRI in a wrapper": func(l string) string { return fmt.Sprintf(`{"message":%q}`+"\n", stamp+"stdout F "+l) },
		"parsed":           func(l string) string { return `{"jsonPayload":` + l + "}\n" },
		"merged":           func(l string) string { return `{"kubernetes":{"host":"n"},` + l[1:] + "\n" },
	} {
		var lines strings.Builder
		for _, line := range slices.Backward(h.lines) {
			lines.WriteString(collect(strings.TrimSpace(line)))
		}
		collected := lines.String()
		for _, input := range []string{collected, zipped(collected), collected + h.text()} {
			a := ask(input, Filter{})
			assert.Equal(t, []uint64{1, 2, 3}, a.seqs(t), name)
			assert.Empty(t, a.warnings.String(), name)
		}
	}
	utf16 := "\xff\xfe" + strings.Join(strings.Split(h.text(), ""), "\x00") + "\x00"
	assert.Equal(t, []uint64{1, 2, 3}, ask(utf16, Filter{}).seqs(t))
}

func TestBadLineIsSkippedAndNamed(t *testing.T) {
	lines := threeRecords().lines
	for warning, bad := range map[string]string{
		"standard input:2: skipped the line: it is torn": lines[1][:100] + "\n",
		"it is torn":                   lines[1][100:],
		"longer than 1 MiB":            strings.Repeat("x", 2<<20) + "\n",
		"has version 2":                strings.Replace(lines[1], `"version":1`, `"version":2`, 1),
		"needs a version, seq, time":   `{"version":1}` + "\n",
		"30 lines were skipped in all": strings.Repeat("{\n", 30),
	} {
		a := ask(lines[0]+bad+lines[2], Filter{})
		assert.Equal(t, []uint64{1, 3}, a.seqs(t), warning)
		assert.Contains(t, a.warnings.String(), warning)
	}
	whole := zipped(lines[0] + lines[2])
	a := ask(whole[:len(whole)-4], Filter{})
	assert.Equal(t, []uint64{1, 3}, a.seqs(t))
	assert.Contains(t, a.warnings.String(), "cut short")
}

func TestAlteredCopyIsShownBesideTheOriginal(t *testing.T) {
	line := threeRecords().lines[0]
	a := ask(line+strings.Replace(line, `"name":"p"`, `"name":"q"`, 1)+line, Filter{})
	assert.Equal(t, []uint64{1, 1}, a.seqs(t))
	assert.Contains(t, a.warnings.String(), "copies of record 1 of node n differ")
}

func TestRotationsAndFoldersAreRead(t *testing.T) {
	dir, lines := t.TempDir(), threeRecords().lines
	logs := filepath.Join(dir, "node")
	require.NoError(t, os.Mkdir(logs, 0o700))
	for name, text := range map[string]string{"audit.jsonl": lines[2], "audit.jsonl.1": lines[1], "audit.jsonl.3.gz": zipped(lines[0]), ".lock": "{"} {
		require.NoError(t, os.WriteFile(filepath.Join(logs, name), []byte(text), 0o600))
	}
	for _, source := range []Source{{NodeLog: filepath.Join(logs, "audit.jsonl")}, {Paths: []string{dir}}} {
		a := ask("", Filter{})
		a.Source = source
		assert.Equal(t, []uint64{1, 2, 3}, a.seqs(t))
		assert.Empty(t, a.warnings.String())
	}
}
