//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/util/yaml"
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
