package pluginconfig

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const sliced = `version: v1
flags:
  migStrategy: mixed
  failOnInitError: true
  plugin: {deviceListStrategy: envvar}
sharing:
  timeSlicing:
    renameByDefault: true
    resources:
      - {name: nvidia.com/gpu, replicas: 4, devices: all}
      - {name: mig-1g.5gb, replicas: 2}
`

func TestFileMeansTheSameFromAnyEditorAndNamesWhatIsIgnored(t *testing.T) {
	var wide []byte
	for _, unit := range utf16.Encode([]rune("\uFEFF" + sliced)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for _, text := range []string{sliced, "---\n" + sliced, "\uFEFF" + strings.ReplaceAll(sliced, "\n", "\r\n"), string(wide)} {
		config, err := Parse([]byte(text))
		require.NoError(t, err)
		assert.Equal(t, Config{
			MIGStrategy: Mixed, Sharing: TimeSlicing, Rename: true, Replicas: map[string]int{GPU: 4, "nvidia.com/mig-1g.5gb": 2},
			Ignored: []string{"flags.failOnInitError", "flags.plugin.deviceListStrategy", "sharing.timeSlicing.resources[0].devices"},
		}, config)
	}
	config, err := Parse(nil)
	require.NoError(t, err)
	assert.Zero(t, config)
}

func TestMPSWinsAndTakesOneReplica(t *testing.T) {
	config, err := Parse([]byte(`sharing: {timeSlicing: {resources: [{name: gpu, replicas: 9}]}, mps: {failRequestsGreaterThanOne: false, resources: [{name: gpu, replicas: 2}]}}`))
	require.NoError(t, err)
	assert.Equal(t, Config{Sharing: MPS, OneReplica: true, Replicas: map[string]int{GPU: 2}, Ignored: []string{"sharing.timeSlicing", "sharing.mps.failRequestsGreaterThanOne"}}, config)
}

func TestBadFileNamesTheCause(t *testing.T) {
	resources := func(strategy, list string) string { return "sharing: {" + strategy + ": {resources: [" + list + "]}}" }
	for text, want := range map[string]string{
		"version: v2":                 `version must be v1, not "v2"`,
		"flags: {migStrategy: Mixed}": `flags.migStrategy must be none, single or mixed, not "Mixed"`,
		"flags:\n\tmigStrategy: none": "line 2",
		"flags: {plugin: {sharedDevicesAllocationPolicy: tight}}":                                 "distributed or packed",
		strings.Repeat("#", 1<<20+1):                                                              "larger than 1 MiB",
		resources("mps", ""):                                                                      "sharing.mps.resources must list a resource",
		resources("mps", "{name: gpu, replicas: 49}"):                                             "sharing.mps.resources[0].replicas must be from 2 to 48, not 49",
		resources("timeSlicing", "{name: gpu}"):                                                   "from 2 to 1000, not 0",
		resources("timeSlicing", `{name: gpu, replicas: "4"}`):                                    "replicas of type int",
		resources("timeSlicing", "{name: gpu.shared, replicas: 2}"):                               `not "gpu.shared"`,
		resources("timeSlicing", "{name: gpu, replicas: 2}, {name: nvidia.com/gpu, replicas: 3}"): "resources[1].name repeats",
	} {
		_, err := Parse([]byte(text))
		assert.ErrorContains(t, err, want)
	}
}

func TestLabelThenDefaultThenFallbacksPickTheFile(t *testing.T) {
	source := Source{Dir: t.TempDir(), MIGStrategy: "fallback"}
	add := func(name, strategy string) {
		require.NoError(t, os.WriteFile(filepath.Join(source.Dir, name), []byte("flags: {migStrategy: "+strategy+"}"), 0o600))
	}
	picks := func(label, want string) {
		t.Helper()
		config, err := source.Load(map[string]string{Label: label})
		require.NoError(t, err)
		assert.Equal(t, want, config.MIGStrategy)
	}
	add("..data", Mixed)
	add("only", None)
	picks("", None)
	add("second", Single)
	picks("", "fallback")
	add("default", Mixed)
	picks("", Mixed)
	source.Default = "second"
	picks("", Single)
	picks("only", None)
	_, err := source.Load(map[string]string{Label: "..data"})
	assert.ErrorContains(t, err, `names the config "..data", but there are only ["default" "only" "second"]`)
}
