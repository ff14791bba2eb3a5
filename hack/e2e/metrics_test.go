//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/gpugraft/gpugraft/hack/lab"
)

func TestAlertsAndDashboardUseOnlyWhatTheDriverExports(t *testing.T) {
	queries := slices.Concat(queriesOf(t, "alerts.yaml"), queriesOf(t, "dashboard.json"))
	s := begin(t)
	s.run("measured", "gpu")
	driver := s.driver()
	s.eventually(func(ctx context.Context) error {
		scrape, err := driver.get(ctx, "/metrics")
		if err != nil {
			return err
		}
		for _, query := range queries {
			if lacking := lacks(scrape, query); len(lacking) > 0 {
				err = errors.Join(err, fmt.Errorf("the scrape lacks %v, for %s", lacking, query))
			}
		}
		return err
	})
}

func TestPrometheusScrapesAsTheManualSaysAndAnswersEachPanel(t *testing.T) {
	s := beginBeside(t)
	s.undo(reinstall)
	gpu := s.useGPUs("A100-80GB:2").GPUs[0]
	s.upgrade("--wait", "--set", "shares=memory")
	s.enforcedBy(gpu, "watchdog")
	config := regexp.MustCompile("(?s)scrape_configs:.*?\n```").FindString(s.read("docs/monitoring.md"))
	config = strings.NewReplacer("```", "", "- role: pod", "- role: pod\n        kubeconfig_file: "+adminConfig).Replace(config)
	s.beside(`mount -t tmpfs none /mnt; cd /mnt; printf %s "$1" >prometheus.yml; printf %s "$2" >alerts.yaml; exec prometheus --web.listen-address=127.0.0.1:8080`,
		config+"global: {scrape_interval: 1s, evaluation_interval: 1s}\nrule_files: [alerts.yaml]", s.read("deploy/helm/gpugraft/files/alerts.yaml"))
	s.answer(`count(up{node="` + lab.NodeName + `"} == 1) == 2`) // The driver and the standby.

	s.template("share", shareOf("10Gi"))
	s.start(pod("worker", container("main", uses("8192 busy"), "share")))
	s.start(pod("greedy", container("main", uses("12288"), "share")))
	assert.Contains(t, s.answer(`ALERTS{alertstate="firing"}`), "GpugraftShareExceeded")
	s.answer(`count(ALERTS{alertstate="firing"}) == 1`)
	for _, query := range queriesOf(t, "dashboard.json") {
		query = strings.NewReplacer("$node", lab.NodeName, "$__rate_interval", "5m").Replace(query)
		if strings.Contains(query, "gpu_fault") || strings.Contains(query, "damaged") { // A sound node has nothing to show there.
			query = strings.TrimSuffix(strings.TrimSuffix(query, " == 1"), " > 0")
		}
		t.Logf("%s\n%.600s", query, s.answer(query))
	}
	rules, err := httpGet(t.Context(), "127.0.0.1", "/api/v1/rules")
	require.NoError(t, err)
	assert.Equal(t, len(queriesOf(t, "alerts.yaml")), strings.Count(rules, `"health":"ok"`), rules)
}

// answer waits until Prometheus has a series for a query.
func (s scenario) answer(query string) (text string) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) (err error) {
		if text, err = httpGet(ctx, "127.0.0.1", "/api/v1/query?query="+url.QueryEscape(query)); err == nil && !strings.Contains(text, `"metric":`) {
			err = fmt.Errorf("%s finds nothing", query)
		}
		return err
	})
	return text
}

// queriesOf returns the PromQL in one of the chart's files. Both formats keep it under the key expr.
func queriesOf(t *testing.T, name string) (queries []string) {
	t.Helper()
	text, err := os.ReadFile("../../deploy/helm/gpugraft/files/" + name)
	require.NoError(t, err)
	text, err = yaml.ToJSON(text)
	require.NoError(t, err)
	for _, match := range regexp.MustCompile(`"expr":\s*("(?:[^"\\]|\\.)*")`).FindAllSubmatch(text, -1) {
		query, err := strconv.Unquote(string(match[1]))
		require.NoError(t, err)
		queries = append(queries, query)
	}
	require.NotEmpty(t, queries, name)
	return queries
}

// lacks lists the series, labels and label values that a query names and a scrape does not have.
func lacks(scrape, query string) (lacking []string) {
	var (
		grouping = regexp.MustCompile(`\b(?:by|without|on|ignoring|group_left|group_right) ?\(([^)]*)\)`)
		noSeries = regexp.MustCompile(`\w+\s*\(|\[[^\]]*\]|\b(?:and|or|unless|bool)\b`)
		selector = regexp.MustCompile(`\b([a-zA-Z_][\w:]*)(?:\{([^}]*)\})?`)
		matcher  = regexp.MustCompile(`(\w+)(=~|!~|!=|=)"[^"]*"`)
	)
	// Prometheus adds the labels job and node, and the series up.
	has := func(samples, label, text string) bool {
		return label == "job" || label == "node" || strings.Contains(samples, "{"+text) || strings.Contains(samples, ","+text)
	}
	var selected strings.Builder
	for _, series := range selector.FindAllStringSubmatch(noSeries.ReplaceAllString(grouping.ReplaceAllString(query, ""), " "), -1) {
		name := series[1]
		if name == "up" {
			continue
		}
		samples := strings.Join(regexp.MustCompile(`(?m)^`+name+`[{ ].*`).FindAllString(scrape, -1), "\n")
		if samples == "" {
			lacking = append(lacking, name)
		}
		for _, match := range matcher.FindAllStringSubmatch(series[2], -1) {
			text := match[1] + "="
			if match[2] == "=" {
				text = match[0]
			}
			if !has(samples, match[1], text) {
				lacking = append(lacking, name+"{"+text+"}")
			}
		}
		selected.WriteString(samples)
	}
	for _, group := range grouping.FindAllStringSubmatch(query, -1) {
		for label := range strings.FieldsSeq(strings.ReplaceAll(group[1], ",", " ")) {
			if !has(selected.String(), label, label+"=") {
				lacking = append(lacking, "the label "+label)
			}
		}
	}
	return lacking
}
