//go:build e2e

package e2e

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/deadline"
)

var (
	soakDuration = flag.Duration("soak.duration", time.Minute, "how long the soak churns")
	soakSeed     = flag.Uint64("soak.seed", 1, "seed of the soak's choices of pods and faults")
	soakStandby  = flag.Bool("soak.standby", true, "whether the soak has the standby; without it, the soak fails")
	soakPlugin   = flag.Bool("soak.device-plugin", false, "soak device-plugin mode")
	soakBoth     = flag.Bool("soak.both", false, "also kill the driver and the standby at once, and only count the unguarded containers that then lack their GPU")
)

type soak struct {
	scenario
	groups []*workloads
	random *rand.Rand
	serial atomic.Int64
	// rejected counts the pods that the kubelet has failed for want of a device plugin.
	rejected atomic.Int64
	faults   map[string]int
	// round holds the faults that are still to come before any is repeated.
	round []string
	// shares is set once the GPUs are offered in shares.
	shares bool
	// rebinds is set where pods can have GPUs through VFIO.
	rebinds bool
}

// TestSoak churns pods under faults, each of which begins with both servers
// connected. The checks of every scenario then judge the evidence.
// In the last third one driver lives through the faults, so that
// a leak would show.
func TestSoak(t *testing.T) {
	open := begin(t)
	guarded := open.sibling(guardLabel)
	kernel := open.useGPUs(fmt.Sprintf("H100:%d,A100+MIG:2", len(open.kernel().GPUs)))
	open.undo(reinstall) // Before the GPUs are checked, so that the layouts' partitions go.
	values := []string{"--wait", "--values", lab.Checkout + "/deploy/examples/values/layouts.yaml", powerAllowed, resetAllowed, fmt.Sprint("--set=standby.enabled=", *soakStandby)}
	rebinds := node.since(partitionable) && !node.VM && !*soakPlugin
	if rebinds {
		values = append(values, rebindAllowed)
		open.withIOMMU(kernel)
	}
	if *soakPlugin {
		open.devicePluginMode(values...)
		guarded.byKubelet = true
	} else {
		open.upgrade(values...)
	}
	for _, s := range []scenario{open, guarded} {
		s.fleeting = true
		s.template("split", devices(request("a", 1), request("b", 1)))
		s.template("parts", devices(partition("a", "1g.5gb"), partition("b", "2g.10gb")))
		s.template("mps-part", withConfig(devices(partition("gpu", "3g.20gb")), mpsFor("MigDeviceConfig", "")))
		s.template("mps", withConfig(oneGPU(), mpsFor("GpuConfig", `"defaultActiveThreadPercentage":25`)))
		s.template("sliced", withConfig(oneGPU(), slicedAt("Long")))
		s.template("capped", withConfig(oneGPU(), powerConfig(300, 1200)))
		if rebinds {
			s.template("vm", forVM(1, hasAddress(kernel.GPUs[1:len(kernel.GPUs)-2]...)))
		}
		if node.since(soundShares) {
			// Under counted shares a sliced claim may get the same GPU, and would wait for as long as one with another interval lasts.
			s.template("share", withConfig(shareOf("20Gi"), slicedAt("Long")))
		}
	}
	s := &soak{scenario: open, groups: []*workloads{open.workloads, guarded.workloads}, rebinds: rebinds, random: rand.New(rand.NewPCG(*soakSeed, 0)), faults: map[string]int{}}

	crashes := s.runtimeCrashes()

	outside := map[string]func(context.Context) error{
		"restart the runtime":    restart(lab.Runtime),
		"restart the kubelet":    restart(lab.Kubelet),
		"restart the API server": restart(lab.APIServer),
		"damage a record":        s.damageRecord,
		"skip the scheduler":     s.skipScheduler,
	}
	if *soakPlugin {
		delete(outside, "skip the scheduler")
	}
	all := maps.Clone(outside)
	all["kill the driver"], all["hang and kill the driver"], all["roll the DaemonSet"] = kill(findDriver, 0), kill(findDriver, outage), rollOut
	all["delete the DaemonSet"], all["roll out a bad image"] = s.deleteDaemonSet, s.rollOutBadImage
	all["start an oversized pod and kill the driver"] = s.oversize
	if *soakStandby {
		all["kill the standby"], all["hang and kill the standby"] = kill(findStandby, 0), kill(findStandby, outage)
	}
	all["break a GPU"] = s.breakGPU
	if node.VM {
		all[reboot] = rebootUnderLoad
	}
	if *soakBoth {
		all = map[string]func(context.Context) error{"hang and kill both": killBoth}
	}
	s.churn(*soakDuration/3, all)
	if *soakPlugin {
		all["change the config"] = s.changeConfig
		s.round = append(s.round, "change the config")
	} else if s.shares = node.since(soundShares); s.shares {
		s.upgrade(append(values, "--set=shares=memory")...)
		s.shared(s.kernel().GPUs[0], "memory")
		s.rebinds = rebinds && node.since(sharesUseCounters)
		all["change the shares"] = s.changeShares(values)
	}
	s.churn(*soakDuration/3, all)

	driver := s.driverReady()
	s.churn(*soakDuration/12, nil) // A new process grows to its working size.
	before := s.usage(driver)
	s.churn(*soakDuration/4, outside)
	require.Equal(t, driver.id, s.driverReady().id, "the driver outlives the faults around it")
	s.checkFlat(driver, before)
	assert.Equal(t, crashes, s.runtimeCrashes())
	s.summarize()
	s.checkAuditCommand(s.groups...)
	s.daemons(0, 0)
	assert.NotContains(t, s.ask("status"), "quarantine")
	// Clearing forgets the GPU's last reset, after which a later test's fault would count as a relapse.
	s.ask("quarantine", kernel.GPUs[0].UUID)
	s.ask("clear", kernel.GPUs[0].UUID)
	for i, gpu := range s.kernel().GPUs {
		if rebinds {
			gpu.Minor = s.state(i).Minor // Two cards that come back may swap theirs.
		}
		assert.Equal(t, sim.GPUState{MIGEnabled: gpu.MIGEnabled, Minor: gpu.Minor}, s.state(i), "GPU %d is as it was", i)
		if node.since(partitionable) && gpu.MIGEnabled && !*soakPlugin {
			s.hasPartitions(i)
		}
	}
}

// churn runs pods and faults for a while, and then clears the node.
func (s *soak) churn(duration time.Duration, faults map[string]func(context.Context) error) {
	end := time.Now().Add(duration)
	var workers sync.WaitGroup
	for range max(1, len(s.kernel().GPUs)/2) { // A pod takes one or two.
		random := rand.New(rand.NewPCG(s.random.Uint64(), 0))
		workers.Go(func() {
			for time.Now().Before(end) && s.t.Context().Err() == nil {
				assert.NoError(s.t, s.runOne(s.t.Context(), random))
			}
		})
	}
	// Each round has every fault once, so that a short soak has them all.
	s.round = slices.DeleteFunc(s.round, func(name string) bool { return faults[name] == nil })
	if faults[reboot] != nil {
		s.round = slices.Insert(s.round, 0, reboot) // An emulated guest has time for few faults.
	}
	for len(faults) > 0 && time.Now().Before(end) {
		if len(s.round) == 0 {
			s.round = slices.Sorted(maps.Keys(faults))
			s.random.Shuffle(len(s.round), func(i, j int) { s.round[i], s.round[j] = s.round[j], s.round[i] })
		}
		deadline.Sleep(s.t.Context(), time.Duration(s.random.IntN(1500))*time.Millisecond)
		s.eventually(func(ctx context.Context) error { return servers(ctx, map[bool]float64{true: 2}[*soakStandby]) })
		assert.NoError(s.t, faults[s.round[0]](s.t.Context()), s.round[0])
		s.faults[s.round[0]]++
		s.round = s.round[1:]
	}
	workers.Wait()
	for _, w := range s.groups {
		require.NoError(s.t, w.clear(s.t.Context()))
	}
}

// runOne takes one or two pods through their life. Their containers exit by
// themselves, so that restarts fall into the faults.
func (s *soak) runOne(ctx context.Context, random *rand.Rand) error {
	w := s.groups[random.IntN(len(s.groups))]
	serial := s.serial.Add(1)
	name := fmt.Sprint("pod-", serial)
	script := fmt.Sprintf(`%strap 'exit 0' TERM; sleep 0.%d & wait`, report, random.IntN(10))
	pods, err := s.claimants(ctx, w, serial, name, script)
	if err != nil {
		return err
	}
	runs, force := 2+random.IntN(4), random.IntN(5) == 0
	if !node.since(35) {
		runs = 2 // Such a kubelet takes over 10 s for each restart.
	}

	for _, p := range pods {
		p, err := w.addPod(ctx, p)
		if err != nil {
			return err
		}
		// Whatever the faults, a pod gets its GPU in the end.
		if err := lab.Poll(ctx, patience, func(ctx context.Context) error {
			if *soakPlugin && wasRejected(ctx, p) {
				s.rejected.Add(1)
				return nil
			}
			reports, err := reportsOf(string(p.UID), "main")
			if len(reports) < runs || reports[len(reports)-1].Empty() {
				return errors.Join(err, fmt.Errorf("pod %s has not run %d times, the last with its GPU", p.Name, runs))
			}
			return nil
		}); err != nil {
			description, _ := node.Output(ctx, "kubectl", "-n", w.namespace, "describe", "pod", p.Name)
			s.t.Errorf("%v\n%s", err, description)
		}
	}
	api := node.kube.CoreV1().Pods(w.namespace)
	var grace *int64
	if force {
		grace = new(int64(0))
	}
	for _, p := range pods {
		if err := remove(ctx, api.Delete, p.Name, grace); err != nil {
			return err
		}
	}
	pods[0].Namespace = w.namespace
	return lab.Poll(ctx, 3*patience, func(ctx context.Context) error { return gone(ctx, pods[0]) })
}

// claimants returns each kind of pod in turn, so that a short soak has them all.
func (s *soak) claimants(ctx context.Context, w *workloads, serial int64, name, script string) (pods []*corev1.Pod, err error) {
	if *soakPlugin {
		main := withLimit(container("main", script), 1)
		return [][]*corev1.Pod{
			{pod(name, main)},
			{pod(name, main, withLimit(container("b", script), 1), container("plain", script))},
			{withInit(pod(name, main), withLimit(container("init", report), 1))},
			{pod(name, withResource(main, "nvidia.com/mig-1g.5gb", 1), withResource(container("b", script), "nvidia.com/mig-2g.10gb", 1))},
			{pod(name, main), pod(name+"-too", main)},
		}[serial%5], nil
	}
	switch serial % 10 {
	case 9:
		pods = append(pods, pod(name, container("main", script, map[bool]string{true: "vm", false: "gpu"}[s.rebinds])))
	case 0:
		// Where GPUs are in counted shares, such a claim gets one of those, which can have no power settings.
		template := map[bool]string{true: "capped", false: "gpu"}[!s.shares && serial%20 == 10]
		pods = append(pods, pod(name, container("main", script, template)))
	case 1:
		pods = append(pods, pod(name, container("main", script, "split/a"), container("b", script, "split/b"), container("plain", script)))
	case 2:
		pods = append(pods, pod(name, limitOrClaim("main", script)))
	case 3:
		pods = append(pods, withInit(pod(name, container("main", script, "gpu")), container("init", report, "gpu")))
	case 4:
		if err := w.addClaim(ctx, name, oneGPU()); err != nil {
			return nil, err
		}
		pods = append(pods, pod(name, container("main", script, name)), pod(name+"-joins", container("main", script, name)))
	case 5:
		pods = append(pods, pod(name, container("main", script, "parts/a"), container("b", script, "parts/b")))
	case 6:
		pods = append(pods, pod(name, container("main", script, "mps-part")))
	case 7:
		pods = append(pods, pod(name, container("main", script, "mps"), container("b", script, "sliced")))
		if !node.since(soundTemplates) {
			pods = []*corev1.Pod{pod(name, container("main", script, "mps")), pod(name+"-too", container("main", script, "sliced"))}
		}
	case 8:
		template := map[bool]string{true: "share", false: "sliced"}[s.shares]
		pods = append(pods, pod(name, container("main", script, template)), pod(name+"-too", container("main", script, template)))
	}
	return pods, nil
}

// allowance is how far each figure may rise, between two idle moments.
var allowance = map[string]float64{"go_goroutines": 5, "process_open_fds": 3, "process_resident_memory_bytes": 8 << 20}

func (s *soak) usage(driver running) map[string]float64 {
	s.eventually(func(context.Context) error {
		if left := node.stored(); len(left) > 0 {
			return fmt.Errorf("the store still has %v", left)
		}
		return nil
	})
	figures := map[string]float64{}
	for name := range allowance {
		var err error
		figures[name], err = driver.metric(s.t.Context(), name)
		require.NoError(s.t, err)
	}
	return figures
}

func (s *soak) checkFlat(driver running, before map[string]float64) {
	var after map[string]float64
	s.eventually(func(context.Context) error {
		after = s.usage(driver)
		for name, rise := range allowance {
			if after[name] > before[name]+rise {
				return fmt.Errorf("%s rose from %.0f to %.0f", name, before[name], after[name])
			}
		}
		return nil
	})
	for name := range allowance {
		s.t.Logf("%s: %.0f before, %.0f after", name, before[name], after[name])
	}
}

func (s *soak) summarize() {
	uids, runs, without := map[string]bool{}, 0, 0
	for _, w := range s.groups {
		for _, c := range w.containers {
			uids[c.PodUID] = true
			reports, err := reportsOf(c.PodUID, c.Name)
			require.NoError(s.t, err)
			for _, report := range reports {
				if runs++; report.Empty() && len(c.Allocated) > 0 {
					without++
				}
			}
		}
	}
	records, err := node.audit()
	require.NoError(s.t, err)
	events, total := map[audit.Event]int{}, 0
	for _, record := range records {
		if uids[record.Pod.UID] {
			events[record.Event+audit.Event(" "+record.Outcome)]++
		}
	}
	for _, count := range s.faults {
		total += count
	}
	s.t.Logf("seed %d: %d pods, %d containers ran, %d of them without their GPU", *soakSeed, len(uids), runs, without)
	s.t.Logf("%d faults: %v", total, s.faults)
	s.t.Logf("audit records: %v", events)
	assert.Positive(s.t, runs)
	if *soakPlugin {
		s.t.Logf("the kubelet rejected %d pods while it had no plugin, or no healthy device", s.rejected.Load())
		assert.Less(s.t, int(s.rejected.Load()), len(uids)/2)
	}
	if !*soakBoth {
		assert.Zero(s.t, without, "containers that ran without their GPU")
	}
}
