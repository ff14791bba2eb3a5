// Command standin plays the other software that a GPU node may run, for the
// end-to-end tests. It speaks the real protocols, and has no hardware behind it.
//
//	standin device-plugin COUNT       offers nvidia.com/gpu
//	standin gpu-driver COUNT          NVIDIA's DRA driver, with its names
//	standin channel-driver COUNT      its driver for compute domains
//	standin nic-driver PCIEROOT...    a DRA driver for InfiniBand, with an NRI plugin
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"syscall"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "standin:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	if len(args) < 2 {
		return errors.New("name a role, and its devices")
	}
	if args[0] == "nic-driver" {
		return runNICDriver(ctx, args[1:])
	}
	count, err := strconv.Atoi(args[1])
	switch {
	case err != nil:
		return err
	case args[0] == "device-plugin":
		return runDevicePlugin(ctx, count)
	case args[0] == "gpu-driver":
		return runGPUDriver(ctx, count)
	case args[0] == "channel-driver":
		return runChannelDriver(ctx, count)
	}
	return fmt.Errorf("there is no role %q", args[0])
}
