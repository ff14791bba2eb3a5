package integration

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const domainsOn = "computeDomains.enabled=true"

func TestComputeDomainsInstallNothingUnlessTheyAreOn(t *testing.T) {
	all := []string{"monitoring.podMonitor=true", "monitoring.prometheusRule=true", "guard.scope=cluster"}
	marks := regexp.MustCompile(`(?i)imex|gpugraft-controller|CustomResourceDefinition|configmaps|channel\.nvidia\.com|COMPUTE_DOMAINS`)
	off, err := render(t, "1.37.0", all...)
	require.NoError(t, err)
	assert.Empty(t, marks.FindAllString(off, -1))

	on, err := render(t, "1.37.0", append(all, domainsOn)...)
	require.NoError(t, err)
	for _, want := range []string{"name: gpugraft-imex\n", "helm.sh/resource-policy: keep", "replacement: gpugraft-controller", "GpugraftIMEXNotReady", "name: gpugraft-own-report\n"} {
		assert.Contains(t, on, want)
	}
	assert.Contains(t, on, `"compute-domain-default-channel.nvidia.com","compute-domain-channel.nvidia.com"]`, "the guard takes in channels")

	hosted, err := render(t, "1.37.0", domainsOn, "computeDomains.imexMode=hostManaged", "mode=device-plugin")
	require.NoError(t, err)
	assert.NotContains(t, hosted, "name: gpugraft-imex\n")
	assert.Contains(t, hosted, `GPUGRAFT_IMEX_HOST_SOCKET, value: "/etc/nvidia-imex/imex_ctrl.sock"`)
	assert.Equal(t, 2, strings.Count(hosted, "kind: DeviceClass\n"))
}

func TestChartNamesWhatIsWrongWithComputeDomains(t *testing.T) {
	for value, want := range map[string]string{
		"computeDomains.hostSocket=unix:///run/imex.sock": "computeDomains.hostSocket must be empty, or an absolute path",
		"computeDomains.allChannelsNamespaces={Slurm}":    "computeDomains.allChannelsNamespaces must be a name",
		"computeDomains.imexMode=host":                    "'driverManaged', 'hostManaged'",
		"computeDomains.maxNodesPerClique=0":              "maxNodesPerClique",
	} {
		_, err := render(t, "1.37.0", domainsOn, value)
		assert.Contains(t, complaint(err), want)
	}
	_, err := render(t, "1.30.0", domainsOn, "mode=device-plugin")
	assert.Contains(t, complaint(err), "1.32 or later")
}
