package kernel

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpugraft/gpugraft/internal/device"
)

// Holders returns the processes that have a node open, but for this one's children.
// It goes by the node's numbers, since each container has a file of its own.
func (n Node) Holders(hostRoot string) (holders []device.Process) {
	processes, _ := os.ReadDir(filepath.Join(hostRoot, "proc"))
	for _, process := range processes {
		pid, err := strconv.Atoi(process.Name())
		if err != nil {
			continue
		}
		dir := filepath.Join(hostRoot, "proc", process.Name(), "fd")
		descriptors, _ := os.ReadDir(dir)
		if slices.ContainsFunc(descriptors, func(fd os.DirEntry) bool { return n.isOpenAs(filepath.Join(dir, fd.Name())) }) &&
			!strings.Contains(procFile(hostRoot, pid, "status"), "\nPPid:\t"+strconv.Itoa(os.Getpid())+"\n") {
			holders = append(holders, Process(hostRoot, pid))
		}
	}
	return holders
}

// isOpenAs reads the link first, since a stat of a file on a dead network mount would hang.
func (n Node) isOpenAs(descriptor string) bool {
	target, _ := os.Readlink(descriptor)
	var file unix.Stat_t
	return strings.Contains(target, "/dev/") && unix.Stat(descriptor, &file) == nil &&
		file.Mode&unix.S_IFMT == unix.S_IFCHR && file.Rdev == unix.Mkdev(uint32(n.Major), uint32(n.Minor))
}
