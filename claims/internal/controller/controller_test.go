package controller

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sirupsen/logrus/hooks/test"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	dynamicfake "k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/domain"
)

const ownNamespace = "gpugraft"

// api stands in for the API server, and checks the versions of ConfigMaps. Its watches
// tell nothing, so each controller acts on the cluster as it was at its start.
type api struct {
	*fake.Clientset
	domains *dynamicfake.FakeDynamicClient
	t       *testing.T
}

func newAPI(t *testing.T, domains ...*domain.ComputeDomain) api {
	class := &resourceapi.DeviceClass{ObjectMeta: metav1.ObjectMeta{Name: domain.DefaultClass, Labels: map[string]string{"app.kubernetes.io/name": "gpugraft"}}}
	a := api{fake.NewSimpleClientset(class), dynamicfake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(), map[schema.GroupVersionResource]string{domain.Resource: domain.Kind + "List"}), t}
	var version atomic.Int64
	a.PrependReactor("*", "configmaps", func(action clienttesting.Action) (bool, runtime.Object, error) {
		if write, ok := action.(clienttesting.UpdateAction); ok {
			object := write.GetObject().(*corev1.ConfigMap)
			if stored, err := a.Tracker().Get(action.GetResource(), ownNamespace, object.Name); err == nil && stored.(*corev1.ConfigMap).ResourceVersion != object.ResourceVersion {
				return true, nil, apierrors.NewConflict(action.GetResource().GroupResource(), object.Name, errors.New("it has changed"))
			}
			object.ResourceVersion = strconv.FormatInt(version.Add(1), 10)
		}
		return false, nil, nil
	})
	silent := func(clienttesting.Action) (bool, watch.Interface, error) { return true, watch.NewFake(), nil }
	a.PrependWatchReactor("*", silent)
	a.domains.PrependWatchReactor("*", silent)
	for _, d := range domains {
		a.addDomain(d)
	}
	return a
}

func (a api) addDomain(d *domain.ComputeDomain) {
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(d)
	require.NoError(a.t, err)
	object := &unstructured.Unstructured{Object: fields}
	object.SetGroupVersionKind(domain.Resource.GroupVersion().WithKind(domain.Kind))
	require.NoError(a.t, a.domains.Tracker().Add(object))
}

func (a api) deleteDomain(name string) {
	require.NoError(a.t, a.domains.Tracker().Delete(domain.Resource, "team", name))
}

// start returns a controller that has listed the cluster.
func (a api) start() *Controller {
	log, _ := test.NewNullLogger()
	c := New(Options{Client: a.Clientset, Dynamic: a.domains, Namespace: ownNamespace, CliqueSize: 2, Log: log})
	ctx, stop := context.WithTimeout(a.t.Context(), time.Minute)
	defer stop()
	require.True(a.t, c.start(ctx))
	a.t.Cleanup(c.events.Start())
	return c
}

func (a api) pass() { a.t.Helper(); require.NoError(a.t, a.start().pass(a.t.Context())) }

func (a api) report(node string, report domain.Report) {
	records := a.CoreV1().ConfigMaps(ownNamespace)
	was, err := domain.Fetch(a.t.Context(), records, domain.ReportPrefix+node)
	require.NoError(a.t, errors.Join(err, domain.Store(a.t.Context(), records, domain.ReportPrefix+node, was, report)))
}

func (a api) assigned() []domain.Assignment {
	stored, fetchErr := domain.Fetch(a.t.Context(), a.CoreV1().ConfigMaps(ownNamespace), domain.AssignmentsName)
	assigned, err := domain.Decode[domain.Assignments](stored)
	require.NoError(a.t, errors.Join(fetchErr, err))
	return assigned.Channels
}

// condition returns a domain's reason and message.
func (a api) condition(name string) string {
	object, err := a.domains.Resource(domain.Resource).Namespace("team").Get(a.t.Context(), name, metav1.GetOptions{})
	require.NoError(a.t, err)
	conditions := typed(object).Status.Conditions
	require.Len(a.t, conditions, 1)
	return conditions[0].Reason + ": " + conditions[0].Message
}

func (a api) allocate(d *domain.ComputeDomain, node string) {
	names, configs := d.Templates()
	block := newTemplate(d, names[0], configs[0]).Spec.Spec.Devices.Config[0]
	require.NoError(a.t, a.Tracker().Add(&resourceapi.ResourceClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: d.Namespace, Name: d.Name + "-" + node},
		Status: resourceapi.ResourceClaimStatus{Allocation: &resourceapi.AllocationResult{Devices: resourceapi.DeviceAllocationResult{
			Results: []resourceapi.DeviceRequestAllocationResult{{Request: "channel", Driver: device.ChannelDriver, Pool: node, Device: device.SlotName(0)}},
			Config:  []resourceapi.DeviceAllocationConfiguration{{DeviceConfiguration: block.DeviceConfiguration}},
		}}},
	}))
}

func (a api) writes() int {
	return len(slices.DeleteFunc(slices.Concat(a.Actions(), a.domains.Actions()), func(action clienttesting.Action) bool {
		return slices.Contains([]string{"get", "list", "watch"}, action.GetVerb()) || action.GetResource().Resource == "events"
	}))
}

func TestFormerLeaderCannotGiveAChannelOutAgain(t *testing.T) {
	a := newAPI(t)
	a.pass()
	a.addDomain(newDomain("first"))
	former := a.start()
	a.deleteDomain("first")
	a.addDomain(newDomain("second"))
	a.pass()
	require.True(t, domain.IsStale(former.pass(t.Context())))
	assert.Equal(t, assignments("1=second"), a.assigned())
	_, err := a.ResourceV1().ResourceClaimTemplates("team").Get(t.Context(), "first", metav1.GetOptions{})
	assert.True(t, apierrors.IsNotFound(err), "no template comes before its channel")
}

func TestNextLeaderFinishesADomainAndThenWritesNothing(t *testing.T) {
	a, refusal := newAPI(t, newDomain("job")), errors.New("exceeded quota")
	a.PrependReactor("create", "resourceclaimtemplates", func(clienttesting.Action) (bool, runtime.Object, error) { return refusal != nil, nil, refusal })
	a.pass()
	assert.Equal(t, "TemplateNotCreated: the ResourceClaimTemplate job could not be created: exceeded quota", a.condition("job"))
	refusal = nil
	a.pass()
	assert.Equal(t, "Ready: ", a.condition("job"))
	assert.Equal(t, assignments("1=job"), a.assigned())
	before := a.writes()
	a.pass()
	assert.Equal(t, before, a.writes())
}

func TestChannelsRunOutUntilALateReportHasGone(t *testing.T) {
	a, node := newAPI(t, newDomain("old")), domain.Report{Clique: "c.1", Channels: 2}
	a.report("node", node)
	a.pass()
	a.addDomain(newDomain("waiting"))
	a.deleteDomain("old")
	a.pass()
	require.Equal(t, assignments("1=old-"), a.assigned())

	// A Prepare has read the assignment just before that, and its report is in no cache yet.
	hasty := a.start()
	a.report("node", domain.Report{Clique: "c.1", Channels: 2, Held: assignments("1=old")})
	require.NoError(t, hasty.pass(t.Context()))
	assert.Equal(t, assignments("1=old-"), a.assigned())
	assert.Contains(t, a.condition("waiting"), "NoFreeChannel")

	a.report("node", node)
	a.pass()
	assert.Equal(t, assignments("1=waiting"), a.assigned())
	assert.Equal(t, "Ready: ", a.condition("waiting"))
}

func TestStatusSaysWhyADomainCannotWork(t *testing.T) {
	nodes := map[string][]string{"spread": {"a", "x"}, "plain": {"a", "none"}, "crowded": {"c"}, "silent": {"unknown"}, "few": {"a"}, "Upper": nil, "both": nil, "twice": nil, "several": nil}
	a := newAPI(t)
	for name, on := range nodes {
		d := newDomain(name)
		switch channel := *d.Spec.Channel; name {
		case "few":
			d.Spec.NumNodes = 2
		case "both":
			d.Spec.Channels = []domain.Channel{channel}
		case "twice":
			d.Spec = domain.Spec{Channels: []domain.Channel{channel, channel}}
		case "several":
			d.Spec = domain.Spec{Channels: []domain.Channel{channel}}
		}
		a.addDomain(d)
		for _, node := range on {
			a.allocate(d, node)
		}
	}
	for node, clique := range map[string]string{"a": "c.1", "b": "c.1", "c": "c.1", "x": "c.2", "none": ""} {
		a.report(node, domain.Report{Clique: clique, Supervised: clique != "", Address: netip.MustParseAddr(fmt.Sprint("10.0.0.", node[0]))})
	}
	a.pass()
	for name, want := range map[string]string{
		"spread":  "Ready: its nodes are in 2 cliques",
		"plain":   "Ready: the node none is in no NVLink clique",
		"crowded": "NodeNotReady: on the node c, its clique has more than 2 nodes",
		"silent":  "NodeNotReady: on the node unknown, gpugraft there has not reported",
		"few":     "WaitingForNodes: its pods are on 1 of 2 nodes",
		"Upper":   `InvalidSpec: resourceClaimTemplate.name must have only lower-case letters, digits, inner dashes and dots, unlike "Upper"`,
		"both":    "InvalidSpec: the spec needs either",
		"twice":   "InvalidSpec: two channels name the template twice",
		"several": "NoDeviceClass: the DeviceClass " + domain.ChannelClass,
	} {
		assert.Contains(t, a.condition(name), want)
	}
}

func TestRecordOfALaterReleaseIsLeftAlone(t *testing.T) {
	a := newAPI(t, newDomain("job"))
	require.NoError(t, a.Tracker().Add(&corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: ownNamespace, Name: domain.AssignmentsName, Labels: map[string]string{domain.RecordLabel: "record"}}, Data: map[string]string{"v2.json": "{}"},
	}))
	assert.ErrorContains(t, a.start().pass(t.Context()), "gpugraft/gpugraft-channels is damaged, or of a later release")
	assert.Zero(t, a.writes())
}
