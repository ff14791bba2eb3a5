package integration

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	clienttesting "k8s.io/client-go/testing"

	"github.com/gpugraft/gpugraft/claims"
	"github.com/gpugraft/gpugraft/internal/doctor"
)

// populate takes objects as "apiVersion Kind name", then the rest of their YAML on one line.
func (c *clinic) populate(lines string) {
	for line := range strings.Lines(strings.TrimSpace(lines)) {
		words := strings.SplitN(strings.TrimSpace(line), " ", 4)
		object, _, err := scheme.Codecs.UniversalDeserializer().Decode(fmt.Appendf(nil, "---\n{apiVersion: %s, kind: %s, %s}", words[0], words[1], words[3]), nil, nil)
		require.NoError(c.t, err, line)
		object.(metav1.Object).SetName(words[2])
		if !regexp.MustCompile(`Class$|^(Namespace|Node|ResourceSlice)$`).MatchString(words[1]) {
			object.(metav1.Object).SetNamespace("team")
		}
		c.add(object)
	}
}

// survey returns the report, and a line for each workload.
func (c *clinic) survey() (report doctor.Report, listed []string) {
	return c.surveyAs("gpu.nvidia.com")
}

func (c *clinic) surveyAs(driver string) (report doctor.Report, listed []string) {
	cluster := claims.NewDiagnosis(claims.DiagnosisOptions{DriverName: driver, Connect: c.connect, RefusedHandlers: regexp.MustCompile("kata|runsc")})
	results := doctor.Run(c.t.Context(), c.limit, cluster.ClusterChecks())
	report = doctor.NewReport("test", "", results, cluster.Workloads())
	return report, c.lines(report.Workloads)
}

func (c *clinic) lines(workloads []doctor.Workload) (listed []string) {
	for _, w := range workloads {
		line := fmt.Append(nil, w.Kind, " ", w.Name, " ", w.Pods)
		for _, problem := range w.Problems {
			assert.NotEmpty(c.t, problem.Remedy)
			line = fmt.Append(line, ", ", problem.Name, " ", problem.Status)
		}
		listed = append(listed, string(line))
	}
	return listed
}

func TestDoctorListsWhatEachModeWouldBreak(t *testing.T) {
	c := newClinicAPI(t)
	c.populate(`
		resource.k8s.io/v1 ResourceClaimTemplate gpu spec: {spec: {devices: {requests: [{exactly: {deviceClassName: gpu.nvidia.com}}]}}}
		v1 Pod claim spec: {resourceClaims: [{name: gpu, resourceClaimTemplateName: gpu}]}
		v1 Pod class spec: {runtimeClassName: nvidia}
		v1 Pod pinned spec: {nodeName: a, containers: [{resources: {limits: {nvidia.com/gpu: 1}}}]}
		v1 Pod renamed spec: {containers: [{resources: {limits: {nvidia.com/a100: 1}}}]}
		v1 Pod shared spec: {containers: [{resources: {limits: {nvidia.com/gpu.shared: 1}}}]}`)
	want := map[bool][]string{
		false: {"Pod class 1, runtime-class fail", "Pod pinned 1, node-name fail", "Pod renamed 1, other-resource fail", "Pod shared 1, other-resource fail"},
		true:  {"Pod claim 1, claim fail", "Pod class 1, runtime-class fail", "Pod renamed 1, other-resource fail"},
	}
	for devicePlugin, otherMode := range map[bool]string{false: "device-plugin", true: "dra"} {
		cluster := claims.NewDiagnosis(claims.DiagnosisOptions{DriverName: "gpu.nvidia.com", Connect: c.connect, DevicePlugin: devicePlugin})
		report := doctor.NewReport("test", "", doctor.Run(t.Context(), c.limit, cluster.ClusterChecks()), cluster.Workloads())
		other, _ := cluster.OtherMode()
		report.Compare(other)
		assert.Equal(t, want[devicePlugin], c.lines(report.Workloads))
		assert.Equal(t, want[!devicePlugin], c.lines(report.OtherMode.Workloads))
		var text strings.Builder
		require.NoError(t, report.WriteText(&text))
		assert.Regexp(t, "With --mode="+otherMode+", the list would be:(?s:.*)runtimeClass.create", text.String())
	}
}

func TestDoctorListsEachKindOfBreakage(t *testing.T) {
	c := newClinicAPI(t)
	c.populate(`
		node.k8s.io/v1 RuntimeClass vm handler: kata-qemu
		node.k8s.io/v1 RuntimeClass nvidia handler: nvidia
		node.k8s.io/v1 RuntimeClass nvidia-mended handler: runc
		resource.k8s.io/v1 DeviceClass small spec: {extendedResourceName: nvidia.com/mig-1g.5gb, selectors: [{cel: {expression: "device.driver == 'gpu.nvidia.com'"}}]}
		resource.k8s.io/v1 DeviceClass passthrough spec: {selectors: [{cel: {expression: "device.attributes['gpu.nvidia.com'].type == 'vfio'"}}]}
		resource.k8s.io/v1 DeviceClass odd spec: {config: [{opaque: {driver: gpu.nvidia.com, parameters: {kind: Odd}}}]}
		resource.k8s.io/v1 ResourceClaimTemplate good spec: {spec: {devices: {requests: [{exactly: {deviceClassName: small}}], config: [{opaque: {driver: gpu.nvidia.com, parameters: {apiVersion: resource.nvidia.com/v1beta1, kind: GpuConfig}}}]}}}
		resource.k8s.io/v1 ResourceClaimTemplate nic spec: {spec: {devices: {requests: [{exactly: {deviceClassName: nic}}], config: [{opaque: {driver: nic.example.com, parameters: {kind: Odd}}}]}}}
		resource.k8s.io/v1 ResourceClaimTemplate channel spec: {spec: {devices: {requests: [{firstAvailable: [{deviceClassName: compute-domain-default-channel.nvidia.com}]}]}}}
		resource.k8s.io/v1 ResourceClaim by-class spec: {devices: {requests: [{exactly: {deviceClassName: passthrough}}]}}
		resource.k8s.io/v1 ResourceClaim by-config spec: {devices: {config: [{opaque: {driver: gpu.nvidia.com, parameters: {kind: VfioDeviceConfig}}}]}}
		resource.k8s.io/v1 ResourceClaim orphan-gpu metadata: {ownerReferences: [{kind: Pod, name: orphan, controller: true}]}, spec: {devices: {config: [{opaque: {driver: gpu.nvidia.com, parameters: {}}}]}}
		v1 Pod orphan spec: {resourceClaims: [{name: gpu, resourceClaimTemplateName: gone}]}, status: {resourceClaimStatuses: [{name: gpu, resourceClaimName: orphan-gpu}]}
		v1 Pod nvlink spec: {resourceClaims: [{name: gpu, resourceClaimTemplateName: channel}]}
		v1 Pod fine spec: {runtimeClassName: nvidia-mended, nodeSelector: {nvidia.com/gpu.present: "true", nvidia.com/gpu.product: L4}, containers: [{env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}], resources: {limits: {nvidia.com/gpu: 1, nvidia.com/mig-1g.5gb: 1, nvidia.com/hostdev: 1, nvidia.com/gpu.shared: 0}}}, {env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}]}]}
		v1 Pod fine-in-vm spec: {runtimeClassName: vm, resourceClaims: [{name: nic, resourceClaimTemplateName: nic}]}
		v1 Pod claim-in-vm spec: {runtimeClassName: vm, resourceClaims: [{name: gpu, resourceClaimTemplateName: good}]}
		v1 Pod limit-in-vm spec: {runtimeClassName: runsc, containers: [{resources: {limits: {nvidia.com/gpu: 1}}}]}
		v1 Pod profile spec: {containers: [{resources: {limits: {nvidia.com/mig-3g.20gb: 1}}}]}
		v1 Pod renamed spec: {initContainers: [{resources: {limits: {nvidia.com/A100-SXM4-40GB: 1}}}]}
		v1 Pod cdi metadata: {annotations: {cdi.k8s.io/gpu: nvidia.com/gpu=0, cdi.k8s.io/nic: example.com/nic=0}}
		v1 Pod done spec: {runtimeClassName: nvidia}, status: {phase: Succeeded}
		apps/v1 Deployment web spec: {template: {spec: {runtimeClassName: nvidia}}}
		v1 Pod web-1 metadata: {labels: {pod-template-hash: abc}, ownerReferences: [{kind: ReplicaSet, name: web-abc, controller: true}]}, spec: {runtimeClassName: nvidia}
		v1 Pod web-2 metadata: {labels: {pod-template-hash: def}, ownerReferences: [{kind: ReplicaSet, name: web-def, controller: true}]}, spec: {nodeSelector: {nvidia.com/vgpu.present: "true"}}
		apps/v1 StatefulSet db spec: {template: {spec: {affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{preference: {matchExpressions: [{key: nvidia.com/vgpu.present}]}}]}}}}}
		apps/v1 DaemonSet exporter spec: {template: {spec: {containers: [{env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}]}]}}}
		batch/v1 CronJob nightly spec: {jobTemplate: {spec: {template: {spec: {containers: [{resources: {limits: {nvidia.com/gpu.shared: 1}}}]}}}}}
		batch/v1 Job nightly-1 metadata: {ownerReferences: [{kind: CronJob, name: nightly, controller: true}]}, spec: {template: {spec: {runtimeClassName: nvidia}}}
		v1 Pod nightly-1-a metadata: {ownerReferences: [{kind: Job, name: nightly-1, controller: true}]}, spec: {runtimeClassName: nvidia}
		batch/v1 Job waiting spec: {template: {spec: {runtimeClassName: nvidia}}}
		batch/v1 Job over spec: {template: {spec: {runtimeClassName: nvidia}}}, status: {conditions: [{type: Complete, status: "True"}]}`)
	report, listed := c.survey()
	assert.Equal(t, []string{
		"DeviceClass odd 0, config fail",
		"DeviceClass passthrough 0, vfio warn",
		"ResourceClaim by-class 0, vfio fail",
		"ResourceClaim by-config 0, vfio fail",
		"Pod cdi 1, cdi fail",
		"ResourceClaimTemplate channel 0, compute-domain fail",
		"Pod claim-in-vm 1, sandbox fail",
		"StatefulSet db 0, selector warn",
		"DaemonSet exporter 0, visible-devices fail",
		"Pod limit-in-vm 1, sandbox fail",
		"CronJob nightly 1, other-resource fail, runtime-class fail",
		"Pod nvlink 1, compute-domain fail",
		"Pod orphan 1, config fail",
		"Pod profile 1, limit warn",
		"Pod renamed 1, other-resource fail",
		"Job waiting 0, runtime-class fail",
		"Deployment web 2, runtime-class fail, selector warn",
	}, listed)
	assert.EqualError(t, report.Err(), "failed checks: workloads")
}

func TestDoctorFailsLimitsOnlyWithoutExtendedResources(t *testing.T) {
	c := newClinicAPI(t)
	c.populate(`v1 Pod whole spec: {containers: [{resources: {limits: {nvidia.com/gpu: 1}}}]}`)
	report, listed := c.survey()
	assert.Empty(t, listed)
	assert.Equal(t, doctor.OK, report.Status)

	c.dropExtendedResources()
	_, listed = c.survey()
	assert.Equal(t, []string{"Pod whole 1, limit fail"}, listed)

	c.discovery.Resources = nil // DRA is off, as it may well be before a move.
	_, listed = c.survey()
	assert.Equal(t, []string{"Pod whole 1, limit fail"}, listed)
}

func TestDoctorReadsEveryPageAndSaysWhichListItCouldNot(t *testing.T) {
	c := newClinicAPI(t)
	c.refuse("list", "cronjobs", errForbidden)
	c.client.PrependReactor("list", "pods", func(action clienttesting.Action) (bool, runtime.Object, error) {
		options := action.(clienttesting.ListActionImpl).ListOptions
		assert.NotZero(t, options.Limit)
		page, _ := strconv.Atoi(options.Continue)
		list := &corev1.PodList{Items: []corev1.Pod{{
			ObjectMeta: metav1.ObjectMeta{OwnerReferences: []metav1.OwnerReference{{Kind: "Evil\u009b", Name: "\x1b]0;title\a", Controller: new(true)}}},
			Spec:       corev1.PodSpec{RuntimeClassName: new("nvidia\x1b[2J")},
		}}}
		if page < 2 {
			list.Continue = strconv.Itoa(page + 1)
		}
		return true, list, nil
	})
	report, listed := c.survey()
	assert.Equal(t, []string{`Evil\u009b \x1b]0;title\a 3, runtime-class fail`}, listed)
	var text strings.Builder
	require.NoError(t, report.WriteText(&text))
	assert.Contains(t, text.String(), "not complete: list the CronJobs")
	require.NoError(t, report.WriteJSON(&text))
	assert.False(t, strings.ContainsAny(text.String(), "\x1b\a\u009b"))
}

func TestDoctorListsGPUWorkloadsThatSkipTheScheduler(t *testing.T) {
	const (
		limit     = `containers: [{resources: {limits: {nvidia.com/gpu: 1}}}]`
		scheduled = `status: {conditions: [{type: PodScheduled, status: "True"}]}`
		byAuthor  = `managedFields: [{manager: kubectl, operation: Update, fieldsType: FieldsV1, fieldsV1: {"f:spec": {"f:nodeName": {}}}}]`
		// The author's fields of a pod that reads its node's name.
		byBinding = `managedFields: [{manager: kubectl, operation: Update, fieldsType: FieldsV1, fieldsV1: {"f:metadata": {"f:labels": {"f:nodeName": {}}}, "f:spec": {"f:containers": {}}}}]`
	)
	c := newClinicAPI(t)
	c.populate(`
		resource.k8s.io/v1 ResourceClaimTemplate gpu spec: {spec: {devices: {requests: [{exactly: {deviceClassName: gpu.nvidia.com}}]}}}
		resource.k8s.io/v1 ResourceClaimTemplate nic spec: {spec: {devices: {requests: [{exactly: {deviceClassName: nic}}]}}}
		resource.k8s.io/v1 ResourceClaim common spec: {devices: {requests: [{exactly: {deviceClassName: mig.nvidia.com}}]}}
		apps/v1 Deployment pinned spec: {template: {spec: {nodeName: a, ` + limit + `}}}
		batch/v1 CronJob claiming spec: {jobTemplate: {spec: {template: {spec: {nodeName: a, resourceClaims: [{name: gpu, resourceClaimTemplateName: gpu}]}}}}}
		v1 Pod running metadata: {` + byAuthor + `}, spec: {nodeName: a, ` + limit + `}, ` + scheduled + `
		v1 Pod new spec: {nodeName: a, initContainers: [{resources: {limits: {nvidia.com/gpu: 1}}}]}
		v1 Pod second spec: {nodeName: a, resourceClaims: [{name: gpu, resourceClaimName: common}]}
		v1 Pod static metadata: {annotations: {kubernetes.io/config.mirror: x}, ` + byAuthor + `}, spec: {nodeName: a, ` + limit + `}, ` + scheduled + `
		v1 Pod bound metadata: {` + byBinding + `}, spec: {nodeName: a, ` + limit + `}, ` + scheduled + `
		v1 Pod selected spec: {nodeSelector: {kubernetes.io/hostname: a}, ` + limit + `}
		v1 Pod no-gpu spec: {nodeName: a, resourceClaims: [{name: nic, resourceClaimTemplateName: nic}], containers: [{resources: {limits: {nvidia.com/gpu: 0}}}]}`)
	report, listed := c.survey()
	require.Equal(t, []string{
		"CronJob claiming 0, node-name fail",
		"Pod new 1, node-name fail",
		"Deployment pinned 0, node-name fail",
		"Pod running 1, node-name fail",
		"Pod second 1, node-name warn",
		"Pod static 1, node-name fail",
	}, listed)
	for _, workload := range report.Workloads {
		assert.Contains(t, workload.Problems[0].Remedy, "kubernetes.io/hostname")
	}
	assert.Contains(t, report.Workloads[5].Problems[0].Remedy, "DaemonSet")
}

func TestDoctorListsConfigUnderTheWrongDriver(t *testing.T) {
	const (
		own     = "{apiVersion: gpugraft.io/v1alpha1, kind: ClaimConfig}"
		nvidias = "{apiVersion: resource.nvidia.com/v1beta1, kind: GpuConfig}"
	)
	for name, test := range map[string]struct{ installed, driver, parameters, want string }{
		"the API group":             {"gpu.nvidia.com", "gpugraft.io", own, "fail"},
		"the project":               {"gpu.nvidia.com", "gpugraft", "{sharing: {strategy: MPS}}", "fail"},
		"the vendor":                {"gpu.nvidia.com", "nvidia.com", nvidias, "fail"},
		"the class":                 {"gpu.nvidia.com", "mig.nvidia.com", "{kind: MigDeviceConfig}", "fail"},
		"capitals":                  {"gpu.nvidia.com", "GPU.nvidia.com", nvidias, "fail"},
		"the default name":          {"gpu.example.com", "gpu.nvidia.com", own, "fail"},
		"maybe for NVIDIA's driver": {"gpu.example.com", "gpu.nvidia.com", nvidias, "warn"},
		"the right name":            {"gpu.gpugraft.io", "gpu.gpugraft.io", own, ""},
		"another vendor's kind":     {"gpu.nvidia.com", "gpu.example.com", "{apiVersion: gpu.resource.example.com/v1alpha1, kind: GpuConfig}", ""},
		"a network card":            {"gpu.nvidia.com", "nic.nvidia.com", "{apiVersion: nic.nvidia.com/v1, kind: NicConfig}", ""},
	} {
		t.Run(name, func(t *testing.T) {
			c := newClinicAPI(t)
			config := "config: [{opaque: {driver: " + test.driver + ", parameters: " + test.parameters + "}}]"
			c.populate(`
				resource.k8s.io/v1 DeviceClass class spec: {` + config + `}
				resource.k8s.io/v1 ResourceClaim claim spec: {devices: {` + config + `}}`)
			report, listed := c.surveyAs(test.installed)
			if test.want == "" {
				assert.Empty(t, listed)
				return
			}
			require.Equal(t, []string{"DeviceClass class 0, config-driver " + test.want, "ResourceClaim claim 0, config-driver " + test.want}, listed)
			assert.Contains(t, report.Workloads[1].Problems[0].Detail, strconv.Quote(test.driver))
			assert.Contains(t, report.Workloads[1].Problems[0].Remedy, "Set opaque.driver to "+test.installed)
		})
	}
}

func TestDoctorListsMemoryRequestsThatLackTheirUnit(t *testing.T) {
	c := newClinicAPI(t)
	c.populate(`
		resource.k8s.io/v1 ResourceClaimTemplate bare spec: {spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: gpu.nvidia.com, capacity: {requests: {memory: 20000}}}}]}}}
		resource.k8s.io/v1 ResourceClaim milli spec: {devices: {requests: [{name: gpu, firstAvailable: [{name: small, deviceClassName: mig.nvidia.com, capacity: {requests: {gpu.nvidia.com/memory: 512m}}}]}]}}
		resource.k8s.io/v1 ResourceClaim least spec: {devices: {requests: [{exactly: {deviceClassName: gpu.nvidia.com, capacity: {requests: {memory: 1Mi, shares: 2}}}}]}}
		resource.k8s.io/v1 ResourceClaim nic spec: {devices: {requests: [{exactly: {deviceClassName: nic, capacity: {requests: {memory: 64}}}}]}}
		v1 Pod user spec: {resourceClaims: [{name: gpu, resourceClaimTemplateName: bare}]}`)
	report, listed := c.survey()
	require.Equal(t, []string{"ResourceClaimTemplate bare 0, memory fail", "ResourceClaim milli 0, memory fail", "Pod user 1, memory fail"}, listed)
	assert.Contains(t, report.Workloads[0].Problems[0].Detail, "the request gpu asks for 20000 bytes")
	assert.Contains(t, report.Workloads[1].Problems[0].Detail, "the request gpu/small asks for 0.512 bytes")
}
