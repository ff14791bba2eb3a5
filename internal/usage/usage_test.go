package usage

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/notify"
)

const gib = 1 << 30

// node has one card. A container's ID is also the name of its pod.
type node struct {
	Meter
	lock      sync.Mutex
	card      device.GPU
	sample    device.Sample
	holders   []device.Holder
	samples   int
	done      []string
	limitErr  error
	recorded  []audit.Record
	processes map[int]device.ProcessSample
}

func newNode() *node {
	n := &node{card: device.GPU{Name: "gpu-0", UUID: "GPU-0", MemoryBytes: 80 * gib}, sample: device.Sample{Listed: true, Utilized: true}, processes: map[int]device.ProcessSample{}}
	n.GPUs, n.Holders = n, func() []device.Holder { return n.holders }
	n.Reserved = func() map[device.Pod][]device.Assignment {
		reserved := map[device.Pod][]device.Assignment{}
		for _, h := range n.holders {
			reserved[h.Container.Pod] = append(reserved[h.Container.Pod], h.Assignment)
		}
		return reserved
	}
	return n
}

func (n *node) Inventory() (device.Inventory, error) {
	return device.Inventory{GPUs: []device.GPU{n.card}}, nil
}

func (n *node) Sample(device.GPU, device.Detail, time.Time) (device.Sample, error) {
	n.lock.Lock()
	defer n.lock.Unlock()
	sample := n.sample
	for _, p := range n.processes {
		sample.Processes = append(sample.Processes, p)
	}
	n.samples++
	return sample, nil
}

func (n *node) LimitMemory(_ device.GPU, id string, _ int, bytes int64) error {
	n.done = append(n.done, fmt.Sprint("limit ", id, " ", bytes/gib))
	return n.limitErr
}

func (n *node) PID(context.Context, string) (int, error) { return 1, nil }

func (n *node) Kill(_ context.Context, id string) error {
	n.lock.Lock()
	defer n.lock.Unlock()
	for pid, p := range n.processes {
		if p.ContainerIDs[0] == id {
			delete(n.processes, pid)
		}
	}
	n.done = append(n.done, "kill "+id)
	return nil
}

// hold gives a container a share of so many GiB, or with 0 the whole card.
func (n *node) hold(id, claim string, share int64) *node {
	a := device.Assignment{Claim: claim, ClaimUID: claim, Device: n.card.Name, UUID: n.card.UUID, Share: device.Share{MemoryBytes: share * gib}, Fraction: 1}
	if share > 0 {
		a.ShareID = claim
	}
	n.holders = append(n.holders, device.Holder{Container: device.Container{ID: id, Name: "main", Pod: device.Pod{Namespace: "team", Name: id}}, Assignment: a})
	return n
}

// run lists a process, whose cgroup's path has the given IDs.
func (n *node) run(pid int, path string, memory, utilization float64) *node {
	n.lock.Lock()
	defer n.lock.Unlock()
	n.processes[pid] = device.ProcessSample{PID: pid, ContainerIDs: strings.Split(path, "/"), Readings: device.Readings{device.MemoryUsed: memory * gib, device.Utilization: utilization}}
	return n
}

func (n *node) watchdog(stop bool) *Watchdog {
	return &Watchdog{
		Meter: &n.Meter, Runtime: n, Stop: stop, Record: func(r audit.Record) { n.recorded = append(n.recorded, r) },
		Warn: func(pod device.Pod, _, _ string) { n.done = append(n.done, "warn "+pod.Name) },
	}
}

func TestWatchdogStopsOnlyWhoIsOverWithinFiveSeconds(t *testing.T) {
	for name, c := range map[string]struct {
		node *node
		want []string
	}{
		"at the limit":           {newNode().hold("a", "x", 10).run(1, "a", 10, 0), nil},
		"two processes":          {newNode().hold("a", "x", 10).hold("b", "y", 60).run(1, "a", 6, 0).run(2, "a", 6, 0).run(3, "b", 50, 0), []string{"kill a", "warn a"}},
		"two containers":         {newNode().hold("a", "x", 10).hold("b", "x", 10).run(1, "a", 4, 0).run(2, "b", 7, 0), []string{"kill b", "warn b"}},
		"two claims":             {newNode().hold("a", "x", 10).hold("a", "y", 10).hold("b", "y", 10).run(1, "a", 15, 0).run(2, "b", 5, 0), nil},
		"share with no memory":   {newNode().hold("a", "x", 10).hold("a", "y", 0).run(1, "a", 30, 0), nil},
		"cgroup named for other": {newNode().hold("a", "x", 10).hold("b", "y", 10).run(1, "a/b", 11, 0), []string{"kill a", "warn a"}},
		"node in a container":    {newNode().hold("a", "x", 10).run(1, "node/a", 9, 0).run(2, "node/privileged", 50, 0), nil},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
				defer cancel()
				c.node.watchdog(true).Run(ctx, &notify.Signal{})
				assert.Equal(t, c.want, c.node.done)
			})
		})
	}
}

func TestExcessIsReportedOnceAndAPIDThatChangesHandsIsNobodys(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode().hold("a", "x", 10).hold("b", "y", 10).run(1, "a", 11, 0)
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
		defer cancel()
		time.AfterFunc(3*time.Minute, func() { n.run(1, "b", 11, 0) })
		time.AfterFunc(5*time.Minute, func() { n.run(2, "a", 12, 0) })
		n.watchdog(false).Run(ctx, &notify.Signal{})
		assert.Equal(t, []string{"warn a", "warn a"}, n.done)
		assert.Equal(t, "the claim x uses 11264 MiB of gpu-0, and its share is 10240 MiB", n.recorded[0].Reason)
		assert.Empty(t, n.recorded[0].Outcome)
	})
}

func TestNothingIsSampledWithNoShare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode().hold("a", "x", 0)
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		n.watchdog(true).Run(ctx, &notify.Signal{})
		assert.Zero(t, n.samples)
	})
}

func TestKernelLimitsAreCheckedOnceAMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode().hold("a", "x", 10).hold("a", "y", 5).hold("all", "z", 80).hold("whole", "w", 0)
		n.card.MemoryLimits, n.limitErr = true, errors.New("refused")
		ctx, cancel := context.WithTimeout(t.Context(), 90*time.Second)
		defer cancel()
		n.watchdog(false).KeepLimits(ctx, &notify.Signal{})
		assert.Equal(t, []string{"limit a 15", "warn a", "limit a 15", "warn a"}, n.done)
	})
}

func TestTallyAndIdlenessCoverOnlyWhatWasSampled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode().hold("a", "x", 0)
		step := func(after time.Duration, memory, utilization, energy float64) float64 {
			time.Sleep(after)
			n.sample.Readings = device.Readings{device.Energy: energy}
			return n.run(1, "a", memory, utilization).Top()[0].IdleSeconds
		}
		idle := []float64{step(0, 1, 0, 1000), step(time.Minute, 9, 1, 1600), step(3*time.Minute, 2, 0, 1900), step(time.Hour, 2, 0, 9000), step(4*time.Minute, 2, 0, 9100)}
		assert.Equal(t, []float64{0, 0, 180, 0, 240}, idle)
		assert.Empty(t, n.Ended())
		n.holders = nil
		assert.Equal(t, &audit.Usage{PeakMemoryBytes: new(int64(9 * gib)), MeanUtilization: new(0.125), EnergyJoules: new(1000.0), SampledSeconds: 480}, n.Ended()[0].Usage)
		assert.Empty(t, n.Ended())
	})
}

func TestPartitionsAreChargedByInstanceAndWhatIsNotMeasuredIsAbsent(t *testing.T) {
	n := newNode()
	profile := device.Profile{Name: "1g.10gb", Width: 1, MemoryBytes: 10 * gib}
	n.card.MIG = &device.MIG{Enabled: true, Profiles: []device.Profile{profile}}
	for id, name := range []string{"a", "b"} {
		n.card.MIG.Instances = append(n.card.MIG.Instances, device.Instance{Placement: profile.At(id), ID: id, Parts: []device.Part{{UUID: "MIG-" + name}}})
		n.hold(name, name, 0).holders[id].UUID = "MIG-" + name
	}
	n.processes[1] = device.ProcessSample{PID: 1, InstanceID: 0, ContainerIDs: []string{"a"}, Readings: device.Readings{device.MemoryUsed: 2 * gib}}
	n.processes[2] = device.ProcessSample{PID: 2, InstanceID: 1, ContainerIDs: []string{"b"}}
	n.sample = device.Sample{Listed: true, Readings: device.Readings{device.Power: 70, device.MemoryUsed: 5 * gib}, Instances: map[int]device.Readings{0: {device.EngineActive: 0.5}}}
	registry := prometheus.NewRegistry()
	registry.MustRegister(Collector{Meter: &n.Meter, DCGMNames: true})
	families, err := registry.Gather()
	require.NoError(t, err)
	var got []string
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			labels := map[string]string{}
			for _, label := range metric.GetLabel() {
				labels[label.GetName()] = label.GetValue()
			}
			got = append(got, fmt.Sprintf("%s/%s/%s %.10g", family.GetName(), labels["GPU_I_ID"], labels["pod"]+labels["workload_pod"], metric.GetGauge().GetValue()))
		}
	}
	assert.ElementsMatch(t, []string{
		"DCGM_FI_DEV_POWER_USAGE// 70", "DCGM_FI_DEV_FB_USED/0/a 2048", "DCGM_FI_DEV_FB_FREE/0/a 8192", "DCGM_FI_PROF_GR_ENGINE_ACTIVE/0/a 0.5",
		"gpugraft_gpu_power_watts// 70", "gpugraft_gpu_memory_used_bytes// 5368709120",
		"gpugraft_partition_memory_used_bytes/0/ 2147483648", "gpugraft_partition_memory_free_bytes/0/ 8589934592", "gpugraft_partition_utilization_ratio/0/ 0.5",
		"gpugraft_container_gpu_memory_used_bytes/0/a 2147483648", "gpugraft_container_gpu_utilization_ratio/0/a 0.5",
	}, got)
	top := n.Top()
	assert.Equal(t, []*float64{new(0.5), nil, nil}, []*float64{top[0].BusyGPUs, top[1].BusyGPUs, top[1].MemoryBytes})
}
