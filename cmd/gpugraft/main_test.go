package main

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/cmd/internal/service"
)

func TestBadSettingsAreNamed(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	for argument, message := range map[string]string{
		"--node-name=":                   "--node-name must be the name of this Node",
		"--driver-name=GPU":              "--driver-name must be a lower-case DNS name",
		"--state-dir=state":              `--state-dir must be an absolute path, not "state"`,
		"--cri-socket=unix:///run/x":     "with no scheme",
		"--log-format=xml":               `--log-format must be text or json, not "xml"`,
		"--log-level=loud":               "--log-level must be",
		"--audit-max-file-size=20MB":     `invalid argument "20MB" for "--audit-max-file-size"`,
		"--audit-max-file-size=20m":      "at least 262144 bytes",
		"--nvml-timeout=0s":              "--nvml-timeout must be above zero",
		"--nvml-scan-interval=1ms":       "at least 1s",
		"--allowed-extra-devices=gds,x":  `--allowed-extra-devices takes [gdrcopy gds nvswitch], not "x"`,
		"--refused-runtime-handlers=(":   "must be a regular expression",
		"--toolkit-namespaces=a, b":      "must be names of namespaces",
		"--mig-profiles=1g.5gb,1g5gb":    `--mig-profiles: "1g5gb" is not a MIG profile`,
		"--mig-layout=1g.5gb:2":          "must be MODEL=PROFILE:COUNT",
		"--mig-layout=A100=1g.5gb:9":     "8 partitions in all",
		"--shares=1":                     "from 2 to 1000",
		"--exclude-gpus=0,gpu-3":         `"gpu-3" is not a GPU's index`,
		"--health-quiet-time=-1s":        "must not be negative",
		"--kubeconfig=":                  "outside a pod, set --kubeconfig",
		"--kubeconfig=/absent/kube.yaml": "/absent/kube.yaml",
	} {
		root := newRootCommand()
		root.SetArgs([]string{"run", "--node-name=node", argument})
		assert.ErrorContains(t, root.Execute(), message, argument)
	}
}

func TestVariablesFillInForFlags(t *testing.T) {
	t.Setenv("GPUGRAFT_NODE_NAME", "from-variable")
	t.Setenv("GPUGRAFT_HOST_ROOT", "/loses")
	t.Setenv("GPUGRAFT_AUDIT_MAX_FILES", "many")
	var f runFlags
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	f.register(flags)
	require.NoError(t, flags.Parse([]string{"--host-root=/host"}))
	require.ErrorContains(t, applyEnvironment(flags), "GPUGRAFT_AUDIT_MAX_FILES")
	assert.Equal(t, "from-variable", f.nodeName)
	assert.Equal(t, "/host/run/nri/nri.sock", f.onNode(f.nriSocket))
}

func TestUnreadyDriverIsLiveAndGivesEveryReason(t *testing.T) {
	reasons := []error{errors.New("no module"), errors.New("no NRI")}
	handler := publicHandler(prometheus.NewRegistry(), func() error { return errors.Join(reasons...) })
	get := func(path string) *httptest.ResponseRecorder {
		response := httptest.NewRecorder()
		handler.ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, path, nil))
		return response
	}
	assert.Equal(t, http.StatusOK, get("/healthz").Code)
	assert.Equal(t, http.StatusServiceUnavailable, get("/readyz").Code)
	assert.Equal(t, "no module\nno NRI\n", get("/readyz").Body.String())
	assert.Contains(t, get("/metrics").Body.String(), "\ngpugraft_ready 0\n")
	assert.Equal(t, http.StatusNotFound, get("/status").Code, "what names pods stays off the network")
	clear(reasons)
	assert.Equal(t, http.StatusOK, get("/readyz").Code)
}

func TestFailingPartStopsTheOthersInOrderPastAStuckOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stopped, release := make(chan string, 2), make(chan struct{})
		defer close(release)
		part := func(name string, takes time.Duration) func(context.Context) error {
			return func(ctx context.Context) error { <-ctx.Done(); time.Sleep(takes); stopped <- name; return nil }
		}
		err := service.Run(t.Context(), time.Minute, part("first", time.Second),
			func(context.Context) error { <-release; return nil }, part("last", 0), func(context.Context) error { return io.EOF })
		require.ErrorIs(t, err, io.EOF)
		require.ErrorContains(t, err, "did not stop within 1m0s")
		assert.Equal(t, []string{"first", "last"}, []string{<-stopped, <-stopped})
	})
}
