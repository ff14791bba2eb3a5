package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/gpugraft/gpugraft/hack/internal/figures"
	"github.com/gpugraft/gpugraft/hack/sim"
)

func (b *bench) partitions(ctx context.Context) error {
	const delay = 100 * time.Millisecond
	c, err := b.hollowDriver(ctx, "partitions", "A100+MIG:8")
	if err != nil {
		return err
	}
	defer c.Close()
	var smallest []string
	for _, gpu := range c.Kernel.GPUs {
		for start := range 7 {
			smallest = append(smallest, fmt.Sprint(sim.DeviceName(gpu.PCIAddress), "-mig-1g-5gb-", start))
		}
	}
	var seven, all figures.Series
	round := func(series *figures.Series, devices []string) trial {
		return func() error {
			claims, err := b.allocate(ctx, c, devices...)
			if err = errors.Join(err, c.Kernel.Inject("*", sim.Fault{Delay: delay})); err != nil {
				return err
			}
			time.Sleep(time.Second) // The last round's destruction sets off a scan.
			err = series.Time(func() error { return c.prepareAll(ctx, claims) })
			return errors.Join(err, c.Kernel.Inject("*", sim.Fault{}), c.unprepareEach(ctx, claims))
		}
	}
	if err := interleave(ctx, 3, round(&seven, smallest[:7]), round(&all, smallest)); err != nil {
		return err
	}
	figures.Heading("Partitions on demand, all at once, with %s for each NVML call", delay)
	figures.Row("7 on one GPU", seven, "ms")
	figures.Row("56 on 8 GPUs", all, "ms")
	figures.AtMost("56 / 7", all, seven, 1.3)
	return nil
}
