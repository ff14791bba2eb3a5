package claims

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

func limitedPod(name string, limit corev1.ResourceName, amount string) *corev1.Pod {
	pod := newPod(name)
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{limit: resource.MustParse(amount)}
	return pod
}

func TestLimitThatNothingServesIsRefused(t *testing.T) {
	for limit, refused := range map[corev1.ResourceName]bool{
		"nvidia.com/gpu": true, "nvidia.com/mig-1g.5gb": true, "example.com/gpu": true, "deviceclass.resource.kubernetes.io/gpu.nvidia.com": true,
		"deviceclass.resource.kubernetes.io/1g.5gb.mig.nvidia.com": true,
		"deviceclass.resource.kubernetes.io/nic":                   false, "nvidia.com/hostdev": false, "cpu": false,
	} {
		c := newCluster(t, func(c *cluster) { c.opts.ExtendedResourceName = "example.com/gpu" })
		c.addPod(limitedPod("pinned", limit, "1"))
		c.addPod(limitedPod("zero", limit, "0"))
		entitlement, _ := c.Entitlement(containerOf("pinned", "main"))
		assert.Equal(t, refused, entitlement.Unmet, limit)
		if refused {
			c.refuses(containerOf("pinned", "main"), "give it the nodeSelector kubernetes.io/hostname: node")
		} else {
			c.gets(containerOf("pinned", "main"))
		}
		c.gets(containerOf("pinned", "plain"))
		c.gets(containerOf("zero", "main"))
	}
}

func TestLimitIsRefusedThoughTheWatchHasNotSeenThePod(t *testing.T) {
	for _, neighbour := range []bool{false, true} {
		c := newCluster(t)
		if neighbour {
			c.runPod("neighbour", "gpu0")
		}
		c.set(func() { c.apiDown = true })
		c.restart()
		c.set(func() { c.apiDown = false })
		c.addPod(limitedPod("pinned", "nvidia.com/gpu", "1"))
		c.refuses(containerOf("pinned", "main"), "no GPU was allocated for that")
		c.gets(containerOf("pinned", "plain"))
	}
}

func TestStaticPodsLimitIsRefused(t *testing.T) {
	c := newCluster(t)
	c.addPod(limitedPod("static", "nvidia.com/gpu", "1"))
	static := containerOf("static", "main")
	static.Static, static.Pod.UID = true, "hash-of-its-file"
	c.refuses(static, "run it from a DaemonSet")
}

func TestPodKeepsWhatADevicePluginGaveIt(t *testing.T) {
	c := newCluster(t, func(c *cluster) { c.opts.HostRoot = t.TempDir() })
	dir := filepath.Join(c.opts.HostRoot, DevicePluginDir)
	require.NoError(t, os.MkdirAll(dir, 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "kubelet_internal_checkpoint"), []byte(`{"Data":{"PodDeviceEntries":[{"PodUID":"uid-theirs","ResourceName":"nvidia.com/gpu"}]}}`), 0o600))
	c.addPod(limitedPod("theirs", "nvidia.com/gpu", "1"))
	c.gets(containerOf("theirs", "main"))
}

func TestMisspeltRequestIsRefusedEvenAfterARestart(t *testing.T) {
	c := newCluster(t)
	require.NoError(t, c.tryPrepare(c.putClaim(newClaim("claim", []string{"gpus=gpu0"}, "pod"))))
	pod := newPod("pod", "claim")
	pod.Spec.Containers[0].Resources.Claims[0].Request = "gpu"
	c.addPod(pod)
	const message = `it asks for the request "gpu" of the claim claim, which has only ["gpus"]`
	c.refuses(containerOf("pod", "main"), message)
	c.set(func() { c.apiDown = true })
	c.restart()
	c.refuses(containerOf("pod", "main"), message)
	c.gets(containerOf("pod", "plain"))
}
