package integration

import (
	"encoding/json"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
)

// complaint returns what Helm said, without the command that has the values in it.
func complaint(err error) string {
	_, details, _ := strings.Cut(fmt.Sprint(err), "\n")
	return details
}

func TestChartRefusesExactlyTheFlagsThatTheProgramRefuses(t *testing.T) {
	program := filepath.Join(t.TempDir(), "gpugraft")
	require.NoError(t, checkout.Run(exec.CommandContext(t.Context(), "go", "build", "-ldflags=-s -w -extldflags=-Wl,-z,lazy", "-o", program, "../../cmd/gpugraft")))

	help, err := checkout.Output(exec.CommandContext(t.Context(), program, "run", "--help"))
	require.NoError(t, err)
	var flags []string
	for _, match := range regexp.MustCompile(`(?m)^      --([a-z-]+)`).FindAllStringSubmatch(help, -1) {
		flags = append(flags, match[1])
	}
	var known map[string]json.RawMessage
	require.NoError(t, yaml.Unmarshal([]byte(textOf(t, "../../deploy/helm/gpugraft/files/flags.yaml")), &known))
	assert.ElementsMatch(t, flags, slices.Collect(maps.Keys(known)), "the chart's files/flags.yaml must list the flags of gpugraft run")

	var args []string
	for flag, texts := range map[string][]string{
		"audit-max-file-size":       {"100Ki", "256Ki", "262143", "262144", "0.25Mi", "0.2Mi", "262k", "263k", "20m", "20M", "20MB", "20mi", "1e6", "1e3", "1Ti", "-1Gi", "0", ""},
		"audit-max-files":           {"1", "2", "100", "101", "five", ""},
		"health-quiet-time":         {"0", "15", "15m", "1h30m", "1.5h", "500ms", "1d", "-1s", "15 m", "9999999h", "15M"},
		"nvml-timeout":              {"0", "0s", "1ms", "2m", "-2m"},
		"nvml-scan-interval":        {"999ms", "1000ms", "1s", "0.1m", "1"},
		"driver-name":               {"gpu.example.com", "a..b", "a.-b", "GPU", "", strings.Repeat("a", 63), strings.Repeat("a", 64)},
		"daemon-set":                {"", "a/b", "a"},
		"state-dir":                 {"/state", "state", ""},
		"cri-socket":                {"", "/run/x.sock", "unix:///run/x.sock"},
		"imex-host-socket":          {"", "/run/x.sock", "x.sock"},
		"compute-domains-namespace": {"", "gpugraft", "A"},
		"shares":                    {"", "0", "1", "2", "1000", "1001", "memory", " Memory", "half", "2.5"},
		"mig-profiles":              {"", "1g.5gb,1G.10GB+me", "1g5gb", "1g.5gb,", "1c.2g.10gb"},
		"mig-layout":                {"A100 80GB=1g.10gb:2, 3g.40gb:1", "A100=1g.5gb:8", "A100=1g.5gb:7,2g.10gb:2", "A100=1g.5gb", "-=1g.5gb:1", "1g.5gb:2", "A100="},
		"exclude-gpus":              {"", "0,1", "0 1", "19:00", "00000000:1D:00.0", "gpu-0000-19-00-0", "GPU-f143d194-6d45-4466-2e37-4c6d075c9eda", "GPU-f143", "1000", "-1", "first"},
		"health-ignored-xids":       {"74,79", "74, 79", "-1", "x", ""},
		"allowed-extra-devices":     {"", "gds,GDRCopy", "imex"},
		"power-allowed":             {"", "powerLimitWatts, gpuclockmhz", "watts", "gpuClockMHz,"},
		"power-max-watts":           {"0", "700", "99999", "100000", "-1", "700W", "0.5", ""},
		"toolkit-namespaces":        {"", "a,b", "a, b", "A"},
		"refused-runtime-handlers":  {"", "kata|runsc", "(", "*", `a\`},
		"health-evict":              {"true", "0", "yes", ""},
		"log-format":                {"json", "JSON"},
		"log-level":                 {"TRACE", "loud"},
		"nvml-timout":               {"2m"},
	} {
		for _, text := range texts {
			args = append(args, "--"+flag+"="+text)
		}
	}
	args = append(args, "--health-evict", "--nvml-timeout 2m", "verbose", "--nvml-timeout")
	list, err := json.Marshal(args)
	require.NoError(t, err)
	_, err = render(t, "1.37.0", "--set-json=extraArgs="+string(list))
	complaints := complaint(err)

	for i, arg := range args {
		// With settings that it accepts, the program gets as far as this file.
		absent := filepath.Join(t.TempDir(), "absent")
		said := complaint(checkout.Run(exec.CommandContext(t.Context(), program, "run", "--node-name=node", "--kubeconfig="+absent, arg)))
		chartSaid := regexp.MustCompile(fmt.Sprintf(`at '/extraArgs/%d': .*`, i)).FindString(complaints)
		assert.Equal(t, strings.Contains(said, absent), chartSaid == "", "%s\nthe program: %s\nthe chart: %s", arg, said, chartSaid)
	}
}

func TestChartSaysInWordsWhatIsWrongWithEachValue(t *testing.T) {
	const settings = `"audit":{"maxFileSize":"100Ki","maxFiles":1},"health":{"quietTime":"1d"},"shares":0,"power":{"allowed":["watts"],"minWatts":500,"maxWatts":250,"maxClockMHz":-1},"excludeGPUs":[0,"first"],
		"mig":{"profiles":["1g5gb",""],"layouts":[{"model":"a=b","partitions":{"1g.5gb":1}}]},"toolkit":{"exemptNamespaces":["Ops"]},
		"node":{"stateDir":"/a,b","auditDir":"/","criSocket":"unix:///x","kubeletDir":"/var/lib/a-distribution-with-a-long-name/and-its-data-folder/kubelet"},
		"image":{"repository":"example.com:5000/gpugraft:1.0"},"extraArgs":["--nvml-timeout","5"]`
	_, err := render(t, "1.37.0", `--set-json={`+settings+`,"nodePools":[{"name":"Big","nodeSelector":{"a":"b"},`+settings+`}],"driverName":"gpu..example.com",
		"namespace":{"name":"my_gpus"},"deviceClasses":{"extendedResourceName":"gpu","migResources":["1G.5GB"]},"guard":{"extraResources":["h100"]}}`)
	said := complaint(err)
	for _, place := range []string{"", "/nodePools/0"} {
		for _, want := range []string{
			`/audit/maxFileSize': audit.maxFileSize must be a quantity of at least 256Ki, such as 20Mi or 1Gi, not "100Ki"`,
			`/audit/maxFiles': audit.maxFiles must be a number from 2 to 100`, `/health/quietTime': health.quietTime must be 0, or a duration`,
			`/power/allowed/0': power.allowed must be powerLimitWatts or gpuClockMHz`, `/power/maxClockMHz': power.maxClockMHz must be a whole number`,
			`/power': power.minWatts must not be above power.maxWatts, as 500 is above 250`,
			`/shares': shares must be "memory", or a number`, `/excludeGPUs/1': excludeGPUs must be indexes`,
			`/mig/profiles/0': mig.profiles must be MIG profiles`, `/mig/profiles/1': mig.profiles must not have an empty entry`,
			`/mig/layouts/0': mig.layouts must be a model`, `/toolkit/exemptNamespaces/0': toolkit.exemptNamespaces must be names`,
			`/node/stateDir': node.stateDir must have no space, comma`, `/node/auditDir': node.auditDir must not be the node's root`,
			`/node/criSocket': node.criSocket must be empty, or an absolute path`, `/node/kubeletDir': node.kubeletDir is too long`,
			`/image/repository': image.repository must not end in a tag`, `/extraArgs/0': --nvml-timeout must be a duration`,
		} {
			assert.Contains(t, said, "at '"+place+want)
		}
	}
	for _, place := range []string{"/nodePools/0/name", "/driverName", "/namespace/name", "/deviceClasses/extendedResourceName", "/deviceClasses/migResources/0", "/guard/extraResources/0"} {
		assert.Regexp(t, "at '"+place+"': .* must be ", said)
	}
	assert.NotContains(t, textOf(t, "../../deploy/helm/gpugraft/values.schema.json"), `"pattern"`, "Helm would quote it in place of words")

	for _, values := range []string{"extraArgs={--nvml-timeout,5m,--health-evict}", "image.tag=9.0.0,extraArgs={--newer-flag,x}", "image.repository=example.com:5000/gpugraft"} {
		_, err := render(t, "1.37.0", values)
		assert.NoError(t, err, values)
	}
}
