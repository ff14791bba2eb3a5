// Command scale counts what many drivers ask of the lab's API server, and times the
// scheduler's allocator and the kubectl plugin on their slices. It runs on the lab's node, as
// hack/measure.sh starts it. docs/performance.md gives the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/sirupsen/logrus"
	"k8s.io/klog/v2"

	"github.com/gpugraft/gpugraft/hack/internal/figures"
	"github.com/gpugraft/gpugraft/hack/internal/hollow"
)

const (
	gpusPerNode = 8
	// clusterSize is the number of nodes that figures are projected to.
	clusterSize = 5000
	// Each node takes about 50 MiB, and a few hundred file descriptors.
	minNodes, maxNodes = 2, 500
)

func main() {
	logrus.SetOutput(io.Discard)
	klog.SetSlogLogger(slog.New(slog.DiscardHandler))
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx)
	if stop(); err != nil {
		fmt.Fprintln(os.Stderr, "scale:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	driver := flag.String("driver", "bin/gpugraft", "the program to run on each node")
	plugin := flag.String("plugin", "bin/kubectl-gpugraft", "the kubectl plugin")
	nodes := flag.Int("nodes", 100, "the number of nodes with whole GPUs; one more has MIG")
	only := flag.String("only", "", "domains, to leave the rest out")
	check := flag.Bool("check", false, "only check the flags")
	flag.Parse()
	switch {
	case *nodes < minNodes || *nodes > maxNodes:
		return fmt.Errorf("NODES must be from %d to %d, not %d", minNodes, maxNodes, *nodes)
	case *only != "" && *only != "domains":
		return fmt.Errorf("ONLY takes domains, not %q", *only)
	case *check:
		return nil
	}
	cluster, err := hollow.Connect()
	if err != nil {
		return err
	}
	fmt.Println("On", figures.Machine())
	f, err := newFleet(cluster, *driver)
	if err != nil {
		return err
	}
	err = f.exercise(ctx, *nodes, *only != "")
	if f.close(); err != nil || *only != "" {
		return errors.Join(err, f.meter.violation())
	}
	whole, wholeErr := cluster.Pool(ctx, nodeName(0))
	partitioned, err := cluster.Pool(ctx, migNode)
	if err = errors.Join(wholeErr, err); err != nil {
		return err
	}
	return errors.Join(timeAllocator(ctx, cluster, whole, partitioned), timePlugin(ctx, cluster, *plugin, whole, partitioned), f.meter.violation())
}
