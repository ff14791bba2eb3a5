package main

import (
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestRequestsAreNamedAndWideOnesCaught(t *testing.T) {
	const dra = " /apis/resource.k8s.io/v1/"
	for request, want := range map[string]struct {
		call
		wide bool
	}{
		"GET /api/v1/pods?watch=true&fieldSelector=spec.nodeName%3Da": {call{"watch", "pods"}, false},
		"GET /api/v1/pods?watch=true&fieldSelector=spec.nodeName%3D":  {call{"watch", "pods"}, true},
		"GET /api/v1/namespaces/a/pods":                               {call{"list", "pods"}, true},
		"GET /api/v1/nodes/a":                                         {call{"get", "nodes"}, false},
		"GET" + dra + "resourceslices?fieldSelector=spec.driver%3Da":  {call{"list", "resourceslices"}, true},
		"POST" + dra + "resourceslices?dryRun=All":                    {call{"create (dry run)", "resourceslices"}, false},
		"PUT" + dra + "namespaces/a/resourceclaims/b/status":          {call{"update", "resourceclaims/status"}, false},
	} {
		method, target, _ := strings.Cut(request, " ")
		kind, wide := classify(httptest.NewRequestWithContext(t.Context(), method, target, nil))
		assert.Equal(t, want.call, kind, request)
		assert.Equal(t, want.wide, wide, request)
	}
}
