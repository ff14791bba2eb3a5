package main

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/internal/figures"
	"github.com/gpugraft/gpugraft/hack/internal/hollow"
	"github.com/gpugraft/gpugraft/hack/lab"
)

// partitionedNodes is how many nodes then get MIG on demand.
const partitionedNodes = 500

// timePlugin stores the slices of a large cluster, under a driver name that no node has.
func timePlugin(ctx context.Context, cluster *hollow.Cluster, plugin string, whole, partitioned []resourceapi.ResourceSlice) error {
	const driver = "scale.gpugraft.test"
	measure := func(title string, pool []resourceapi.ResourceSlice, nodes int, generation int64) error {
		var group errgroup.Group
		group.SetLimit(16)
		for i := range nodes {
			for _, slice := range pool {
				node := nodeName(i)
				slice.ObjectMeta = metav1.ObjectMeta{Name: fmt.Sprint(node, "-", generation, "-", slice.Name)}
				slice.Spec.Driver, slice.Spec.NodeName, slice.Spec.Pool.Name, slice.Spec.Pool.Generation = driver, &node, node, generation
				group.Go(func() error {
					_, err := cluster.ResourceV1().ResourceSlices().Create(ctx, &slice, metav1.CreateOptions{})
					return err
				})
			}
		}
		if err := group.Wait(); err != nil {
			return err
		}
		cmd, began := exec.CommandContext(ctx, plugin, "gpus", "--kubeconfig="+lab.AdminKubeconfig, "--driver-name="+driver), time.Now()
		output, err := cmd.Output()
		if err != nil {
			return fmt.Errorf("%s: %w", plugin, err)
		}
		if free := bytes.Count(output, []byte(" whole")) + bytes.Count(output, []byte(" 7x 1g.5gb")); free != clusterSize*gpusPerNode {
			return fmt.Errorf("%s lists %d free GPUs", plugin, free)
		}
		took, mebibytes := time.Since(began), cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss>>10
		figures.Line(title, "%.1f s and %d MiB  (goal: under 10 s and 500 MiB; %s)", took.Seconds(), mebibytes, figures.Verdict(took < 10*time.Second && mebibytes < 500))
		return nil
	}
	figures.Heading("kubectl gpugraft gpus on %d nodes", clusterSize)
	if err := measure("all with whole GPUs", whole, clusterSize, 1); err != nil {
		return err
	}
	return measure(fmt.Sprint(partitionedNodes, " of them with MIG on demand"), partitioned, partitionedNodes, 2)
}
