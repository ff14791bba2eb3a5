package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"time"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/internal/figures"
	"github.com/gpugraft/gpugraft/hack/internal/hollow"
	"github.com/gpugraft/gpugraft/internal/control"
)

// fill runs pods with two shares each, spread over all GPUs.
func (b *bench) fill(ctx context.Context, c *contender, pods int) error {
	for i := range pods {
		pod, err := b.place(ctx, c, wish{devices: c.devices[2*i%len(c.devices):][:2], shared: true})
		if err != nil {
			return err
		}
		id, _, err := c.Runtime.Create(hollow.Describe(pod))
		if err == nil {
			err = errors.Join(c.Runtime.Start(id), addProcess(c, 2*i%len(c.devices), 1000+i, id))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// addProcess gives a container a process on a GPU.
func addProcess(c *contender, gpu, pid int, container string) error {
	_, err := c.Kernel.AddProcess(gpu, "", pid)
	return errors.Join(err, checkout.WriteFiles(c.Kernel.Root, map[string]string{fmt.Sprint("proc/", pid, "/cgroup"): "0::/kubepods/" + container + "\n"}))
}

// timeScrape fails unless each of so many containers is charged for its process.
func (c *contender) timeScrape(ctx context.Context, containers int, series *figures.Series) trial {
	return func() error {
		var text []byte
		err := series.Time(func() (err error) {
			text, err = control.Call(ctx, c.Path("state"), http.MethodGet, "/metrics")
			return err
		})
		if charged := len(chargedLine.FindAll(text, -1)); err == nil && charged != containers {
			err = fmt.Errorf("a scrape has the memory of %d containers, not %d", charged, containers)
		}
		return err
	}
}

var chargedLine = regexp.MustCompile(`(?m)^gpugraft_container_gpu_memory_used_bytes.*\} [1-9]`)

// crowd uses shares, since that is the only way to have 500 claims on one node.
func (b *bench) crowd(ctx context.Context) error {
	var prepare, hook, scrape [2]figures.Series
	var prepareTrials, hookTrials, scrapeTrials []trial
	for i, others := range []int{0, 250} {
		c, err := b.hollowDriver(ctx, fmt.Sprint("crowd-", others), "H100:8", "--shares=64")
		if err != nil {
			return err
		}
		defer c.Close()
		pod, err := b.place(ctx, c, wish{devices: c.devices[:1], shared: true})
		if err = errors.Join(err, b.fill(ctx, c, others)); err != nil {
			return err
		}
		hookTrials = append(hookTrials, c.timeHook(c.Runtime, pod, &hook[i], c.devices[0]))
		scrapeTrials = append(scrapeTrials, c.timeScrape(ctx, others, &scrape[i]))
		prepareTrials = append(prepareTrials, func() error {
			return b.timePrepare(ctx, c, &prepare[i], wish{devices: c.devices[:1], shared: true})
		})
	}
	time.Sleep(10 * time.Second) // For the claims' statuses to be written.
	if err := errors.Join(interleave(ctx, 200, prepareTrials...), interleave(ctx, hookRounds, hookTrials...), interleave(ctx, 30, scrapeTrials...)); err != nil {
		return err
	}
	figures.Heading("A node with one claim, and one with 500 more in 250 pods")
	figures.Row("prepare beside one", prepare[0], "ms")
	figures.Row("prepare beside 500", prepare[1], "ms")
	figures.AtMost("prepare: 500 / one", prepare[1], prepare[0], 1.2)
	figures.Row("hook beside one", hook[0], "ms")
	figures.Row("hook beside 500", hook[1], "ms")
	figures.AtMost("hook: 500 / one", hook[1], hook[0], 1.2)
	figures.Row("scrape with no container", scrape[0], "ms")
	figures.Row("scrape with 250", scrape[1], "ms")
	return nil
}
