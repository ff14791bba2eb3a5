package integration

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	clienttesting "k8s.io/client-go/testing"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/doctor"
	"github.com/gpugraft/gpugraft/internal/filelock"
	"github.com/gpugraft/gpugraft/internal/serving"
)

// ailment breaks one thing, and has the verdicts that must follow.
type ailment struct {
	cause    func(*clinic)
	verdicts []string
}

func causes(cause func(*clinic), verdicts ...string) ailment { return ailment{cause, verdicts} }

func treat(t *testing.T, ailments map[string]ailment) {
	t.Parallel()
	for name, a := range ailments {
		t.Run(name, func(t *testing.T) {
			c := newClinic(t)
			a.cause(c)
			c.expect(a.verdicts...)
		})
	}
}

// stage does what a running driver has done.
func (c *clinic) stage() {
	opts := c.gpus
	opts.Log = logrus.StandardLogger()
	require.NoError(c.t, gpu.NewManager(opts).Scan(c.t.Context()))
}

func (c *clinic) record(name, body string) {
	c.write(clinicState+"/"+name, fmt.Sprintf(`{"sha256":"%x","record":%s}`, sha256.Sum256([]byte(body)), body))
}

func (c *clinic) editNode(edit func(*corev1.Node)) {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node"}}
	edit(node)
	_, err := c.client.CoreV1().Nodes().Update(c.t.Context(), node, metav1.UpdateOptions{})
	require.NoError(c.t, err)
}

func (c *clinic) add(objects ...runtime.Object) {
	for _, object := range objects {
		require.NoError(c.t, c.client.Tracker().Add(object))
	}
}

func (c *clinic) refuse(verb, kind string, err error) {
	c.client.PrependReactor(verb, kind, func(clienttesting.Action) (bool, runtime.Object, error) { return true, nil, err })
}

var errForbidden = apierrors.NewForbidden(schema.GroupResource{}, "", errors.New("by RBAC"))

func TestDoctorPassesAHealthyNodeAndChangesNothing(t *testing.T) {
	for _, staged := range []bool{false, true} {
		t.Run(fmt.Sprint("staged=", staged), func(t *testing.T) {
			c := newClinic(t)
			if staged {
				c.stage()
			}
			c.record("claims/a.json", `{"version":1}`)
			c.write(clinicState+"/claims/.partial-1", "")
			require.NoError(t, os.Chtimes(c.path(clinicState+"/claims/.partial-1"), time.Time{}, time.Unix(1, 0)))
			c.write("/proc/driver/nvidia-nvswitch/devices/0000:05:00.0/", "")
			c.write("/proc/77/comm", "nv-fabricmanage\n")
			listing := func() (files []string) {
				require.NoError(t, filepath.Walk(c.Root, func(path string, info fs.FileInfo, err error) error {
					if err == nil && !info.IsDir() {
						path += info.ModTime().String()
					}
					files = append(files, path)
					return err
				}))
				return files
			}
			c.serve(serving.Driver, serving.Standby)
			before := listing()
			report, _ := c.examine()
			for _, result := range report.Checks {
				assert.Equal(t, doctor.OK, result.Status, "%s: %s", result.Name, result.Detail)
			}
			assert.Equal(t, before, listing())
			for _, action := range c.client.Actions() {
				if create, ok := action.(clienttesting.CreateActionImpl); ok {
					assert.Equal(t, []string{metav1.DryRunAll}, create.CreateOptions.DryRun)
				} else {
					assert.Contains(t, []string{"get", "list"}, action.GetVerb())
				}
			}
		})
	}
}

func TestDoctorDoesNotRegisterOverNRI(t *testing.T) {
	c := newClinic(t)
	listener := c.listen("/run/nri.sock")
	c.runtime.Socket = c.path("/run/nri.sock")
	c.expect("nri ok")
	connection, err := listener.Accept()
	require.NoError(t, err)
	defer connection.Close()
	sent, err := io.ReadAll(connection)
	require.NoError(t, err)
	assert.Empty(t, sent)
}

func TestDoctorFindsFaultsOfTheNVIDIADriver(t *testing.T) {
	unload := func(c *clinic) { require.NoError(c.t, c.Unload()) }
	upgrade := func(c *clinic) { c.Version = "535.1.02"; require.NoError(c.t, c.Load()) }
	inject := func(call string, fault sim.Fault) func(*clinic) {
		return func(c *clinic) { require.NoError(c.t, c.Inject(call, fault)) }
	}
	treat(t, map[string]ailment{
		"no card":       causes(func(c *clinic) { unload(c); c.remove("/sys/bus/pci") }, "kernel-modules skipped: no NVIDIA GPU", "nvml skipped", "fabric-manager skipped"),
		"no module":     causes(unload, "kernel-modules fail: modprobe", "driver-root skipped: kernel-modules, which failed"),
		"nouveau":       causes(func(c *clinic) { unload(c); c.write("/sys/module/nouveau/", "") }, "kernel-modules fail: blacklist nouveau"),
		"no UVM":        causes(func(c *clinic) { c.UVMMajor = 0; require.NoError(c.t, c.Load()) }, "kernel-modules fail: nvidia_uvm module is not loaded"),
		"no /proc":      causes(func(c *clinic) { c.remove("/proc") }, "kernel-modules fail: --host-root"),
		"wrong root":    causes(func(c *clinic) { c.stage(); c.gpus.DriverRoot = "/opt/none" }, "driver-root fail: node.driverRoot"),
		"other version": causes(upgrade, "driver-root fail: (only "+sim.DefaultVersion+")", "driver-root fail: reload the modules"),
		"staged only":   causes(func(c *clinic) { c.stage(); c.remove("/usr") }, "driver-root warn: only the staged copy", "nvml ok: 2 GPUs"),
		"no Fabric Manager": causes(func(c *clinic) {
			c.write("/proc/driver/nvidia-nvswitch/devices/0000:05:00.0/", "")
			c.write("/proc/1/comm", "systemd\n")
			c.listen("/run/nvidia-fabricmanager/socket").Close()
		}, "fabric-manager fail: systemctl enable"),
		"no room": causes(func(c *clinic) {
			var disk unix.Statfs_t
			require.NoError(c.t, unix.Statfs(c.Root, &disk))
			if err := os.Truncate(c.path("/usr/share/nvidia/nvoptix.bin"), int64(disk.Blocks)*disk.Bsize); err != nil {
				c.t.Skip("no file can be as large as this disk:", err)
			}
		}, "staging fail: MiB are free", "nvml skipped"),
		"staging blocked": causes(func(c *clinic) { c.write(clinicState+"/driver", "") }, "staging fail: not a directory"),
		"NVML crashes":    causes(inject("nvmlInit_v2", sim.Fault{Crash: true}), "nvml fail: NVML failed"),
		"NVML hangs": causes(func(c *clinic) {
			inject("nvmlInit_v2", sim.Fault{Delay: time.Hour})(c)
			c.gpus.ProbeTimeout = 300 * time.Millisecond
		}, "nvml fail: did not answer"),
		"MIG mode": causes(func(c *clinic) {
			c.GPUs, _ = sim.ParseGPUs("A100+MIG:2")
			require.NoError(c.t, c.Load())
		}, "nvml ok: 2 GPUs"),
		"lost GPU": causes(inject("nvmlDeviceGetHandleByIndex_v2.gpu1", sim.Fault{Error: sim.GPULost}), "nvml fail: 0000:1a:00.0 cannot be offered; GPU 1"),
	})
}

func TestDoctorFindsFaultsOfTheRuntime(t *testing.T) {
	const (
		nriTable      = "[plugins.'io.containerd.nri.v1.nri']\n"
		toolkitConfig = "/etc/nvidia-container-runtime/config.toml"
		closed        = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n"
	)
	noNRI := func(c *clinic) { c.runtime.Socket = c.path("/run/nri/nri.sock") }
	crio := func(c *clinic) { c.cri.name, c.cri.version = "cri-o", "1.37.0" }
	toolkit := func(fallback, program string) func(*clinic) {
		return func(c *clinic) {
			c.cri.config = fmt.Sprintf(`{"containerd": {"defaultRuntimeName": %q, "runtimes": {"runc": {}, "nvidia": {"options": {"BinaryName": %q}}}}}`, fallback, program)
		}
	}
	byDefault := toolkit("nvidia", "/usr/bin/nvidia-container-runtime")
	treat(t, map[string]ailment{
		"stopped":   causes(func(c *clinic) { c.stop[clinicCRI](); noNRI(c) }, "runtime fail: connection refused", "nri fail: Start the container runtime", "driver ok"),
		"elsewhere": causes(func(c *clinic) { c.remove(clinicCRI) }, "runtime fail: there is no socket"),
		"too old":   causes(func(c *clinic) { c.cri.version = "1.6.20~ds1" }, "runtime fail: too old"),
		"unknown":   causes(func(c *clinic) { c.cri.name = "docker" }, "runtime warn: neither"),
		"NRI off": causes(func(c *clinic) {
			noNRI(c)
			c.write("/etc/containerd/config.toml", nriTable+"  disable = true # for now\r\n")
		},
			"nri fail: /etc/containerd/config.toml has disable = true", "nri fail: disable = false"),
		"NRI off in CRI-O": causes(func(c *clinic) { noNRI(c); crio(c) }, "nri fail: enable_nri = true"),
		"NRI off in Talos": causes(func(c *clinic) {
			noNRI(c)
			c.write("/etc/os-release", "NAME=\"Talos\"\nID=talos\nVERSION_ID=v1.13.0\n")
		}, "nri fail: /etc/cri/conf.d/20-customization.part"),
		"NRI off in Ubuntu": causes(func(c *clinic) { noNRI(c); c.write("/etc/os-release", "ID=ubuntu\nVARIANT_ID=talos\n") }, "nri fail: in containerd's config"),
		"NRI elsewhere": causes(func(c *clinic) {
			noNRI(c)
			c.listen("/run/other.sock")
			c.write("/etc/containerd/conf.d/nri.toml", nriTable+`socket_path = "/run/other.sock"`)
		}, "nri fail: --nri-socket here, to /run/other.sock"),

		"toolkit by default":   causes(byDefault, "toolkit fail: toolkit.block"),
		"toolkit as a handler": causes(toolkit("runc", "/usr/bin/nvidia-container-runtime"), "toolkit warn: handlers nvidia"),
		"toolkit's name alone": causes(toolkit("nvidia", "runc"), "toolkit ok: does not use"),
		"toolkit blocked":      causes(func(c *clinic) { byDefault(c); c.runtime.BlockToolkit = true }, "toolkit ok: block"),
		"toolkit closed":       causes(func(c *clinic) { byDefault(c); c.write(toolkitConfig, closed) }, "toolkit ok: = false"),
		"toolkit not closed":   causes(func(c *clinic) { byDefault(c); c.write(toolkitConfig, "#"+closed) }, "toolkit fail"),
		"toolkit in CRI-O": causes(func(c *clinic) {
			crio(c)
			c.cri.handlers = []*runtimeapi.RuntimeHandler{{Name: "crun"}, {Name: "nvidia"}}
			c.write("/etc/crio/crio.conf", "[crio.runtime]\ndefault_runtime = \"crun\"\n")
			c.write("/etc/crio/crio.conf.d/99-nvidia.conf", "[crio.runtime]\ndefault_runtime = \"nvidia\"\n")
		}, "toolkit fail: default runtime handler, nvidia"),
		"toolkit as a hook": causes(func(c *clinic) { crio(c); c.write("/run/containers/oci/hooks.d/oci-nvidia-hook.json", "{}") }, "toolkit fail: OCI hook"),
	})
}

func TestDoctorTellsAnAbsentDriverFromABrokenOne(t *testing.T) {
	const pod = "gpugraft-abcde"
	uninstall := func(c *clinic) { c.killDriver(); c.cri.sandboxes = nil; c.addPod("gpugraft-mps-abcde", "gpugraft-mps") }
	treat(t, map[string]ailment{
		"not installed": causes(func(c *clinic) { uninstall(c); c.remove(clinicState) }, "driver skipped: not installed", "registration skipped", "store ok", "nvml ok"),
		"gone with claims": causes(func(c *clinic) { uninstall(c); c.record("claims/a.json", `{"version":1}`) },
			"driver fail: 1 prepared claim"),
		"no image": causes((*clinic).killDriver, "driver fail: has not started", "registration fail: no socket"),
		"crash loop": causes(func(c *clinic) {
			c.killDriver()
			c.addRun(pod, "gpugraft", "old", 2)
			c.addRun(pod, "gpugraft", "bad \x1b[2J flag", 1)
		},
			`driver fail: run 2 of the pod gpugraft/gpugraft-abcde exited with status 1, after: bad \x1b[2J flag`, "registration fail"),
		"between crashes": causes(func(c *clinic) {
			c.killDriver()
			c.addRun(pod, "gpugraft", "panic", 2)
			c.addRun(pod, "gpugraft", "", 0)
		},
			"driver warn: just restarted", "registration fail"),
		"no control socket": causes(func(c *clinic) { c.stop[clinicControl]() }, "driver skipped: runs", "registration ok"),
		"unready":           causes(func(c *clinic) { c.unready = "one\ntwo" }, "driver fail: not ready: one; two"),

		"kubelet stopped":   causes(func(c *clinic) { c.stop[clinicPodResources]() }, "kubelet fail: Start the kubelet", "registration skipped"),
		"kubelet elsewhere": causes(func(c *clinic) { c.remove(clinicKubelet) }, "kubelet fail: not a kubelet's root folder"),
		"rejected": causes(func(c *clinic) { c.unready = "the kubelet has DRA switched off" },
			"registration fail: DynamicResourceAllocation=true", "driver fail"),
		"other name": causes(func(c *clinic) { c.registration.name = "gpu.example.com" }, "registration fail: registers as gpu.example.com"),
	})
}

func TestDoctorFindsWhatTheAPILacks(t *testing.T) {
	drop := func(edit func(*resourceapi.Device)) func(*clinic) {
		return func(c *clinic) {
			c.dryRuns(func(object runtime.Object) error {
				if slice, ok := object.(*resourceapi.ResourceSlice); ok {
					edit(&slice.Spec.Devices[0])
				}
				return nil
			})
		}
	}
	treat(t, map[string]ailment{
		"no way there": causes(func(c *clinic) { c.connect = func() (kubernetes.Interface, error) { return nil, nil } },
			"api skipped: --kubeconfig", "shares skipped", "rivals ok: not asked"),
		"down":         causes(func(c *clinic) { c.refuse("get", "version", unix.ECONNREFUSED) }, "api fail: connection refused", "dra skipped"),
		"refused":      causes(func(c *clinic) { c.refuse("get", "nodes", errForbidden) }, "api fail: refuses this account"),
		"unknown node": causes(func(c *clinic) { c.node = "other" }, "api fail: --node-name"),
		"old server":   causes(func(c *clinic) { c.discovery.FakedServerVersion.GitVersion = "v1.31.4-eks-1" }, "dra fail: too old"),
		"old kubelet": causes(func(c *clinic) { c.editNode(func(n *corev1.Node) { n.Status.NodeInfo.KubeletVersion = "v1.31.0" }) },
			"dra fail: kubelet, 1.31.0"),
		"DRA off":   causes(func(c *clinic) { c.discovery.Resources = c.discovery.Resources[1:] }, "dra fail: --runtime-config", "partitions skipped"),
		"beta DRA":  causes(func(c *clinic) { c.discovery.Resources[0].GroupVersion = "resource.k8s.io/v1beta1" }, "dra ok: v1beta1"),
		"counters":  causes(drop(func(d *resourceapi.Device) { d.ConsumesCounters = nil }), "partitions warn: mig.layouts"),
		"taints":    causes(drop(func(d *resourceapi.Device) { d.Taints = nil }), "device-taints warn: withdrawn"),
		"capacity":  causes(drop(func(d *resourceapi.Device) { d.AllowMultipleAllocations = nil }), "shares warn: DRAConsumableCapacity is off"),
		"limits":    causes((*clinic).dropExtendedResources, "extended-resources warn: nvidia.com/gpu limits"),
		"no rights": causes(func(c *clinic) { c.refuse("create", "*", errForbidden) }, "shares ok: may not try", "extended-resources ok: may not try"),
		"no rights on 1.34": causes(func(c *clinic) {
			c.refuse("create", "*", errForbidden)
			c.discovery.FakedServerVersion.GitVersion = "v1.34.3"
			c.add(&resourceapi.DeviceClass{ObjectMeta: metav1.ObjectMeta{Name: "gpu"}, Spec: resourceapi.DeviceClassSpec{ExtendedResourceName: new("nvidia.com/gpu")}})
		}, "partitions warn: off by default", "device-taints warn", "shares warn", "extended-resources ok: is on"),
		"no guard": causes(func(c *clinic) { c.discovery.Resources[1].APIResources = c.discovery.Resources[1].APIResources[:1] },
			"admission-policies warn: guard"),
		"no policies": causes(func(c *clinic) { c.discovery.Resources = c.discovery.Resources[:1] }, "admission-policies warn: slicePolicy.create"),
	})
}

func (c *clinic) dropExtendedResources() {
	c.dryRuns(func(object runtime.Object) error {
		if class, ok := object.(*resourceapi.DeviceClass); ok {
			class.Spec.ExtendedResourceName = nil
		}
		return nil
	})
}

func TestDoctorFindsRivals(t *testing.T) {
	const plugins = "/var/lib/kubelet/device-plugins/"
	treat(t, map[string]ailment{
		"device plugin": causes(func(c *clinic) { c.listen(plugins + "nvidia-gpu.sock") }, "rivals fail: nvidia-gpu.sock"),
		"dead plugin": causes(func(c *clinic) {
			c.listen(plugins + "nvidia-gpu.sock").Close()
			require.NoError(c.t, os.Chtimes(c.path(plugins+"nvidia-gpu.sock"), time.Time{}, time.Unix(1, 0)))
		}, "rivals ok"),
		"DRA driver": causes(func(c *clinic) { c.listen(clinicKubelet + "/plugins_registry/gpu.nvidia.com-reg.sock") }, "rivals fail: another DRA driver"),
		"allocatable": causes(func(c *clinic) {
			c.editNode(func(n *corev1.Node) {
				n.Status.Allocatable = corev1.ResourceList{"nvidia.com/gpu": resource.MustParse("2")}
			})
		}, "rivals fail: offers 2 nvidia.com/gpu"),
		"its slice": causes(func(c *clinic) {
			c.add(&resourceapi.ResourceSlice{ObjectMeta: metav1.ObjectMeta{Name: "theirs"}, Spec: resourceapi.ResourceSliceSpec{Driver: "gpu.nvidia.com", Devices: []resourceapi.Device{{Name: "gpu-0"}}}})
		}, "rivals fail: ResourceSlice theirs"),
		"its pod": causes(func(c *clinic) {
			c.write(plugins+"kubelet_internal_checkpoint", `{"Data": {"PodDeviceEntries": [{"PodUID": "uid", "ResourceName": "nvidia.com/gpu"}]}}`)
			c.add(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "old", UID: "uid"}})
		}, "rivals fail: pod team/old"),
	})
}

func TestDoctorNamesTheLabelThatPausesTheHealthWatch(t *testing.T) {
	treat(t, map[string]ailment{
		"left behind": causes(func(c *clinic) {
			c.editNode(func(n *corev1.Node) {
				n.Labels = map[string]string{"nvidia.com/gpu.deploy.dcgm": "paused-for-driver-upgrade"}
			})
		}, "health-watch warn: nvidia.com/gpu.deploy.dcgm=paused-for-driver-upgrade"),
	})
}

func TestDoctorFindsFaultsOfTheStoreAndTheAuditLog(t *testing.T) {
	treat(t, map[string]ailment{
		"damaged": causes(func(c *clinic) { c.write(clinicState+"/pods/a.json", "\x00\x00") }, "store fail: pods/a.json: damaged record"),
		"newer": causes(func(c *clinic) {
			c.write(clinicState+"/claims/a.json", "")
			c.record("claims/b.json", `{"version":99}`)
		},
			"store fail: 2 records cannot be used", "store fail: b.json: record in a newer format", "store fail: Run the release"),
		"healed":        causes(func(c *clinic) { c.write(clinicState+"/damaged/x.json", "") }, "store warn: set aside"),
		"store blocked": causes(func(c *clinic) { c.write(clinicState+"/claims", "") }, "store fail: not a directory"),

		"log blocked":     causes(func(c *clinic) { c.write(filepath.Dir(clinicAudit), "") }, "audit-log fail: node.auditDir"),
		"log is a folder": causes(func(c *clinic) { c.write(clinicAudit+"/", "") }, "audit-log fail: not a regular file"),
		"log locked": causes(func(c *clinic) {
			c.write(clinicAudit, "")
			release, err := filelock.Acquire(context.Background(), c.path("/clinic/log/.audit.jsonl.lock"))
			require.NoError(c.t, err)
			c.t.Cleanup(release)
		}, "audit-log fail: has held"),
	})
}

func TestDoctorLosesOneCheckToEachThingThatHangs(t *testing.T) {
	c := newClinic(t)
	c.limit = 5 * time.Second
	c.listen(clinicCRI)
	c.listen(clinicControl)
	silent := c.listen("/run/api.sock")
	c.connect = func() (kubernetes.Interface, error) {
		return kubernetes.NewForConfig(&rest.Config{Host: "http://api.invalid", Proxy: http.ProxyURL(nil), Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", silent.Addr().String())
		}})
	}
	c.expect("runtime fail: no answer within 5s", "api fail: no answer within 5s", "driver fail: Delete the driver's pod", "nvml ok", "nri ok", "store ok", "rivals ok")
}
