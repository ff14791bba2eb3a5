package main

import (
	"flag"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"

	"github.com/gpugraft/gpugraft/claims"
	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/nri"
)

var update = flag.Bool("update", false, "write the tables of docs/reference.md anew")

// TestReferenceIsGeneratedFromTheCode replaces the table under each heading, and keeps the text around it.
func TestReferenceIsGeneratedFromTheCode(t *testing.T) {
	const path = checkoutRoot + "docs/reference.md"
	page := read(t, path)
	for heading, rows := range map[string][][]string{"Chart values": valueRows(t), "Flags": flagRows(), "Metrics": metricRows(t), "Events": eventRows(t)} {
		var table strings.Builder
		for _, cells := range rows {
			assert.NotEmpty(t, cells[len(cells)-1], "%s has no description", cells[0])
			for _, cell := range cells {
				table.WriteString("| " + strings.ReplaceAll(cell, "|", `\|`) + " ")
			}
			table.WriteString("|\n")
		}
		place := regexp.MustCompile(`(?s)\n## ` + heading + `\n.*?\| --- \|\n((?:\|[^\n]*\n)*)`).FindStringSubmatchIndex(page)
		require.NotNil(t, place, heading)
		page = page[:place[2]] + table.String() + page[place[3]:]
	}
	if *update {
		require.NoError(t, os.WriteFile(path, []byte(page), 0o644))
	}
	assert.Equal(t, page, read(t, path), "run make manifests")
}

func code(text string) string {
	if slices.Contains([]string{"", `""`, "[]", "{}"}, text) {
		return ""
	}
	return "`" + text + "`"
}

func sentence(text string) string {
	return strings.ToUpper(text[:1]) + strings.TrimSuffix(text[1:], ".") + "."
}

func flagRows() (rows [][]string) {
	newRunCommand().Flags().VisitAll(func(f *pflag.Flag) {
		rows = append(rows, []string{code("--" + f.Name), code(f.DefValue), sentence(f.Usage)})
	})
	return rows
}

// valueRows describes each value by the comment above it, up to any example. A map with a comment counts as one value.
func valueRows(t *testing.T) (rows [][]string) {
	var root yaml.Node
	require.NoError(t, yaml.Unmarshal([]byte(read(t, checkoutRoot+"deploy/helm/gpugraft/values.yaml")), &root))
	var visit func(prefix string, fields *yaml.Node)
	visit = func(prefix string, fields *yaml.Node) {
		for pair := range slices.Chunk(fields.Content, 2) {
			name, value := prefix+pair[0].Value, pair[1]
			comment, _, _ := strings.Cut(pair[0].HeadComment, "\n#\n")
			if value.Kind == yaml.MappingNode && len(value.Content) > 0 && comment == "" {
				visit(name+".", value)
				continue
			}
			value.Style |= yaml.FlowStyle
			text, err := yaml.Marshal(value)
			require.NoError(t, err)
			if len(text) > 100 {
				text = fmt.Append(nil, len(value.Content), " entries")
			}
			rows = append(rows, []string{code(name), code(strings.TrimSpace(string(text))), strings.Join(strings.Fields(strings.ReplaceAll(comment, "#", "")), " ")})
		}
	}
	visit("", root.Content[0])
	return rows
}

// metricRows asks each part for the metrics that it registers.
func metricRows(t *testing.T) (rows [][]string) {
	registry := prometheus.NewRegistry()
	_, err := claims.New(claims.Options{Client: &kubernetes.Clientset{}, Metrics: registry, Enforcement: claims.ReportExcess, GPUs: &gpu.Manager{}, Domains: claims.Domains{Namespace: "gpugraft"}})
	require.NoError(t, err)
	claims.NewController(claims.ControllerOptions{Client: &kubernetes.Clientset{}, Dynamic: dynamic.New(nil), Metrics: registry})
	nri.New(nri.Options{Audit: &audit.Log{}, Metrics: registry, StandbyDir: t.TempDir()})
	publicHandler(registry, func() error { return nil })
	descriptions := make(chan *prometheus.Desc, 100)
	registry.Describe(descriptions)
	close(descriptions)
	for description := range descriptions {
		parts := regexp.MustCompile(`fqName: "(.*)", help: "(.*?)", .*variableLabels: \{(.*)\}\}`).FindStringSubmatch(description.String())
		require.NotNil(t, parts, description)
		rows = append(rows, []string{code(parts[1]), code(strings.ReplaceAll(parts[3], ",", "`, `")), parts[2]})
	}
	slices.SortFunc(rows, slices.Compare)
	return rows
}

func eventRows(t *testing.T) (rows [][]string) {
	file, err := parser.ParseFile(token.NewFileSet(), checkoutRoot+"internal/eventreason/eventreason.go", nil, parser.ParseComments)
	require.NoError(t, err)
	for node := range ast.Preorder(file) {
		if constant, ok := node.(*ast.ValueSpec); ok {
			rows = append(rows, []string{code(constant.Names[0].Name), strings.TrimSpace(constant.Comment.Text())})
		}
	}
	return rows
}
