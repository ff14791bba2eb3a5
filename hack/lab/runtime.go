package lab

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/sim"
)

// SandboxHandler is a runtime handler that has gVisor's name. runc stands behind it.
const SandboxHandler = "runsc"

// ContainerdConfig is its path on the lab's own node.
const ContainerdConfig = home + "/etc/containerd.toml"

// simStateMount stands for the kernel, which every container shares. It is
// writable in all of them, since the library decides who may change a card.
var simStateMount = specs.Mount{Source: SimHome, Destination: sim.RootMount, Type: "bind", Options: []string{"bind", "rw"}}

// containerRuntime is how the lab runs one runtime. NRI is left at its defaults, unless those have it off.
type containerRuntime struct {
	command, socket string
	configure       func(context.Context, *Lab, Options) error
	// load returns the command that imports an image archive.
	load func(archive string) []string
	// tag is a script that gives the image $0 the further name $1.
	tag string
}

const crioStore = "containers-storage:[vfs@/var/lib/containers/storage+/run/containers/storage]"

// TagCommand returns the command that gives one of the node's images a further name.
func (l *Lab) TagCommand(image, name string) []string {
	opts, _ := l.Options()
	return []string{"sh", "-c", runtimes[opts.Runtime].tag, image, name}
}

var runtimes = map[string]containerRuntime{
	"containerd": {
		command:   "containerd --config=" + ContainerdConfig,
		socket:    "/run/containerd/containerd.sock",
		configure: configureContainerd,
		tag:       `ctr --namespace=k8s.io images tag --force "$0" "$1"`,
		load: func(archive string) []string {
			return []string{"ctr", "--namespace=k8s.io", "images", "import", "--local", "--no-unpack", archive}
		},
	},
	"crio": {
		command:   "crio --config=" + home + "/etc/crio.conf --config-dir=",
		socket:    "/run/crio/crio.sock",
		configure: configureCRIO,
		tag:       `skopeo --insecure-policy copy --quiet "` + crioStore + `$0" "` + crioStore + `$1"`,
		load: func(archive string) []string {
			// skopeo does not keep the name that is in the archive.
			return []string{"sh", "-c", `name=$(tar -xOf "$0" manifest.json | sed 's/.*"RepoTags":\["\([^"]*\)".*/\1/') &&
				skopeo --insecure-policy copy --quiet "docker-archive:$0" "` + crioStore + `$name"`, archive}
		},
	},
}

const containerdFormat = `version = 3
imports = []
# This plugin would make /opt/containerd on the host.
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.cri.v1.images"]
snapshotter = %q
pinned_images = {sandbox = "` + pauseImage + `"}

[plugins."io.containerd.cri.v1.runtime"]
# Root may lack CAP_SYS_RESOURCE.
restrict_oom_score_adj = true
cni = {bin_dirs = ["` + home + `/bin"], conf_dir = "` + home + `/etc/cni"}

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "` + home + `/etc/base-spec.json"
options = {BinaryName = %q}

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.` + SandboxHandler + `]
runtime_type = "io.containerd.runc.v2"
`

// containerd1Format says the same to containerd 1.7, and switches NRI on.
const containerd1Format = `version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.nri.v1.nri"]
disable = false

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "` + pauseImage + `"
restrict_oom_score_adj = true
cni = {bin_dir = "` + home + `/bin", conf_dir = "` + home + `/etc/cni"}

[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = %q

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "` + home + `/etc/base-spec.json"
options = {BinaryName = %q}

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.` + SandboxHandler + `]
runtime_type = "io.containerd.runc.v2"
`

// configureContainerd also gives every container the simulated kernel's state.
func configureContainerd(ctx context.Context, l *Lab, opts Options) error {
	format := containerdFormat
	if release, err := l.Version(ctx, "containerd"); err != nil {
		return err
	} else if release.Major() == 1 {
		format = containerd1Format
	}
	text, err := checkout.Output(exec.CommandContext(ctx, l.path("bin/ctr"), "oci", "spec"))
	if err != nil {
		return err
	}
	var spec specs.Spec
	if err := json.Unmarshal([]byte(text), &spec); err != nil {
		return fmt.Errorf("read containerd's default spec: %w", err)
	}
	spec.Process.Rlimits = nil // CRI drops them too, when it has no base spec.
	spec.Mounts = append(spec.Mounts, simStateMount)
	base, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	snapshotter := "overlayfs"
	var disk unix.Statfs_t
	if unix.Statfs(l.Dir, &disk) == nil && disk.Type == unix.OVERLAYFS_SUPER_MAGIC {
		snapshotter = "native" // An overlay cannot be the upper layer of another.
	}
	return checkout.WriteFiles(l.path("etc"), map[string]string{"containerd.toml": fmt.Sprintf(format, snapshotter, opts.ociRuntime()), "base-spec.json": string(base)})
}

const crioFormat = `[crio]
storage_driver = "vfs"

[crio.runtime]
cgroup_manager = "cgroupfs"
default_runtime = "runc"
pinns_path = %q
hooks_dir = []
# MKNOD is among containerd's defaults, and lets a test try the device cgroup.
default_capabilities = ["CHOWN", "DAC_OVERRIDE", "FSETID", "FOWNER", "SETGID", "SETUID", "SETPCAP", "NET_BIND_SERVICE", "KILL", "MKNOD"]

[crio.runtime.runtimes.runc]
runtime_path = "` + home + `/bin/` + RuncFront + `"
monitor_path = %q
monitor_cgroup = "pod"

[crio.runtime.runtimes.` + SandboxHandler + `]
runtime_path = "` + home + `/bin/` + RuncFront + `"
monitor_path = %[2]q
monitor_cgroup = "pod"

[crio.image]
pause_image = "` + pauseImage + `"
pause_command = "/usr/bin/pause"
signature_policy = "` + home + `/etc/policy.json"
signature_policy_dir = "/run/crio/policies"
namespaced_auth_dir = "/run/crio/auth"

[crio.network]
network_dir = "` + home + `/etc/cni"
plugin_dirs = ["` + home + `/bin"]
disable_hostport_mapping = true
`

func configureCRIO(_ context.Context, l *Lab, _ Options) error {
	programs := map[string]string{}
	for _, name := range []string{"crio", "pinns", "conmon", "skopeo"} {
		programs[name] = filepath.Join(home, "bin", name)
		if _, err := os.Stat(l.path("bin", name)); err != nil {
			if programs[name], err = exec.LookPath(name); err != nil {
				return fmt.Errorf("--runtime crio needs %s, in --bin-dir or on the PATH", name)
			}
		}
	}
	return checkout.WriteFiles(l.path("etc"), map[string]string{
		"crio.conf":   fmt.Sprintf(crioFormat, programs["pinns"], programs["conmon"]),
		"policy.json": `{"default": [{"type": "insecureAcceptAnything"}]}`,
	})
}
