//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/audit"
)

func TestEachContainerGetsExactlyItsClaims(t *testing.T) {
	s := begin(t)
	s.template("pair", devices(request("gpus", 2)))
	first := s.start(pod("first", container("main", stay, "gpu")))
	second := s.start(pod("second", container("main", stay, "gpu")))
	double := s.start(pod("double", container("main", stay, "pair")))
	twoClaims := s.start(pod("two-claims", container("main", stay, "gpu", "pair")))

	seen := map[string]bool{}
	for p, count := range map[*corev1.Pod]int{first: 1, second: 1, double: 2, twoClaims: 3} {
		assert.Len(t, s.gpus(p, "main"), count, p.Name)
		for _, uuid := range s.gpus(p, "main") {
			seen[uuid] = true
		}
	}
	assert.Len(t, seen, 7, "no GPU is in two pods")
}

func TestContainersAndPodsShareAClaim(t *testing.T) {
	s := begin(t)
	s.claim("shared", oneGPU())
	first := s.start(pod("first", container("a", stay, "shared"), container("b", stay, "shared")))
	gpus := s.gpus(first, "a")
	require.Len(t, gpus, 1)
	assert.Equal(t, gpus, s.gpus(first, "b"))

	late, lateGPUs := s.run("late", "shared")
	assert.Equal(t, gpus, lateGPUs, "a pod joins a claim that is in use")

	s.delete(first)
	s.record(first, audit.Stop)
	s.crash(late, "main")
	assert.Equal(t, gpus, s.reports(late, "main", 2)[1].GPUs, "and keeps it when the first has left")
}

func TestRequestsOfOneClaimStayApart(t *testing.T) {
	s := begin(t)
	s.template("split", devices(request("left", 1), request("right", 2)))
	p := s.start(pod("split",
		container("left", stay, "split/left"), container("right", stay, "split/right"), container("both", stay, "split/left", "split/right")))
	left, right := s.gpus(p, "left"), s.gpus(p, "right")
	require.Len(t, left, 1)
	require.Len(t, right, 2)
	assert.NotContains(t, right, left[0])
	assert.ElementsMatch(t, append(right, left...), s.gpus(p, "both"))

	for _, gpu := range s.kernel().GPUs {
		want := "Operation not permitted"
		if gpu.UUID == left[0] {
			want = "No such device or address" // Let through, to a driver that is not there.
		}
		output, _ := s.exec(p, "left", fmt.Sprintf("mknod /dev/made%d c %d %[1]d && echo made && cat /dev/made%[1]d", gpu.Minor, s.kernel().Major))
		assert.Contains(t, output, "made\n")
		assert.Contains(t, output, want, "minor %d", gpu.Minor)
	}
}

func TestR7EnvironmentAndAnnotationsGrantNothing(t *testing.T) {
	s := begin(t)
	victim, _ := s.run("victim", "gpu")
	// With the runtime's own annotations too, which give the container's name and ID.
	stolen := s.running(victim, "main").Spec.Annotations
	require.Contains(t, stolen, "gpugraft.io/injected")

	greedy := container("greedy", stay)
	greedy.Env = append(greedy.Env, corev1.EnvVar{Name: "NVIDIA_VISIBLE_DEVICES", Value: "all"})
	for _, p := range []*corev1.Pod{pod("sidecar", container("main", stay, "gpu"), greedy), pod("no-claim", greedy)} {
		p.Annotations = stolen
		p = s.start(p)
		assert.True(t, s.reports(p, "greedy", 1)[0].Empty(), p.Name)
		output, _ := s.exec(p, "greedy", fmt.Sprintf("dlopen-check libcuda.so.1; mknod /dev/made c %d 255 && cat /dev/made", s.kernel().Major))
		assert.Contains(t, output, "cannot open shared object file")
		assert.Contains(t, output, "Operation not permitted")
		s.delete(p)
		s.eventually(func(ctx context.Context) error { return gone(ctx, p) })
	}
	records, err := node.audit()
	require.NoError(t, err)
	id := s.running(victim, "main").id
	assert.False(t, slices.ContainsFunc(records, func(r audit.Record) bool { return r.Container.ID == id && r.Event == audit.Stop }),
		"their stops did not pass for the victim's")
}

func TestInitContainersAndSidecarsGetTheirGPUs(t *testing.T) {
	s := begin(t)
	s.template("split", devices(request("init", 1), request("sidecar", 1)))
	sidecar := container("sidecar", stay, "split/sidecar")
	sidecar.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
	p := s.start(withInit(pod("staged", container("main", stay)), container("init", report, "split/init"), sidecar))

	require.Len(t, s.gpus(p, "init"), 1)
	require.Len(t, s.gpus(p, "sidecar"), 1)
	assert.NotEqual(t, s.gpus(p, "init"), s.gpus(p, "sidecar"))
	assert.True(t, s.reports(p, "main", 1)[0].Empty())

	s.crash(p, "sidecar")
	assert.Equal(t, s.gpus(p, "sidecar"), s.reports(p, "sidecar", 2)[1].GPUs)
}

func TestFirstAvailableFallsBack(t *testing.T) {
	need(t, 33, "firstAvailable")
	s := begin(t)
	s.template("choice", devices(request("other", 1), resourceapi.DeviceRequest{Name: "gpu", FirstAvailable: []resourceapi.DeviceSubRequest{
		{Name: "kepler", DeviceClassName: driverName, Selectors: selectors("device.attributes['gpu.nvidia.com'].architecture == 'Kepler'")},
		{Name: "pair", DeviceClassName: driverName, Count: 2},
	}}))
	p, gpus := s.run("choice", "choice/gpu")
	assert.Len(t, gpus, 2)
	assert.Equal(t, "gpu/pair", s.record(p, audit.Inject).Devices[0].Request)
}

func TestSelectorsSeeEveryAttribute(t *testing.T) {
	s := begin(t)
	const index = 5
	want := s.kernel().GPUs[index]
	s.template("picky", oneGPU(
		fmt.Sprintf(`cel.bind(a, device.attributes['gpu.nvidia.com'], a.type == 'gpu' && a.uuid == '%s' && a.index == %d && a.minor == %d &&
			a.productName == 'NVIDIA H100 80GB HBM3' && a.brand == 'Nvidia' && a.architecture == 'Hopper' && a.memoryEnforcement == 'hardware')`, want.UUID, index, want.Minor),
		`cel.bind(a, device.attributes['gpu.nvidia.com'], a.cudaComputeCapability.compareTo(semver('9.0.0')) == 0 &&
			a.driverVersion.compareTo(semver('550.163.1')) == 0 && a.cudaDriverVersion.isGreaterThan(semver('12.3.0')))`,
		fmt.Sprintf(`cel.bind(a, device.attributes['resource.kubernetes.io'], a.pciBusID == '%s' && a.pcieRoot == '%s' && a.numaNode == %d)`,
			want.PCIAddress, want.PCIeRoot, want.NUMANode),
		`device.capacity['gpu.nvidia.com'].memory.isGreaterThan(quantity('79Gi'))`,
	))
	p, gpus := s.run("picky", "picky")
	assert.Equal(t, []string{want.UUID}, gpus)
	assert.Contains(t, s.reports(p, "main", 1)[0].Nodes, fmt.Sprintf("/dev/nvidia%d %d:%[1]d", want.Minor, s.kernel().Major))
}

func TestAdminAccessReachesBusyGPUsAndHoldsNone(t *testing.T) {
	s := begin(t, "resource.kubernetes.io/admin-access=true", "resource.k8s.io/admin-access=true") // The second is for 1.33.
	_, busy := s.run("tenant", "gpu")
	s.template("all", devices(resourceapi.DeviceRequest{Name: "all", Exactly: &resourceapi.ExactDeviceRequest{
		DeviceClassName: driverName, AllocationMode: resourceapi.DeviceAllocationModeAll, AdminAccess: new(true),
	}}))
	monitor, all := s.run("monitor", "all")
	assert.Len(t, all, len(s.kernel().GPUs))
	assert.Subset(t, all, busy)
	assert.True(t, s.record(monitor, audit.Inject).Devices[0].AdminAccess)

	_, next := s.run("next-tenant", "gpu")
	assert.Len(t, next, 1)
}

func TestPlainLimitsWork(t *testing.T) {
	need(t, 36, "extended resources through DRA")
	s := begin(t)
	p := s.start(pod("limits", withLimit(container("one", stay), 1), withLimit(container("two", stay), 2), container("none", stay)))
	require.Len(t, s.gpus(p, "one"), 1)
	assert.Len(t, s.gpus(p, "two"), 2)
	assert.NotContains(t, s.gpus(p, "two"), s.gpus(p, "one")[0])
	assert.True(t, s.reports(p, "none", 1)[0].Empty())
}

func TestHardenedContainerLoadsTheDriver(t *testing.T) {
	s := begin(t)
	main := container("main", stay, "gpu")
	main.Env = append(main.Env, corev1.EnvVar{Name: "LD_LIBRARY_PATH", Value: "/opt/own"})
	main.SecurityContext = &corev1.SecurityContext{
		RunAsUser: new(int64(4321)), ReadOnlyRootFilesystem: new(true), Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
	}
	p := s.start(pod("hardened", main))
	gpus := s.gpus(p, "main")
	require.Len(t, gpus, 1)

	output, status := s.exec(p, "main", `id -u; touch /x; env -i /usr/bin/dlopen-check libcuda.so.1 libnvidia-ml.so.1 libcuda.so && env -i /usr/bin/nvidia-smi -L`)
	assert.Zero(t, status, output)
	for _, want := range []string{"4321\n", "Read-only file system", "loaded libcuda.so.1", "loaded libnvidia-ml.so.1", gpus[0]} {
		assert.Contains(t, output, want)
	}
	output, _ = s.exec(p, "main", `echo $LD_LIBRARY_PATH $NVIDIA_VISIBLE_DEVICES; stat -Lc %i /usr/lib/libcuda.so* /usr/local/nvidia/lib64/libcuda.so* | uniq | wc -l`)
	assert.Equal(t, "/opt/own:/usr/local/nvidia/lib64 void\n1\n", output, "its own path survives, and all names of libcuda are one file")
}

func TestRestartedContainerGetsItsGPUFromARestartedDriver(t *testing.T) {
	s := begin(t)
	p, gpus := s.run("survivor", "gpu")
	s.killDriver()
	s.driverReady()
	s.crash(p, "main")
	assert.Equal(t, gpus, s.reports(p, "main", 2)[1].GPUs)
}

func TestNodeNeedsNoCDIHookOrRuntimeSetting(t *testing.T) {
	s := begin(t)
	p, _ := s.run("plain", "gpu")
	spec := s.running(p, "main").Spec
	require.NotEmpty(t, spec.Linux.Devices)
	if spec.Hooks != nil {
		assert.Zero(t, *spec.Hooks)
	}
	for _, mount := range spec.Mounts {
		if strings.HasPrefix(mount.Destination, "/usr/") {
			assert.Contains(t, mount.Options, "ro", mount.Destination)
		}
	}
	for _, dir := range []string{"/etc/cdi", "/run/cdi"} {
		files, _ := filepath.Glob(node.NodePath(dir + "/*"))
		assert.Empty(t, files)
	}

	if node.runtime == "containerd" && node.runtimeVersion.Major() == 1 {
		return // It has NRI off by default.
	}
	command := `containerd --config /run/lab/etc/containerd.toml config dump`
	settings := `sed -n "/io.containerd.nri.v1.nri'\]/,/^  \[plugins/p"`
	defaults := "containerd config default"
	if node.VM {
		command = "containerd config dump"
	} else if node.runtime == "crio" {
		command, defaults = "crio --config /run/lab/etc/crio.conf --config-dir= config", "crio --config= --config-dir= config --default"
		settings = `sed -n '/^\[crio.nri\]/,/^\[crio.stats/{s/^# *//;p}'`
	}
	got, err := node.Output(t.Context(), "sh", "-c", command+"|"+settings)
	require.NoError(t, err)
	want, err := node.Output(t.Context(), "sh", "-c", defaults+"|"+settings)
	require.NoError(t, err)
	require.Contains(t, want, "nri.sock")
	assert.Equal(t, want, got)
}

func TestBadConfigFailsThatClaimAlone(t *testing.T) {
	s := begin(t)
	s.admitBadConfig()
	driver := s.driver()
	const head = `{"apiVersion":"resource.nvidia.com/v1beta1","kind":"GpuConfig"`
	cases := map[string]struct{ parameters, message string }{
		"field":   {head + `,"sharing":{"strategy":"TimeSlicing","intervall":"Long"}}`, `unknown field "sharing.intervall"`},
		"kind":    {`{"apiVersion":"resource.nvidia.com/v1beta1","kind":"GPUConfig"}`, `kind: Unsupported value: "GPUConfig"`},
		"version": {`{"apiVersion":"resource.nvidia.com/v9","kind":"GpuConfig"}`, `apiVersion: Unsupported value: "resource.nvidia.com/v9"`},
		"empty":   {`{}`, `apiVersion: Required value`},
		"block":   {head + `,"sharing":{}}`, `sharing.strategy: Required value`},
		"device": {
			head + `,"sharing":{"strategy":"MPS","mpsConfig":{"defaultPerDevicePinnedMemoryLimit":{"GPU-none":"1Gi"}}}}`,
			`sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit: Invalid value: "GPU-none": unknown device`,
		},
	}
	for name, c := range cases {
		s.template(name, withConfig(oneGPU(), c.parameters))
		s.start(pod(name, container("main", stay, name)))
	}
	for name, c := range cases {
		s.event(name, c.message)
	}
	s.template("good", withConfig(oneGPU(), head+"}"))
	good, gpus := s.run("good", "good")
	assert.Len(t, gpus, 1)

	prepared, _ := filepath.Glob(node.NodePath(stateDir + "/claims/*"))
	assert.Equal(t, []string{s.claimFile(good)}, prepared)
	assert.Equal(t, driver.id, s.driver().id, "the driver did not restart")
}

func TestAllocationOfAnUnknownDeviceIsRefused(t *testing.T) {
	s := begin(t)
	s.claim("ghost", oneGPU())
	uid := s.kubectl("--namespace", s.namespace, "patch", "resourceclaim", "ghost", "--subresource=status", "--type=merge", "--output=jsonpath={.metadata.uid}",
		fmt.Sprintf(`--patch={"status":{"allocation":{"allocationTimestamp":%q,"devices":{"results":[{"request":"gpu","driver":%q,"pool":%q,"device":"gpu-0000-ff-00-0"}]}}}}`,
			time.Now().Format(time.RFC3339), driverName, lab.NodeName))

	s.start(pod("ghost", container("main", stay, "ghost")))
	s.event("ghost", `status.allocation.devices.results: unknown device "gpu-0000-ff-00-0"`)
	assert.NoFileExists(t, node.NodePath(stateDir+"/claims/"+uid+".json"))
}

func TestAuditRecordsTellTheWholeStory(t *testing.T) {
	s := begin(t)
	p, gpus := s.run("audited", "gpu")
	id := s.running(p, "main").id
	s.delete(p)
	inject, start, stop := s.record(p, audit.Inject), s.record(p, audit.Start), s.record(p, audit.Stop)

	for _, record := range []audit.Record{inject, start, stop} {
		assert.Equal(t, 1, record.Version)
		assert.Equal(t, lab.NodeName, record.Node)
		assert.Equal(t, node.runtime, strings.ReplaceAll(record.Runtime.Name, "-", ""))
		assert.NotEmpty(t, record.Runtime.Version)
		assert.Equal(t, s.namespace+"/audited", record.Pod.String())
		assert.Equal(t, "default", record.Pod.ServiceAccount)
		assert.Equal(t, []string{"main", id, lab.WorkloadImage}, []string{record.Container.Name, record.Container.ID, record.Container.Image})
		require.Len(t, record.Devices, 1)
		assert.Equal(t, *p.Status.ResourceClaimStatuses[0].ResourceClaimName, record.Devices[0].Claim)
		assert.Equal(t, gpus[0], record.Devices[0].UUID)
		assert.Len(t, record.DeviceNodes, 4)
		s.eventually(func(context.Context) error {
			if !strings.Contains(s.driver().log(), fmt.Sprintf(`stdout F {"version":1,"seq":%d,`, record.Seq)) {
				return fmt.Errorf("record %d is not on the driver's standard output", record.Seq)
			}
			return nil
		})
	}
	assert.ElementsMatch(t, []string{"NVIDIA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"}, inject.Env)
	assert.Contains(t, inject.Mounts[0].Source, sim.DefaultVersion)
	assert.Less(t, inject.Seq, start.Seq)
	assert.Less(t, start.Seq, stop.Seq)
	assert.True(t, stop.FinishedAt.After(stop.StartedAt))
}

func TestVolumesOverBothDriverFoldersAreRefusedAndAudited(t *testing.T) {
	s := begin(t)
	main := container("main", stay, "gpu")
	main.VolumeMounts = append(main.VolumeMounts, corev1.VolumeMount{Name: "reports", MountPath: "/usr/local"}, corev1.VolumeMount{Name: "reports", MountPath: "/opt"})
	p := s.start(pod("collides", main))
	s.event("collides", "the volume mounted at /usr/local collides")
	assert.Contains(t, s.record(p, audit.Refuse).Reason, "collides")
	s.eventually(func(context.Context) error {
		if count := s.event("collides", "collides with").Count; count < 2 {
			return fmt.Errorf("the kubelet has tried %d times", count)
		}
		return nil
	})
	assert.Len(t, s.records(p, audit.Refuse), 1, "repeats are held back")
}
