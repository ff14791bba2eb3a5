//go:build e2e

package e2e

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/internal/audit"
)

// The stand-ins offer fewer GPUs than the node has, which tells whose a slice is.
const rivalGPUs = 3

// watchOffers follows what the scheduler can see. The function that it returns
// gives each state in turn, as the names of those who offered GPUs, joined by "+".
// Nodes and slices share one etcd, so their versions put the changes in order.
func (s scenario) watchOffers() (history func() []string) {
	type change struct {
		version       int
		object, offer string
	}
	ctx, cancel := context.WithCancel(s.t.Context())
	nodes, err := node.watcher.CoreV1().Nodes().Watch(ctx, metav1.ListOptions{})
	require.NoError(s.t, err)
	published, err := node.draWatcher.ResourceSlices().Watch(ctx, metav1.ListOptions{FieldSelector: "spec.driver=" + driverName})
	require.NoError(s.t, err)
	var (
		mu      sync.Mutex
		changes []change
		readers sync.WaitGroup
	)
	for _, w := range []watch.Interface{nodes, published} {
		readers.Go(func() {
			for event := range w.ResultChan() {
				object, ok := event.Object.(metav1.Object)
				if !ok {
					break
				}
				c := change{object: string(object.GetUID())}
				c.version, _ = strconv.Atoi(object.GetResourceVersion())
				switch object := event.Object.(type) {
				case *corev1.Node:
					if amount := object.Status.Allocatable["nvidia.com/gpu"]; !amount.IsZero() {
						c.offer = "plugin"
					}
				case *resourceapi.ResourceSlice:
					if event.Type != watch.Deleted {
						c.offer = map[bool]string{true: "official", false: "gpugraft"}[len(object.Spec.Devices) == rivalGPUs]
					}
				}
				mu.Lock()
				changes = append(changes, c)
				mu.Unlock()
			}
			assert.Error(s.t, ctx.Err(), "a watch ended early")
		})
	}
	stop := func() { cancel(); nodes.Stop(); published.Stop(); readers.Wait() }
	s.t.Cleanup(stop)
	return func() (states []string) {
		stop()
		slices.SortFunc(changes, func(a, b change) int { return cmp.Compare(a.version, b.version) })
		offers := map[string]string{}
		for _, c := range changes {
			offers[c.object] = c.offer
			var now []string
			for _, offer := range offers {
				if offer != "" {
					now = append(now, offer)
				}
			}
			if slices.Sort(now); len(now) > 0 {
				states = append(states, strings.Join(now, "+"))
			}
		}
		return slices.Compact(states)
	}
}

// beginMigration leaves the node with no driver, and the chart waiting for its label.
func beginMigration(t *testing.T) (scenario, guide) {
	s := begin(t)
	s.undo(func(ctx context.Context) error {
		_, err := kubectl(ctx, "", "label", "node", lab.NodeName, migrationLabel+"-")
		_, uncordonErr := kubectl(ctx, "", "uncordon", lab.NodeName)
		return errors.Join(err, uncordonErr, reinstall(ctx))
	})
	page := s.guide("docs/migration.md")
	s.kubectl("label", "node", lab.NodeName, migrationLabel+"=enabled")
	old := s.driver()
	s.follow(page, "Install gpugraft, on no node yet")
	s.driver(old)
	s.lands(map[string]string{lab.NodeName: "gpugraft"})
	s.follow(page, "Move a node back")
	// On 1.32 the slices are also away between the old pod's end and the new one's first offer, so their absence is not enough.
	s.eventually(func(ctx context.Context) error {
		pods, err := node.kube.CoreV1().Pods(lab.Namespace).List(ctx, driverPods)
		if err == nil && len(pods.Items) > 0 {
			err = fmt.Errorf("%s is still there", pods.Items[0].Name)
		}
		return err
	})
	s.offered(driverName, 0)
	return s, page
}

func TestNodeMovesFromTheDevicePluginAndBack(t *testing.T) {
	s, page := beginMigration(t)
	history := s.watchOffers()
	s.standin("device-plugin", fmt.Sprint(rivalGPUs))
	servedByThePlugin := func(name string) {
		s.allocatable("nvidia.com/gpu", rivalGPUs)
		p := s.start(pod(name, withLimit(container("main", stay), 1)))
		output, _ := s.exec(p, "main", "echo $NVIDIA_VISIBLE_DEVICES")
		assert.Regexp(t, `^\d\n$`, output)
	}
	servedByThePlugin("before")

	s.follow(page, "Move a node")
	s.offered(driverName, len(s.kernel().GPUs))
	_, gpus := s.run("claim", "gpu")
	assert.Len(t, gpus, 1)
	if node.since(36) {
		assert.Len(t, s.gpus(s.start(pod("limit", withLimit(container("main", stay), 1))), "main"), 1, "the same manifest works")
	}

	s.follow(page, "Move a node back")
	servedByThePlugin("after")
	assert.Equal(t, []string{"plugin", "gpugraft", "plugin"}, history())
}

func TestNodeMovesFromNVIDIAsPluginToDevicePluginModeAndBack(t *testing.T) {
	s, page := beginMigration(t)
	s.upgrade("--set=mode=device-plugin,nodeSelector." + strings.ReplaceAll(migrationLabel, ".", `\.`) + "=enabled")
	s.standin("device-plugin", fmt.Sprint(rivalGPUs))
	s.allocatable("nvidia.com/gpu", rivalGPUs)
	theirs := s.start(pod("theirs", withLimit(container("main", stay), 1)))
	s.running(theirs, "main")

	s.kubectl("label", "node", lab.NodeName, migrationLabel+"=enabled") // With no drain at first.
	s.unready(s.driver().get, "pod "+s.namespace+"/theirs still has a GPU from a device plugin")
	s.allocatable("nvidia.com/gpu", 0)
	s.follow(page, "Move a node")
	s.allocatable("nvidia.com/gpu", len(s.kernel().GPUs))
	s.byKubelet = true
	assert.Len(t, s.gpus(s.start(pod("ours", withLimit(container("main", stay), 1))), "main"), 1)

	s.follow(page, "Move a node back")
	s.allocatable("nvidia.com/gpu", rivalGPUs)
	s.labelled(nil)
}

var slow = flag.Bool("slow", false, "also run the test that waits five minutes for the kubelet")

func TestLimitsWorkLongAfterTheDevicePluginHasLeft(t *testing.T) {
	need(t, 36, "extended resources through DRA")
	if !*slow {
		t.Skip("it waits for five minutes, so it runs only with -slow")
	}
	s := begin(t)
	stop := s.standin("device-plugin", fmt.Sprint(rivalGPUs))
	s.allocatable("nvidia.com/gpu", rivalGPUs)
	theirs := s.start(pod("theirs", withLimit(container("main", stay), 1)))
	s.running(theirs, "main")
	s.delete(theirs)
	s.eventually(func(ctx context.Context) error { return gone(ctx, theirs) })
	stop()
	time.Sleep(5*time.Minute + 15*time.Second) // The kubelet's grace for a stopped plugin cannot be set.
	for _, name := range []string{"first", "after-a-restart"} {
		p := s.start(pod(name, withLimit(container("main", stay), 1)))
		s.event(name, "endpoint not found in cache")
		assert.Len(t, s.gpus(p, "main"), 1, name)
		require.NoError(t, restart(lab.Kubelet)(t.Context()))
	}
}

func TestI4GPUsAreWithheldBesideADevicePluginAndItsPods(t *testing.T) {
	s := begin(t)
	own, gpus := s.run("own", "gpu")
	stop := s.standin("device-plugin", fmt.Sprint(rivalGPUs))
	s.unready(s.driver().get, "a device plugin serves this node, on the socket nvidia-gpu.sock")
	assert.Equal(t, "GPUsWithheld", s.event(lab.NodeName, "a device plugin serves this node").Reason)
	s.offered(driverName, 0)
	s.crash(own, "main")
	assert.Equal(t, gpus, s.reports(own, "main", 2)[1].GPUs, "what was prepared is still served")

	s.allocatable("nvidia.com/gpu", rivalGPUs)
	history := s.watchOffers()
	theirs := s.start(pod("theirs", withLimit(container("main", stay), 1)))
	s.running(theirs, "main")
	stop()
	driver := s.killDriver()
	s.unready(driver.get, "pod "+s.namespace+"/theirs still has a GPU from a device plugin")
	withheld, err := driver.metric(t.Context(), "gpugraft_gpus_withheld")
	require.NoError(t, err)
	assert.EqualValues(t, 1, withheld)
	assert.Equal(t, []string{"plugin"}, history())
	assert.Contains(t, s.runbook("The GPUs are withheld"), "/theirs still has a GPU")

	s.delete(theirs)
	s.offered(driverName, len(s.kernel().GPUs))
}

func TestI4NodeMovesFromNVIDIAsDRADriverWithAPodLeftOnIt(t *testing.T) {
	s, page := beginMigration(t)
	// Its chart owns the classes.
	selector := "--set=nodeSelector." + strings.ReplaceAll(migrationLabel, ".", `\.`) + "=enabled"
	s.upgrade(selector, "--set=deviceClasses.create=false")
	s.undo(func(ctx context.Context) error { return remove(ctx, node.dra.DeviceClasses().Delete, driverName, nil) })
	class, err := node.dra.DeviceClasses().Create(t.Context(), &resourceapi.DeviceClass{
		ObjectMeta: metav1.ObjectMeta{Name: driverName}, Spec: resourceapi.DeviceClassSpec{Selectors: selectors("device.driver == '" + driverName + "'")},
	}, metav1.CreateOptions{})
	require.NoError(t, err)
	assert.Contains(t, s.upgrade(selector), "The DeviceClass gpu.nvidia.com exists already")
	now, err := node.dra.DeviceClasses().Get(t.Context(), driverName, metav1.GetOptions{})
	require.NoError(t, err)
	assert.Equal(t, class.ResourceVersion, now.ResourceVersion)

	history := s.watchOffers()
	s.standin("gpu-driver", fmt.Sprint(rivalGPUs))
	s.offered(driverName, rivalGPUs)
	theirs, _ := s.run("theirs", "gpu")
	id := s.running(theirs, "main").id

	s.kubectl("label", "node", lab.NodeName, migrationLabel+"=enabled") // With no drain.
	s.unready(s.driver().get, "pod "+s.namespace+"/theirs still has a GPU from NVIDIA's DRA driver")
	s.offered(driverName, 0)
	assert.Equal(t, id, s.running(theirs, "main").id)
	s.crash(theirs, "main")
	s.reports(theirs, "main", 2)
	assert.Empty(t, slices.Concat(s.records(theirs, audit.Missed), s.records(theirs, audit.Refuse)), "it is left alone")
	s.delete(theirs)
	s.offered(driverName, len(s.kernel().GPUs))
	_, gpus := s.run("ours", "gpu")
	assert.Len(t, gpus, 1)

	s.follow(page, "Move a node back")
	s.offered(driverName, rivalGPUs)
	s.run("theirs-again", "gpu")
	assert.Equal(t, []string{"official", "gpugraft", "official"}, history())
}
