package sim

import (
	"context"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
)

//go:embed csrc
var sources embed.FS

// shared is an archive of the code that stands for the kernel. Each library and program takes what it needs.
const shared = "shared.a"

func cachedBuild(ctx context.Context, version string, omit []string) (string, error) {
	key := sha256.New()
	_, _ = fmt.Fprintln(key, version, omit, libraries, dataFiles(version), StateMount)
	names, _ := fs.Glob(sources, "csrc/*")
	for _, name := range names {
		text, _ := sources.ReadFile(name)
		key.Write(text)
	}
	cache, err := checkout.Cache("sim")
	if err != nil {
		return "", err
	}
	built := filepath.Join(cache, fmt.Sprintf("%s-%.6x", version, key.Sum(nil)))
	if _, err := os.Stat(built); err == nil {
		return built, nil
	}
	work, err := os.MkdirTemp(cache, ".build")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(work)
	b := builder{dir: work, version: version}
	if len(omit) > 0 {
		err = b.buildWithout(ctx, omit)
	} else {
		err = b.build(ctx)
	}
	if err != nil {
		return "", err
	}
	if err := os.Rename(work, built); err != nil && !os.IsExist(err) {
		return "", err
	}
	return built, nil
}

type builder struct{ dir, version string }

func (b builder) run(ctx context.Context, program string, args ...string) error {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir = b.dir
	return checkout.Run(cmd)
}

func (b builder) gcc(ctx context.Context, args ...string) error {
	return b.run(ctx, "gcc", append([]string{"-O1", "-Wall", "-Wextra", "-fPIC", "-s",
		fmt.Sprintf("-DSIM_VERSION=%q", b.version), fmt.Sprintf("-DSIM_STATE_DIR=%q", StateMount)}, args...)...)
}

func (b builder) build(ctx context.Context) error {
	files := dataFiles(b.version)
	files["cuda-symbols"] = "{ global: cu[A-Z]*; nvidia_sim_version; local: *; };"
	files[LibraryDir()+"/"], files["usr/bin/"] = "", ""
	if err := errors.Join(os.CopyFS(b.dir, sources), checkout.WriteFiles(b.dir, files)); err != nil {
		return err
	}
	units, _ := fs.Glob(sources, "csrc/*.c")
	if err := b.gcc(ctx, append([]string{"-c"}, units...)...); err != nil {
		return err
	}
	if err := b.run(ctx, "ar", "rcs", shared, "state.o", "fault.o", "card.o", "context.o", "procfs.o", "partition.o", "access.o", "mps.o", "imex.o"); err != nil {
		return err
	}
	for stem := range libraries {
		var err error
		switch stem {
		case "libnvidia-ml":
			err = b.linkNVML(ctx, nil)
		case "libcuda":
			err = b.linkLibrary(ctx, stem, "cuda.o", "cuda-fabric.o", shared, "-Wl,--version-script=cuda-symbols", "-l:libdl.so.2")
		default:
			err = b.linkLibrary(ctx, stem)
		}
		if err != nil {
			return err
		}
	}
	return errors.Join(
		b.gcc(ctx, "-o", "usr/bin/nvidia-smi", "nvidia-smi.o", shared, "-L"+LibraryDir(), "-l:libnvidia-ml.so.1"),
		b.gcc(ctx, "-o", "usr/bin/nvidia-cuda-mps-control", "mps-control.o", "mps-daemon.o", shared),
		b.gcc(ctx, "-o", "usr/bin/nvidia-cuda-mps-server", "mps-server.o", shared),
		b.gcc(ctx, "-o", "usr/bin/nvidia-imex", "imex-daemon.o", shared, "-pthread"),
		b.gcc(ctx, "-o", "usr/bin/nvidia-imex-ctl", "imex-control.o", shared),
		b.gcc(ctx, "-o", adminProgram, "admin.o", "nvml-errors.o", shared),
	)
}

// buildWithout starts from the whole build, since a test omits each function in turn.
func (b builder) buildWithout(ctx context.Context, omit []string) error {
	whole, err := cachedBuild(ctx, b.version, nil)
	if err != nil {
		return err
	}
	if err := b.run(ctx, "cp", "-a", whole+"/.", "."); err != nil {
		return err
	}
	return b.linkNVML(ctx, omit)
}

func (b builder) linkNVML(ctx context.Context, omit []string) error {
	if b.version < "580" {
		omit = append(slices.Clip(omit), "nvmlDeviceGetAddressingMode")
	}
	if b.version < "615" {
		omit = append(slices.Clip(omit), "nvmlDeviceGetMemoryLimits_v1", "nvmlDeviceSetMemoryLimits_v1")
	}
	script := "{ global: nvml*; nvidia_sim_version; local: " + strings.Join(append([]string{"*"}, omit...), "; ") + "; };"
	objects, err := fs.Glob(os.DirFS(b.dir), "nvml-*.o")
	if err = errors.Join(err, checkout.WriteFiles(b.dir, map[string]string{"symbols": script})); err != nil {
		return err
	}
	// The real one needs these parts of glibc, so the driver's image must have them.
	return b.linkLibrary(ctx, "libnvidia-ml", append(objects, shared, "-Wl,--version-script=symbols,--no-as-needed",
		"-l:libpthread.so.0", "-l:libm.so.6", "-l:libdl.so.2", "-l:librt.so.1")...)
}

func (b builder) linkLibrary(ctx context.Context, stem string, args ...string) error {
	name := stem + ".so." + b.version
	soname := name
	if ending := libraries[stem]; ending != "" {
		soname = stem + ".so." + ending
		if err := os.Symlink(name, filepath.Join(b.dir, LibraryDir(), soname)); err != nil && !os.IsExist(err) {
			return err
		}
	}
	return b.gcc(ctx, append([]string{"-shared", "-Wl,-soname," + soname, "-o", filepath.Join(LibraryDir(), name), "library.o"}, args...)...)
}
