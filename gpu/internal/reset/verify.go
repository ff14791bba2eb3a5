package reset

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

// fabricLimit is how long a card may take to join the NVSwitch fabric anew.
const fabricLimit = 2 * time.Minute

func (a attempt) ask(request probe.Request) (probe.Reply, error) {
	return a.Node.NVML.Ask(a.snapshot, a.card, request)
}

// verify gives a card that has been reset its setup back, and returns nil if it is fit for work.
func (a attempt) verify(ctx context.Context, setup device.Setup) error {
	if err := a.Reconciler.Reinstate(ctx, a.snapshot, a.card, setup); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, fabricLimit)
	defer cancel()
	var now probe.Card
	for {
		reply, err := a.ask(probe.Request{Op: probe.Describe})
		if err != nil {
			return fmt.Errorf("it does not answer after its reset: %w", err)
		}
		if now = reply.Report.GPUs[0]; now.Unready == "" {
			break
		} else if !deadline.Sleep(ctx, time.Second) {
			return errors.New(now.Unready)
		}
	}
	if now.Symptoms != (probe.Symptoms{}) {
		return fmt.Errorf("NVML still shows signs of its fault: %+v", now.Symptoms)
	}
	if now.InMIGMode() {
		return a.testPartition(now.MIG)
	}
	return a.test(nil)
}

// testPartition tests the card on a partition that it has, or else on one that is made for that.
func (a attempt) testPartition(mig *device.MIG) (err error) {
	i := slices.IndexFunc(mig.Instances, func(instance device.Instance) bool { return len(instance.Parts) > 0 })
	if i >= 0 {
		return a.test(&mig.Instances[i])
	}
	for _, profile := range mig.Profiles {
		for _, start := range profile.Starts {
			if slices.ContainsFunc(mig.Instances, func(instance device.Instance) bool { return instance.Overlaps(profile.At(start)) }) {
				continue
			}
			reply, err := a.ask(probe.Request{Op: probe.Create, Profile: profile, Start: start})
			if err == nil {
				err = a.test(reply.Instance)
			}
			_, leftover := a.ask(probe.Request{Op: probe.Destroy, Profile: profile, Start: start})
			return errors.Join(err, leftover)
		}
	}
	return nil // Its instances fill it and have no compute instance, so nothing can run on it.
}

// test takes a nil instance for a whole card.
func (a attempt) test(instance *device.Instance) error {
	state, minor := a.snapshot.Kernel, a.Node.Cards.Minor(a.card)
	nodes := state.CUDANodes(minor)
	if instance != nil {
		capabilities, err := state.PartitionNodes(a.HostRoot, minor, instance.ID, instance.Parts[0].ID)
		if err != nil {
			return err
		}
		nodes = append(nodes, capabilities...)
	}
	if err := a.Node.NVML.RunAlone(a.snapshot, a.card, func() error { return kernel.MakeOwn(nodes) }, a.SelfTest...); err != nil {
		return fmt.Errorf("its self-test has failed: %w", err)
	}
	return nil
}
