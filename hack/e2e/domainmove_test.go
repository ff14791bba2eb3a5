//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/domain"
)

const (
	hostSocket     = "/run/lab/tmp/imex.sock"
	nvidiasMarking = "resource.nvidia.com/computeDomain"
)

// hostService runs nvidia-imex as the node's own service would, until stop is called.
func (s scenario) hostService() (stop func()) {
	pid := s.onNode(`cd /run/lab/tmp; echo 127.0.0.1 >nodes.cfg
		printf 'DAEMONIZE=0\nIMEX_NODE_CONFIG_FILE=%s\nIMEX_CMD_ENABLED=1\nIMEX_CMD_UNIX_DOMAIN_PATH=%s\n' "$PWD/nodes.cfg" "$1" >imex.cfg
		env "$2" setsid "$3" -c imex.cfg >imex.log 2>&1 & echo $!`, hostSocket, sim.StateVariable+"="+lab.SimHome+"/state", lab.DriverHome+"/usr/bin/nvidia-imex")
	stop = sync.OnceFunc(func() { assert.NoError(s.t, node.Kill(context.Background(), "TERM", pid)) })
	s.t.Cleanup(stop)
	return stop
}

// asNVIDIAs leaves what its chart and its controller would have: a definition with no
// conditions, a class, and a domain and its template with their finalizers. It returns the template.
func (s scenario) asNVIDIAs() *resourceapi.ResourceClaimTemplate {
	ours := s.read("deploy/helm/gpugraft/files/computedomains.yaml")
	s.apply(regexp.MustCompile(`(?s)\n +conditions:.*`).ReplaceAllString(ours, "\n"))
	s.undo(func(ctx context.Context) error {
		return remove(ctx, node.dra.DeviceClasses().Delete, domain.DaemonClass, nil)
	})
	require.NoError(s.t, create(s.t.Context(), node.dra.DeviceClasses().Create, &resourceapi.DeviceClass{ObjectMeta: metav1.ObjectMeta{Name: domain.DaemonClass}}))
	s.oneChannel("old")
	s.kubectl("--namespace", s.namespace, "patch", "computedomain", "old", "--type=merge", `--patch={"metadata":{"finalizers":["`+nvidiasMarking+`"]}}`)
	uid := s.kubectl("--namespace", s.namespace, "get", "computedomain", "old", "--output=jsonpath={.metadata.uid}")
	template, err := node.dra.ResourceClaimTemplates(s.namespace).Create(s.t.Context(), &resourceapi.ResourceClaimTemplate{
		ObjectMeta: metav1.ObjectMeta{Name: "old", Finalizers: []string{nvidiasMarking}, Labels: map[string]string{nvidiasMarking: uid, nvidiasMarking + "Target": "Workload"}},
		Spec:       resourceapi.ResourceClaimTemplateSpec{Spec: resourceapi.ResourceClaimSpec{Devices: forged(domain.Config{DomainID: uid, AllocationMode: domain.Single})}},
	}, metav1.CreateOptions{})
	require.NoError(s.t, err)
	return template
}

// The GPUs go by limits here, as on most clusters that have compute domains.
func TestDomainOfNVIDIAsControllerRunsUnchangedAndOutlastsAnUninstall(t *testing.T) {
	s := begin(t)
	s.useClique(sim.DefaultVersion)
	s.undo(reinstall) // The cards come back only in DRA mode.
	template := s.asNVIDIAs()
	stopNVIDIAs := s.standin("channel-driver", "1")
	s.offered(device.ChannelDriver, 1)
	values := []string{domainsOn, "--set=mode=device-plugin,computeDomains.imexMode=hostManaged,computeDomains.hostSocket=" + hostSocket}
	s.upgrade(values...)
	s.byKubelet = true

	t.Log("beside NVIDIA's")
	s.says("another DRA driver named "+device.ChannelDriver, "status")
	doctor := s.bareDoctor("--cluster", "--mode=device-plugin", "--kubeconfig", adminConfig)
	s.diagnosis(doctor, "compute-domains warn: stands back")
	s.offered(device.ChannelDriver, 1)
	assert.Empty(t, s.kubectl("--namespace", s.namespace, "get", "computedomain", "old", "--output=jsonpath={.status}"))

	t.Log("the move")
	stopNVIDIAs()
	s.kubectl("delete", "deviceclass", domain.DaemonClass)
	assert.Empty(t, s.domainIs("old", domain.Ready).Finalizers)
	s.offered(device.ChannelDriver, 64)
	s.allocatable("nvidia.com/gpu", len(s.kernel().GPUs))
	p := s.start(pod("old", withLimit(container("main", stay, "old"), 1)))
	s.event("old", "nvidia-imex.service must run")
	s.domainIs("old", domain.NotReady)
	s.hostService()
	number := s.channelOf(p)
	adopted, err := node.dra.ResourceClaimTemplates(s.namespace).Get(t.Context(), "old", metav1.GetOptions{})
	require.NoError(t, err)
	assert.Equal(t, template.UID, adopted.UID)
	assert.Empty(t, adopted.Finalizers)
	s.domainIs("old", domain.Ready)
	s.diagnosis(doctor, "compute-domains warn: drops the condition")

	s.apply(s.read("deploy/examples/compute-domains/job.yaml"))
	s.eventually(func(ctx context.Context) error {
		_, err := kubectl(ctx, "", "--namespace", s.namespace, "wait", "--for=condition=complete", "job/training", "--timeout=5s")
		return err
	})
	assert.Equal(t, fmt.Sprintf("channel%d\nchannel%[1]d", number+1), s.kubectl("--namespace", s.namespace, "logs", "--selector=app=training"))
	s.kubectl("--namespace", s.namespace, "delete", "job", "training")

	t.Log("an uninstall that takes the records along, and a new install")
	s.helm("uninstall", "gpugraft", "--no-hooks", "--wait", "--cascade=foreground")
	s.kubectl("--namespace", lab.Namespace, "delete", "configmap", domain.AssignmentsName)
	s.kubectl("--namespace", s.namespace, "delete", "computedomain", "training") // No finalizer holds it.
	s.oneChannel("new")
	s.helm(append([]string{"install", "gpugraft", lab.Chart}, values...)...)
	s.domainIs("new", domain.Ready)
	assert.Equal(t, number, s.channelOf(s.start(pod("peer", container("main", stay, "old")))))
	assert.NotEqual(t, number, s.channelOf(s.start(pod("stranger", container("main", stay, "new")))))
	assert.Len(t, s.records(p, audit.Inject), 1)

	t.Log("with the feature off, its last pods can still end")
	s.upgrade("--wait", "--set=mode=device-plugin")
	s.eventually(soleDriverIsReady)
	require.NoError(t, s.clear(t.Context()))
	assert.Equal(t, 2, strings.Count(s.kubectl("--namespace", s.namespace, "get", "computedomains", "--output=name"), domain.Resource.Group))
	s.eventually(func(context.Context) error { // The kubelet then clears the slots away.
		if left, _ := filepath.Glob(node.NodePath("/var/lib/kubelet/plugins_registry/gpugraft-*")); len(left) > 0 {
			return errors.New("the plugin for channels is still registered")
		}
		return nil
	})
}
