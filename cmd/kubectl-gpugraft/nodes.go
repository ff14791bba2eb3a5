package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/exec"

	"github.com/gpugraft/gpugraft/cmd/kubectl-gpugraft/internal/cluster"
)

const (
	nodesAtOnce = 32
	// maxAnswers bounds the answers of all nodes together, since they are sorted in memory.
	maxAnswers = 128 << 20
)

// nodeFlags are those of a command that asks many nodes. They are not passed on.
type nodeFlags struct {
	nodes   []string
	timeout time.Duration
}

func (f *nodeFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringSliceVar(&f.nodes, "node", nil, "the nodes to ask; * matches any text")
	cmd.Flags().DurationVar(&f.timeout, "node-timeout", time.Minute, "how long a node may take")
}

// budget is a writer that keeps nothing more once all of them together have taken too much.
type budget struct {
	text  []byte
	spent *atomic.Int64
}

var errTooLarge = fmt.Errorf("the nodes' answers have more than %d MiB; narrow the question with --since, --node or --namespace", maxAnswers>>20)

func (b *budget) Write(text []byte) (int, error) {
	if b.spent.Add(int64(len(text))) <= maxAnswers {
		b.text = append(b.text, text...)
	}
	return len(text), nil
}

// askNodes returns the answers in the order of the nodes. silent names those that gave none.
func (o *options) askNodes(cmd *cobra.Command, f nodeFlags, args []string) (answers [][]byte, silent, err error) {
	drivers, err := o.connect()
	if err != nil {
		return nil, nil, err
	}
	pods, err := f.pods(cmd.Context(), drivers)
	if err != nil {
		return nil, nil, err
	}
	var (
		nodes    = slices.Sorted(maps.Keys(pods))
		outs     = make([]budget, len(nodes))
		messages = make([]budget, len(nodes))
		failures = make([]error, len(nodes))
		spent    atomic.Int64
		group    errgroup.Group
	)
	group.SetLimit(nodesAtOnce)
	for i, node := range nodes {
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(cmd.Context(), f.timeout)
			defer cancel()
			if outs[i].spent, messages[i].spent = &spent, &spent; spent.Load() <= maxAnswers {
				failures[i] = drivers.Run(ctx, pods[node], args, &outs[i], &messages[i])
			}
			return cmd.Context().Err()
		})
	}
	if err := group.Wait(); err != nil || spent.Load() > maxAnswers {
		return nil, nil, cmp.Or(err, errTooLarge)
	}
	var missing []string
	for i, node := range nodes {
		_, ran := errors.AsType[exec.CodeExitError](failures[i])
		if failures[i] != nil && !ran {
			writeLines(cmd.ErrOrStderr(), node+": ", failures[i].Error())
		} else {
			writeLines(cmd.ErrOrStderr(), node+": ", string(messages[i].text))
		}
		// A node that lists gaps fails, and has answered.
		if failures[i] == nil || ran && cmd.Name() == "gaps" && len(outs[i].text) > 0 {
			answers = append(answers, outs[i].text)
		} else {
			missing = append(missing, node)
		}
	}
	if len(missing) > 0 {
		silent = fmt.Errorf("the answer lacks %d of %d nodes: %s", len(missing), len(nodes), strings.Join(missing, ", "))
	}
	return answers, silent, nil
}

func (f nodeFlags) pods(ctx context.Context, drivers cluster.Drivers) (map[string]*corev1.Pod, error) {
	all, err := drivers.Pods(ctx, "")
	if err != nil || len(f.nodes) == 0 {
		return all, err
	}
	chosen := map[string]*corev1.Pod{}
	for _, pattern := range f.nodes {
		found := false
		for node, pod := range all {
			if matches, _ := path.Match(strings.ToLower(strings.TrimSpace(pattern)), node); matches {
				chosen[node], found = pod, true
			}
		}
		if !found {
			return nil, fmt.Errorf("--node: no driver runs on a node that matches %q", pattern)
		}
	}
	return chosen, nil
}
