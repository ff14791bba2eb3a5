// Package hollow runs real driver processes on nodes that have no machine behind
// them. Each has simulated GPUs, and stand-ins for its kubelet and its runtime.
// The API server is the lab's, so a program that uses this runs on the lab's node.
package hollow

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/gpugraft/gpugraft/hack/lab"
)

const (
	// Driver is the DRA driver's name.
	Driver = "gpu.nvidia.com"
	// Label is on each hollow Node, and in the chart's nodeSelector.
	Label = "gpugraft.io/hollow"
	// Namespace is the one for workloads.
	Namespace = metav1.NamespaceDefault
	// Patience bounds a wait for something that is not being timed.
	Patience = 5 * time.Minute
)

// Cluster is the lab's, as its administrator.
type Cluster struct {
	kubernetes.Interface
	Config *rest.Config
	// Dir is on the lab's disk.
	Dir string
}

// Connect fails anywhere but on the lab's node.
func Connect() (*Cluster, error) {
	client, config, err := connect(lab.AdminKubeconfig)
	if err != nil {
		return nil, fmt.Errorf("this runs only in the lab, as hack/measure.sh starts it: %w", err)
	}
	dir, err := os.MkdirTemp("/var/lib", "h")
	return &Cluster{Interface: client, Config: config, Dir: dir}, err
}

func connect(kubeconfig string) (kubernetes.Interface, *rest.Config, error) {
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return nil, nil, err
	}
	config.QPS, config.ContentType = -1, runtime.ContentTypeProtobuf
	client, err := kubernetes.NewForConfig(config)
	return client, config, err
}

// AddNode creates a Node that is ready for pods.
func (c *Cluster) AddNode(ctx context.Context, name string) (*corev1.Node, error) {
	version, err := c.Discovery().ServerVersion()
	if err != nil {
		return nil, err
	}
	room := corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("96"), corev1.ResourceMemory: resource.MustParse("1Ti"), corev1.ResourcePods: resource.MustParse("250")}
	return c.CoreV1().Nodes().Create(ctx, &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{Label: "true", corev1.LabelOSStable: "linux", corev1.LabelHostname: name}},
		Status: corev1.NodeStatus{
			Capacity: room, Allocatable: room, NodeInfo: corev1.NodeSystemInfo{KubeletVersion: version.GitVersion},
			Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastHeartbeatTime: metav1.Now()}},
		},
	}, metav1.CreateOptions{})
}

// StartController runs `gpugraft controller` with the chart's account for it. It reaches the API server through server.
func (c *Cluster) StartController(ctx context.Context, binary string, server *rest.Config) (*Process, error) {
	kubeconfig := filepath.Join(c.Dir, "controller.kubeconfig")
	if err := c.writeKubeconfig(ctx, "gpugraft-controller", nil, server, kubeconfig); err != nil {
		return nil, err
	}
	return Spawn(ctx, filepath.Join(c.Dir, "controller.log"), nil, binary, "controller", "--namespace="+lab.Namespace, "--kubeconfig="+kubeconfig, "--http-address=127.0.0.1:0")
}

// writeKubeconfig has a token of one of the chart's accounts. A driver's is bound to its node, as in its pod.
func (c *Cluster) writeKubeconfig(ctx context.Context, account string, bound *authenticationv1.BoundObjectReference, server *rest.Config, path string) error {
	request, err := c.CoreV1().ServiceAccounts(lab.Namespace).CreateToken(ctx, account, &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{BoundObjectRef: bound}}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	return clientcmd.WriteToFile(clientapi.Config{
		Clusters:       map[string]*clientapi.Cluster{"lab": {Server: server.Host, CertificateAuthorityData: server.CAData}},
		AuthInfos:      map[string]*clientapi.AuthInfo{"lab": {Token: request.Status.Token}},
		Contexts:       map[string]*clientapi.Context{"lab": {Cluster: "lab", AuthInfo: "lab"}},
		CurrentContext: "lab",
	}, path)
}

func onNode(node string) metav1.ListOptions {
	return metav1.ListOptions{FieldSelector: resourceapi.ResourceSliceSelectorNodeName + "=" + node + "," + resourceapi.ResourceSliceSelectorDriver + "=" + Driver}
}

// Pool waits until a node's pool is complete, and returns its slices.
func (c *Cluster) Pool(ctx context.Context, node string) ([]resourceapi.ResourceSlice, error) {
	ctx, cancel := context.WithTimeout(ctx, Patience)
	defer cancel()
	changes, err := c.ResourceV1().ResourceSlices().Watch(ctx, onNode(node))
	if err != nil {
		return nil, err
	}
	defer changes.Stop()
	for range changes.ResultChan() {
		list, err := c.ResourceV1().ResourceSlices().List(ctx, onNode(node))
		if err != nil {
			return nil, err
		}
		if len(list.Items) > 0 && int64(len(list.Items)) == list.Items[0].Spec.Pool.ResourceSliceCount {
			return list.Items, nil
		}
	}
	return nil, fmt.Errorf("%s has published no complete pool", node)
}

// DropPool deletes a node's slices, as its kubelet would.
func (c *Cluster) DropPool(ctx context.Context, node string) error {
	return c.ResourceV1().ResourceSlices().DeleteCollection(ctx, metav1.DeleteOptions{}, onNode(node))
}
