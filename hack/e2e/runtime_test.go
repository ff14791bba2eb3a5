//go:build e2e

package e2e

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/audit"
)

func TestR2StallsHarmNeitherTheConnectionNorOtherContainers(t *testing.T) {
	s := begin(t)
	p := s.start(pod("both", container("main", stay, "gpu"), container("plain", stay)))
	gpus, driver, kernel := s.gpus(p, "main"), s.driver(), s.kernel()
	s.phase(p, corev1.PodRunning)
	logged := len(driver.log())

	// All three at once. A new entry among the module's cards makes the driver ask NVML.
	stalled := time.Now()
	card := filepath.Join(kernel.Root, "proc/driver/nvidia/gpus/0000:ff:00.0")
	s.undo(func(ctx context.Context) error {
		return errors.Join(node.Signal(ctx, lab.APIServer, "CONT"), kernel.Inject("nvmlDeviceGetMinorNumber", sim.Fault{}), os.RemoveAll(card))
	})
	require.NoError(t, kernel.Inject("nvmlDeviceGetMinorNumber", sim.Fault{Delay: 10 * time.Second}))
	require.NoError(t, os.Mkdir(card, 0o755))
	require.NoError(t, node.Signal(t.Context(), lab.APIServer, "STOP"))
	s.crash(p, "main")
	assert.Equal(t, gpus, s.reports(p, "main", 2)[1].GPUs, "a restart needs neither NVML nor the API server")

	release, err := node.Lock(auditLock, unix.LOCK_EX)
	require.NoError(t, err)
	t.Cleanup(release)
	s.crash(p, "main")
	for runs, locked := 2, time.Now(); time.Since(locked) < 10*time.Second; runs++ {
		s.crash(p, "plain")
		s.reports(p, "plain", runs)
	}
	assert.Len(t, s.reports(p, "main", 2), 2, "no GPU is given out without its record")
	release()
	t.Logf("stalled for %s", time.Since(stalled))

	assert.Equal(t, gpus, s.reports(p, "main", 3)[2].GPUs)
	assert.Contains(t, s.record(p, audit.Refuse).Reason, "audit")
	require.NoError(t, node.Signal(t.Context(), lab.APIServer, "CONT"))
	assert.Regexp(t, s.namespace+`/both .*without an audit record`, s.runbook("Containers are refused"))
	assert.Contains(t, s.runbook("The hook is slow"), `gpugraft_hook_duration_seconds_sum{outcome="refused"}`)
	assert.Equal(t, driver.id, s.driver().id)
	assert.NotContains(t, driver.log()[logged:], "Not connected")
}

func TestContainersRestartWhileTheAPIServerIsAwayAndTheDriverIsNew(t *testing.T) {
	s := begin(t)
	elsewhere := s.sibling()
	p := s.start(pod("both", container("main", stay, "gpu"), container("plain", stay)))
	gpus := s.gpus(p, "main")
	unrelated, _ := elsewhere.run("unrelated")
	unknown, _ := s.run("unknown")
	// A static pod is never in the API, whatever records its namespace has.
	manifest := node.NodePath("/var/lib/kubelet/manifests/static.json")
	s.undo(func(context.Context) error { return os.RemoveAll(manifest) })

	start := s.stop(lab.APIServer)
	driver := s.killDriver()
	s.eventually(func(ctx context.Context) error {
		if connected, err := driver.metric(ctx, "gpugraft_nri_connected"); connected != 1 {
			return errors.Join(err, errors.New("the driver is not connected"))
		}
		return nil
	})
	for _, crashed := range []*corev1.Pod{p, unrelated, unknown} {
		s.crash(crashed, "main")
	}
	s.crash(p, "plain")
	require.NoError(t, os.WriteFile(manifest, fmt.Appendf(nil, `{"apiVersion":"v1","kind":"Pod","metadata":{"name":"static","namespace":%q},
		"spec":{"terminationGracePeriodSeconds":1,"containers":[{"name":"static","image":%q,"imagePullPolicy":"Never","command":["sleep","3600"]}]}}`,
		s.namespace, lab.WorkloadImage), 0o644))

	assert.Equal(t, gpus, s.reports(p, "main", 2)[1].GPUs)
	s.reports(p, "plain", 2)
	s.reports(unrelated, "main", 2)
	s.eventually(func(ctx context.Context) error {
		_, err := find(ctx, map[string]string{"io.kubernetes.container.name": "static"})
		return err
	})
	assert.Contains(t, s.record(unknown, audit.Refuse).Reason, "cannot tell whether it claims a GPU")
	start()
	s.reports(unknown, "main", 2)
}

func TestR3DriverReconnectsAndIsUnreadyUntilThen(t *testing.T) {
	s := begin(t)
	driver := s.driver()
	var ip string
	s.eventually(func(ctx context.Context) error {
		pods, err := node.kube.CoreV1().Pods(lab.Namespace).List(ctx, driverPods)
		if err != nil || len(pods.Items) != 1 || pods.Items[0].Status.PodIP == "" {
			return errors.Join(err, errors.New("the driver's address is not known"))
		}
		ip = pods.Items[0].Status.PodIP
		return nil
	})
	for component, reason := range map[string]string{lab.Runtime: "NRI", lab.Kubelet: "the kubelet is not connected"} {
		start := s.stop(component)
		if component == lab.Runtime || node.since(34) { // An older kubelet keeps no connection to miss.
			s.unready(func(ctx context.Context, path string) (string, error) { return httpGet(ctx, ip, path) }, reason)
		}
		start()
		assert.Equal(t, driver.id, s.driverReady().id)
		_, gpus := s.run("after-"+component, "gpu")
		assert.Len(t, gpus, 1)
	}
}

func TestR4ConnectingWaitsOutALongGracefulStop(t *testing.T) {
	s := begin(t)
	slow := s.start(withGrace(pod("slow", container("main", stubborn)), int64(allow(2*time.Minute).Seconds())))
	s.phase(slow, corev1.PodRunning)
	s.delete(slow)
	s.event("slow", "Stopping container")
	driver := s.killDriver()
	s.unready(driver.get, "until pod "+s.namespace+"/slow has stopped")

	began := time.Now()
	s.run("unrelated")
	t.Logf("an unrelated pod ran %s after its creation", time.Since(began))
	assert.Less(t, time.Since(began), allow(5*time.Second))
	waited, err := driver.metric(t.Context(), "gpugraft_nri_connect_wait_seconds_total")
	require.NoError(t, err)
	assert.Positive(t, waited)

	claiming := s.start(pod("claiming", container("main", stay, "gpu")))
	s.run("another") // By now the kubelet has asked for the claim.
	assert.Empty(t, s.records(claiming, audit.Inject), "Prepare waits for NRI")
	s.crash(slow, "main")
	assert.Len(t, s.gpus(claiming, "main"), 1)
}

func TestR5ClaimPreparedBeforeARestartServesALaterSandbox(t *testing.T) {
	s := begin(t)
	plugin := node.NodePath(lab.Programs + "/ptp")
	mend := func(context.Context) error {
		if err := os.Rename(plugin+".away", plugin); !os.IsNotExist(err) {
			return err
		}
		return nil
	}
	s.undo(mend)
	require.NoError(t, os.Rename(plugin, plugin+".away"))
	p := s.start(pod("late", container("main", stay, "gpu")))
	s.event("late", "Failed to create pod sandbox")

	s.killDriver()
	driver := s.driverReady()
	require.NoError(t, mend(t.Context()))
	assert.Len(t, s.gpus(p, "main"), 1)
	assert.NotContains(t, driver.log(), "Prepared a claim", "the first driver's record served")
}

var fullNode = flag.Int("full-node", 250, "the pods of a full node, from 10 to 250; their environments add up to 8 MB either way")

func TestR6SynchronizeIsPromptOnAFullNode(t *testing.T) {
	s := begin(t)
	holder, gpus := s.run("holder", "gpu")
	others := *fullNode - 4 // The holder and gpugraft's three pods count.
	for i := range others {
		filler := container("filler", "trap 'exit 0' TERM; sleep 3600 & wait")
		filler.Env, filler.VolumeMounts = nil, nil
		for j := range (248 + others - 1) / others {
			filler = withEnv(filler, fmt.Sprint("LARGE", j, "=", strings.Repeat("x", 32<<10)))
		}
		p := pod(fmt.Sprint("filler-", i), filler)
		p.Spec.NodeName, p.Spec.HostNetwork, p.Spec.Volumes = lab.NodeName, true, nil
		require.NoError(t, create(t.Context(), node.kube.CoreV1().Pods(s.namespace).Create, p))
	}
	require.NoError(t, lab.Poll(t.Context(), 5*patience, func(ctx context.Context) error {
		fillers, err := withCRI(func(cri runtimeapi.RuntimeServiceClient) ([]*runtimeapi.Container, error) {
			return listRunning(ctx, cri, map[string]string{"io.kubernetes.container.name": "filler"})
		})
		if n := len(fillers); n < others {
			return errors.Join(err, fmt.Errorf("%d pods run", n))
		}
		return nil
	}))

	s.killDriver()
	driver := s.driverReady()
	t.Logf("ready %s after its start", time.Since(driver.startedAt))
	s.crash(holder, "main")
	assert.Equal(t, gpus, s.reports(holder, "main", 2)[1].GPUs)
	log := driver.log()
	if node.VM { // An emulated processor may need more than one turn to size up the containers, before the plugin connects at all.
		log = strings.ReplaceAll(log, `Not connected to the container runtime" error="the container runtime has to list its containers`, "")
	}
	assert.NotContains(t, log, "Not connected", "the runtime drops a plugin that takes 2 s to synchronise")
}
