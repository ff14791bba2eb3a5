package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/containerd/nri/pkg/api"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpugraft/gpugraft/hack/internal/figures"
	"github.com/gpugraft/gpugraft/hack/internal/hollow"
	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/domain"
)

const (
	// Each domain has a pod on each of two nodes.
	domainsPerNode, podsPerDomain = 10, 2
	// cliqueSize divides the default number of nodes.
	cliqueSize = 10
	// domainLabel names a pod's domain.
	domainLabel = "domain"
)

// racks is the fleet with compute domains on.
type racks struct {
	*fleet
	count int
	// controller counts the controller's calls, which are for the whole cluster.
	controller *meter
	processes  []*hollow.Process
}

// exerciseDomains restarts the drivers with compute domains, fills their nodes with jobs, and rests.
func (f *fleet) exerciseDomains(ctx context.Context, nodes int) error {
	r := &racks{fleet: f, count: nodes}
	var err error
	if r.controller, err = newMeter(f.Config); err != nil {
		return err
	}
	defer r.controller.server.Close()
	defer func() {
		for _, process := range r.processes {
			process.Stop()
		}
	}()
	for _, step := range []func(context.Context) error{r.start, r.addDomains, r.addPods, r.rest} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (r *racks) domains() int { return min(r.count*domainsPerNode, domain.LastChannel) }

func (r *racks) start(ctx context.Context) error {
	controller, err := r.StartController(context.WithoutCancel(ctx), r.driver, r.controller.config())
	if r.processes = append(r.processes, controller); err != nil {
		return err
	}
	var starts errgroup.Group
	address := netip.MustParseAddr("127.1.0.0")
	for i := range r.count {
		node := r.nodes[nodeName(i)]
		node.Stop()
		cluster, _, _ := strings.Cut(sim.Clique, ".")
		for j := range node.Kernel.GPUs {
			node.Kernel.GPUs[j].Fabric, node.Kernel.GPUs[j].Clique = sim.FabricCompleted, fmt.Sprint(cluster, ".", i/cliqueSize)
		}
		address = address.Next()
		_, patchErr := r.CoreV1().Nodes().Patch(ctx, node.Name, types.MergePatchType, fmt.Appendf(nil, `{"status":{"addresses":[{"type":"InternalIP","address":%q}]}}`, address), metav1.PatchOptions{}, "status")
		supervisor, err := node.StartIMEX(context.WithoutCancel(ctx), r.driver)
		if r.processes = append(r.processes, supervisor); errors.Join(patchErr, err) != nil {
			return errors.Join(patchErr, err)
		}
		starts.Go(func() error {
			return errors.Join(node.Kernel.Update(), node.StartWithChannels(context.WithoutCancel(ctx), r.driver, "--node-labels"))
		})
		deadline.Sleep(ctx, launchInterval)
	}
	if err := starts.Wait(); err != nil {
		return err
	}
	return lab.Poll(ctx, hollow.Patience, func(ctx context.Context) error {
		for i := range r.count {
			stored, err := domain.Fetch(ctx, r.CoreV1().ConfigMaps(lab.Namespace), domain.ReportPrefix+nodeName(i))
			if report, _ := domain.Decode[domain.Report](stored); report.Index == nil || report.Problem != "" {
				return errors.Join(err, controller.Exited(), fmt.Errorf("%s reports %+v", nodeName(i), report))
			}
		}
		return nil
	})
}

// awaitReady returns when each domain is, with so many nodes.
func (r *racks) awaitReady(ctx context.Context, nodes int) error {
	return lab.Poll(ctx, hollow.Patience, func(ctx context.Context) error {
		all, err := domain.List(ctx, r, hollow.Namespace)
		all = slices.DeleteFunc(all, func(d domain.ComputeDomain) bool {
			return d.Status.Status == domain.Ready && len(d.Status.Nodes) == nodes
		})
		if len(all) > 0 {
			deadline.Sleep(ctx, time.Second)
			return fmt.Errorf("%d domains are not ready, among them %s: %+v", len(all), all[0].Name, all[0].Status)
		}
		return err
	})
}

func (r *racks) addDomains(ctx context.Context) error {
	r.controller.take()
	began := time.Now()
	for i := range r.domains() {
		manifest := fmt.Appendf(nil, `{"apiVersion":%q,"kind":%q,"metadata":{"name":"job-%d"},"spec":{"channel":{"resourceClaimTemplate":{"name":"job-%[3]d"}}}}`, domain.APIVersion, domain.Kind, i)
		err := r.Discovery().RESTClient().Post().AbsPath("/apis", domain.APIVersion, "namespaces", hollow.Namespace, domain.Resource.Resource).
			SetHeader("Content-Type", "application/json").SetHeader("Accept", "application/json").Body(manifest).Do(ctx).Error()
		if err != nil {
			return err
		}
	}
	if err := r.awaitReady(ctx, 0); err != nil {
		return err
	}
	figures.Heading("The controller, for each of %d new domains; all were ready after %.0f s", r.domains(), time.Since(began).Seconds())
	r.controller.take().print(float64(r.domains()))
	return nil
}

func (r *racks) addPods(ctx context.Context) error {
	r.meter.take()
	began, pods := time.Now(), r.domains()*podsPerDomain
	awaitRunning := func(want int) error {
		return lab.Poll(ctx, hollow.Patience, func(context.Context) error {
			r.mu.Lock()
			defer r.mu.Unlock()
			if r.running < want {
				return fmt.Errorf("%d of %d pods with a channel run", r.running, pods)
			}
			return nil
		})
	}
	for i := range pods {
		name := fmt.Sprint("job-", i/podsPerDomain)
		spec := podSpec(name)
		spec.NodeSelector = map[string]string{corev1.LabelHostname: nodeName(i % r.count)}
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint(name, "-", i%podsPerDomain), Labels: map[string]string{domainLabel: name}}, Spec: spec}
		_, err := r.CoreV1().Pods(hollow.Namespace).Create(ctx, pod, metav1.CreateOptions{})
		if err = errors.Join(err, awaitRunning(i-3*podsInFlight)); err != nil {
			return err
		}
	}
	if err := errors.Join(awaitRunning(pods), r.awaitReady(ctx, podsPerDomain)); err != nil {
		return err
	}
	took := time.Since(began)
	deadline.Sleep(ctx, quietTime)
	figures.Heading("The drivers, for each of %d pods in %d domains over %d nodes; it took %.0f s, and each container had only its domain's channel", pods, r.domains(), r.count, took.Seconds())
	r.meter.take().print(float64(pods))
	figures.Heading("The controller, for each of those pods")
	r.controller.take().print(float64(pods))
	return ctx.Err()
}

// checkChannel wants one channel for each domain, and one domain for each channel.
func (f *fleet) checkChannel(name string, adjustment *api.ContainerAdjustment) error {
	nodes := adjustment.GetLinux().GetDevices()
	if len(nodes) != 1 || path.Dir(nodes[0].GetPath()) != device.ChannelDir {
		return fmt.Errorf("it has the device nodes %v", nodes)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for other, channel := range f.channels {
		if (other == name) != (channel == nodes[0].GetMinor()) {
			return fmt.Errorf("it has channel %d, and a pod of %s has channel %d", nodes[0].GetMinor(), other, channel)
		}
	}
	f.channels[name] = nodes[0].GetMinor()
	return nil
}

func (r *racks) rest(ctx context.Context) error {
	if err := r.fleet.rest(ctx, fmt.Sprint(r.domains(), " domains in use")); err != nil {
		return err
	}
	seen := r.controller.take()
	figures.Heading("The controller at rest, for each minute; it has %.0f MiB", hollow.UsageOf(r.processes[0]).PSS)
	seen.print(restTime.Minutes())
	writes := seen.sum(func(c call) bool { return c.writes() && c.resource != "leases" }).requests
	figures.Line("writes beside its Lease", "%d  (goal: none; %s)", writes, figures.Verdict(writes == 0))
	if writes > 0 {
		r.meter.violate("the controller wrote at rest")
	}
	return nil
}
