package integration

import (
	"cmp"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/internal/doctor"
)

const (
	ofNVIDIA = `selectors: [{cel: {expression: "device.driver == 'gpu.nvidia.com'"}}]`
	// quotaClasses are like the chart's, among some that give no GPU.
	quotaClasses = `
		resource.k8s.io/v1 DeviceClass gpu.nvidia.com spec: {extendedResourceName: nvidia.com/gpu, ` + ofNVIDIA + `}
		resource.k8s.io/v1 DeviceClass mig.nvidia.com spec: {` + ofNVIDIA + `}
		resource.k8s.io/v1 DeviceClass 7g.40gb.mig.nvidia.com spec: {extendedResourceName: nvidia.com/mig-7g.40gb, ` + ofNVIDIA + `}
		resource.k8s.io/v1 DeviceClass monitor.gpugraft.io spec: {` + ofNVIDIA + `}
		resource.k8s.io/v1 DeviceClass nic spec: {selectors: [{cel: {expression: "device.driver == 'dra.net'"}}]}
		resource.k8s.io/v1 DeviceClass rdma spec: {selectors: [{cel: {expression: "device.attributes['dra.net'].rdma"}}]}
		resource.k8s.io/v1 DeviceClass others spec: {selectors: [{cel: {expression: "device.driver != 'gpu.nvidia.com'"}}]}`
	perClass    = ".deviceclass.resource.k8s.io/devices"
	byLimits    = "requests.nvidia.com/gpu: 2, requests.nvidia.com/mig-7g.40gb: 0, mig.nvidia.com" + perClass + ": 0"
	byClasses   = "gpu.nvidia.com" + perClass + ": 2, mig.nvidia.com" + perClass + ": 0, 7g.40gb.mig.nvidia.com" + perClass + ": 0"
	allThree    = "gpu.nvidia.com, mig.nvidia.com, 7g.40gb.mig.nvidia.com"
	adminAccess = `v1 Namespace team metadata: {labels: {resource.kubernetes.io/admin-access: "true"}}`
	highScope   = "scopeSelector: {matchExpressions: [{scopeName: PriorityClass, operator: In, values: [high]}]}"
)

func TestDoctorListsTheWaysRoundAGPUQuota(t *testing.T) {
	unbounded := regexp.MustCompile(`DeviceClasses: ([^;]*)`)
	for name, test := range map[string]struct {
		hard, more, server string
		noLimits           bool
		open               string
		scoped             bool
	}{
		"no GPU quota":          {hard: "requests.cpu: 1, requests.nvidia.com/hostdev: 1, nic" + perClass + ": 1, monitor.gpugraft.io" + perClass + ": 0"},
		"the limit alone":       {hard: "requests.nvidia.com/gpu: 0", open: "mig.nvidia.com, 7g.40gb.mig.nvidia.com"},
		"a profile alone":       {hard: "requests.nvidia.com/mig-7g.40gb: 1", open: "gpu.nvidia.com, mig.nvidia.com"},
		"a class alone":         {hard: "mig.nvidia.com" + perClass + ": 1", open: "gpu.nvidia.com, 7g.40gb.mig.nvidia.com"},
		"a class as a limit":    {hard: "requests.deviceclass.resource.kubernetes.io/mig.nvidia.com: 1", open: "gpu.nvidia.com, 7g.40gb.mig.nvidia.com"},
		"a key that is idle":    {hard: "limits.nvidia.com/gpu: 1", open: allThree},
		"closed by limits":      {hard: byLimits + ", limits.nvidia.com/gpu: 2"},
		"closed by classes":     {hard: byClasses, server: "v1.32.3", noLimits: true},
		"closed by two quotas":  {hard: "requests.nvidia.com/gpu: 1", more: "v1 ResourceQuota rest spec: {hard: {" + byClasses + "}}"},
		"no claims at all":      {hard: "requests.nvidia.com/gpu: 1, count/resourceclaims.resource.k8s.io: 0"},
		"few claims":            {hard: "requests.nvidia.com/gpu: 1, count/resourceclaims.resource.k8s.io: 1", open: "mig.nvidia.com, 7g.40gb.mig.nvidia.com"},
		"limits on 1.34":        {hard: byLimits, server: "v1.34.3", open: "gpu.nvidia.com, 7g.40gb.mig.nvidia.com"},
		"limits, gate off":      {hard: byLimits, server: "v1.35.1", noLimits: true, open: "gpu.nvidia.com, 7g.40gb.mig.nvidia.com"},
		"limits, gate on":       {hard: byLimits, server: "v1.35.1"},
		"admin access":          {hard: byLimits, more: adminAccess, open: "monitor.gpugraft.io"},
		"admin access on 1.33":  {hard: byClasses, server: "v1.33.4", more: strings.Replace(adminAccess, "kubernetes.io", "k8s.io", 1), open: "monitor.gpugraft.io"},
		"admin access refused":  {hard: byLimits, more: strings.Replace(adminAccess, "true", "false", 1)},
		"admin access bounded":  {hard: byLimits + ", monitor.gpugraft.io" + perClass + ": 32", more: adminAccess},
		"a class of the user's": {hard: byLimits, more: "resource.k8s.io/v1 DeviceClass mine spec: {" + ofNVIDIA + "}", open: "mine"},
		"a class for anything":  {hard: byLimits, more: "resource.k8s.io/v1 DeviceClass any spec: {}", open: "any"},
		"a class for a NUMA node": {
			hard: byLimits, open: "near",
			more: `resource.k8s.io/v1 DeviceClass near spec: {selectors: [{cel: {expression: "device.driver != 'dra.net' && device.attributes['resource.kubernetes.io'].numaNode == 0"}}]}`,
		},
		"only a scope":           {more: "v1 ResourceQuota high spec: {scopes: [NotTerminating], hard: {" + byClasses + "}}", open: allThree, scoped: true},
		"a scope under the sum":  {hard: byLimits, more: "v1 ResourceQuota high spec: {" + highScope + ", hard: {requests.nvidia.com/gpu: 1}}", scoped: true},
		"a scope that is no bar": {hard: byLimits, more: "v1 ResourceQuota high spec: {" + highScope + ", hard: {requests.nvidia.com/gpu: 2}}"},
	} {
		t.Run(name, func(t *testing.T) {
			c := newClinicAPI(t)
			c.discovery.FakedServerVersion.GitVersion = cmp.Or(test.server, "v1.37.2")
			if test.noLimits {
				c.dropExtendedResources()
			}
			c.populate(quotaClasses + "\nv1 ResourceQuota gpus spec: {hard: {" + test.hard + "}}\n" + test.more)
			report, _ := c.survey()
			open, scoped := "", false
			for _, workload := range report.Workloads {
				require.Equal(t, "Namespace team", workload.Kind+" "+workload.Name)
				for _, problem := range workload.Problems {
					assert.Equal(t, doctor.Warn, problem.Status)
					assert.Contains(t, problem.Remedy, "docs/quotas.md")
					if problem.Name == "quota" {
						open = unbounded.FindStringSubmatch(problem.Detail)[1]
					}
					scoped = scoped || problem.Name == "quota-scope"
				}
			}
			assert.Equal(t, test.open, open)
			assert.Equal(t, test.scoped, scoped)
		})
	}
}

func TestDoctorJudgesQuotasByTheChartsClassesBeforeTheInstall(t *testing.T) {
	c := newClinicAPI(t)
	c.populate("v1 ResourceQuota gpus spec: {hard: {requests.nvidia.com/gpu: 4, nvidia.com/mig-1g.5gb: 1}}")
	report, listed := c.survey()
	require.Equal(t, []string{"Namespace team 0, quota warn"}, listed)
	assert.Equal(t, "its GPU quota (gpus) does not bound claims of these DeviceClasses: mig.nvidia.com, as the chart will install them; "+
		"Kubernetes counts nothing under nvidia.com/mig-1g.5gb", report.Workloads[0].Problems[0].Detail)
}

func TestDoctorOnlyWarnsOfQuotasAndNamespacesThatItMayNotList(t *testing.T) {
	c := newClinicAPI(t)
	c.populate(`
		v1 ResourceQuota gpus spec: {hard: {requests.nvidia.com/gpu: 4}}
		v1 Pod picky spec: {nodeSelector: {nvidia.com/vgpu.present: "true"}}`)
	c.refuse("list", "namespaces", errForbidden)
	report, listed := c.survey()
	assert.Equal(t, []string{"Namespace team 0, quota warn", "Pod picky 1, selector warn"}, listed)
	assert.Contains(t, report.Checks[len(report.Checks)-1].Detail, "2 objects may break; the list is not complete: list the Namespaces")

	c.refuse("list", "resourcequotas", errForbidden)
	report, listed = c.survey()
	assert.Equal(t, []string{"Pod picky 1, selector warn"}, listed)
	assert.Contains(t, report.Checks[len(report.Checks)-1].Detail, "list the ResourceQuotas")
	assert.NoError(t, report.Err())
}
