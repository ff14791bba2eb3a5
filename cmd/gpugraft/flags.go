package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpugraft/gpugraft/claims"
	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/internal/doctor"
)

// usualCRISockets are tried in order. Plain containerd comes last, since a node
// with another runtime may also run one for Docker.
var usualCRISockets = []string{"/run/k3s/containerd/containerd.sock", "/run/k0s/containerd.sock", "/run/crio/crio.sock", "/run/containerd/containerd.sock"}

// runFlags are the settings of `gpugraft run`.
type runFlags struct {
	nodeName, podUID, daemonSet, driverName, kubeconfig string

	gpuFlags
	kubeletDir, nriSocket, criSocket string
	scanInterval, maxConnectWait     time.Duration

	allowedExtraDevices, toolkitNamespaces []string
	blockToolkit, stopOversized, standby   bool
	refusedHandlers, extendedResource      string

	auditLog      string
	auditFileSize resource.QuantityValue
	auditFiles    int
	auditStdout   bool

	mode         string
	devicePlugin claims.DevicePlugin
	nodeLabels   bool

	domainsNamespace, imexHostSocket string

	runDir, helper string
	offering       claims.Offering
	power          claims.PowerPolicy
	health         gpu.HealthOptions
	resetGPUs      bool
	vfio           gpu.VFIOOptions
	ignoredXIDs    []uint
	maxPause       time.Duration
	claimStatus    bool
	enforcement    string

	httpAddress string
	dcgmNames   bool
	logging     logFlags
}

func (f *runFlags) register(flags *pflag.FlagSet) {
	flags.SortFlags = false
	flags.StringVar(&f.nodeName, "node-name", "", "name of this Node (required)")
	flags.StringVar(&f.podUID, "pod-uid", "", "UID of the driver's own pod, which lets two instances serve the kubelet during a rollout")
	flags.StringVar(&f.daemonSet, "daemon-set", "", "NAMESPACE/NAME of the driver's DaemonSet, by whose size the first starts of many nodes are spread out")
	flags.StringVar(&f.driverName, "driver-name", "gpu.nvidia.com", "name of the DRA driver")
	flags.StringVar(&f.extendedResource, "extended-resource-name", "nvidia.com/gpu", "the limit that asks for a whole GPU; a container that has it and no GPU is refused")
	flags.StringVar(&f.kubeconfig, "kubeconfig", "", "kubeconfig file, in place of the pod's service account")

	flags.StringVar(&f.mode, "mode", doctor.DRAMode, "how the GPUs are offered: dra or device-plugin")
	flags.StringVar(&f.devicePlugin.ConfigDir, "device-plugin-configs", "", "folder with config files of NVIDIA's device plugin, for device-plugin mode")
	flags.StringVar(&f.devicePlugin.DefaultConfig, "device-plugin-default-config", "", "which of those is for a Node with no label nvidia.com/device-plugin.config")
	flags.StringVar(&f.devicePlugin.MIGStrategy, "mig-strategy", "", "none, single or mixed, for a config that has none; if empty, mixed wherever a GPU is in MIG mode")
	flags.BoolVar(&f.nodeLabels, "node-labels", false, "give the Node the labels of GPU Feature Discovery")
	flags.StringVar(&f.domainsNamespace, "compute-domains-namespace", "", "serve ComputeDomains, with the controller that runs in this namespace")
	flags.StringVar(&f.imexHostSocket, "imex-host-socket", "", "the node's path of the command socket of its own nvidia-imex service; if empty, gpugraft runs the daemon")

	f.gpuFlags.register(flags)
	flags.DurationVar(&f.scanInterval, "nvml-scan-interval", gpu.DefaultScanInterval, "time between looks at the GPUs while the kernel's files show no change; at least 1s")
	flags.StringVar(&f.kubeletDir, "kubelet-dir", "/var/lib/kubelet", "the kubelet's root folder; the same path here and on the node")
	flags.StringVar(&f.nriSocket, "nri-socket", "/var/run/nri/nri.sock", "the node's path of the runtime's NRI socket")
	flags.StringVar(&f.criSocket, "cri-socket", "", "the node's path of the runtime's CRI socket; searched for if empty")
	flags.DurationVar(&f.maxConnectWait, "nri-max-connect-wait", time.Hour, "how long graceful stops may put off connecting to the runtime")
	flags.BoolVar(&f.stopOversized, "nri-stop-oversized", true, "stop the containers of a pod whose size keeps the driver from connecting to the runtime")
	flags.BoolVar(&f.standby, "standby", false, "a standby runs on this node too: keep a record of the GPUs for it, and report whether it is connected")

	flags.StringSliceVar(&f.allowedExtraDevices, "allowed-extra-devices", nil, "which of gdrcopy, gds and nvswitch any claim may ask for")
	flags.StringSliceVar(&f.power.Allowed, "power-allowed", nil, "which of powerLimitWatts and gpuClockMHz a claim may set")
	flags.IntVar(&f.power.Watts.Min, "power-min-watts", 0, "the lowest power limit that a claim may set; 0 for the card's")
	flags.IntVar(&f.power.Watts.Max, "power-max-watts", 0, "the highest power limit that a claim may set; 0 for the card's")
	flags.IntVar(&f.power.ClockMHz.Min, "power-min-clock-mhz", 0, "the lowest GPU clock that a claim may set; 0 for the card's")
	flags.IntVar(&f.power.ClockMHz.Max, "power-max-clock-mhz", 0, "the highest GPU clock that a claim may set; 0 for the card's")
	flags.BoolVar(&f.blockToolkit, "block-toolkit", false, "set NVIDIA_VISIBLE_DEVICES=void in containers with no claim")
	flags.StringSliceVar(&f.toolkitNamespaces, "toolkit-namespaces", nil, "namespaces that --block-toolkit spares")
	flags.StringVar(&f.refusedHandlers, "refused-runtime-handlers", "kata|runsc|gvisor", "regular expression for the runtime handlers under which a claim is refused; empty for none")

	flags.StringVar(&f.runDir, "run-dir", defaultRunDir, runDirUsage)
	flags.StringVar(&f.helper, "helper", "", helperUsage)
	flags.StringSliceVar(&f.offering.MIGProfiles, "mig-profiles", nil, "the MIG profiles to offer on demand; all if empty")
	flags.StringArrayVar(&f.offering.MIGLayouts, "mig-layout", nil, "partitions for a cluster with no partitionable devices, as 'A100 80GB=1g.10gb:2,3g.40gb:1'; repeat it for each model")
	flags.BoolVar(&f.offering.SwitchMIGMode, "mig-switch-mode", false, "offer Hopper and later GPUs both whole and in parts, and switch their MIG mode as needed")
	flags.BoolVar(&f.vfio.Enabled, "vfio", false, "offer the GPUs that are bound to a VFIO driver, for virtual machines")
	flags.BoolVar(&f.vfio.Rebind, "vfio-rebind", false, "offer the other GPUs for virtual machines too, and bind one to VFIO while a claim has it")
	flags.StringVar(&f.offering.Shares, "shares", "", "offer devices in shares: memory, or their number")
	flags.StringVar(&f.enforcement, "enforcement-action", string(claims.ReportExcess), "what to do about a claim that uses more memory than its share: report, stop, or none for no watchdog and no kernel limit")
	flags.StringSliceVar(&f.offering.ExcludedGPUs, "exclude-gpus", nil, "indexes, UUIDs or PCI addresses of GPUs to leave out")
	flags.BoolVar(&f.health.Watch, "health-checks", true, "watch the GPUs for faults, which holds the kernel module until the node is drained")
	flags.BoolVar(&f.offering.EvictUnhealthy, "health-evict", false, "have the pods of a GPU with a fault evicted")
	flags.BoolVar(&f.resetGPUs, "health-reset", false, "reset and test a GPU whose fault needs that, and set the Node's condition GPURebootRequired for one that needs a reboot")
	flags.UintSliceVar(&f.ignoredXIDs, "health-ignored-xids", nil, "XIDs that are no fault, beside those that applications cause")
	flags.DurationVar(&f.health.QuietTime, "health-quiet-time", 15*time.Minute, "how long after its last event a fault with no lasting sign clears; 0 for never")
	flags.DurationVar(&f.maxPause, "health-max-pause", time.Minute, "how long the GPU Operator's paused-for label can pause the health watch while containers have GPUs")
	flags.BoolVar(&f.claimStatus, "claim-status", true, "write each prepared claim's status.devices")

	f.auditFileSize.Quantity = resource.MustParse("20Mi")
	flags.StringVar(&f.auditLog, "audit-log", "/var/log/gpugraft/audit.jsonl", "the audit log")
	flags.Var(&f.auditFileSize, "audit-max-file-size", "size at which the audit log is rotated; at least 256Ki")
	flags.IntVar(&f.auditFiles, "audit-max-files", 5, "audit files to keep, the current one included; from 2 to 100")
	flags.BoolVar(&f.auditStdout, "audit-stdout", true, "also write audit records to standard output")

	flags.StringVar(&f.httpAddress, "http-address", ":8080", "address for /healthz, /readyz and /metrics")
	flags.BoolVar(&f.dcgmNames, "dcgm-names", false, "also serve the usage metrics under dcgm-exporter's names and labels")
	f.logging.register(flags)
}

func (f *runFlags) validate() error {
	_, extrasErr := parseExtras("--allowed-extra-devices", f.allowedExtraDevices)
	setNamespace, setName, _ := strings.Cut(f.daemonSet, "/")
	_, handlersErr := regexp.Compile(f.refusedHandlers)
	return errors.Join(f.gpuFlags.validate(), extrasErr, f.offering.Validate(), f.power.Validate(), f.devicePlugin.Validate(), claims.Enforcement(f.enforcement).Validate(),
		check(f.mode == doctor.DRAMode || f.mode == doctor.DevicePluginMode, "--mode must be dra or device-plugin, not %q", f.mode),
		check(f.domainsNamespace == "" || isName(f.domainsNamespace), "--compute-domains-namespace must be the name of a namespace, not %q", f.domainsNamespace),
		check(f.imexHostSocket == "" || filepath.IsAbs(f.imexHostSocket), "--imex-host-socket must be an absolute path with no scheme, not %q", f.imexHostSocket),
		check(filepath.IsAbs(f.runDir), "--run-dir must be an absolute path, not %q", f.runDir),
		check(f.health.QuietTime >= 0, "--health-quiet-time must not be negative, as %s is", f.health.QuietTime.String()),
		check(f.health.Watch || !f.resetGPUs, "--health-reset needs %s, which notice the faults", "--health-checks"),
		check(f.vfio.Enabled || !f.vfio.Rebind, "--vfio-rebind needs %s", "--vfio"),
		check(!f.vfio.Enabled || f.mode == doctor.DRAMode, "--vfio needs --mode dra, not %q", f.mode),
		check(f.maxPause >= 0, "--health-max-pause must not be negative, as %s is", f.maxPause.String()),
		check(isName(f.nodeName), "--node-name must be the name of this Node, not %q", f.nodeName),
		check(isName(f.driverName) && len(f.driverName) <= resourceapi.DriverNameMaxLength,
			"--driver-name must be a lower-case DNS name of at most 63 characters, not %q", f.driverName),
		check(f.podUID == "" || isName(f.podUID), "--pod-uid must be a UID, not %q", f.podUID),
		check(f.daemonSet == "" || isName(setNamespace) && isName(setName), "--daemon-set must be NAMESPACE/NAME, not %q", f.daemonSet),
		check(filepath.IsAbs(f.kubeletDir), "--kubelet-dir must be an absolute path, not %q", f.kubeletDir),
		check(filepath.IsAbs(f.nriSocket), "--nri-socket must be an absolute path, not %q", f.nriSocket),
		check(f.criSocket == "" || filepath.IsAbs(f.criSocket), "--cri-socket must be an absolute path with no scheme, not %q", f.criSocket),
		check(filepath.IsAbs(f.auditLog), "--audit-log must be an absolute path, not %q", f.auditLog),
		check(f.maxConnectWait >= 0, "--nri-max-connect-wait must not be negative, as %s is", f.maxConnectWait.String()),
		check(f.scanInterval >= time.Second, "--nvml-scan-interval must be at least 1s, not %s", f.scanInterval.String()),
		check(handlersErr == nil, "--refused-runtime-handlers must be a regular expression, not %q", f.refusedHandlers),
		check(!slices.ContainsFunc(f.toolkitNamespaces, func(name string) bool { return !isName(name) }),
			"--toolkit-namespaces must be names of namespaces, not %q", strings.Join(f.toolkitNamespaces, ",")),
	)
}

// handlers returns nil if none is refused.
func (f *runFlags) handlers() *regexp.Regexp {
	if f.refusedHandlers == "" {
		return nil
	}
	return regexp.MustCompile(f.refusedHandlers)
}

func (f *runFlags) imex() gpu.IMEXOptions {
	return gpu.IMEXOptions{Enabled: f.domainsNamespace != "", HostSocket: withoutVarRun(f.imexHostSocket)}
}

// standbyDir is empty where there is no standby.
func (f *runFlags) standbyDir() string {
	if !f.standby {
		return ""
	}
	return f.runDir
}

// criSockets returns the sockets to try, as this process sees them.
func (f *runFlags) criSockets() []string {
	candidates := usualCRISockets
	if f.criSocket != "" {
		candidates = []string{f.criSocket}
	}
	var sockets []string
	for _, socket := range candidates {
		sockets = append(sockets, f.onNode(socket))
	}
	return sockets
}

// onNode returns where this process sees a socket of the node.
func (f *runFlags) onNode(socket string) string {
	return filepath.Join(f.hostRoot, withoutVarRun(socket))
}

// withoutVarRun avoids an absolute link to /run, which would lead out of the host root.
func withoutVarRun(path string) string {
	if rest, ok := strings.CutPrefix(path, "/var/run/"); ok {
		return "/run/" + rest
	}
	return path
}

// applyEnvironment gives each flag that is not on the command line the value
// of its variable: GPUGRAFT_NODE_NAME for --node-name.
func applyEnvironment(flags *pflag.FlagSet) error {
	var problems []error
	flags.VisitAll(func(flag *pflag.Flag) {
		name := "GPUGRAFT_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		if value := os.Getenv(name); value != "" && !flag.Changed {
			if err := flags.Set(flag.Name, value); err != nil {
				problems = append(problems, fmt.Errorf("%s: %w", name, err))
			}
		}
	})
	return errors.Join(problems...)
}
