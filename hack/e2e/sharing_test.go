//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/audit"
)

// NVML's compute modes, and nvidia-smi's time slices.
const (
	defaultMode, exclusiveMode = 0, 3
	shortSlice, longSlice      = 1, 3
)

func sharingConfig(kind, fields string) string {
	return `{"apiVersion":"resource.nvidia.com/v1beta1","kind":"` + kind + `","sharing":{` + fields + `}}`
}

func mpsFor(kind, fields string) string {
	return sharingConfig(kind, `"strategy":"MPS","mpsConfig":{`+fields+`}`)
}

func slicedAt(interval string) string {
	return sharingConfig("GpuConfig", `"strategy":"TimeSlicing","timeSlicingConfig":{"interval":"`+interval+`"}`)
}

func shareOf(memory string) resourceapi.DeviceClaim {
	claim := oneGPU()
	claim.Requests[0].Exactly.Capacity = &resourceapi.CapacityRequirements{Requests: map[resourceapi.QualifiedName]resource.Quantity{"memory": resource.MustParse(memory)}}
	return claim
}

// daemons waits until there are so many MPS daemons, which have served so many clients in all.
func (s scenario) daemons(count, clients int) (found []sim.Daemon) {
	s.t.Helper()
	s.eventually(func(context.Context) (err error) {
		found, err = s.kernel().Daemons()
		served := 0
		for _, daemon := range found {
			served += daemon.Clients
		}
		if err == nil && (len(found) != count || served != clients) {
			err = fmt.Errorf("the MPS daemons are %+v, not %d with %d clients", found, count, clients)
		}
		return err
	})
	return found
}

func (s scenario) supervisor() (found running) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) (err error) {
		found, err = find(ctx, map[string]string{"io.kubernetes.pod.namespace": lab.Namespace, "io.kubernetes.container.name": "mps"})
		return err
	})
	return found
}

func (s scenario) settings(gpu int) []int {
	s.t.Helper()
	return []int{s.state(gpu).ComputeMode, s.state(gpu).TimeSlice}
}

func TestOneClaimHasATimeSlicedGPUAndAnMPSGPUAndAllIsRestored(t *testing.T) {
	need(t, 34, "the API of the examples")
	s := begin(t)
	kernel := s.useGPUs("H100:2")
	// The administrator's own values, which are not the defaults.
	require.NoError(t, kernel.Configure(0, exclusiveMode, shortSlice))
	require.NoError(t, kernel.Configure(1, defaultMode, shortSlice))
	const name = "time-slicing-and-mps"
	s.apply(s.read("deploy/examples/sharing/" + name + ".yaml"))
	for container, gpu := range map[string]int{"sliced-0": 0, "sliced-1": 0, "mps-0": 1, "mps-1": 1} {
		listing := s.printed(name, container, nodesCUDA)
		assert.Contains(t, listing, kernel.GPUs[gpu].UUID, container)
		assert.NotContains(t, listing, kernel.GPUs[1-gpu].UUID, container)
	}
	assert.Equal(t, []int{defaultMode, longSlice}, s.settings(0))
	assert.Equal(t, []int{exclusiveMode, shortSlice}, s.settings(1))
	daemon := s.daemons(1, 2)[0]
	assert.Equal(t, sim.Daemon{
		PID: daemon.PID, Devices: []string{kernel.GPUs[1].UUID}, ThreadPercentage: 50, MemoryLimits: map[string]string{kernel.GPUs[1].UUID: "10240M"}, Clients: 2,
	}, daemon)
	p, err := node.kube.CoreV1().Pods(s.namespace).Get(t.Context(), name, metav1.GetOptions{})
	require.NoError(t, err)
	s.prints(p, "sliced-0", `echo "[$CUDA_MPS_PIPE_DIRECTORY]"; ls -A /dev/shm; ls /dev | grep -c mps`, "[]\n0\n")

	// The supervisor starts a daemon that has died again, where the containers still find it.
	require.NoError(t, node.Kill(t.Context(), "KILL", fmt.Sprint(daemon.PID)))
	s.daemons(1, 0)
	s.eventually(func(ctx context.Context) error {
		if output, _, err := s.running(p, "mps-0").exec(ctx, "cuda-check"); output != nodesCUDA {
			return fmt.Errorf("cuda-check printed %q: %w", output, err)
		}
		return nil
	})

	require.NoError(t, s.clear(t.Context()))
	assert.Equal(t, []int{exclusiveMode, shortSlice}, s.settings(0))
	assert.Equal(t, []int{defaultMode, shortSlice}, s.settings(1))
	s.daemons(0, 0)

	_, err = kubectl(t.Context(), s.read("deploy/examples/sharing/refused.yaml"), "--namespace", s.namespace, "apply", "--filename=-")
	assert.Regexp(t, `sharing.timeSlicingConfig.interval.*Default.*Long`, fmt.Sprint(err))
}

func TestSettingsThatAResetTakesAwayAreBackBeforeTheContainerIs(t *testing.T) {
	s := begin(t)
	kernel := s.useGPUs("H100:2")
	s.template("sliced", withConfig(oneGPU(), slicedAt("Long")))
	s.template("mps", withConfig(oneGPU(), mpsFor("GpuConfig", "")))
	want := map[string][]int{"sliced": {defaultMode, longSlice}, "mps": {exclusiveMode, 0}}
	pods, cards := map[string]*corev1.Pod{}, map[string]int{}
	for name := range want {
		p, gpus := s.run(name, name)
		pods[name], cards[name] = p, s.indexOf(gpus[0])
	}
	for name, p := range pods {
		require.NoError(t, kernel.Configure(cards[name], defaultMode, 0))
		s.crash(p, "main")
		s.regains(p, 1)
		assert.Equal(t, want[name], s.settings(cards[name]), name)
	}

	// A reload of the driver gives the cards other device numbers too, so the daemon has to be replaced.
	daemon := s.daemons(1, 0)[0]
	require.NoError(t, kernel.Renumber())
	require.NoError(t, load(t.Context(), kernel))
	s.eventually(func(context.Context) error {
		daemons, err := kernel.Daemons()
		for name, settings := range want {
			if now := s.settings(cards[name]); !slices.Equal(now, settings) || len(daemons) != 1 || daemons[0].PID == daemon.PID {
				err = fmt.Errorf("%s has the settings %v, and the daemons are %+v", name, now, daemons)
			}
		}
		return err
	})
	s.crash(pods["mps"], "main")
	s.regains(pods["mps"], 2)
	s.prints(pods["mps"], "main", "cuda-check", nodesCUDA)

	s.inject("set-timeslice", sim.Fault{Error: 1})
	require.NoError(t, kernel.Configure(cards["sliced"], defaultMode, 0))
	s.crash(pods["sliced"], "main")
	s.event("sliced", "is not ready: set the time slice")
	assert.Len(t, s.reports(pods["sliced"], "main", 2), 2, "it does not run without it")
}

func TestM6MPSFailsQuicklyOrServesAnyUser(t *testing.T) {
	s := begin(t)
	s.useGPUs("H100:2")
	s.template("mps", withConfig(oneGPU(), mpsFor("GpuConfig", "")))
	s.inject("mps-daemon", sim.Fault{Error: 1})
	began := time.Now()
	var users []corev1.Container
	for _, name := range []string{"first", "second"} {
		c := container(name, report+"exec cuda-check --hold 3600", "mps")
		c.SecurityContext = &corev1.SecurityContext{RunAsUser: new(int64(1000)), ReadOnlyRootFilesystem: new(true), Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}}}
		c.VolumeMounts = append(c.VolumeMounts, corev1.VolumeMount{Name: "shm", MountPath: "/dev/shm"}) // As PyTorch's pods have.
		users = append(users, c)
	}
	p := pod("users", users...)
	p.Spec.Volumes = append(p.Spec.Volumes, corev1.Volume{Name: "shm", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{Medium: corev1.StorageMediumMemory}}})
	p = s.start(p)
	assert.Regexp(t, "exit status 1: .+", s.event("users", "the MPS daemon has ended").Message)
	assert.Less(t, time.Since(began), allow(10*time.Second))
	s.eventually(func(context.Context) error { // The kubelet's next attempt may be under way.
		if s.state(0).ComputeMode != defaultMode {
			return errors.New("the compute mode is not restored")
		}
		return nil
	})
	assert.Contains(t, s.runbook("Claims fail to prepare"), "the MPS daemon has ended")

	require.NoError(t, s.kernel().Inject("mps-daemon", sim.Fault{}))
	s.daemons(1, 2) // Its server runs as their user, and needs device nodes that the node lacks.
	assert.Equal(t, exclusiveMode, s.state(0).ComputeMode)

	// Another claim's daemon has other pipes and another /dev/shm.
	other, _ := s.run("other", "mps")
	s.inject("mps-server", sim.Fault{Error: 1, Times: 1})
	s.prints(other, "main", "cuda-check || true", "CUDA error 805\n")
	assert.Equal(t, "GPUSharingFailed", s.event("other", "Failed to start : no CUDA-capable device").Reason)
	assert.Contains(t, s.supervisor().log(), "Failed to start")
	s.prints(p, "first", "echo secret >/dev/shm/ours; touch $CUDA_MPS_PIPE_DIRECTORY/ours", "")
	s.prints(p, "second", "cat /dev/shm/ours", "secret\n")
	s.prints(other, "main", "cuda-check; ls /dev/shm $CUDA_MPS_PIPE_DIRECTORY | grep -c ours", nodesCUDA+"0\n")
	for _, c := range users {
		assert.Len(t, s.reports(p, c.Name, 1), 1, "it has held its connection")
	}
}

func TestThreeNamespacesShareOneGPUsMemory(t *testing.T) {
	need(t, partitionable, "consumable capacity")
	s := begin(t)
	s.undo(reinstall)
	gpu := s.useGPUs("A100-80GB:1").GPUs[0]
	s.upgrade("--wait", "--values", lab.Checkout+"/deploy/examples/values/memory-shares.yaml")
	s.shared(gpu, "memory")
	assert.Equal(t, !node.since(soundShares), strings.Contains(s.driver().log(), "passes over a node's other GPUs"))
	teams := []scenario{s, s.sibling(), s.sibling()}
	for _, team := range teams {
		team.apply(s.read("deploy/examples/sharing/memory-share.yaml"))
	}
	for _, team := range teams {
		team.printed("memory-share", "main", gpu.UUID)
	}
	s.template("large", shareOf("30Gi"))
	large := s.unschedulable(pod("large", container("main", stay, "large")))

	// Settings belong to the whole GPU, and last as long as a share asks for them.
	s.template("long", withConfig(shareOf("1Gi"), slicedAt("Long")))
	s.template("short", withConfig(shareOf("1Gi"), slicedAt("Short")))
	s.template("mps", withConfig(shareOf("2Gi"), mpsFor("GpuConfig", "")))
	first, _ := s.run("long-0", "long")
	second, _ := s.run("long-1", "long")
	mps, _ := s.run("mps", "mps")
	s.prints(mps, "main", "cuda-check", nodesCUDA)
	assert.Equal(t, map[string]string{gpu.UUID: "2048M"}, s.daemons(1, 1)[0].MemoryLimits, "under MPS a share's memory is a limit")
	s.prints(first, "main", "cuda-check", nodesCUDA)
	short := s.start(pod("short", container("main", stay, "short")))
	s.event("short", "wants Short, but a share of the claim "+s.namespace+"/long-")
	for _, p := range []*corev1.Pod{short, mps, first, second} {
		assert.Equal(t, longSlice, s.state(0).TimeSlice, "before %s goes", p.Name)
		s.delete(p)
		s.eventually(func(ctx context.Context) error { return gone(ctx, p) })
	}
	assert.Zero(t, s.state(0).TimeSlice)

	require.NoError(t, teams[1].clear(t.Context()))
	p := large()
	assert.Equal(t, []string{gpu.UUID}, s.gpus(p, "main"))
	assert.NotEmpty(t, s.record(p, audit.Inject).Devices[0].ShareID)
	s.reported(p)
	require.NoError(t, teams[2].clear(t.Context()))
	require.NoError(t, s.clear(t.Context()))

	s.upgrade("--wait", "--values", lab.Checkout+"/deploy/examples/values/four-shares.yaml")
	s.shared(gpu, "shares")
	for _, team := range teams[1:] {
		team.apply(s.read("deploy/examples/sharing/counted-share.yaml"))
		team.printed("counted-share", "main", gpu.UUID)
	}
	fifth := s.unschedulable(pod("fifth", container("main", stay, "gpu")))
	require.NoError(t, teams[1].clear(t.Context()))
	assert.Equal(t, []string{gpu.UUID}, s.gpus(fifth(), "main"))
}

func TestSharedDeviceKeepsClaimsOffThoseThatOverlapIt(t *testing.T) {
	need(t, partitionable, "consumable capacity")
	s := begin(t)
	s.undo(reinstall)
	gpu := s.useGPUs("A100+MIG:1").GPUs[0]
	s.upgrade("--wait", "--set=shares=4,mig.profiles={7g.40gb}")
	s.shared(gpu, "shares") // One partition overlaps no other.
	s.upgrade("--wait", "--set=shares=4,mig.profiles={7g.40gb,4g.20gb}")
	assert.Equal(t, node.since(sharesUseCounters), s.offers(gpu, 2)[0].AllowMultipleAllocations != nil)
	s.template("large", devices(partition("gpu", "7g.40gb")))
	s.template("small", devices(partition("gpu", "4g.20gb")))
	large, _ := s.run("large", "large")
	small := s.unschedulable(pod("small", container("main", stay, "small")))
	assert.Equal(t, !node.since(sharesUseCounters), strings.Contains(s.ask("status"), "are not offered in shares"))
	s.delete(large)
	assert.Len(t, s.gpus(small(), "main"), 1)
}

func TestSharedGPUIsNotGivenToAVM(t *testing.T) {
	need(t, partitionable, "consumable capacity")
	s := begin(t)
	s.undo(reinstall)
	kernel := s.useGPUs("H100:1")
	s.withIOMMU(kernel)
	s.upgrade("--wait", "--set=shares=4", rebindAllowed)
	s.shared(kernel.GPUs[0], "shares")
	s.template("vm", forVM(1))
	share, _ := s.run("share", "gpu")
	vm := s.unschedulable(pod("vm", container("main", stay, "vm")))
	s.delete(share)
	if !node.since(sharesUseCounters) {
		s.event(lab.NodeName, "vfio.rebind does not go with shares")
		s.upgrade("--wait", rebindAllowed)
	}
	assert.Len(t, s.gpus(vm(), "main"), 1)
	assert.Equal(t, sim.VFIO, kernel.Driver(kernel.GPUs[0].PCIAddress))
}

// shared waits until a GPU is offered in shares of a capacity.
func (s scenario) shared(gpu sim.GPU, capacity resourceapi.QualifiedName) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) error {
		all, err := published(ctx)
		if !slices.ContainsFunc(on(gpu, all), func(d resourceapi.Device) bool { return d.Capacity[capacity].RequestPolicy != nil }) {
			return fmt.Errorf("%s has no shares of %s: %w", gpu.PCIAddress, capacity, err)
		}
		return nil
	})
}

// reported waits until the status of a pod's claim has the UUID that its container sees.
func (s scenario) reported(p *corev1.Pod) {
	s.t.Helper()
	name, uuid := s.record(p, audit.Inject).Devices[0].Claim, s.gpus(p, "main")[0]
	s.eventually(func(ctx context.Context) error {
		claim, err := node.dra.ResourceClaims(s.namespace).Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		for _, entry := range claim.Status.Devices {
			var data struct{ UUID string }
			if json.Unmarshal(entry.Data.Raw, &data) == nil && data.UUID == uuid && entry.Device == claim.Status.Allocation.Devices.Results[0].Device {
				return nil
			}
		}
		return fmt.Errorf("status.devices lacks %s: %+v", uuid, claim.Status.Devices)
	})
}

func TestClaimStatusNamesEachDeviceUntilItIsDeallocated(t *testing.T) {
	need(t, 33, "status.devices")
	s := begin(t)
	s.claim("named", oneGPU())
	p, _ := s.run("first", "named")
	s.reported(p)
	s.delete(p)
	s.released()
	assert.Empty(t, s.kubectl("--namespace", s.namespace, "get", "resourceclaim/named", "--output=jsonpath={.status.devices}"))
}

func TestMatchAttributeGetsABridgedPair(t *testing.T) {
	need(t, 34, "the API of the examples")
	s := begin(t)
	kernel := s.useGPUs("L4:2,H100+BRIDGE:4")
	// The first bridge is half taken.
	s.template("third", oneGPU(hasUUID(kernel.GPUs[2].UUID)))
	s.run("third", "third")
	s.apply(s.read("deploy/examples/sharing/nvlink-pair.yaml"))
	listing := s.printed("nvlink-pair", "main", kernel.GPUs[5].UUID)
	assert.Contains(t, listing, kernel.GPUs[4].UUID)
	assert.Equal(t, 2, strings.Count(listing, "UUID"))
}
