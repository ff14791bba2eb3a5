# As a subchart, it also takes `enabled` for the dependency's condition, and heeds
# global.imageRegistry and global.imagePullSecrets.

image:
  # Where `make push` sent the image. The default is the name that `make image`
  # gives it, for an archive that is loaded on the nodes.
  repository: localhost/gpugraft
  # The chart's appVersion if empty.
  tag: ""
  # Pins the image, as sha256:...
  digest: ""
  # As in a pod.
  pullPolicy: IfNotPresent
# As in a pod.
imagePullSecrets: []

namespace:
  # Where the driver runs. If empty, that is the release's namespace, or
  # gpugraft for a release in default.
  name: ""
  # Create it, with the Pod Security label that it needs, unless it exists. It is never default or kube-*.
  create: true
  # Added to the namespace that is created.
  labels: {}
  # Added to it too.
  annotations: {}

# How nodes offer their GPUs: dra, or device-plugin, which serves limits from Kubernetes 1.30 and needs no DRA.
mode: dra

devicePlugin:
  # The config of NVIDIA's device plugin, for that mode: the text of its file, or as in its chart
  # the name of a ConfigMap in the driver's namespace or a map of files, and the default among those.
  #
  #   config: {name: time-slicing-config, default: any}
  config: null
  # For a config that has no flags.migStrategy: none, single or mixed. If empty, mixed wherever a GPU is in MIG mode.
  migStrategy: ""

nodeLabels:
  # Give GPU nodes the labels of GPU Feature Discovery, wherever that does not run.
  enabled: true

runtimeClass:
  # Create the RuntimeClass nvidia unless it exists, for pods that still name it.
  create: false
  # The runtime's default handler. That is crun on CRI-O from 1.31.
  handler: runc

# The name of NVIDIA's DRA driver, so that existing claims run unchanged.
driverName: gpu.nvidia.com

deviceClasses:
  # Create gpu.nvidia.com, mig.nvidia.com and the other DeviceClasses, unless they exist.
  create: true
  # The resource limit that asks for a whole GPU. Empty switches limits off, for MIG too.
  extendedResourceName: nvidia.com/gpu
  # The MIG profiles that get a class of their own, and a limit such as
  # nvidia.com/mig-1g.5gb. These are the A30's, A100's, H100's and H200's.
  migResources: [
    1g.6gb, 2g.12gb, 4g.24gb,
    1g.5gb, 2g.10gb, 3g.20gb, 4g.20gb, 7g.40gb,
    1g.10gb, 1g.20gb, 2g.20gb, 3g.40gb, 4g.40gb, 7g.80gb,
    1g.18gb, 1g.35gb, 2g.35gb, 3g.71gb, 4g.71gb, 7g.141gb]

mig:
  # The profiles to offer on demand, such as [1g.10gb, 3g.40gb]. All if empty.
  profiles: []
  # Offer Hopper and later GPUs both whole and in parts, and switch their MIG mode as needed.
  switchMode: false
  # Partitions to make where the cluster has no partitionable devices. The first
  # entry counts whose model's words are all in a GPU's product name.
  #
  #   - model: A100 80GB
  #     partitions: {1g.10gb: 2, 2g.20gb: 1, 3g.40gb: 1}
  layouts: []

# Offer each device in shares: "memory", or their number. Not at all if empty.
shares: ""

enforcement:
  # For a claim that uses more memory than its share: report, or stop its container. With none, the kernel sets no limit either.
  action: report

mps:
  # Run the DaemonSet gpugraft-mps, without which a claim for MPS is refused.
  enabled: true
  # Of its pod, which runs the daemons.
  resources:
    requests:
      cpu: 5m
      memory: 32Mi

standby:
  # Run the DaemonSet gpugraft-standby, which gives containers their GPUs while the driver is away.
  enabled: true
  # Of its pod.
  resources:
    requests:
      cpu: 5m
      memory: 16Mi

computeDomains:
  # Serve NVIDIA's ComputeDomain, for jobs that span nodes over NVLink.
  enabled: false
  # Who runs nvidia-imex: driverManaged, with the DaemonSet gpugraft-imex, or hostManaged, with the node's own service.
  imexMode: driverManaged
  # The command socket of that service.
  hostSocket: /etc/nvidia-imex/imex_ctrl.sock
  # The most nodes of one NVLink clique, under driverManaged.
  maxNodesPerClique: 18
  # Namespaces whose domains may have allocationMode All, which opens every tenant's channel.
  allChannelsNamespaces: []
  # Of the pod that runs nvidia-imex.
  resources:
    requests:
      cpu: 5m
      memory: 32Mi
  controller:
    # One of them leads.
    replicas: 2
    # As in a pod.
    nodeSelector:
      kubernetes.io/os: linux
    # As in a pod.
    tolerations: []
    # Of its pod.
    resources:
      requests:
        cpu: 10m
        memory: 64Mi

health:
  # Watch the GPUs for faults. That holds the kernel module until the node is drained.
  enabled: true
  # Have the pods of a GPU with a fault evicted. It takes device taints.
  evict: false
  # Reset and test a GPU whose fault needs that, once nothing holds it. For one
  # that needs a reboot, set the Node's condition GPURebootRequired.
  reset: false
  # XIDs that are no fault, beside those that applications cause.
  ignoredXIDs: []
  # How long after its last event a fault with no lasting sign clears. 0 for never.
  quietTime: 15m

# Indexes, UUIDs or PCI addresses of GPUs to leave out. For one node, there is
# also the annotation gpugraft.io/exclude-gpus.
excludeGPUs: []

claimStatus:
  # Write the UUIDs of each prepared claim's devices to its status.devices.
  enabled: true

guard:
  # Install the policies that keep a container from starting without its GPU. They are left out before Kubernetes 1.36.
  create: true
  # With namespace, they guard the namespaces labelled gpugraft.io/guard=enabled. With cluster, they also
  # guard the chart's classes and limits in all others, unless the label says disabled.
  scope: namespace
  # Further limits to guard, for DeviceClasses of your own, such as example.com/h100.
  extraResources: []

slicePolicy:
  # Install the policies that let each driver pod change only what belongs to its own node.
  create: true

viewerRole:
  # Create the ClusterRole gpugraft-viewer, which tenants need for kubectl gpugraft. It is bound to nobody.
  create: true

configPolicy:
  # Install the policy that refuses bad config in claims, templates and classes,
  # requests for less than 1Mi of memory, and monitors without admin access.
  create: true

monitoring:
  # Create a PodMonitor, which needs the Prometheus Operator.
  podMonitor: false
  # Create a PrometheusRule with the alerts, which needs it too.
  prometheusRule: false
  # Changes to its alerts, by name: enabled, expr, for, labels and annotations.
  #
  #   GpugraftHookSlow: {enabled: false}
  #   GpugraftGPUUnhealthy: {for: 5m, labels: {severity: critical}}
  alerts: {}
  # Create a ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # Also serve the usage metrics under the names and labels of dcgm-exporter.
  dcgmNames: false
  # Added to the PodMonitor, the rule and the ConfigMap, for the selectors of Prometheus and Grafana.
  labels: {}

criticalPodQuota:
  # Create the ResourceQuota without which GKE admits no system-node-critical pod.
  create: false

openshift:
  # The SecurityContextConstraints that the driver's pods are allowed and pinned to.
  scc: ""

toolkit:
  # Set NVIDIA_VISIBLE_DEVICES=void in containers with no claim. On a node that
  # still has NVIDIA's container toolkit, any pod can otherwise take every GPU.
  block: false
  # Namespaces whose pods need the toolkit, such as the GPU Operator's.
  exemptNamespaces: [kube-system, gpu-operator, nvidia-gpu-operator]

# Which of gdrcopy, gds and nvswitch any claim may ask for in its ClaimConfig.
allowedExtraDevices: []

power:
  # Which of powerLimitWatts and gpuClockMHz a claim may set in its ClaimConfig,
  # for a GPU that it has alone.
  allowed: []
  # The lowest power limit that a claim may set. 0 leaves that to the card.
  minWatts: 0
  # The highest. With 0 a claim can go above a limit that you have set, up to the card's.
  maxWatts: 0
  # The lowest GPU clock that a claim may set. 0 leaves that to the card.
  minClockMHz: 0
  # The highest. 0 leaves that to the card.
  maxClockMHz: 0

vfio:
  # Offer the GPUs that are bound to a VFIO driver, for virtual machines, as the
  # class vfio.gpu.nvidia.com.
  enabled: false
  # Offer the other GPUs that way too, and bind one to VFIO while a claim has it.
  # It takes partitionable devices.
  rebind: false

node:
  # The folder that holds the NVIDIA driver's files. Searched for if empty.
  driverRoot: ""
  # The kubelet's root folder.
  kubeletDir: /var/lib/kubelet
  # Takes the store and a copy of the driver's libraries. It must allow exec.
  stateDir: /var/lib/gpugraft
  # Takes the audit log.
  auditDir: /var/log/gpugraft
  # The runtime's NRI socket.
  nriSocket: /var/run/nri/nri.sock
  # Its CRI socket. If empty, those of k3s, k0s, CRI-O and containerd are tried.
  criSocket: ""

audit:
  # The size at which the audit log is rotated, at least 256Ki.
  maxFileSize: 20Mi
  # How many files to keep, from 2 to 100, the current one included.
  maxFiles: 5
  # Also write the records to the container's standard output.
  stdout: true

log:
  # The log goes to standard error, as text or json.
  format: text
  # One of debug, info, warn and error.
  level: info

# Further flags for `gpugraft run`. The standby gets them too.
extraArgs: []
# Further variables for the driver and the standby, as in a pod: [{name: HTTPS_PROXY, value: ...}].
# Those that the chart sets itself are refused.
extraEnv: []

# Of the driver's DaemonSet. If empty, new pods start on 10% of the nodes at a
# time, each beside the old one, so that no node is ever without a driver.
updateStrategy: {}

# Of the driver's container.
resources:
  requests:
    cpu: 50m
    memory: 64Mi
# As in a pod.
priorityClassName: system-node-critical
# As in a pod.
nodeSelector:
  kubernetes.io/os: linux
# As in a pod. GPU nodes carry all kinds of taints.
tolerations:
  - operator: Exists
# As in a pod.
affinity: {}
# For the driver's pods.
podAnnotations: {}
# For the pods of the driver, the standby, MPS, IMEX, the controller and helm test.
podLabels: {}
# For every object of the chart, and those pods. They cannot replace the DaemonSets' own.
commonLabels: {}

# Nodes that need other settings. Each entry gets a DaemonSet of its own, and a
# node belongs to the first one whose nodeSelector it matches. An entry may set
# mode, devicePlugin, image, node, mig, shares, enforcement, mps, standby,
# health, excludeGPUs, audit, log, toolkit, allowedExtraDevices, power, vfio,
# extraArgs, extraEnv, updateStrategy, resources, tolerations, podAnnotations
# and podLabels.
#
#   - name: k0s
#     nodeSelector: {example.com/distribution: k0s}
#     node: {kubeletDir: /var/lib/k0s/kubelet}
nodePools: []
