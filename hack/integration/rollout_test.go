package integration

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/containerd/nri/pkg/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	drapb "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/gpugraft/gpugraft/hack/internal/evidence"
	"github.com/gpugraft/gpugraft/internal/audit"
)

func TestEitherOfTwoInstancesMayGetAnyCall(t *testing.T) {
	n := newNode(t, "v1.37.2")
	old, stopOld := n.launch("old", n.runtime.NRISocket)
	kubelet := []drapb.DRAPluginClient{n.register()}
	next, stopNext := n.launch("next", n.runtime.NRISocket)
	kubelet = append(kubelet, n.register())
	n.eventually(func() bool { return old.Ready() == nil && next.Ready() == nil })

	const rounds = 8
	var pods sync.WaitGroup
	for i, device := range n.published() {
		pods.Go(func() {
			for round := range rounds {
				name := fmt.Sprintf("pod-%d-%d", i, round)
				claim := n.schedule(name, device.Name)
				prepared, err := kubelet[round%2].NodePrepareResources(t.Context(), &drapb.NodePrepareResourcesRequest{Claims: claim})
				assert.NoError(t, err)
				assert.Empty(t, prepared.GetClaims()[name].GetError())

				id, _, err := n.runtime.Create(&api.PodSandbox{Namespace: "team", Name: name, Uid: name}, &api.Container{Name: "main"})
				if !assert.NoError(t, err) {
					return
				}
				if nodes := n.runtime.Get(id).GetLinux().GetDevices(); assert.Len(t, nodes, 4) {
					assert.EqualValues(t, n.kernel.GPUs[i].Minor, nodes[0].GetMinor())
				}
				assert.NoError(t, n.runtime.Start(id))
				assert.NoError(t, n.runtime.Exit(id, 0))

				unprepared, err := kubelet[1-round%2].NodeUnprepareResources(t.Context(), &drapb.NodeUnprepareResourcesRequest{Claims: claim})
				assert.NoError(t, err)
				assert.Empty(t, unprepared.GetClaims()[name].GetError())
			}
		})
	}
	pods.Wait()

	// The second instance takes over the slices.
	stopOld()
	n.eventually(func() bool { return n.kernel.Unload() == nil })
	n.eventually(func() bool {
		list, err := n.client.ResourceV1().ResourceSlices().List(t.Context(), metav1.ListOptions{})
		return err == nil && len(list.Items) == 0
	})
	stopNext()
	assert.Empty(t, n.registrations())
	left, _ := filepath.Glob(filepath.Join(n.dir, "state/claims/*"))
	assert.Empty(t, left)

	records, err := evidence.ReadAudit(filepath.Join(n.dir, "audit.jsonl"))
	require.NoError(t, err)
	assert.Empty(t, evidence.Check(nil, records))
	counts := map[audit.Event]int{}
	for _, record := range records {
		counts[record.Event]++
	}
	assert.Equal(t, map[audit.Event]int{audit.Inject: 4 * rounds, audit.Start: 4 * rounds, audit.Stop: 4 * rounds}, counts)
}

func TestInstanceRegistersAnewWhenItsSocketIsRemoved(t *testing.T) {
	n := newNode(t, "v1.37.2")
	for _, name := range []string{"leader", "follower"} {
		others := n.registrations()
		driver, _ := n.launch(name, n.runtime.NRISocket)
		n.register()
		for _, socket := range n.registrations() {
			if !slices.Contains(others, socket) {
				require.NoError(t, os.Remove(socket))
			}
		}
		n.register()
		n.eventually(func() bool { return driver.Ready() == nil })
	}
}

func TestSecondInstanceStandsByForAKubeletThatTakesOnlyOne(t *testing.T) {
	n := newNode(t, "v1.32.3")
	_, stopOld := n.launch("old", n.runtime.NRISocket)
	n.register()
	next, _ := n.launch("next", n.runtime.NRISocket)
	n.eventually(func() bool { return next.Ready() == nil })
	assert.Len(t, n.registrations(), 1, "it is ready, so that the rollout goes on, but has not registered")

	stopOld()
	n.register()
	n.eventually(func() bool { return next.Ready() == nil })
}

func TestWithNoNRIOnlyTheFirstInstanceRegistersAndPrepareSaysWhy(t *testing.T) {
	n := newNode(t, "v1.37.2")
	n.launch("old", n.runtime.NRISocket+".absent")
	kubelet := n.register()
	next, _ := n.launch("next", n.runtime.NRISocket+".absent")

	claim := n.schedule("pod", n.published()[0].Name)
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
	defer cancel()
	prepared, err := kubelet.NodePrepareResources(ctx, &drapb.NodePrepareResourcesRequest{Claims: claim})
	require.NoError(t, err)
	assert.Contains(t, prepared.GetClaims()["pod"].GetError(), "NRI socket does not answer")
	assert.Len(t, n.registrations(), 1)
	assert.Error(t, next.Ready())
}
