package main

import (
	"context"
	"os"
	"time"

	"github.com/gpugraft/gpugraft/hack/internal/figures"
	"github.com/gpugraft/gpugraft/hack/internal/hollow"
	"github.com/gpugraft/gpugraft/internal/deadline"
)

func (c *contender) usage() hollow.Usage {
	return hollow.UsageOf(append([]*hollow.Process{c.Process}, c.others...)...)
}

// rest lasts a minute, so that it takes in one routine scan of the GPUs.
func (b *bench) rest(ctx context.Context) error {
	const samples, interval = 12, 5 * time.Second
	var memory, anonymous, cpu results
	drivers := b.drivers[:min(len(b.drivers), raised)]
	var before []hollow.Usage
	for _, c := range drivers {
		before = append(before, c.usage())
	}
	for range samples {
		if !deadline.Sleep(ctx, interval) {
			return ctx.Err()
		}
		for _, c := range drivers {
			now := c.usage()
			memory[c.place], anonymous[c.place] = append(memory[c.place], now.PSS), append(anonymous[c.place], now.Anonymous)
		}
	}
	for _, c := range drivers {
		cpu[c.place] = figures.Series{100 * float64(c.usage().CPU-before[c.place].CPU) / float64(samples*interval)}
	}
	figures.Heading("Memory at rest, as PSS; gpugraft's is the sum of %d processes", drivers[ours].usage().Processes)
	memory.print("MiB")
	figures.Line("of that, the standby", "%.1f MiB", hollow.UsageOf(drivers[ours].others[0]).PSS)
	figures.AtMost("gpugraft / official", memory[ours], memory[official], 0.9)
	figures.Heading("The anonymous part of that memory")
	anonymous.print("MiB")
	figures.Heading("CPU at rest, as the mean of a minute")
	cpu.print("% of a core")
	return nil
}

func (b *bench) start(ctx context.Context) error {
	var took results
	if err := interleave(ctx, 5, b.trials(func(c *contender) error {
		c.Stop()
		if err := b.DropPool(ctx, c.Name); err != nil {
			return err
		}
		return took[c.place].Time(func() error { return b.enter(ctx, c) })
	}, raised)...); err != nil {
		return err
	}
	figures.Heading("From a restart of the process to published slices")
	took.print("ms")
	figures.Heading("Size")
	for _, file := range [][2]string{{"the program", b.driver}, {"the image, compressed", b.image}} {
		if info, err := os.Stat(file[1]); err == nil {
			figures.Line(file[0], "%.1f MB", float64(info.Size())/1e6)
		}
	}
	return nil
}
