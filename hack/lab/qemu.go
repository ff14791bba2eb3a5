package lab

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/sim"
)

const (
	// GuestCommand is the argument with which the lab's program calls RunGuest.
	GuestCommand = "guest"
	// MaxNodes is as many guests as a test machine is likely to have memory for.
	MaxNodes = 8
	// guestLimit is for a boot or a shutdown, on an emulated processor of a busy machine.
	guestLimit = 15 * time.Minute
	qemu       = "qemu-system-x86_64"
	bridge     = "guests"
	// cardsFile describes a guest's GPUs. The guest reads it from its firmware.
	cardsFile = "cards.json"
)

// guestPrograms are what guests need on the host, each with Debian's package.
var guestPrograms = [][2]string{
	{qemu, "qemu-system-x86"}, {"mmdebstrap", "mmdebstrap"}, {"mke2fs", "e2fsprogs"}, {"ip", "iproute2"}, {"ssh", "openssh-client"}, {"sshfs", "sshfs"},
}

func checkGuestPrograms() error {
	if runtime.GOARCH != "amd64" {
		return errors.New("--vm works only on amd64")
	}
	var missing []string
	for _, program := range guestPrograms {
		if _, err := exec.LookPath(program[0]); err != nil {
			missing = append(missing, program[1])
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("--vm needs what Debian calls %s", strings.Join(missing, " "))
	}
	return nil
}

// hasKVM wants the processor's help too. Some sandboxes offer a /dev/kvm without it, on which a stock kernel never boots.
func hasKVM() bool {
	processors, _ := os.ReadFile("/proc/cpuinfo")
	return unix.Access("/dev/kvm", unix.W_OK) == nil && regexp.MustCompile(`\b(vmx|svm)\b`).Match(processors)
}

func (n *Node) guestDir() string { return n.path("guests", n.Name) }

// guestFile is a file of guestDir, as the lab's own processes see it.
func (n *Node) guestFile(name string) string { return filepath.Join(home, "guests", n.Name, name) }

func (n *Node) address() string {
	if !n.VM {
		return nodeAddress
	}
	return fmt.Sprint("10.97.0.", 11+n.index)
}

func (n *Node) podRange() string { return fmt.Sprintf("10.98.%d.0/22", 4*n.index) }

// connectGuests joins a tap for each guest to a bridge, which has the control plane's address.
func connectGuests(nodes []*Node) error {
	script := fmt.Appendf(nil, "link add %[1]s type bridge\naddress add %s/24 dev %[1]s\nlink set %[1]s up\n", bridge, nodeAddress)
	for _, n := range nodes {
		script = fmt.Appendf(script, "tuntap add %[1]s mode tap\nlink set %[1]s master %s up\nroute add %s via %s\n", n.Name, bridge, n.podRange(), n.address())
	}
	ip := exec.CommandContext(context.Background(), "ip", "-batch", "-")
	ip.Stdin = bytes.NewReader(script)
	return checkout.Run(ip)
}

// RunGuest runs one boot of a guest, among the lab's components. QEMU ends with this process.
func RunGuest(name string) error {
	l := &Lab{Dir: home}
	opts, err := l.Options()
	if err != nil {
		return err
	}
	for _, n := range l.nodes(opts) {
		if n.Name == name {
			machine := child(qemu, n.qemuArgs(opts)...)
			// The emulator's table of translated code is large, and read at random.
			machine.Env = append(os.Environ(), "GLIBC_TUNABLES=glibc.malloc.hugetlb=1")
			go n.keepConnected()
			return machine.Run()
		}
	}
	return fmt.Errorf("the lab has no guest %q", name)
}

func child(program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(context.Background(), program, args...)
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = os.Stdout, os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

func (n *Node) qemuArgs(opts Options) []string {
	kernelFlags := "root=/dev/vda rw console=ttyS0 quiet panic=-1 net.ifnames=0"
	if opts.SELinux {
		kernelFlags += " security=selinux"
	}
	var iommu []string
	if gpus, _ := sim.ParseGPUs(opts.GPUs); opts.IOMMU && n.HasGPUs {
		iommu, kernelFlags = iommuArgs(len(gpus)), kernelFlags+" intel_iommu=on"
	}
	processor := []string{"-accel", "kvm", "-cpu", "host"}
	if !opts.KVM {
		// An emulator is fastest with a plain processor, few timer interrupts, and no pages cleared in advance.
		processor = []string{"-accel", "tcg", "-cpu", "Westmere,check=off"}
		kernelFlags += " mitigations=off highres=off nowatchdog init_on_alloc=0 transparent_hugepage=never norandmaps psi=0 tsc=reliable cryptomgr.notests"
	}
	args := []string{
		"-machine", "q35", "-smp", fmt.Sprint(min(max(runtime.NumCPU()/opts.Nodes, 1), 4)), "-m", "4096", "-nodefaults", "-display", "none", "-no-reboot", "-serial", "file:/dev/stdout",
		"-kernel", n.guestFile("vmlinuz"), "-initrd", n.guestFile("initrd.img"), "-append", kernelFlags,
		// What the guest has written outlives QEMU in the host's cache, so nothing has to reach the host's disk.
		"-drive", "if=virtio,format=raw,cache=unsafe,file=" + n.guestFile("disk"), "-device", "virtio-rng-pci",
		"-netdev", "tap,id=net,script=no,downscript=no,ifname=" + n.Name, "-device", fmt.Sprintf("virtio-net-pci,netdev=net,romfile=,mac=52:54:00:00:00:%02x", n.index),
	}
	if n.HasGPUs {
		args = append(args, "-fw_cfg", "name=opt/"+cardsFile+",file="+n.guestFile(cardsFile))
	}
	return slices.Concat(iommu, args, processor) // The IOMMU has to come before the other devices.
}
