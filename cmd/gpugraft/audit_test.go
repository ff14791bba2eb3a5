package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const auditFixture = "../../internal/audit/testdata/v1.jsonl"

func runAudit(input string, args ...string) (stdout, stderr string, err error) {
	var out, messages strings.Builder
	root := newRootCommand()
	root.SetArgs(append([]string{"audit"}, args...))
	root.SetIn(strings.NewReader(input))
	root.SetOut(&out)
	root.SetErr(&messages)
	err = root.Execute()
	return out.String(), messages.String(), err
}

func TestAuditAnswersFromALogOfVersion1(t *testing.T) {
	t.Setenv("GPUGRAFT_AUDIT_LOG", auditFixture)
	for args, want := range map[string]string{
		"-n test-qqr47tth": "2026-12-25T10:33:49.643Z lab 109 missed test-qqr47tth/brief main gpu-0000-1d-00-0 exited, exit 0",
		"held --gpu 1e:00.0 --zone Europe/Berlin --at 2026-12-25T11:28:23": "lab gpu-0000-1e-00-0 GPU-44f3acf1-527b-d042-a0de-eb37d0084364 gpu " +
			"test-a3anslny/double main 2026-12-25T11:28:22.931+01:00 2026-12-25T11:28:23.510+01:00 ended",
		"hours --pod Double": "test-a3anslny 0.000 0.000 0.000 0.000 0.000 0.000 0.000 0.000",
	} {
		out, messages, err := runAudit("", strings.Fields(args)...)
		require.NoError(t, err)
		assert.Contains(t, messages, "warning: the answer may be incomplete")
		_, rows, _ := strings.Cut(out, "\n")
		assert.Equal(t, want, strings.Join(strings.Fields(rows), " "), args)
	}

	out, _, err := runAudit("", "gaps", "-o", "json")
	assert.EqualError(t, err, "gaps in the audit log: 4")
	assert.Contains(t, out, `"kind":"missing","count":78`)
	_, _, err = runAudit("", "gaps", "--since", "2026-12-25 10:33:48")
	assert.NoError(t, err)
}

func TestAuditSaysWhenTheLogDoesNotCoverTheTime(t *testing.T) {
	const (
		log = `{"version":1,"seq":1,"time":"2020-03-01T10:00:00Z","event":"refuse","node":"a"}
{"version":1,"seq":2,"time":"2020-03-01T12:00:00Z","event":"refuse","node":"a"}`
		before = "warning: the time that you ask about is before the log's beginning: its first record is from 2020-03-01T10:00:00.000Z\n"
		partly = "warning: the period starts before the log's beginning: its first record is from 2020-03-01T10:00:00.000Z\n"
		after  = "warning: the time that you ask about is after the input's end: its last record is from 2020-03-01T12:00:00.000Z\n"
	)
	for args, want := range map[string]string{
		"held --at 2020-02-01":                        before,
		"held --at 2020-02-01 -o json":                before,
		"held --at 2020-02-01 --zone +02:00":          "its first record is from 2020-03-01T12:00:00.000+02:00",
		"--until 2020-03-01T10:00":                    before,
		"gaps --until 2020-02-01":                     before,
		"hours --since 2020-01-01 --until 2020-02-01": before,
		"hours --since 2020-02-01":                    partly,
		"--since 2020-02-01":                          partly,
		"held --at 2020-04-01":                        after,
		"hours --since 2020-04-01":                    after,
		"held --at 2200-01-01":                        "warning: the time that you ask about is in the future",
		"hours --until 2200-01-01":                    "warning: the period ends in the future",
		"held":                                        "",
		"held --at now":                               "",
		"held --at 2020-03-01T10:00":                  "",
		"hours":                                       "",
		"--since 2020-03-01T11:00 --until 2020-04-01": "",
	} {
		_, messages, err := runAudit(log, append(strings.Fields(args), "-")...)
		require.NoError(t, err, args)
		assert.Contains(t, messages, want, args)
		assert.Equal(t, min(len(want), 1), strings.Count(messages, "warning:"), "%s: %s", args, messages)
	}

	path := filepath.Join(t.TempDir(), "audit.jsonl")
	require.NoError(t, os.WriteFile(path, []byte(log), 0o600))
	_, messages, err := runAudit("", "held", "--at=2020-04-01", "--audit-log", path)
	require.NoError(t, err)
	assert.NotContains(t, messages, "warning:", "a node's own log has no end")
}

func TestAuditKeepsWhatItDoesNotKnowAndPrintsNoEscape(t *testing.T) {
	const record = `{"version":1,"seq":1,"time":"2026-03-01T00:00:00Z","event":"new\u001b[2J","extra":{"a":1},"pod":{"name":"` + "\u009b\u202e\x7f\U000e0041" + `\n"}}`
	for _, flag := range []string{"--output=table", "--no-sort", "--output=json"} {
		out, _, err := runAudit(record, flag, "-")
		require.NoError(t, err)
		assert.Regexp(t, `^([ -~]+\n){1,2}$`, out)
		if flag == "--output=json" {
			assert.JSONEq(t, record, out)
		}
	}
	_, _, err := runAudit("", "absent\x1b[2J")
	assert.ErrorContains(t, err, `absent\x1b[2J`)
}

func TestAuditNamesBadInput(t *testing.T) {
	for args, message := range map[string]string{
		"--audit-log /absent/audit.jsonl": "there is no audit log at /absent/audit.jsonl",
		"gaps -":                          "it is a zip file",
		"gaps audit.go":                   "the input has no audit record",
		"--node x " + auditFixture:        "no record of the nodes",
		"--gpu 0":                         "the log has no GPU indexes",
		"--pod [":                         "--pod takes names",
		"--since 01/02/2026":              `--since: "01/02/2026" is not a time`,
		"--since 1h --until 2h":           "--since must be before --until",
		"held --at now --since 1h":        "use one or the other",
		"--zone Mars":                     `"Mars" is not a time zone`,
		"-o yaml":                         "--output must be table or json",
	} {
		_, _, err := runAudit("PK\x03\x04", strings.Fields(args)...)
		assert.ErrorContains(t, err, message, args)
	}
}
