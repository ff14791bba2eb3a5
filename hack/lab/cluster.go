package lab

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"maps"
	"net"
	"strings"

	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
)

// The components that tests stop and start.
const (
	APIServer = "kube-apiserver"
	Kubelet   = "kubelet"
	Runtime   = "runtime"
)

// identities maps each kubeconfig to its user and group. Each component has
// its usual one, so that RBAC and the Node authorizer work as in a real cluster.
var identities = map[string]string{
	"admin":                   "admin,admin,system:masters",
	"kube-scheduler":          "system:kube-scheduler,kube-scheduler",
	"kube-controller-manager": "system:kube-controller-manager,kube-controller-manager",
}

const kubeconfigFormat = `apiVersion: v1
kind: Config
clusters: [{name: lab, cluster: {server: "https://%s", certificate-authority-data: %s}}]
users: [{name: lab, user: {token: %s}}]
contexts: [{name: lab, context: {cluster: lab, user: lab}}]
current-context: lab
`

// Only the kubelet's longest waits are cut, so that tests of restarts and retries take seconds.
const kubeletFormat = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://%s
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
staticPodPath: /var/lib/kubelet/manifests
volumePluginDir: /var/lib/kubelet/volume-plugins
resolvConf: ""
maxPods: 250
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100
`

// shortBackOff takes Kubernetes 1.32.
const shortBackOff = `featureGates: {KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 2s}
`

// kubeletOffTheHost keeps a kubelet that shares the host's kernel from changing or minding the host.
const kubeletOffTheHost = `cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
evictionHard: {memory.available: 1Mi}
syncFrequency: 5s
nodeStatusUpdateFrequency: 2s
`

// kubeletInAGuest measures no disk usage, which would take much of an emulated processor.
const kubeletInAGuest = `cgroupDriver: systemd
syncFrequency: 15s
localStorageCapacityIsolation: false
volumeStatsAggPeriod: -1s
`

// As on a hardened cluster, a namespace has to ask for privileged pods.
const admissionConfig = `apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: PodSecurity
    configuration: {apiVersion: pod-security.admission.config.k8s.io/v1, kind: PodSecurityConfiguration, defaults: {enforce: baseline}}
`

const cniFormat = `{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "ptp", "ipam": {
  "type": "host-local", "subnet": %q, "routes": [{"dst": "0.0.0.0/0"}], "dataDir": "/run/cni"}}]}
`

// configureCluster writes the keys and the config files of Kubernetes.
func (l *Lab) configureCluster(opts Options) error {
	certificate, key, err := cert.GenerateSelfSignedCertKey("kubernetes.default.svc", []net.IP{net.ParseIP(apiAddress)}, nil)
	if err != nil {
		return err
	}
	_, authority := pem.Decode(certificate) // The server's certificate comes first.
	accountKey, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return err
	}
	kubelet, users := kubeletOffTheHost, maps.Clone(identities)
	if opts.VM {
		kubelet = kubeletInAGuest
	}
	if opts.Kubernetes != "1.30" {
		kubelet += shortBackOff
	}
	nodes := l.nodes(opts)
	for _, n := range nodes {
		users[n.Name] = "system:node:" + n.Name + ",kubelet-" + n.Name + ",system:nodes"
	}
	files := map[string]string{
		"etc/server.crt":                    string(certificate),
		"etc/ca.crt":                        string(authority),
		"etc/server.key":                    string(key),
		"etc/accounts.key":                  string(accountKey),
		"etc/kubelet.yaml":                  fmt.Sprintf(kubeletFormat, runtimes[opts.Runtime].socket) + kubelet,
		"etc/admission.yaml":                admissionConfig,
		"etc/cni/lab.conflist":              fmt.Sprintf(cniFormat, nodes[0].podRange()),
		"var/lib/kubelet/manifests/":        "",
		"var/lib/kubelet/plugins_registry/": "",
	}
	for name, identity := range users {
		token := rand.Text()
		files["etc/tokens.csv"] += token + "," + identity + "\n"
		files["etc/"+name+".kubeconfig"] = fmt.Sprintf(kubeconfigFormat, apiAddress, base64.StdEncoding.EncodeToString(authority), token)
	}
	return checkout.WriteFiles(l.Dir, files)
}

// draFlags returns what a release needs to have DRA: a flag for every component,
// and one for the API server. Each alpha feature that a test uses is switched on.
func (l *Lab) draFlags(ctx context.Context, opts Options) (gates, apis string, err error) {
	server, err := l.Version(ctx, APIServer)
	if err != nil {
		return "", "", err
	}
	minor := server.Minor()
	switch minor {
	case 32:
		gates, apis = " --feature-gates=DynamicResourceAllocation=true,DRAAdminAccess=true", " --runtime-config=resource.k8s.io/v1beta1=true"
	case 33:
		gates = " --feature-gates=DynamicResourceAllocation=true,DRAAdminAccess=true,DRAPrioritizedList=true"
		apis = " --runtime-config=resource.k8s.io/v1beta1=true,resource.k8s.io/v1beta2=true"
	case 34, 35:
		gates = " --feature-gates=DRAPartitionableDevices=true,DRADeviceTaints=true,DRAConsumableCapacity=true"
		apis = " --runtime-config=resource.k8s.io/v1alpha3=true" // With device taints, the scheduler waits for it.
	}
	if opts.NoDRA {
		gates, apis = "", ""
	}
	if !opts.VM && (minor == 33 || minor == 34) {
		// With no cgroup for each pod, a kubelet that inherits pods crashes in this code.
		gates += " --feature-gates=InPlacePodVerticalScaling=false"
	}
	return gates, apis, nil
}

func (n *Node) kubeletCommand() string {
	return fmt.Sprintf("kubelet --config=%[1]s/etc/kubelet.yaml --kubeconfig=%[1]s/etc/%s.kubeconfig --node-ip=%s", home, n.Name, n.address())
}

// writeCommands writes the command line of each process that the node runs.
func (l *Lab) writeCommands(ctx context.Context, opts Options) error {
	gates, apis, err := l.draFlags(ctx, opts)
	if err != nil {
		return err
	}
	const etc = home + "/etc/"
	lines := map[string]string{
		"etcd": "etcd --data-dir=/var/lib/etcd --unsafe-no-fsync --log-level=warn",
		APIServer: "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --secure-port=443 --advertise-address=" + nodeAddress +
			" --service-cluster-ip-range=10.96.0.0/24 --tls-cert-file=" + etc + "server.crt --tls-private-key-file=" + etc + "server.key" +
			" --kubelet-preferred-address-types=InternalIP --admission-control-config-file=" + etc + "admission.yaml" + apis +
			" --token-auth-file=" + etc + "tokens.csv --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --allow-privileged" +
			" --service-account-issuer=https://kubernetes.default.svc --service-account-key-file=" + etc + "accounts.key" +
			" --service-account-signing-key-file=" + etc + "accounts.key",
		"kube-scheduler": "kube-scheduler --kubeconfig=" + etc + "kube-scheduler.kubeconfig --leader-elect=false --secure-port=0",
		"kube-controller-manager": "kube-controller-manager --kubeconfig=" + etc + "kube-controller-manager.kubeconfig --leader-elect=false --secure-port=0" +
			" --use-service-account-credentials --root-ca-file=" + etc + "ca.crt --flex-volume-plugin-dir=/var/lib/kubelet/volume-plugins",
	}
	for _, n := range l.nodes(opts) {
		if n.VM {
			lines[n.Name] = "lab " + GuestCommand + " " + n.Name
		} else {
			lines[Kubelet], lines[Runtime] = n.kubeletCommand(), runtimes[opts.Runtime].command
		}
	}
	for name := range lines {
		if strings.HasPrefix(name, "kube") {
			lines[name] += gates
		}
	}
	return checkout.WriteFiles(l.path("etc/commands"), lines)
}
