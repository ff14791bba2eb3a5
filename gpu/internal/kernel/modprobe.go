package kernel

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	securejoin "github.com/cyphar/filepath-securejoin"

	"github.com/gpugraft/gpugraft/internal/deadline"
)

const (
	modprobeLimit = 30 * time.Second
	// programDirs is also modprobe's PATH: on Debian a rule of its runs modprobe again, through a shell.
	programDirs = "/usr/sbin:/sbin:/usr/bin:/bin"
)

// Modprobe runs that program inside one of the node's folders. For a module of NVIDIA's that must be
// the driver's root, since only that is sure to have the one which fits the loaded ones.
func Modprobe(ctx context.Context, hostRoot, driverRoot, module string) error {
	root, err := securejoin.SecureJoin(hostRoot, driverRoot)
	if err != nil {
		return err
	}
	for dir := range strings.SplitSeq(programDirs, ":") {
		program := dir + "/modprobe"
		file, err := securejoin.SecureJoin(root, program)
		if _, statErr := os.Stat(file); err != nil || statErr != nil {
			continue
		}
		return deadline.Do(ctx, modprobeLimit, func(ctx context.Context) error {
			cmd := exec.CommandContext(ctx, program, module)
			cmd.Dir, cmd.Env, cmd.SysProcAttr = "/", []string{"PATH=" + programDirs}, &syscall.SysProcAttr{Chroot: root}
			if output, err := cmd.CombinedOutput(); err != nil {
				return fmt.Errorf("modprobe in %s: %w: %.300q", driverRoot, err, strings.TrimSpace(string(output)))
			}
			return nil
		})
	}
	return fmt.Errorf("the driver root %s has no modprobe", driverRoot)
}
