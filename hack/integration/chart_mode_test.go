package integration

import (
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDevicePluginModeInstallsNothingOfDRA(t *testing.T) {
	for _, version := range []string{"1.30.0", "1.37.0"} {
		manifests, err := render(t, version, "mode=device-plugin", "nodeLabels.enabled=false")
		require.NoError(t, err)
		assert.Contains(t, manifests, "--mode=device-plugin")
		assert.NotRegexp(t, `kind: (DeviceClass|Mutating|ConfigMap|RuntimeClass)|resourceclaims/status|gpugraft-own-labels|watch, patch`, manifests)
	}
	_, err := render(t, "1.29.9", "mode=device-plugin")
	assert.ErrorContains(t, err, "needs Kubernetes 1.30")
}

func TestPoolHasAModeAndAConfigOfItsOwn(t *testing.T) {
	manifests, err := render(t, "1.37.0", "shares=4", "devicePlugin.config.name=common",
		"nodePools[0].name=old,nodePools[0].nodeSelector.a=b,nodePools[0].mode=device-plugin,nodePools[0].devicePlugin.config.flags.migStrategy=single")
	require.NoError(t, err)
	assert.Len(t, regexp.MustCompile("--mode=device-plugin").FindAllString(manifests, -1), 1)
	for _, want := range []string{`configMap: {name: "gpugraft-device-plugin-old"}`, "migStrategy: single", "extendedResourceName: nvidia.com/gpu.shared"} {
		assert.Contains(t, manifests, want)
	}
}

func TestChartNamesWhatIsWrongWithAPluginConfig(t *testing.T) {
	for values, want := range map[string]string{
		"devicePlugin.config=config.yaml":                                     "must be the text of a YAML file, and not its path",
		"devicePlugin.config.name=a,devicePlugin.config.map.b=version: v1":    "takes only one of",
		"devicePlugin.config.default=a,devicePlugin.config.map.b=version: v1": `has no config named "a"`,
		"shares=4": "set replicas in devicePlugin.config",
	} {
		_, err := render(t, "1.37.0", "mode=device-plugin", values)
		assert.ErrorContains(t, err, want)
	}
}
