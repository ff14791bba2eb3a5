package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	goruntime "runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/sim"
)

var prebuilt = flag.String("kit", "", "the absolute path of a kit to rehearse, in place of one that is built")

// kitDir is built for the first test that needs it.
var kitDir string

func TestMain(m *testing.M) {
	if role := map[string]func([]string) error{"machine": enterMachine, "runtime": frontRuntime, "hook": showProcess}[append(os.Args, "")[1]]; role != nil {
		if err := role(os.Args[2:]); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	defer func() { _ = os.RemoveAll(kitDir) }()
	m.Run()
}

var buildKit = sync.OnceValues(func() (string, error) {
	root, err := checkout.Root()
	if *prebuilt != "" || err != nil {
		return *prebuilt, err
	}
	if kitDir, err = os.MkdirTemp("", "kit"); err != nil {
		return "", err
	}
	cmd := &exec.Cmd{Path: "/bin/sh", Dir: root, Args: []string{"sh", "-c", `make "$0" && hack/hardware/build.sh "$0" "$1"`, "dist/rootfs-" + goruntime.GOARCH + ".tar", kitDir}}
	return kitDir, checkout.Run(cmd)
})

// enterMachine starts a program with a /dev of its own, in the mount namespace that it was given. With "sandbox" the program may not mount.
func enterMachine(args []string) error {
	goruntime.LockOSThread()
	err := errors.Join(unix.Mount("tmpfs", "/dev", "tmpfs", 0, "mode=755"), os.Mkdir("/dev/shm", 0o777))
	for name, minor := range map[string]uint32{"null": 3, "zero": 5, "full": 7, "random": 8, "urandom": 9} {
		err = errors.Join(err, unix.Mknod("/dev/"+name, unix.S_IFCHR|0o666, int(unix.Mkdev(1, minor))))
	}
	if args[0] == "sandbox" {
		err = errors.Join(err, unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_SYS_ADMIN, 0, 0, 0))
	}
	if err != nil {
		return err
	}
	return unix.Exec(args[1], args[1:], os.Environ())
}

// frontRuntime gives each container the simulated kernel, and spoils its config as told. Its arguments are RUNC ROOT FAULTS, then runc's.
func frontRuntime(args []string) error {
	if i := slices.Index(args, "--bundle"); i >= 0 {
		path := filepath.Join(args[i+1], "config.json")
		var spec specs.Spec
		text, err := os.ReadFile(path)
		if err = errors.Join(err, json.Unmarshal(text, &spec)); err != nil {
			return err
		}
		spec.Hooks = &specs.Hooks{CreateRuntime: []specs.Hook{{Path: os.Args[0], Args: []string{os.Args[0], "hook", args[1]}}}}
		spec.Mounts = append(spec.Mounts, specs.Mount{Type: "bind", Source: args[1], Destination: sim.RootMount, Options: []string{"bind", "rw"}})
		for fault := range strings.FieldsSeq(args[2]) {
			spoil(&spec, args[1], fault)
		}
		if text, err = json.Marshal(spec); err == nil {
			err = os.WriteFile(path, text, 0o600)
		}
		if err != nil {
			return err
		}
	}
	return unix.Exec(args[0], append([]string{args[0]}, args[3:]...), os.Environ())
}

// showProcess links a container's process into the simulated /proc before it runs, since a real kernel has it there before NVML can list it.
func showProcess(args []string) error {
	var state specs.State
	if err := json.NewDecoder(os.Stdin).Decode(&state); err != nil {
		return err
	}
	path := fmt.Sprintf("/proc/%d", state.Pid)
	if err := os.Symlink(path, filepath.Join(args[0], path)); !errors.Is(err, os.ErrExist) {
		return err
	}
	return nil
}

func spoil(spec *specs.Spec, root, fault string) {
	switch edited := len(spec.Linux.Devices) > 0; {
	case fault == "leak" || fault == "leak-when-edited" && edited:
		libraries := filepath.Join(root, sim.LibraryDir())
		spec.Mounts = append(spec.Mounts, specs.Mount{Type: "bind", Source: libraries, Destination: "/leak", Options: []string{"bind", "ro"}})
		spec.Process.Env = append(slices.DeleteFunc(spec.Process.Env, func(entry string) bool { return strings.HasPrefix(entry, "LD_LIBRARY_PATH=") }), "LD_LIBRARY_PATH=/leak")
	case fault == "no-libcuda":
		spec.Mounts = slices.DeleteFunc(spec.Mounts, func(m specs.Mount) bool {
			return m.Destination == "/usr/local/nvidia" || strings.Contains(m.Destination, "libcuda.so")
		})
	case fault == "no-mps":
		spec.Process.Env = slices.DeleteFunc(spec.Process.Env, func(entry string) bool { return strings.HasPrefix(entry, "CUDA_MPS_") })
		spec.Mounts = slices.DeleteFunc(spec.Mounts, func(m specs.Mount) bool { return m.Destination == "/tmp/nvidia-mps" })
	case fault == "other-gpu" && edited:
		spec.Linux.Devices[0].Path, spec.Linux.Devices[0].Minor = "/dev/nvidia1", 1
		spec.Linux.Resources.Devices[1].Minor = new(int64(1))
	case fault == "no-start":
		spec.Root.Path = "/nowhere"
	}
}

// machine has a simulated driver, installed in folders of its search paths.
type machine struct {
	*sim.Kernel
	t           *testing.T
	kit, output string
	// faults are spoil's, rights enterMachine's, and xid is what a kernel with a bad pointer raises.
	faults, rights string
	xid            int
	// onLine, unless nil, is told of the kit's progress.
	onLine func(line string, kit *os.Process)
}

const systemPython = "/usr/bin/python3"

func newMachine(t *testing.T, gpus string) *machine {
	if _, err := os.Stat(systemPython); (err != nil || os.Geteuid() != 0) && os.Getenv("CI") == "" {
		t.Skip("the rehearsal needs root, and " + systemPython)
	}
	t.Parallel()
	kit, err := buildKit()
	require.NoError(t, err)
	kernel, err := sim.NewKernel(t.TempDir(), gpus)
	require.NoError(t, err)
	require.NoError(t, kernel.Load())
	require.NoError(t, sim.InstallFiles(t.Context(), kernel.Root, kernel.Version))
	return &machine{Kernel: kernel, t: t, kit: kit, xid: 31}
}

func (m *machine) inject(target string, fault sim.Fault) {
	require.NoError(m.t, m.Inject(target, fault))
}

// report has each step's verdict and detail.
type report map[string]string

var reportRow = regexp.MustCompile(`(?m)^(PASS|FAIL|PARTLY|NOT TRIED) +(\S+) +\d+s +(.*)$`)

// check runs the kit, and plays the kernel's part where the simulated CUDA does not: it raises XIDs, on the last GPU.
func (m *machine) check(flags ...string) report {
	t, dir, last := m.t, m.t.TempDir(), len(m.GPUs)-1
	m.output = filepath.Join(dir, "report")
	self, err := os.Executable()
	require.NoError(t, err)
	standIns, err := filepath.Abs("testdata")
	require.NoError(t, err)
	front := fmt.Sprintf("#!/bin/sh\nexec %q runtime %q %q %q \"$@\"\n", self, filepath.Join(m.kit, "runc"), m.Root, m.faults)
	syscall.ForkLock.Lock() // A child that another test forks meanwhile would keep the script busy.
	err = os.WriteFile(filepath.Join(dir, "runtime"), []byte(front), 0o755)
	syscall.ForkLock.Unlock()
	require.NoError(t, err)
	short, err := os.MkdirTemp("/var/tmp", "kit")
	require.NoError(t, err)
	defer os.RemoveAll(short)

	cmd := exec.CommandContext(t.Context(), self, append([]string{"machine", m.rights, filepath.Join(m.kit, "check"), "--patience=4",
		"--host-root", m.Root, "--runtime", filepath.Join(dir, "runtime"), "--output", m.output, "--temp-dir", short, "--python", systemPython}, flags...)...)
	cmd.Env = []string{
		sim.StateVariable + "=" + m.StateDir(), "PATH=" + m.Root + "/usr/bin:/usr/bin:/bin", "LD_LIBRARY_PATH=" + filepath.Join(m.Root, sim.LibraryDir()),
		"PYTHONPATH=" + standIns, "PYTHONDONTWRITEBYTECODE=1",
	}
	var printed strings.Builder
	cmd.SysProcAttr, cmd.Stdout = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}, &printed
	progress, err := cmd.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	for lines := bufio.NewScanner(progress); lines.Scan(); {
		switch line := lines.Text(); {
		case line == "running a kernel with a bad pointer" && m.xid != 0:
			require.NoError(t, m.RaiseXID(last, m.xid, false))
		case m.onLine != nil:
			m.onLine(line, cmd.Process)
		}
	}
	exit := cmd.Wait()
	t.Log(printed.String())
	runs, _ := filepath.Glob(filepath.Join(m.output, "*"))
	require.Len(t, runs, 1)
	m.output = runs[0]
	log, _ := os.ReadFile(filepath.Join(m.output, "log.txt"))
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(string(log))
		}
	})

	found := report{}
	for _, row := range reportRow.FindAllStringSubmatch(printed.String(), -1) {
		found[row[2]] = row[1] + ": " + row[3]
	}
	assert.Equal(t, strings.Contains(printed.String(), "\nFAIL "), exit != nil, "the exit status tells whether a step has failed: %v", exit)
	left, _ := os.ReadDir(short)
	assert.Empty(t, left)
	daemons, err := m.Daemons()
	require.NoError(t, err)
	assert.Empty(t, daemons)
	return found
}

// expect matches each named step's row.
func (r report) expect(t *testing.T, patterns map[string]string) {
	t.Helper()
	for names, pattern := range patterns {
		for name := range strings.FieldsSeq(names) {
			assert.Regexp(t, "^"+pattern, r[name], name)
		}
	}
}
