//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/internal/audit"
)

const ownConfig = `{"apiVersion":"gpugraft.io/v1alpha1","kind":"ClaimConfig"`

func TestGraphicsGetsItsFilesAndOnlyItsOwnGPU(t *testing.T) {
	s := begin(t)
	kernel := s.kernel()
	gpu := kernel.GPUs[2]
	s.template("third", withConfig(oneGPU(hasUUID(gpu.UUID)), ownConfig+`,"capabilities":["video"]}`))
	p := s.start(pod("graphics", withEnv(container("main", stay, "third"), "NVIDIA_DRIVER_CAPABILITIES= Graphics , typo"), container("plain", stay, "gpu")))

	s.prints(p, "main", `for file in /etc/vulkan/icd.d/* /usr/share/glvnd/egl_vendor.d/*; do
			env -i /usr/bin/dlopen-check $(sed 's/.*"library_path": "\([^"]*\)".*/\1/' $file)
		done
		env -i /usr/bin/dlopen-check $(cat /etc/OpenCL/vendors/nvidia.icd) libnvcuvid.so.1
		grep -o 'Devices", [^]]*' /etc/nvidia/nvidia-application-profiles-rc.d/*; echo /dev/dri/*; cat /dev/dri/card3`,
		"loaded libGLX_nvidia.so.0\nloaded libEGL_nvidia.so.0\nloaded libnvidia-opencl.so.1\nloaded libnvcuvid.so.1\n"+
			fmt.Sprintf("Devices\", %#x\n", 1<<gpu.Minor)+"/dev/dri/card3 /dev/dri/renderD130\ncat: can't open '/dev/dri/card3': No such device or address\n")
	s.prints(p, "main", fmt.Sprintf("mknod /dev/other c %d 128 && cat /dev/other", kernel.ExtraMajor), "cat: can't open '/dev/other': Operation not permitted\n")
	s.prints(p, "plain", "ls -d /dev/dri /etc/vulkan /usr/lib/libnvcuvid.so.1 /etc/OpenCL 2>/dev/null", "/etc/OpenCL\n")
	assert.Equal(t, "GPUSettingIgnored", s.event("graphics", `"typo", which is ignored`).Reason)
}

func TestExtraDevicesTakeAClassOrTheChart(t *testing.T) {
	s := begin(t)
	asks := withConfig(oneGPU(), ownConfig+`,"extraDevices":["gdrcopy"]}`)
	s.template("asks", asks)
	refused := s.start(pod("refused", container("main", stay, "asks")))
	s.event("refused", "neither the DeviceClass nor the chart's allowedExtraDevices allows gdrcopy")

	s.undo(func(ctx context.Context) error { return remove(ctx, node.dra.DeviceClasses().Delete, s.namespace, nil) })
	require.NoError(t, create(t.Context(), node.dra.DeviceClasses().Create, &resourceapi.DeviceClass{
		ObjectMeta: metav1.ObjectMeta{Name: s.namespace}, Spec: resourceapi.DeviceClassSpec{
			Selectors: selectors("device.driver == '" + driverName + "'"), Config: []resourceapi.DeviceClassConfiguration{{DeviceConfiguration: asks.Config[0].DeviceConfiguration}},
		},
	}))
	classy := oneGPU()
	classy.Requests[0].Exactly.DeviceClassName = s.namespace
	s.template("classy", classy)
	byClass, _ := s.run("by-class", "classy")
	gdrdrv := fmt.Sprintf("/dev/gdrdrv %d:0", s.kernel().ExtraMajor)
	assert.Contains(t, s.reports(byClass, "main", 1)[0].Nodes, gdrdrv)

	s.undo(reinstall)
	s.upgrade("--set=allowedExtraDevices={gdrcopy}")
	assert.Contains(t, s.reports(refused, "main", 1)[0].Nodes, gdrdrv)
	s.crash(byClass, "main")
	assert.Contains(t, s.reports(byClass, "main", 2)[1].Nodes, gdrdrv, "the store has kept it")
}

func TestVolumesAtTheDriversPlacesStayAsTheyAre(t *testing.T) {
	s := begin(t)
	main := withEnv(container("main", stay, "gpu"), "NVIDIA_DRIVER_CAPABILITIES=all")
	p := pod("volumes")
	for i, mount := range []corev1.VolumeMount{{MountPath: "/usr/local"}, {MountPath: "/usr/share", ReadOnly: true}, {MountPath: "/etc/vulkan"}, {MountPath: "/dev/dri"}, {MountPath: "/lib/firmware"}} {
		mount.Name = fmt.Sprint("volume-", i)
		main.VolumeMounts = append(main.VolumeMounts, mount)
		p.Spec.Volumes = append(p.Spec.Volumes, corev1.Volume{Name: mount.Name, VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}})
	}
	p.Spec.Containers = []corev1.Container{main}
	p = s.start(p)
	s.prints(p, "main", "find /usr/local /usr/share /etc/vulkan /dev/dri /lib/firmware/ -mindepth 1; touch /usr/local/mine; echo $LD_LIBRARY_PATH; "+bothWays,
		"/opt/gpugraft/nvidia/lib64\n"+nodesCUDA+nodesCUDA)
}

func TestClaimUnderASandboxedRuntimeIsRefused(t *testing.T) {
	s := begin(t)
	classes := node.kube.NodeV1().RuntimeClasses()
	s.undo(func(ctx context.Context) error { return remove(ctx, classes.Delete, s.namespace, nil) })
	require.NoError(t, create(t.Context(), classes.Create, &nodev1.RuntimeClass{ObjectMeta: metav1.ObjectMeta{Name: s.namespace}, Handler: lab.SandboxHandler}))
	p := pod("sandboxed", container("main", stay, "gpu"), container("plain", stay))
	p.Spec.RuntimeClassName = &s.namespace
	p = s.start(p)
	s.event("sandboxed", "its runtime handler runsc is a sandbox")
	s.reports(p, "plain", 1)
	assert.Empty(t, s.records(p, audit.Inject))
}

// With NVIDIA's runtime as the lab's default, this shows what the variable is worth.
func TestToolkitIsBlockedForContainersWithNoClaim(t *testing.T) {
	s := begin(t)
	exempt := s.sibling()
	opts, err := node.Options()
	require.NoError(t, err)
	const all = "NVIDIA_VISIBLE_DEVICES=all"
	// These write no reports, as the evidence knows of no toolkit.
	const idle = "trap 'exit 0' TERM; sleep 3600 & wait"
	byImage, byPod := s.from(container("image", idle), s.workload(), all), withEnv(container("pod", idle), all)
	byBoth, claiming := withEnv(container("both", idle), all), withEnv(container("claiming", idle, "gpu"), all)
	byBoth.Image, claiming.Image = byImage.Image, byImage.Image
	greedy := func(in scenario, name string, open bool) {
		p := in.start(pod(name, byImage, byPod, byBoth, claiming))
		for _, c := range p.Spec.Containers {
			want, gpus := "void", 0
			if c.Name == "claiming" {
				gpus = 1
			} else if open {
				want = "all"
				if opts.Toolkit != "" {
					gpus = len(s.kernel().GPUs)
				}
			}
			in.prints(p, c.Name, `echo ${NVIDIA_VISIBLE_DEVICES%,=}; cat /dev/nvidia[0-9]* 2>&1 | grep -c 'No such device'`, fmt.Sprintf("%s\n%d\n", want, gpus))
		}
	}
	greedy(s, "before", true)

	s.undo(reinstall)
	old := s.driver()
	s.upgrade("--wait", "--set=toolkit.block=true", "--set=toolkit.exemptNamespaces={"+exempt.namespace+"}")
	s.driver(old)
	greedy(s, "after", false)
	greedy(exempt, "exempt", true)

	s.standin("device-plugin", fmt.Sprint(rivalGPUs))
	s.allocatable("nvidia.com/gpu", rivalGPUs)
	if opts.Toolkit == "" { // Its CDI spec has no single GPUs.
		s.prints(s.start(pod("limit", withLimit(container("main", idle), 1))), "main", "echo $NVIDIA_VISIBLE_DEVICES | tr 0-9 N", "N\n")
	}
}
