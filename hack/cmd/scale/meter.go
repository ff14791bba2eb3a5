package main

import (
	"cmp"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"

	"k8s.io/client-go/rest"

	"github.com/gpugraft/gpugraft/hack/internal/figures"
)

// meter stands between the drivers and the API server, on loopback, and counts.
type meter struct {
	server *httptest.Server

	mu         sync.Mutex
	current    traffic
	violations map[string]bool
}

// call is a kind of request.
type call struct{ verb, resource string }

func (c call) writes() bool { return !slices.Contains([]string{"get", "list", "watch"}, c.verb) }

// tally counts bodies, as they are sent. What a watch brings counts when it comes.
type tally struct{ requests, bytes int }

type traffic map[call]tally

func (t traffic) sum(counts func(call) bool) (sum tally) {
	for kind, each := range t {
		if counts(kind) {
			sum.requests, sum.bytes = sum.requests+each.requests, sum.bytes+each.bytes
		}
	}
	return sum
}

func (t traffic) total() tally { return t.sum(func(call) bool { return true }) }

// print divides by the number of nodes, pods or node-minutes.
func (t traffic) print(units float64) {
	row := func(name string, each tally) {
		figures.Line(name, "%5.2f requests  %7.0f bytes", float64(each.requests)/units, float64(each.bytes)/units)
	}
	for _, kind := range slices.SortedFunc(maps.Keys(t), func(a, b call) int { return cmp.Compare(a.resource+a.verb, b.resource+b.verb) }) {
		row(kind.verb+" "+kind.resource, t[kind])
	}
	row("all", t.total())
}

func newMeter(upstream *rest.Config) (*meter, error) {
	target, urlErr := url.Parse(upstream.Host)
	transport, err := rest.TransportFor(rest.AnonymousClientConfig(upstream))
	if err = errors.Join(urlErr, err); err != nil {
		return nil, err
	}
	silent := log.New(io.Discard, "", 0) // A driver sees each failure itself.
	m := &meter{current: traffic{}, violations: map[string]bool{}}
	m.server = httptest.NewUnstartedServer(&httputil.ReverseProxy{
		Transport: transport, FlushInterval: -1, ErrorLog: silent,
		Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(target); m.arrive(r.In) },
		ModifyResponse: func(r *http.Response) error {
			kind, _ := classify(r.Request)
			r.Body = countedBody{r.Body, func(n int) { m.count(kind, tally{bytes: n}) }}
			return nil
		},
	})
	m.server.EnableHTTP2, m.server.Config.ErrorLog = true, silent
	m.server.StartTLS()
	return m, nil
}

// config leads a client through the meter.
func (m *meter) config() *rest.Config {
	return &rest.Config{Host: m.server.URL, TLSClientConfig: rest.TLSClientConfig{CAData: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: m.server.Certificate().Raw})}}
}

// classify also reports whether a request reads more than one node's objects.
func classify(r *http.Request) (kind call, wide bool) {
	path, query := strings.Split(strings.Trim(r.URL.Path, "/"), "/"), r.URL.Query()
	path = path[min(len(path), map[string]int{"api": 2, "apis": 3}[path[0]]):]
	if len(path) > 2 && path[0] == "namespaces" {
		path = path[2:]
	}
	if len(path) == 0 {
		return call{"get", "discovery"}, false
	}
	kind = call{map[string]string{"GET": "get", "POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}[r.Method], path[0]}
	switch {
	case len(path) > 2:
		kind.resource += "/" + path[2]
	case query.Has("dryRun"):
		kind.verb += " (dry run)"
	case kind.verb == "get" && len(path) == 1:
		if kind.verb = "list"; query.Get("watch") == "true" {
			kind.verb = "watch"
		}
		wide = !slices.ContainsFunc(strings.Split(query.Get("fieldSelector"), ","), func(term string) bool {
			field, value, _ := strings.Cut(term, "=")
			return value != "" && (field == "spec.nodeName" || field == "metadata.name")
		})
	}
	return kind, wide
}

func (m *meter) arrive(r *http.Request) {
	kind, wide := classify(r)
	m.count(kind, tally{requests: 1, bytes: int(max(0, r.ContentLength))})
	if wide {
		m.violate(fmt.Sprintf("a %s of %s takes in the whole cluster", kind.verb, kind.resource))
	}
}

func (m *meter) count(kind call, more tally) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.current[kind] = tally{m.current[kind].requests + more.requests, m.current[kind].bytes + more.bytes}
}

// take returns the traffic since the last call.
func (m *meter) take() traffic {
	m.mu.Lock()
	defer m.mu.Unlock()
	taken := m.current
	m.current = traffic{}
	return taken
}

func (m *meter) violate(rule string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.violations[rule] = true
}

// violation names the rules that a driver has broken.
func (m *meter) violation() (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, rule := range slices.Sorted(maps.Keys(m.violations)) {
		err = errors.Join(err, errors.New(rule))
	}
	return err
}

type countedBody struct {
	io.ReadCloser
	count func(int)
}

func (b countedBody) Read(data []byte) (int, error) {
	n, err := b.ReadCloser.Read(data)
	if n > 0 {
		b.count(n)
	}
	return n, err
}
