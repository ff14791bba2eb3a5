package claims

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/gpugraft/gpugraft/claims/internal/hardware"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/domain"
)

const ownNamespace = "gpugraft"

// rack is hardware in a clique, whose daemon is ready.
type rack struct {
	hardware.WholeOnly
	clique string
}

func (r *rack) Inventory() (device.Inventory, error) {
	inventory, err := r.WholeOnly.Inventory()
	inventory.GPUs[0].Clique = r.clique
	return inventory, err
}

func (*rack) Prepare(_ context.Context, uses []device.Use) ([]device.Use, error)  { return uses, nil }
func (*rack) Grant([]device.Use, device.Container) (device.Edits, error)          { return device.Edits{}, nil }
func (*rack) IMEX(context.Context) device.IMEX                                    { return device.IMEX{} }
func (*rack) KeepIMEX(context.Context, device.Peers, device.Demand) error         { return nil }
func (*rack) RetireIMEX(context.Context, device.Demand, func() error) (err error) { return nil }

var jobsChannel = device.Channel{Number: 5, Domain: "job", DomainUID: "uid-job"}

func newRack(t *testing.T, changes ...func(*cluster)) (*cluster, *rack) {
	r := &rack{clique: "c.1"}
	c := newCluster(t, append(changes, func(c *cluster) {
		r.Basic, c.opts.GPUs, c.opts.Domains.Namespace = c, r, ownNamespace
		require.NoError(t, c.client.Tracker().Add(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: testNode}}))
	})...)
	var watching sync.WaitGroup
	watching.Go(func() { c.state.Node.Run(t.Context()) })
	t.Cleanup(watching.Wait)
	c.eventually(func() bool { return c.state.Node.Get() != nil })
	c.assign(domain.Assignment{Namespace: testNamespace, Channel: jobsChannel})
	return c, r
}

// assign plays the controller. It makes no call, so a reactor can use it.
func (c *cluster) assign(channels ...domain.Assignment) {
	object := domain.Encode(domain.AssignmentsName, domain.Assignments{Channels: channels})
	if object.Namespace = ownNamespace; c.client.Tracker().Update(corev1.SchemeGroupVersion.WithResource("configmaps"), object, ownNamespace) != nil {
		require.NoError(c.t, c.client.Tracker().Add(object))
	}
}

func (c *cluster) reported() []domain.Assignment {
	stored, fetchErr := domain.Fetch(c.t.Context(), c.client.CoreV1().ConfigMaps(ownNamespace), domain.ReportPrefix+testNode)
	report, err := domain.Decode[domain.Report](stored)
	require.NoError(c.t, errors.Join(fetchErr, err))
	return report.Held
}

// slotClaim is reserved for the pod of its name. Its config has the given fields beside its kind, unless they are "-".
func slotClaim(name, fields string) *resourceapi.ResourceClaim {
	claim := newClaim(name, []string{"channel=" + device.SlotName(0)}, name)
	devices := &claim.Status.Allocation.Devices
	if devices.Results[0].Driver = device.ChannelDriver; fields != "-" {
		parameters := strings.TrimSuffix(fmt.Sprintf(`{"apiVersion":%q,"kind":%q,%s`, domain.APIVersion, domain.ConfigKind, fields), ",") + "}"
		devices.Config = []resourceapi.DeviceAllocationConfiguration{{DeviceConfiguration: resourceapi.DeviceConfiguration{
			Opaque: &resourceapi.OpaqueDeviceConfiguration{Driver: device.ChannelDriver, Parameters: runtime.RawExtension{Raw: []byte(parameters)}},
		}}}
	}
	return claim
}

const inJob = `"domainID":"uid-job"`

func TestClaimGetsOnlyWhatTheControllerHasAssignedToItsNamespace(t *testing.T) {
	c, _ := newRack(t)
	c.assign(
		domain.Assignment{Namespace: testNamespace, Channel: jobsChannel},
		domain.Assignment{Namespace: "other", Channel: device.Channel{Number: 6, DomainUID: "uid-theirs", All: true}},
		domain.Assignment{Namespace: testNamespace, Channel: device.Channel{Number: 7, DomainUID: "uid-gone"}, Retiring: true},
	)
	for fields, want := range map[string]string{
		`"domainID":"uid-theirs"`:                        "no ComputeDomain in the namespace team has a channel",
		`"domainID":"uid-theirs","allocationMode":"All"`: "no ComputeDomain in the namespace team has a channel",
		`"domainID":"uid-gone"`:                          "no ComputeDomain in the namespace team has a channel",
		`"domainID":"\u001b[2J"`:                         `the domainID "\x1b[2J"`,
		inJob + `,"channelRef":"other"`:                  `the channelRef "other"`,
		inJob + `,"allocationMode":"All"`:                "would open every tenant's channel",
		inJob + `,"allocationMode":"all"`:                `allocationMode: Unsupported value: "all"`,
		inJob + `,"channel":6`:                           `unknown field "channel"`,
		`"domainId":"uid-job"`:                           `unknown field "domainId"`,
		"":                                               "domainID: Required value",
		"-":                                              "make the claim from the template of a ComputeDomain",
	} {
		assert.ErrorContains(t, c.tryPrepare(slotClaim("forged", fields)), want, fields)
	}
	assert.NoFileExists(t, c.claimFile("forged"))
	assert.Empty(t, c.reported())

	nvidias := slotClaim("old", inJob)
	nvidias.Status.Allocation.Devices.Results[0].Device = "channel-0"
	results, err := c.registeredAs(device.ChannelDriver).PrepareResourceClaims(t.Context(), []*resourceapi.ResourceClaim{nvidias})
	require.NoError(t, err)
	assert.ErrorContains(t, results[nvidias.UID].Err, "allocated from NVIDIA's driver")
}

func (c *cluster) channelOf(name string) device.Grant {
	claim := c.putClaim(slotClaim(name, inJob))
	require.NoError(c.t, c.tryPrepare(claim))
	c.addPod(newPod(name, name))
	grant, err := c.Resolve(c.t.Context(), containerOf(name, "main"))
	require.NoError(c.t, err)
	require.Len(c.t, grant.Devices, 1)
	return grant
}

func TestChannelIsReportedBeforeItIsGivenAndNotOnANodeWithNoClique(t *testing.T) {
	c, r := newRack(t, func(c *cluster) { c.opts.BlockToolkit = true })
	r.clique = ""
	assert.Equal(t, device.Channel{Domain: "job", DomainUID: "uid-job"}, c.channelOf("plain").Devices[0].Channel)
	assert.Empty(t, c.reported())

	r.clique = "c.1"
	c.withheld.Set(errors.New("another driver has the GPUs"))
	grant := c.channelOf("rank")
	assert.Equal(t, jobsChannel, grant.Devices[0].Channel)
	assert.Equal(t, []device.EnvVar{device.NoToolkitDevices}, grant.Edits.Env, "a channel does not let the toolkit in")
	assert.Equal(t, []domain.Assignment{{Namespace: testNamespace, Channel: jobsChannel}}, c.reported())
}

func TestLatePrepareGetsNoChannel(t *testing.T) {
	theirs := domain.Assignment{Namespace: "other", Channel: device.Channel{Number: jobsChannel.Number, DomainUID: "uid-theirs"}}
	for want, meanwhile := range map[string]func(*cluster){
		"no ComputeDomain in the namespace": func(c *cluster) { c.assign(theirs) },
		"given another channel meanwhile": func(c *cluster) {
			c.assign(theirs, domain.Assignment{Namespace: testNamespace, Channel: device.Channel{Number: 9, DomainUID: "uid-job"}})
		},
		"its record was removed": func(c *cluster) { require.NoError(t, c.unprepare("late")) },
	} {
		c, _ := newRack(t)
		c.client.PrependReactor("create", "configmaps", func(clienttesting.Action) (bool, runtime.Object, error) { meanwhile(c); return false, nil, nil })
		assert.ErrorContains(t, c.tryPrepare(slotClaim("late", inJob)), want)
		assert.NoFileExists(t, c.claimFile("late"))
	}
}

func TestNumberThatAnotherDomainsContainerHasIsNotGiven(t *testing.T) {
	c, _ := newRack(t)
	c.set(func() {
		c.holders = []device.Holder{{Assignment: device.Assignment{ClaimUID: "old", Device: device.SlotName(0), Channel: device.Channel{Number: jobsChannel.Number, DomainUID: "uid-old"}}}}
	})
	err := c.tryPrepare(slotClaim("new", inJob))
	assert.ErrorContains(t, err, "still has channel 5")
	assert.ErrorIs(t, err, device.ErrPassing)
	c.set(func() { c.holders = nil })
	assert.Equal(t, jobsChannel, c.channelOf("new").Devices[0].Channel)
}

func TestSlotIsRefusedWhereDomainsAreOff(t *testing.T) {
	assert.ErrorContains(t, newCluster(t).tryPrepare(slotClaim("rank", inJob)), "computeDomains.enabled")
}
