package deviceplugin

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/sirupsen/logrus/hooks/test"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpugraft/gpugraft/claims/internal/resources"
)

// kubelet watches each plugin that registers, and passes its first list on.
type kubelet struct {
	pluginapi.UnimplementedRegistrationServer
	t     *testing.T
	dir   string
	lists chan *pluginapi.ListAndWatchResponse
}

func (k *kubelet) Register(_ context.Context, request *pluginapi.RegisterRequest) (*pluginapi.Empty, error) {
	assert.False(k.t, request.GetOptions().GetPreStartRequired())
	connection, err := grpc.NewClient("unix://"+filepath.Join(k.dir, request.GetEndpoint()), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	k.t.Cleanup(func() { _ = connection.Close() })
	stream, err := pluginapi.NewDevicePluginClient(connection).ListAndWatch(k.t.Context(), &pluginapi.Empty{})
	if err != nil {
		return nil, err
	}
	list, err := stream.Recv()
	k.lists <- list
	return &pluginapi.Empty{}, err
}

func TestPluginRegistersAnewOnlyWhenTheKubeletHasLostIt(t *testing.T) {
	dir, err := os.MkdirTemp("", "plugin") // A socket's path is short.
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	log, _ := test.NewNullLogger()
	s := New(dir, func() *corev1.Node { return &corev1.Node{} }, log)
	defer s.stop(func(string, *plugin) bool { return true })
	offered := []resources.Resource{{Name: "nvidia.com/gpu", Devices: []resources.Device{{ID: "a", Healthy: true, NUMANode: 1}, {ID: "b", NUMANode: resources.NoNUMANode}}}}
	require.ErrorContains(t, s.serve(t.Context(), offered), "the kubelet has not registered nvidia.com/gpu")

	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", filepath.Join(dir, "kubelet.sock"))
	require.NoError(t, err)
	k, server := &kubelet{t: t, dir: dir, lists: make(chan *pluginapi.ListAndWatchResponse, 9)}, grpc.NewServer()
	pluginapi.RegisterRegistrationServer(server, k)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	registrations := func(want int) {
		t.Helper()
		_ = s.serve(t.Context(), offered)
		require.NoError(t, s.serve(t.Context(), offered))
		require.Len(t, k.lists, want)
	}
	registrations(1)
	registrations(1)
	require.NoError(t, os.Remove(filepath.Join(dir, "gpugraft-gpu.sock")))
	registrations(2)
	s.plugins["nvidia.com/gpu"].missedSince = time.Now().Add(-2 * missedLimit)
	registrations(3)

	devices := (<-k.lists).GetDevices()
	assert.Equal(t, []string{pluginapi.Healthy, pluginapi.Unhealthy}, []string{devices[0].GetHealth(), devices[1].GetHealth()})
	assert.EqualValues(t, 1, devices[0].GetTopology().GetNodes()[0].GetID())
	assert.Nil(t, devices[1].GetTopology())
}
