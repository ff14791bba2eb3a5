package lab

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
)

// NodeCommand is the argument with which the lab's program calls RunNode.
const NodeCommand = "node"

// sysctls are those that the kubelet would set for the whole host. It finds
// files with the wanted values in their place.
var sysctls = map[string]string{
	"vm/overcommit_memory": "1", "vm/panic_on_oom": "0", "kernel/panic": "10", "kernel/panic_on_oops": "1",
	"kernel/keys/root_maxkeys": "1000000", "kernel/keys/root_maxbytes": "25000000",
}

// RunNode is the first process of the node's namespaces.
func RunNode(args []string) error {
	if os.Getpid() != 1 || len(args) == 0 {
		return errors.New("only `up` starts the node")
	}
	l := &Lab{Dir: args[0]}
	if len(args) == 1 {
		return l.enterCgroupNamespace()
	}
	opts, err := l.Options()
	if err != nil {
		return err
	}
	if err := errors.Join(l.setUpMounts(opts), setUpNetwork(opts), unix.Sethostname([]byte(NodeName))); err != nil {
		return err
	}
	if opts.VM {
		if err := connectGuests(l.nodes(opts)); err != nil {
			return err
		}
	}
	return supervise(&Lab{Dir: home})
}

// enterCgroupNamespace starts this program again, since a new namespace takes
// in only the thread that asks for it.
func (l *Lab) enterCgroupNamespace() error {
	if err := joinCgroups(l.Dir); err != nil {
		return fmt.Errorf("make the lab's cgroups: %w", err)
	}
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return fmt.Errorf("make a cgroup namespace: %w", err)
	}
	return unix.Exec(os.Args[0], append(os.Args, "inside"), os.Environ())
}

func mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}

func bind(source, target string) error {
	return mount(source, target, "", unix.MS_BIND|unix.MS_REC, "")
}

// setUpMounts hides the host's state, and makes the node look like one with a
// driver container. The first step keeps every later one from reaching the host.
func (l *Lab) setUpMounts(opts Options) error {
	cgroups, err := hierarchies()
	if err != nil {
		return err
	}
	if opts.Crun != "" && len(cgroups) > 1 {
		// crun refuses a host that has controllers in both kinds of hierarchy.
		cgroups = slices.DeleteFunc(cgroups, func(m *mountinfo.Info) bool { return m.FSType == "cgroup2" })
	}
	if opts.DriverRoot == "" {
		opts.DriverRoot = l.path("driver")
	}
	// Opened first, since they may lie under a folder that is about to be covered.
	handles := map[string]string{}
	for _, dir := range []string{l.Dir, opts.DriverRoot} {
		fd, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("open %s: %w", dir, err)
		}
		handles[dir] = "/proc/self/fd/" + strconv.Itoa(fd)
	}
	steps := []func() error{
		func() error { return mount("", "/", "", unix.MS_PRIVATE|unix.MS_REC, "") },
		func() error { return mount("tmpfs", "/run", "tmpfs", 0, "mode=755") },
		func() error {
			return checkout.WriteFiles("/run", map[string]string{"lab/": "", "nvidia/driver/": ""})
		},
		func() error {
			return errors.Join(bind(handles[l.Dir], home), bind(handles[opts.DriverRoot], DriverHome))
		},
		func() error { return errors.Join(bind(home+"/var/lib", "/var/lib"), bind(home+"/var/log", "/var/log")) },
		func() error { return errors.Join(unmount("/proc"), unmount("/sys")) },
		func() error {
			return errors.Join(mount("proc", "/proc", "proc", 0, ""), mount("sysfs", "/sys", "sysfs", 0, ""), mountCleanKernel())
		},
		func() error { return mountCgroups(cgroups) },
		func() error { return coverDevices(opts) },
		coverSysctls,
		func() error { return errors.Join(showSimulatedKernel(), bind(SimHome+bootIDFile, bootIDFile)) },
		func() error { return hideHugePages(opts) },
		protectHost,
		func() error { return mount("", "/", "", unix.MS_SHARED|unix.MS_REC, "") },
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// mountCleanKernel is for user namespaces, which may mount proc and sysfs only where an uncovered
// one exists. /sys has links into the first sysfs, so that one may get covered too.
func mountCleanKernel() error {
	return errors.Join(checkout.WriteFiles("/run/clean", map[string]string{"proc/": "", "sys/": "", "bare-sys/": ""}),
		mount("proc", "/run/clean/proc", "proc", 0, ""), mount("sysfs", "/run/clean/sys", "sysfs", 0, ""), mount("sysfs", "/run/clean/bare-sys", "sysfs", 0, ""))
}

// protectHost makes the host's root file system read-only on the node, whose
// components run as root and delete things. They start in an empty folder, in
// case one takes a missing path for a relative one. /tmp stays writable.
func protectHost() error {
	return errors.Join(
		bind("/tmp", "/tmp"), bind(home+"/tmp", "/var/tmp"), bind(home+"/tmp", "/var/cache"),
		mount("", "/", "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""),
		os.Mkdir("/run/empty", 0o755), os.Chdir("/run/empty"),
	)
}

// unmount takes the host's mounts out of the node's mount table, where the
// runtime would find them.
func unmount(target string) error {
	if err := unix.Unmount(target, unix.MNT_DETACH); err != nil && !errors.Is(err, unix.EINVAL) {
		return fmt.Errorf("unmount %s: %w", target, err)
	}
	return nil
}

// coverDevices gives the node a /dev of its own, in which the driver may make nodes.
func coverDevices(opts Options) error {
	names, numbers := []string{"full", "kmsg", "null", "random", "tty", "urandom", "zero"}, map[string]uint64{}
	if opts.VM {
		names = append(names, "fuse", "net/tun")
	}
	if opts.KVM {
		names = append(names, "kvm")
	}
	for _, name := range names {
		var node unix.Stat_t
		if err := unix.Stat("/dev/"+name, &node); err != nil {
			return fmt.Errorf("/dev/%s: %w", name, err)
		}
		numbers["/dev/"+name] = node.Rdev
	}
	err := errors.Join(unmount("/dev"), mount("tmpfs", "/dev", "tmpfs", unix.MS_NOSUID, "mode=755"))
	if err != nil {
		return err
	}
	for path, number := range numbers {
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755), unix.Mknod(path, unix.S_IFCHR, int(number)), os.Chmod(path, 0o666))
	}
	for name, target := range map[string]string{
		"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2", "ptmx": "pts/ptmx",
	} {
		err = errors.Join(err, os.Symlink(target, "/dev/"+name))
	}
	return errors.Join(err, checkout.WriteFiles("/dev", map[string]string{"pts/": "", "shm/": ""}),
		mount("devpts", "/dev/pts", "devpts", 0, "newinstance,ptmxmode=666"), mount("tmpfs", "/dev/shm", "tmpfs", 0, ""))
}

func coverSysctls() error {
	if err := checkout.WriteFiles("/run/sysctls", sysctls); err != nil {
		return err
	}
	for name := range sysctls {
		if err := bind("/run/sysctls/"+name, "/proc/sys/"+name); err != nil {
			return err
		}
	}
	return nil
}

// showSimulatedModule puts the simulated module's files in /proc where the real one has them.
func showSimulatedModule() error {
	return errors.Join(bind(SimHome+"/proc/devices", "/proc/devices"), bind(SimHome+"/proc/driver", "/proc/driver"))
}

// showSimulatedKernel adds its PCI bus. In /sys, what that would cover stays reachable through links.
func showSimulatedKernel() error {
	const sim = SimHome
	if err := errors.Join(showSimulatedModule(), os.MkdirAll("/dev/vfio", 0o755), bind(sim+"/dev/vfio", "/dev/vfio")); err != nil {
		return err
	}
	for _, dir := range []string{"/sys/bus", "/sys/devices", "/sys/module"} {
		entries, err := os.ReadDir(dir)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			name := filepath.Join(dir, entry.Name())
			if err := os.Symlink("/run/clean"+name, sim+name); err != nil && !os.IsExist(err) {
				return err
			}
		}
		if err := bind(sim+dir, dir); err != nil {
			return err
		}
	}
	return nil
}

// hideHugePages keeps the kubelet from setting limits that CRI-O cannot apply
// on a host with no hugetlb cgroup.
func hideHugePages(opts Options) error {
	if opts.Runtime != "crio" {
		return nil
	}
	dirs, _ := filepath.Glob("/sys/devices/system/node/node*/hugepages")
	for _, dir := range append(dirs, "/sys/kernel/mm/hugepages") {
		if err := mount("tmpfs", dir, "tmpfs", 0, ""); err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
	}
	return nil
}

// setUpNetwork gives the loopback device the node's and the API server's
// addresses. No device leads to the host, so nothing leaves the lab.
func setUpNetwork(opts Options) error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	set := func(device string, request uint, fill func(*unix.Ifreq) error) error {
		ifreq, err := unix.NewIfreq(device)
		if err == nil {
			err = fill(ifreq)
		}
		if err == nil {
			err = unix.IoctlIfreq(socket, request, ifreq)
		}
		return err
	}
	address := func(text string) func(*unix.Ifreq) error {
		return func(ifreq *unix.Ifreq) error { return ifreq.SetInet4Addr(net.ParseIP(text).To4()) }
	}
	err = set("lo", unix.SIOCSIFFLAGS, func(ifreq *unix.Ifreq) error { ifreq.SetUint16(unix.IFF_UP); return nil })
	addresses := []string{apiAddress, nodeAddress}
	if opts.VM {
		addresses = addresses[:1] // The guests' bridge has the other.
	}
	for _, ip := range addresses {
		alias := "lo:" + strings.Split(ip, ".")[1]
		err = errors.Join(err, set(alias, unix.SIOCSIFADDR, address(ip)), set(alias, unix.SIOCSIFNETMASK, address("255.255.255.255")))
	}
	if err != nil {
		return fmt.Errorf("set up the node's addresses: %w", err)
	}
	return nil
}
