package main

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
	"github.com/gpugraft/gpugraft/internal/usage"
)

// contextMiB is more than a CUDA context takes by itself.
const contextMiB = 1024

// tenants is the watchdog's view of two containers that do the same work. The share of the one named small is too small for that.
type tenants struct {
	*kit
	holders []device.Holder
	// ended gets the name of each that has.
	ended chan string
}

func (tenants) PID(context.Context, string) (int, error) { return 0, errors.ErrUnsupported }

func (t tenants) Kill(ctx context.Context, id string) error {
	_, err := t.collect(command(ctx, nil, t.runtime, "--root", t.runtimeRoot(), "kill", id, "KILL"))
	return err
}

func (k *kit) usage(ctx context.Context) (string, error) {
	if err := cmp.Or(k.noDriver, k.noContainers); err != nil {
		return "", err
	}
	if !inFirstPIDNamespace() {
		return "", notTried("NVML's PIDs mean nothing here, in a PID namespace that is not the machine's first")
	}
	if !k.idle(k.chosen) {
		return "", notTried("every GPU is in use")
	}
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	t := tenants{kit: k, ended: make(chan string, 2)}
	for name, shareMiB := range map[string]int64{"small": workMiB / 2, "large": workMiB + contextMiB} {
		c := &container{root: k.image, args: []string{selfInside, "workload", "work"}, uses: usesOf(k.chosen), id: fmt.Sprintf("%x", sha256.Sum256([]byte(k.work+name)))}
		t.holders = append(t.holders, device.Holder{Container: device.Container{Name: name, ID: c.id}, Assignment: device.Assignment{
			Claim: name, ClaimUID: name, Device: k.chosen.Name, UUID: k.chosen.UUID, ShareID: name, Share: device.Share{MemoryBytes: shareMiB << 20},
		}})
		running.Go(func() { _, _ = k.run(ctx, c); t.ended <- name })
	}
	meter := &usage.Meter{GPUs: k.manager, Holders: func() []device.Holder { return t.holders }, Reserved: func() map[device.Pod][]device.Assignment { return nil }}
	figures, err := t.figures(ctx, meter)
	if err != nil {
		return "", err
	}
	watchdog := &usage.Watchdog{Meter: meter, Runtime: t, Stop: true, Warn: func(_ device.Pod, _, message string) { k.say("%s", message) }, Record: func(audit.Record) {}}
	began := time.Now()
	running.Go(func() { watchdog.Run(ctx, &notify.Signal{}) })
	if name := <-t.ended; name != "small" || ctx.Err() != nil {
		return "", fmt.Errorf("%s; but the watchdog has not stopped the container that is over its share", figures)
	}
	took := time.Since(began).Round(100 * time.Millisecond)
	select {
	case <-t.ended:
		return "", fmt.Errorf("%s; but the neighbour of the container that was stopped has ended too", figures)
	case <-time.After(3 * time.Second):
	}
	return fmt.Sprintf("%s; the one over its share was stopped after %s, and the other runs on", figures, took), nil
}

// figures waits until each container is charged its own work, and not the other's too.
func (t tenants) figures(ctx context.Context, meter *usage.Meter) (string, error) {
	t.say("waiting for the figures of two containers")
	text := "NVML gives no sample"
	wrong := func(c usage.Charge) bool {
		used := c.Readings[device.MemoryUsed] / (1 << 20)
		return used < workMiB || used >= workMiB+contextMiB || c.Readings[device.Utilization] == 0 && t.chosen.IsWhole()
	}
	var right bool
	await(ctx, func() bool {
		for _, card := range meter.Sample(device.Counters, func(gpu device.GPU) bool { return gpu.UUID == t.chosen.CardUUID() }) {
			parts := []string{"the GPU: " + show(card.Readings)}
			for _, c := range card.Charges {
				parts = append(parts, "a container: "+show(c.Readings))
			}
			text, right = strings.Join(parts, "; "), len(card.Charges) == 2 && !slices.ContainsFunc(card.Charges, wrong)
		}
		return right || len(t.ended) > 0
	})
	if !right {
		return "", fmt.Errorf("two busy containers of %d MiB each should run and show, and there is %s", workMiB, text)
	}
	return text, nil
}

func show(readings device.Readings) string {
	var parts []string
	for _, unit := range []struct {
		quantity device.Quantity
		scale    float64
		name     string
	}{
		{device.MemoryUsed, 1 << 20, " MiB"}, {device.Utilization, 0.01, "% busy"}, {device.Power, 1, " W"}, {device.Energy, 1000, " kJ"},
		{device.Temperature, 1, " C"}, {device.SMClock, 1e6, " MHz"}, {device.EngineActive, 0.01, "% active"},
	} {
		if value, known := readings[unit.quantity]; known {
			parts = append(parts, fmt.Sprintf("%.0f%s", value/unit.scale, unit.name))
		}
	}
	return strings.Join(parts, ", ")
}
