//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/lab"
)

// kubectl runs with the given standard input.
func kubectl(ctx context.Context, input string, args ...string) (string, error) {
	cmd := node.Command(ctx, append([]string{"kubectl"}, args...)...)
	cmd.Stdin = strings.NewReader(input)
	return checkout.Output(cmd)
}

func (s scenario) kubectl(args ...string) string {
	s.t.Helper()
	output, err := kubectl(s.t.Context(), "", args...)
	require.NoError(s.t, err)
	return output
}

func (s scenario) apply(manifest string) {
	s.t.Helper()
	_, err := kubectl(s.t.Context(), manifest, "--namespace", s.namespace, "apply", "--filename=-")
	require.NoError(s.t, err)
}

// read returns a file of the checkout.
func (s scenario) read(path string) string {
	s.t.Helper()
	data, err := os.ReadFile("../../" + path)
	require.NoError(s.t, err)
	return string(data)
}

// reinstall puts the lab's own release back, and waits until its one pod is ready.
func reinstall(ctx context.Context) error {
	if err := node.Install(ctx); err != nil {
		return err
	}
	return lab.Poll(ctx, patience, soleDriverIsReady)
}

func soleDriverIsReady(ctx context.Context) error {
	here := driverPods
	here.FieldSelector = "spec.nodeName=" + node.Name
	pods, err := node.kube.CoreV1().Pods(lab.Namespace).List(ctx, here)
	if err == nil && len(pods.Items) != 1 {
		err = fmt.Errorf("the driver has %d pods", len(pods.Items))
	}
	return errors.Join(err, driverIsReady(ctx))
}

// upgrade gives the release other values, and returns Helm's notes. The test
// must have called s.undo(reinstall).
func (s scenario) upgrade(args ...string) string {
	s.t.Helper()
	return s.helm(append([]string{"upgrade", "gpugraft", lab.Chart, "--reset-values"}, args...)...)
}

func (s scenario) helm(args ...string) string {
	s.t.Helper()
	output, err := node.Output(s.t.Context(), slices.Concat([]string{"helm"}, args, []string{"--namespace", lab.Namespace, "--timeout=" + patience.String()})...)
	require.NoError(s.t, err)
	return output
}

// guide holds the shell commands of a page of the docs, by their heading.
type guide map[string]string

func (s scenario) guide(page string) guide {
	commands := guide{}
	for section := range strings.SplitSeq(s.read(page), "\n## ") {
		heading, _, _ := strings.Cut(section, "\n")
		for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(section, -1) {
			commands[heading] += block[1]
		}
	}
	return commands
}

// follow runs a section's commands, with the variables that the pages leave to the reader.
func (s scenario) follow(g guide, heading string) string {
	s.t.Helper()
	require.Contains(s.t, g, heading)
	manifest := "gpugraft.yaml"
	if !node.since(34) {
		manifest = "gpugraft-1.32.yaml"
	} else if !node.since(36) {
		manifest = "gpugraft-1.34.yaml"
	}
	output, err := node.Lab.Output(s.t.Context(), "env", "--chdir", lab.Checkout, "REPOSITORY=localhost/gpugraft", "MANIFEST=deploy/manifests/"+manifest, "NODE="+lab.NodeName,
		"bash", "-euo", "pipefail", "-c", g[heading])
	require.NoError(s.t, err, heading)
	return output
}

// offered waits until the scheduler sees the given number of a driver's devices.
func (s scenario) offered(driver string, want int) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) error {
		list, err := node.dra.ResourceSlices().List(ctx, metav1.ListOptions{FieldSelector: "spec.driver=" + driver})
		if err != nil {
			return err
		}
		count := 0
		for _, slice := range list.Items {
			count += len(usable(slice.Spec.Devices))
		}
		if count != want {
			return fmt.Errorf("%s offers %d devices, not %d", driver, count, want)
		}
		return nil
	})
}
