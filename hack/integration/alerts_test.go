package integration

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
)

const (
	alertsFile       = "../../deploy/helm/gpugraft/files/alerts.yaml"
	domainAlertsFile = "../../deploy/helm/gpugraft/files/domain-alerts.yaml"
	dashboardFile    = "../../deploy/helm/gpugraft/files/dashboard.json"
	alertTestsFile   = "testdata/alerts_test.yaml"
	monitoringPage   = "../../docs/monitoring.md"
)

var promtoolDir = sync.OnceValues(func() (string, error) {
	return checkout.Output(exec.CommandContext(context.Background(), "../tools/build.sh", "promtool"))
})

func promtool(t *testing.T, args ...string) {
	t.Helper()
	dir, err := promtoolDir()
	require.NoError(t, err)
	require.NoError(t, checkout.Run(exec.CommandContext(t.Context(), dir+"/promtool", args...)))
}

func textOf(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

type alertRule struct {
	Alert       string            `json:"alert"`
	Expr        string            `json:"expr"`
	For         string            `json:"for"`
	Labels      map[string]string `json:"labels"`
	Annotations map[string]string `json:"annotations"`
}

func alertRules(t *testing.T) []alertRule {
	t.Helper()
	return rulesIn(t, []byte(textOf(t, alertsFile)))
}

func allAlertRules(t *testing.T) []alertRule {
	t.Helper()
	return append(alertRules(t), rulesIn(t, []byte(textOf(t, domainAlertsFile)))...)
}

func rulesIn(t *testing.T, text []byte) (rules []alertRule) {
	t.Helper()
	var file struct {
		Groups []struct {
			Rules []alertRule `json:"rules"`
		} `json:"groups"`
	}
	require.NoError(t, yaml.Unmarshal(text, &file))
	for _, group := range file.Groups {
		rules = append(rules, group.Rules...)
	}
	require.NotEmpty(t, rules)
	return rules
}

// dashboardQueries finds them at any depth, since Grafana nests the panels of a collapsed row.
func dashboardQueries(t *testing.T) (queries []string) {
	t.Helper()
	text := textOf(t, dashboardFile)
	require.True(t, json.Valid([]byte(text)))
	for _, match := range regexp.MustCompile(`"expr":\s*("(?:[^"\\]|\\.)*")`).FindAllStringSubmatch(text, -1) {
		var query string
		require.NoError(t, json.Unmarshal([]byte(match[1]), &query))
		queries = append(queries, query)
	}
	require.NotEmpty(t, queries)
	return queries
}

func TestEachAlertFiresAndStaysQuiet(t *testing.T) {
	promtool(t, "check", "rules", alertsFile, domainAlertsFile)
	promtool(t, "test", "rules", alertTestsFile)
	tests := textOf(t, alertTestsFile)
	for _, rule := range allAlertRules(t) {
		assert.Contains(t, tests, `labels: '{alertname="`+rule.Alert+`"`, "no test expects %s to fire", rule.Alert)
	}
}

func TestEachAlertIsListedAndLinksToARunbook(t *testing.T) {
	var links []string
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.+)$`).FindAllStringSubmatch(textOf(t, "../../docs/runbooks.md"), -1) {
		anchor := regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading[1]), "")
		links = append(links, "https://github.com/gpugraft/gpugraft/blob/main/docs/runbooks.md#"+strings.ReplaceAll(anchor, " ", "-"))
	}
	page := textOf(t, monitoringPage)
	for _, rule := range allAlertRules(t) {
		link := rule.Annotations["runbook_url"]
		assert.Contains(t, links, link, rule.Alert)
		row := fmt.Sprintf("[`%s`](%s)", rule.Alert, filepath.Base(link))
		assert.Contains(t, page, row, monitoringPage)
	}
}

func TestEachDashboardQueryParses(t *testing.T) {
	rules := []byte("groups:\n- name: dashboard\n  rules:\n")
	for i, query := range dashboardQueries(t) {
		rules = fmt.Appendf(rules, "  - {record: query%d, expr: %q}\n", i, strings.NewReplacer("$__rate_interval", "5m", "$node", ".*").Replace(query))
	}
	path := filepath.Join(t.TempDir(), "rules.yaml")
	require.NoError(t, os.WriteFile(path, rules, 0o600))
	promtool(t, "check", "rules", path)
}

func TestDocsUseTheTestedJoin(t *testing.T) {
	_, join, _ := strings.Cut(textOf(t, "../../docs/usage.md"), "```promql\nmax by (UUID")
	join, _, found := strings.Cut(join, "```")
	require.True(t, found)
	assert.Contains(t, strings.Join(strings.Fields(textOf(t, alertTestsFile)), " "), strings.Join(strings.Fields(join), " "))
}

func TestChartShipsEachMonitoringObjectOnRequest(t *testing.T) {
	manifests, err := render(t, "1.37.0")
	require.NoError(t, err)
	assert.NotContains(t, manifests, "templates/monitoring.yaml")

	type object struct {
		Metadata metav1.ObjectMeta `json:"metadata"`
		Spec     json.RawMessage   `json:"spec"`
		Data     map[string]string `json:"data"`
	}
	only := func(value string) (o object) {
		manifest, err := render(t, "1.37.0", "--show-only=templates/monitoring.yaml", "standby.enabled=false", "monitoring.labels.release=stack", "monitoring."+value+"=true")
		require.NoError(t, err)
		require.Equal(t, 1, strings.Count(manifest, "\nkind: "), value)
		require.NoError(t, yaml.Unmarshal([]byte(manifest), &o))
		assert.Equal(t, "stack", o.Metadata.Labels["release"], value)
		return o
	}

	rules, err := yaml.ToJSON([]byte(textOf(t, alertsFile)))
	require.NoError(t, err)
	assert.JSONEq(t, string(rules), string(only("prometheusRule").Spec))

	dashboard := only("dashboard")
	assert.JSONEq(t, textOf(t, dashboardFile), dashboard.Data["gpugraft.json"])
	assert.Equal(t, "1", dashboard.Metadata.Labels["grafana_dashboard"])

	monitor := string(only("podMonitor").Spec)
	for _, want := range []string{`"app.kubernetes.io/name":"gpugraft"`, `"port":"http"`, `"targetLabel":"node"`, `"replacement":"gpugraft","targetLabel":"job"`} {
		assert.Contains(t, monitor, want)
	}
	manifests, err = render(t, "1.37.0", "--show-only=templates/monitoring.yaml", "monitoring.podMonitor=true")
	require.NoError(t, err)
	assert.Contains(t, manifests, "targetLabel: job, replacement: gpugraft-standby")
}

func TestValuesDropAndTuneAlerts(t *testing.T) {
	_, example, _ := strings.Cut(textOf(t, monitoringPage), "### Changing alerts\n\n```yaml\n")
	example, _, _ = strings.Cut(example, "```")
	path := filepath.Join(t.TempDir(), "file.yaml")
	require.NoError(t, os.WriteFile(path, []byte(example), 0o600))
	manifest, err := render(t, "1.37.0", "--show-only=templates/monitoring.yaml", "monitoring.prometheusRule=true", "--values="+path)
	require.NoError(t, err)
	var object struct {
		Spec json.RawMessage `json:"spec"`
	}
	require.NoError(t, yaml.Unmarshal([]byte(manifest), &object))

	var want []alertRule
	for _, rule := range alertRules(t) {
		switch rule.Alert {
		case "GpugraftHookSlow":
			continue
		case "GpugraftGPUUnhealthy":
			rule.For, rule.Labels = "5m", map[string]string{"severity": "critical", "team": "hardware"}
		case "GpugraftContainersRefused":
			rule.Expr = "sum by (node) (increase(gpugraft_refusals_total[10m])) > 5"
		}
		want = append(want, rule)
	}
	assert.Equal(t, want, rulesIn(t, object.Spec))
	require.NoError(t, os.WriteFile(path, object.Spec, 0o600))
	promtool(t, "check", "rules", path)

	for value, message := range map[string]string{
		"monitoring.alerts.HookSlow.enabled=false": "there is no alert HookSlow; there are GpugraftAbsent, ",
		"monitoring.alerts.GpugraftDown.for=1.5h":  "must be a duration in whole units",
	} {
		_, err := render(t, "1.37.0", value)
		assert.Contains(t, complaint(err), message)
	}
}
