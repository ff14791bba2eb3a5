package lab

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/gpugraft/gpugraft/hack/image"
	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/sim"
)

const pauseImage = "gpugraft.test/pause:latest"

//go:embed workload
var workloadSources embed.FS

// runTool runs a script of hack/tools, shows its progress, and returns the folders that it prints.
func runTool(ctx context.Context, script string, args ...string) ([]string, error) {
	root, err := checkout.Root()
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, filepath.Join(root, "hack/tools", script), args...)
	cmd.Stderr = os.Stderr
	printed, err := checkout.Output(cmd)
	return strings.Split(printed, "\n"), err
}

// linkTools builds the pinned tools if need be, and gathers the chosen programs in the lab's bin.
func (l *Lab) linkTools(ctx context.Context, opts Options) error {
	scripts := [][]string{{"build.sh", "kubernetes"}, {"build.sh", "etcd", "containerd", "runc", "cni", "helm"}}
	if opts.Kubernetes != "" {
		scripts[0] = []string{"release.sh", opts.Kubernetes}
	}
	var dirs []string
	for _, script := range scripts {
		printed, err := runTool(ctx, script[0], script[1:]...)
		if err != nil {
			return err
		}
		dirs = append(dirs, printed...)
	}
	programs := map[string]string{}
	for _, dir := range append(dirs, opts.BinDirs...) {
		paths, _ := filepath.Glob(filepath.Join(dir, "[^.]*"))
		for _, path := range paths {
			programs[filepath.Base(path)] = path
		}
	}
	return l.link(ctx, programs)
}

// link puts programs in the lab's bin, in place of any of the same name.
func (l *Lab) link(ctx context.Context, programs map[string]string) error {
	for name, path := range programs {
		// The node covers /run and /var/lib, so a link into those would lead nowhere.
		path, err := filepath.EvalSymlinks(path)
		if err = errors.Join(err, os.RemoveAll(l.path("bin", name))); err != nil {
			return err
		}
		if os.Link(path, l.path("bin", name)) != nil {
			if err := checkout.Run(exec.CommandContext(ctx, "cp", "-r", path, l.path("bin", name))); err != nil {
				return err
			}
		}
	}
	return nil
}

// buildImages writes the three images as archives, since none can be pulled.
func (l *Lab) buildImages(ctx context.Context, root string) error {
	archive := "dist/gpugraft-" + runtime.GOARCH + ".tar"
	// The chart's default name for the image, whatever the caller's make was told.
	if err := checkout.Run(exec.CommandContext(ctx, "env", "-u", "IMAGE", "-u", "MAKEFLAGS", "make", "-C", root, archive)); err != nil {
		return err
	}
	if err := checkout.Run(exec.CommandContext(ctx, "cp", filepath.Join(root, archive), l.path("images/gpugraft.tar"))); err != nil {
		return err
	}

	if err := os.CopyFS(l.Dir, workloadSources); err != nil {
		return err
	}
	pause := image.Tree{}
	workload, err := l.Workload(ctx)
	if err = errors.Join(err, l.addProgram(ctx, pause, "pause")); err != nil {
		return err
	}
	return errors.Join(
		image.Image{Tree: pause, Arch: runtime.GOARCH, Config: v1.Config{Entrypoint: []string{"/usr/bin/pause"}}}.Save(l.path("images/pause.tar"), pauseImage),
		workloadImage(workload).Save(l.path("images/workload.tar"), WorkloadImage),
	)
}

func workloadImage(tree image.Tree, env ...string) image.Image {
	return image.Image{Tree: tree, Arch: runtime.GOARCH, Config: v1.Config{Cmd: []string{"sh"}, Env: append([]string{"PATH=/usr/bin"}, env...)}}
}

// AddImage gives the running node a further image, with the given variables.
func (n *Node) AddImage(ctx context.Context, name string, tree image.Tree, env ...string) error {
	archive := strings.NewReplacer("/", "-", ":", "-").Replace(name) + ".tar"
	if err := workloadImage(tree, env...).Save(n.path("images", archive), name); err != nil {
		return err
	}
	return n.load(ctx, archive)
}

// AddArchive gives the running node the image in an archive.
func (n *Node) AddArchive(ctx context.Context, path string) error {
	if err := checkout.Run(exec.CommandContext(ctx, "cp", path, n.path("images"))); err != nil {
		return err
	}
	return n.load(ctx, filepath.Base(path))
}

func (n *Node) loadImages(ctx context.Context) error {
	archives, _ := filepath.Glob(n.path("images/*.tar"))
	for _, archive := range archives {
		if err := n.load(ctx, filepath.Base(archive)); err != nil {
			return err
		}
	}
	return nil
}

func (n *Node) load(ctx context.Context, archive string) error {
	if !n.VM {
		opts, err := n.Options()
		if err == nil {
			_, err = n.Run(ctx, runtimes[opts.Runtime].load(home+"/images/"+archive)...)
		}
		return err
	}
	file, err := os.Open(n.path("images", archive))
	if err != nil {
		return err
	}
	defer file.Close()
	// containerd does not flush the layers that it unpacks, and no image can be pulled again after a power cut.
	cmd := n.Exec(ctx, "sh", "-c", "ctr --namespace=k8s.io images import --local - && sync")
	cmd.Stdin = file
	return checkout.Run(cmd)
}

// compile builds one of the C programs of the images, and returns its path.
func (l *Lab) compile(ctx context.Context, name string, flags ...string) (string, error) {
	program := l.path("workload", name)
	return program, checkout.Run(exec.CommandContext(ctx, "gcc", append([]string{"-O1", "-Wall", "-s", "-o", program, program + ".c", "-ldl"}, flags...)...))
}

func (l *Lab) addProgram(ctx context.Context, tree image.Tree, name string) error {
	program, err := l.compile(ctx, name)
	if err == nil {
		_, err = tree.AddProgram(ctx, "gcc", "usr/bin/"+name, program)
	}
	return err
}

// Workload returns the files of WorkloadImage.
func (l *Lab) Workload(ctx context.Context) (image.Tree, error) {
	cuda := []string{"-fPIC", "-L" + l.path("driver", sim.LibraryDir()), "-l:libcuda.so.1"}
	cudaCheck, cudaErr := l.compile(ctx, "cuda-check", cuda...)
	fabricCheck, err := l.compile(ctx, "fabric-check", cuda...)
	tree := image.Tree{
		"bin":        {Link: "usr/bin"},
		"tmp":        {Dir: true, Mode: 0o1777},
		"etc/passwd": {Data: []byte("root:x:0:0::/:/bin/sh\n"), Mode: 0o644},
	}
	return tree, errors.Join(cudaErr, err,
		addBusybox(ctx, tree),
		l.addProgram(ctx, tree, "dlopen-check"),
		l.addProgram(ctx, tree, "vfio-check"),
		tree.AddFile("usr/bin/cuda-check", cudaCheck, 0o755),
		tree.AddFile("usr/bin/fabric-check", fabricCheck, 0o755),
		tree.AddFile("usr/bin/gpu-report", l.path("workload/gpu-report.sh"), 0o755),
		tree.AddNVMLNeeds(ctx, "gcc"),
	)
}

// addBusybox takes this machine's busybox, or else the distribution's package.
func addBusybox(ctx context.Context, tree image.Tree) error {
	busybox, err := exec.LookPath("busybox")
	if err != nil {
		unpacked, err := runTool(ctx, "deb.sh", "busybox-static")
		if err != nil {
			return err
		}
		busybox = filepath.Join(unpacked[0], "usr/bin/busybox")
		if _, err := os.Stat(busybox); err != nil {
			busybox = filepath.Join(unpacked[0], "bin/busybox")
		}
	}
	applets, err := checkout.Output(exec.CommandContext(ctx, busybox, "--list"))
	if err != nil {
		return fmt.Errorf("list busybox's applets: %w", err)
	}
	for applet := range strings.FieldsSeq(applets) {
		tree["usr/bin/"+applet] = image.Entry{Link: "busybox"}
	}
	_, err = tree.AddProgram(ctx, "gcc", "usr/bin/busybox", busybox)
	return err
}
