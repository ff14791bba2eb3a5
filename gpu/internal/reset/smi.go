package reset

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/gpu/internal/driverfiles"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
)

// nvidia-smi exits with 255 for most causes, so only its words tell that it has left a card as it was.
var (
	inUse   = regexp.MustCompile(`(?i)in use by another|currently being used`)
	refusal = regexp.MustCompile(`GPU Reset couldn't|is not supported|cannot be reset|could not be reset:\s+GPU \S+ Not Supported`)
)

// runSMI resets the card, for which NVML has no call.
func (a attempt) runSMI() error {
	defer a.Node.Cards.ReadMinors()
	output, err := a.Node.NVML.RunAlone(a.snapshot, a.card, a.addPersistenced, filepath.Join(a.snapshot.Tree.Dir, driverfiles.BinDir, "nvidia-smi"), "--gpu-reset", "-i", a.card.UUID)
	if err == nil {
		return nil
	}
	switch _, exited := errors.AsType[*exec.ExitError](err); {
	case exited && inUse.MatchString(output):
		return probe.ErrInUse
	case exited && refusal.MatchString(output), errors.Is(err, os.ErrNotExist), errors.Is(err, os.ErrPermission):
		err = fmt.Errorf("%w (%w)", probe.ErrUnsupported, err)
	}
	return failure("nvidia-smi --gpu-reset", err, output)
}

func failure(what string, err error, output string) error {
	if output = strings.Join(strings.Fields(output), " "); output != "" {
		return fmt.Errorf("%s: %w: %.400s", what, err, output)
	}
	return fmt.Errorf("%s: %w", what, err)
}

// addPersistenced lets nvidia-smi ask that daemon to let go of the card, and to take it again afterwards.
func (a attempt) addPersistenced() error {
	const own = "/var/run/nvidia-persistenced"
	dir, err := os.Open(filepath.Join(a.HostRoot, a.snapshot.Tree.Root, "run/nvidia-persistenced"))
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer dir.Close()
	if err := errors.Join(unix.Mount("tmpfs", filepath.Dir(own), "tmpfs", 0, "mode=755"), os.Mkdir(own, 0o755)); err != nil {
		return fmt.Errorf("make %s: %w", own, err)
	}
	return unix.Mount(fmt.Sprint("/proc/self/fd/", dir.Fd()), own, "", unix.MS_BIND, "")
}
