package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpugraft/gpugraft/internal/deadline"
)

// A step returns what it has seen. Its error is a failure, unless it is a shortfall.
type step struct {
	name  string
	limit time.Duration
	run   func(*kit, context.Context) (string, error)
	// needs names the steps that it builds on.
	needs      []string
	disruptive bool
}

const (
	// cleanUpTime is what a step has, past its limit, to end its processes.
	cleanUpTime = 3 * time.Second
	// restoreTime is what a disruptive one has, to undo its changes.
	restoreTime = 2 * time.Minute
)

// lastStep is taken even after an interruption.
const lastStep = "settings"

func steps() []step {
	const s = time.Second
	driver, containers := []string{"discovery"}, []string{"discovery", "no-edits"}
	frameworks := []string{"discovery", "no-edits", "hidden-driver"}
	return []step{
		{"discovery", 45 * s, (*kit).discover, nil, false},
		{"nvml", 25 * s, (*kit).recordNVML, driver, false},
		{"kernel", 25 * s, (*kit).kernelOnMachine, driver, false},
		{"no-edits", 10 * s, (*kit).noEdits, nil, false},
		{"one-gpu", 20 * s, (*kit).oneGPU, containers, false},
		{"all-gpus", 30 * s, (*kit).allGPUs, containers, false},
		{"processes", 20 * s, (*kit).processes, driver, false},
		{"usage", 25 * s, (*kit).usage, containers, false},
		{"mps", 45 * s, (*kit).memoryLimit, containers, false},
		{"hidden-driver", 35 * s, (*kit).hideDriver, containers, false},
		{"pytorch", 45 * s, inPython("pytorch"), frameworks, false},
		{"triton", 45 * s, inPython("triton"), frameworks, false},
		{"jax", 45 * s, inPython("jax"), frameworks, false},
		{"cupy", 25 * s, inPython("cupy"), frameworks, false},
		{"nccl", 40 * s, inPython("nccl"), frameworks, false},
		{"egl", 10 * s, graphics("egl", "libEGL_nvidia.so"), frameworks, false},
		{"vulkan", 10 * s, graphics("vulkan", "libGLX_nvidia.so"), frameworks, false},
		{"health", 20 * s, (*kit).health, driver, false},
		{"time-slice", 60 * s, (*kit).timeSlice, containers, true},
		{"compute-mode", 60 * s, (*kit).computeMode, containers, true},
		{"power", 60 * s, (*kit).power, containers, true},
		{"mig", 180 * s, (*kit).partition, containers, true},
		{lastStep, 20 * s, (*kit).settingsUnchanged, []string{"discovery", "nvml"}, false},
	}
}

// choose returns the steps to take, with their limits.
func choose(opts options) (chosen []step, err error) {
	if !(opts.patience >= 0.01 && opts.patience <= 100) {
		return nil, fmt.Errorf("--patience must be from 0.01 to 100, not %v", opts.patience)
	}
	all := steps()
	var names, wanted []string
	for _, s := range all {
		names = append(names, s.name)
	}
	for _, text := range opts.only {
		i := slices.Index(names, strings.ToLower(strings.TrimSpace(text)))
		if i < 0 {
			return nil, fmt.Errorf("--only takes %s, not %q", strings.Join(names, ", "), text)
		}
		wanted = append(append(wanted, names[i]), all[i].needs...)
		if all[i].disruptive && !opts.disruptive {
			return nil, fmt.Errorf("the step %s changes a GPU's settings, so it needs --disruptive", names[i])
		} else if all[i].disruptive {
			wanted = append(wanted, "nvml", lastStep)
		}
	}
	for _, s := range all {
		if slices.Contains(wanted, s.name) || len(wanted) == 0 && (opts.disruptive || !s.disruptive) {
			s.limit = opts.scaled(s.limit)
			chosen = append(chosen, s)
		}
	}
	return chosen, nil
}

type verdict string

const (
	passed  verdict = "PASS"
	failed  verdict = "FAIL"
	partial verdict = "PARTLY"
	untried verdict = "NOT TRIED"
)

// shortfall says what the machine has not allowed. It is no fault of gpugraft's.
type shortfall struct {
	verdict verdict
	error
}

func notTried(format string, args ...any) error {
	return shortfall{untried, fmt.Errorf(format, args...)}
}

func partly(format string, args ...any) error { return shortfall{partial, fmt.Errorf(format, args...)} }

type outcome struct {
	name    string
	verdict verdict
	detail  string
	took    time.Duration
}

// take goes on after a step that fails, hangs or panics.
func (k *kit) take(ctx context.Context, chosen []step) (outcomes []outcome) {
	for _, s := range chosen {
		stepCtx, began := ctx, time.Now()
		if s.name == lastStep {
			stepCtx = context.WithoutCancel(ctx)
		}
		k.say("== %s", s.name)
		detail, err := k.attempt(stepCtx, s)
		o := outcome{s.name, passed, detail, time.Since(began)}
		if short, ok := errors.AsType[shortfall](err); ok {
			o.verdict, o.detail = short.verdict, err.Error()
		} else if err != nil {
			o.verdict, o.detail = failed, err.Error()
		}
		k.say("%s: %s", o.verdict, o.detail)
		outcomes = append(outcomes, o)
	}
	return outcomes
}

func (k *kit) attempt(ctx context.Context, s step) (string, error) {
	if ctx.Err() != nil {
		return "", notTried("the run was interrupted")
	}
	extra := cleanUpTime
	if s.disruptive {
		extra += restoreTime
	}
	limited, cancel := context.WithTimeout(ctx, s.limit)
	defer cancel()
	detail, err := deadline.Run(ctx, s.limit+extra, func(context.Context) (detail string, err error) {
		defer func() {
			if cause := recover(); cause != nil {
				err = fmt.Errorf("the kit has a bug: %v", cause)
			}
		}()
		return s.run(k, limited)
	})
	switch {
	case err == nil || limited.Err() == nil:
	case ctx.Err() != nil:
		err = fmt.Errorf("interrupted: %s", err.Error())
	default:
		err = fmt.Errorf("not done in %s (see --patience): %s", s.limit, err.Error())
	}
	return detail, err
}

// await reports whether a condition came to hold before ctx ended.
func await(ctx context.Context, holds func() bool) bool {
	for !holds() {
		if !deadline.Sleep(ctx, 100*time.Millisecond) {
			return false
		}
	}
	return true
}
