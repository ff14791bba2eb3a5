package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/internal/figures"
	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/internal/audit"
)

const nodeLogSize = 100e6

// sampleRecords returns what the driver writes for one container.
func (b *bench) sampleRecords(ctx context.Context) (records []audit.Record, err error) {
	c, err := b.hollowDriver(ctx, "audit", "H100:8")
	if err != nil {
		return nil, err
	}
	defer c.Close()
	pod, err := b.place(ctx, c, wish{devices: c.devices[:1]})
	if err == nil {
		_, _, err = visit(c.Runtime, pod)
	}
	if err != nil {
		return nil, err
	}
	records = make([]audit.Record, 3)
	return records, lab.Poll(ctx, time.Minute, func(context.Context) error {
		text, err := os.ReadFile(c.Path("audit/audit.jsonl"))
		decoder := json.NewDecoder(strings.NewReader(string(text)))
		for i := range records {
			err = errors.Join(err, decoder.Decode(&records[i]))
		}
		return err
	})
}

// writeLog repeats the records for one container after another, a minute each.
func writeLog(path, node string, records []audit.Record) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	out, now := bufio.NewWriter(file), time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	for seq, size := uint64(0), 0; size < nodeLogSize && err == nil; now = now.Add(time.Minute) {
		pod, id, namespace := string(uuid.NewUUID()), fmt.Sprintf("%016x%016x%016x%016x", rand.Uint64(), rand.Uint64(), rand.Uint64(), rand.Uint64()), fmt.Sprint("team-", rand.IntN(20))
		for i, record := range records {
			seq++
			record.Node, record.Seq, record.Time = node, seq, now.Add(time.Duration(i*i)*10*time.Second)
			record.Pod.Namespace, record.Pod.Name, record.Pod.UID, record.Container.ID = namespace, pod, pod, id
			if record.Event != audit.Inject {
				record.StartedAt = now.Add(10 * time.Second)
			}
			if record.Event == audit.Stop {
				record.FinishedAt = record.Time
			}
			line, marshalErr := json.Marshal(record)
			n, writeErr := out.Write(append(line, '\n'))
			size, err = size+n, errors.Join(err, marshalErr, writeErr)
		}
	}
	return errors.Join(err, out.Flush(), file.Close())
}

func (b *bench) audit(ctx context.Context) error {
	records, err := b.sampleRecords(ctx)
	if err != nil {
		return err
	}
	dir := filepath.Join(b.Dir, "logs")
	defer os.RemoveAll(dir)
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	figures.Heading("gpugraft audit hours, once")
	for node := range 10 {
		if err := writeLog(filepath.Join(dir, fmt.Sprint(node, ".jsonl")), fmt.Sprint("node-", node), records); err != nil {
			return err
		}
		if node != 0 && node != 9 {
			continue
		}
		// A child's peak starts at its parent's, so a small shell stands between.
		cmd, began := exec.CommandContext(ctx, "sh", "-c", `"$0" audit hours "$1" && :`, b.driver, dir), time.Now()
		table, err := checkout.Output(cmd)
		if err != nil || strings.Count(table, "team-") != 20 {
			return errors.Join(err, fmt.Errorf("the answer lacks a namespace:\n%s", table))
		}
		usage, _ := cmd.ProcessState.SysUsage().(*syscall.Rusage)
		figures.Line(fmt.Sprintf("%d00 MB", node+1), "%.1f s, and at most %d MiB resident", time.Since(began).Seconds(), usage.Maxrss>>10)
	}
	return nil
}
