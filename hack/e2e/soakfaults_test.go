//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/internal/deadline"
)

// restart kills a component, and waits until the node answers again.
func restart(component string) func(context.Context) error {
	return func(ctx context.Context) error {
		if err := errors.Join(node.Stop(ctx, component), node.Start(component)); err != nil {
			return err
		}
		return lab.Poll(ctx, patience, func(ctx context.Context) error {
			_, err := node.kube.Discovery().RESTClient().Get().AbsPath("/api/v1/nodes/" + lab.NodeName + "/proxy/healthz").DoRaw(ctx)
			_, criErr := findDriver(ctx)
			if criErr == nil && component == lab.Runtime && node.runtime == "crio" {
				// CRI-O overlooks an exit between reading its containers and starting to watch them.
				criErr = stopEnded(ctx)
			}
			return errors.Join(err, criErr)
		})
	}
}

const reboot = "reboot the node"

// rebootUnderLoad waits for one of the soak's containers to run.
func rebootUnderLoad(ctx context.Context) error {
	return errors.Join(lab.Poll(ctx, patience, func(ctx context.Context) error {
		_, err := find(ctx, map[string]string{"io.kubernetes.container.name": "main"})
		return err
	}), node.Reboot(ctx))
}

// kill first freezes a process for a while. The runtime drops it after 2 s.
func kill(finder func(context.Context) (running, error), frozen time.Duration) func(context.Context) error {
	return func(ctx context.Context) error {
		return lab.Poll(ctx, patience, func(ctx context.Context) error {
			process, err := finder(ctx)
			if err == nil && frozen > 0 {
				err = process.signal(ctx, "STOP")
				deadline.Sleep(ctx, frozen)
			}
			if err != nil {
				return err
			}
			return process.signal(ctx, "KILL")
		})
	}
}

// oversize leaves the pod there until the next driver has dealt with it.
func (s *soak) oversize(ctx context.Context) error {
	p, err := s.addOversized(ctx, fmt.Sprint("huge-", s.serial.Add(1)))
	if err != nil {
		return err
	}
	s.running(p, "large-7")
	s.killDriver()
	s.driverReady()
	// A restart of the runtime beside that pod would keep both servers away.
	return errors.Join(remove(ctx, node.kube.CoreV1().Pods(s.namespace).Delete, p.Name, nil), lab.Poll(ctx, patience, func(ctx context.Context) error { return gone(ctx, p) }))
}

// outage is long enough for each of the soak's containers to restart.
const outage = 5 * time.Second

// killBoth freezes them first, so that neither is back at once.
func killBoth(ctx context.Context) error {
	var both errgroup.Group
	both.Go(func() error { return kill(findDriver, outage)(ctx) })
	both.Go(func() error { return kill(findStandby, outage)(ctx) })
	return both.Wait()
}

// deleteDaemonSet has Helm put the driver's back after a while.
func (s *soak) deleteDaemonSet(ctx context.Context) error {
	err := errors.Join(remove(ctx, node.kube.AppsV1().DaemonSets(lab.Namespace).Delete, "gpugraft", nil), awaitGone(ctx, findDriver))
	deadline.Sleep(ctx, outage)
	s.helm("upgrade", "gpugraft", lab.Chart, "--reuse-values")
	return err
}

// rollOutBadImage names an image that the node lacks, and takes that back.
func (s *soak) rollOutBadImage(ctx context.Context) error {
	s.helm("upgrade", "gpugraft", lab.Chart, "--reuse-values", "--set=image.tag=absent,image.pullPolicy=Never")
	deadline.Sleep(ctx, outage)
	s.helm("rollback", "gpugraft")
	return nil
}

// skipScheduler makes a pod that must never run.
func (s *soak) skipScheduler(ctx context.Context) error {
	s.driverReady()
	p, err := s.addPod(ctx, pinned(fmt.Sprint("pinned-", s.serial.Add(1))))
	if err != nil {
		return err
	}
	s.event(p.Name, "nvidia.com/gpu") // The kubelet rejects it itself, if it has ever had a device plugin.
	reports, err := reportsOf(string(p.UID), "main")
	assert.Empty(s.t, reports, p.Name)
	return errors.Join(err, remove(ctx, node.kube.CoreV1().Pods(s.namespace).Delete, p.Name, nil))
}

// changeShares goes through all kinds, under the pods that have shares.
func (s *soak) changeShares(values []string) func(context.Context) error {
	kinds := []string{"4", "8", "memory"}
	return func(context.Context) error {
		s.upgrade(append(values, "--set=shares="+kinds[s.faults["change the shares"]%len(kinds)])...)
		return nil
	}
}

// breakGPU gives the first card, which no pod has through VFIO, a fault that needs a reset. Every second one is a relapse, and is left to an operator.
func (s *soak) breakGPU(ctx context.Context) error {
	kernel := s.kernel()
	gpugraft := func(ctx context.Context, args ...string) (string, error) {
		return kubectl(ctx, "", append([]string{"--namespace", lab.Namespace, "exec", "daemonset/gpugraft", "--", "gpugraft"}, args...)...)
	}
	if err := kernel.RaiseECC(0); err != nil {
		return err
	}
	// The churn goes on meanwhile, so the GPU's pods end by themselves.
	return lab.Poll(ctx, 3*patience, func(ctx context.Context) error {
		status, err := gpugraft(ctx, "status")
		if strings.Contains(status, "again within a day") {
			if _, err = gpugraft(ctx, "reset", kernel.GPUs[0].UUID); err == nil {
				_, err = gpugraft(ctx, "clear", kernel.GPUs[0].UUID)
			}
		}
		if state, stateErr := kernel.State(0); state.ECCErrors > 0 || strings.Contains(status, "quarantine") || strings.Contains(status, "fault:") {
			return errors.Join(err, stateErr, fmt.Errorf("the GPU has not recovered:\n%s", status))
		}
		return err
	})
}

// changeConfig goes through the ways of sharing, under the pods that have the last.
func (s *soak) changeConfig(context.Context) error {
	configs := []string{"mps", "sliced", "whole"}
	s.pickConfig(configs[s.faults["change the config"]%len(configs)])
	return nil
}

// wasRejected reports whether the kubelet has failed a pod at admission, as it does under any device plugin that is away.
func wasRejected(ctx context.Context, p *corev1.Pod) bool {
	now, err := node.kube.CoreV1().Pods(p.Namespace).Get(ctx, p.Name, metav1.GetOptions{})
	return err == nil && (now.Status.Reason == "UnexpectedAdmissionError" || strings.HasPrefix(now.Status.Reason, "OutOfnvidia.com/"))
}

func (s *soak) damageRecord(ctx context.Context) error {
	how, which := slices.Sorted(maps.Keys(damages))[s.random.IntN(len(damages))], s.random.Int()
	// If the churn has just ended there is nothing left to damage, and no harm in that.
	_ = lab.Poll(ctx, 10*time.Second, func(context.Context) error {
		files := node.stored()
		if len(files) == 0 {
			return errors.New("the store is empty")
		}
		return damage(files[which%len(files)], how)
	})
	return nil
}
