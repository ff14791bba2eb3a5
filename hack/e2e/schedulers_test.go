//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
)

// Kueue runs without its webhooks, so each job is created suspended, as they would have it.
func TestKueueAdmitsQueuesAndPreemptsInBothModes(t *testing.T) {
	s := beginBeside(t)
	s.useGPUs("H100:4,A100+MIG:1")
	s.template("pair", devices(request("gpu", 2)))
	s.template("part", devices(partition("gpu", "3g.20gb")))
	s.beside(`mount -t tmpfs none /etc; certs=/etc/kueue/metrics/certs; mkdir -p $certs; cp /run/lab/etc/server.crt $certs/tls.crt; cp /run/lab/etc/server.key $certs/tls.key
		printf %s "$1" >/etc/kueue.yaml; exec kueue --config=/etc/kueue.yaml --feature-gates=VisibilityOnDemand=false`, s.read("deploy/examples/kueue/config.yaml")+`
internalCertManagement: {enable: false}
leaderElection: {leaderElect: false}
webhook: {certDir: /etc/kueue/metrics/certs}
integrations: {frameworks: [batch/job]}`)
	s.apply(s.read("deploy/examples/kueue/queues.yaml"))

	s.checkKueue("limit", withLimit(container("main", stay), 2), 2)
	s.checkKueue("template", container("main", stay, "pair"), 2)
	s.checkKueue("memory", container("main", stay, "part"), 1)
	s.devicePluginMode()
	s.allocatable("nvidia.com/gpu", 4)
	s.checkKueue("plugin", withLimit(container("main", stay), 2), 2)
}

// checkKueue takes a container that the queue has room for once, and the node twice.
func (s scenario) checkKueue(kind string, c corev1.Container, gpus int) {
	jobs := node.kube.BatchV1().Jobs(s.namespace)
	submit := func(name string, labels map[string]string) {
		spec := once(pod(name, c)).Spec
		for _, use := range c.Resources.Claims {
			spec.ResourceClaims = append(spec.ResourceClaims, corev1.PodResourceClaim{Name: use.Name, ResourceClaimTemplateName: &use.Name})
		}
		labels["kueue.x-k8s.io/queue-name"] = "team"
		require.NoError(s.t, create(s.t.Context(), jobs.Create, &batchv1.Job{
			ObjectMeta: metav1.ObjectMeta{Name: kind + "-" + name, Labels: labels}, Spec: batchv1.JobSpec{Suspend: new(true), Template: corev1.PodTemplateSpec{Spec: spec}},
		}))
	}
	runsAlone := func(name string) {
		var pods *corev1.PodList
		s.eventually(func(ctx context.Context) (err error) {
			if pods, err = node.kube.CoreV1().Pods(s.namespace).List(ctx, metav1.ListOptions{}); err == nil && (len(pods.Items) != 1 || pods.Items[0].Labels[batchv1.JobNameLabel] != kind+"-"+name) {
				err = fmt.Errorf("the job %s-%s does not have the only pod", kind, name)
			}
			return err
		})
		assert.Len(s.t, s.gpus(&pods.Items[0], "main"), gpus, kind)
	}
	submit("first", map[string]string{})
	runsAlone("first")
	submit("second", map[string]string{})
	s.shows("insufficient unused quota", "workloads.kueue.x-k8s.io")
	runsAlone("first")
	submit("urgent", map[string]string{"kueue.x-k8s.io/priority-class": "urgent"})
	runsAlone("urgent")
	s.event(kind+"-first", "Preempted")
	s.kubectl("--namespace", s.namespace, "delete", "jobs", "--all")
	s.kubectl("--namespace", s.namespace, "wait", "--for=delete", "--all", "workloads.kueue.x-k8s.io")
	require.NoError(s.t, s.clear(s.t.Context()))
}

// shows waits until some objects have a text.
func (s scenario) shows(text string, objects ...string) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) error {
		output, err := kubectl(ctx, "", append([]string{"--namespace", s.namespace, "get", "--output=json"}, objects...)...)
		if !strings.Contains(output, text) {
			return errors.Join(err, fmt.Errorf("no %q in %s", text, output))
		}
		return nil
	})
}

func TestVolcanoPlacesAGangWholeOrNotAtAll(t *testing.T) {
	s := beginBeside(t)
	s.devicePluginMode()
	gpus := len(s.kernel().GPUs)
	s.allocatable("nvidia.com/gpu", gpus)
	s.beside(`exec vc-scheduler --kubeconfig=$KUBECONFIG --leader-elect=false`)
	s.eventually(func(ctx context.Context) error { // Volcano's controller would open the queue.
		_, err := kubectl(ctx, "", "patch", "queues.scheduling.volcano.sh", "default", "--subresource=status", "--type=merge", `--patch={"status":{"state":"Open"}}`)
		return err
	})
	other := s.start(pod("other", withLimit(container("main", stay), 1)))
	s.apply(`{"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", "metadata": {"name": "gang"}, "spec": {"minMember": 2, "queue": "default"}}`)
	var gang []*corev1.Pod
	for i := range 2 {
		p := pod(fmt.Sprint("worker-", i), withLimit(container("main", stay), int64(gpus/2)))
		p.Annotations, p.Spec.SchedulerName = map[string]string{"scheduling.k8s.io/group-name": "gang"}, "volcano"
		p, err := node.kube.CoreV1().Pods(s.namespace).Create(t.Context(), p, metav1.CreateOptions{})
		require.NoError(t, err)
		gang = append(gang, p)
	}
	s.shows("1 Schedulable, 1 Unschedulable", "podgroups.scheduling.volcano.sh")
	assert.Empty(t, s.kubectl("--namespace", s.namespace, "get", "pods", "worker-0", "worker-1", "--output=jsonpath={.items[*].spec.nodeName}"))
	s.delete(other)
	first, second := s.gpus(gang[0], "main"), s.gpus(gang[1], "main")
	assert.Len(t, first, gpus/2)
	assert.Len(t, second, gpus/2)
	assert.NotContains(t, second, first[0])
}

// The autoscaler's provider kwok manages no node here. It only says which label marks a GPU node.
func TestAutoscalerAndKubeStateMetricsSeeTheGPUsOnlyInDevicePluginMode(t *testing.T) {
	s := beginBeside(t)
	s.labelled(map[string]string{"gpu.family": "hopper"})
	s.kubectl("--namespace", s.namespace, "create", "configmap", "kwok-provider-config", `--from-literal=config={"apiVersion": "v1alpha1", "readNodesFrom": "cluster",
		"nodegroups": {"fromNodeLabelKey": "kubernetes.io/os"}, "nodes": {"gpuConfig": {"gpuLabelKey": "nvidia.com/gpu.family", "availableGPUTypes": {"hopper": {}}}}}`)
	s.beside(`POD_NAMESPACE=$1 KWOK_PROVIDER_MODE=local exec cluster-autoscaler --cloud-provider=kwok --kubeconfig=$KUBECONFIG --namespace=$1 --leader-elect=false --scan-interval=1s --scale-down-enabled=false`, s.namespace)
	s.beside(`exec kube-state-metrics --kubeconfig=$KUBECONFIG --resources=nodes --host=127.0.0.1 --port=8080 --telemetry-port=18081`)
	readyNodes := func(count int) {
		s.shows(fmt.Sprintf(`ready: %d\n        suspended: 0\n        total: 1\n`, count), "configmap", "cluster-autoscaler-status")
	}
	readyNodes(0)

	s.devicePluginMode()
	readyNodes(1)
	s.eventually(func(ctx context.Context) error {
		want := fmt.Sprintf(`kube_node_status_allocatable{node=%q,resource="nvidia_com_gpu",unit="integer"} %d`, lab.NodeName, len(s.kernel().GPUs))
		if metrics, err := httpGet(ctx, "127.0.0.1", "/metrics"); !strings.Contains(metrics, want) {
			return errors.Join(err, errors.New("kube-state-metrics lacks "+want))
		}
		return nil
	})
}
