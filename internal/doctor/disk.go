package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const (
	// ScratchPrefix begins the name of whatever a check makes, and removes again.
	ScratchPrefix = ".gpugraft-doctor-"
	// StuckDisk is the remedy for a check that hangs on a file.
	StuckDisk = "The disk does not answer: see `dmesg` on the node."

	lowRoom = 16 << 20
)

// Nearest returns dir, or the folder in which it would be made.
func Nearest(dir string) string {
	for {
		if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) || dir == filepath.Dir(dir) {
			return dir
		}
		dir = filepath.Dir(dir)
	}
}

// Writable tries a write in dir, or where that would be made. The chart's value
// is for the remedy.
func Writable(dir, value string) Outcome {
	dir = Nearest(dir)
	room := "Make room on that disk, or set the chart's " + value + " to a folder on another."
	switch err := tryWrite(dir); {
	case errors.Is(err, unix.ENOSPC), errors.Is(err, unix.EDQUOT):
		return Failed("the disk of "+dir+" is full", room)
	case errors.Is(err, unix.EROFS):
		return Failed("the disk of "+dir+" is read-only", "See `dmesg` for disk errors and mount it read-write, or set the chart's "+value+" to a folder on another disk.")
	case err != nil:
		return FailedWith(fmt.Errorf("cannot write in %s: %w", dir, err), "Set the chart's "+value+" to a folder that root can write in.")
	}
	var disk unix.Statfs_t
	// A file system that keeps no count has no blocks at all.
	if unix.Statfs(dir, &disk) == nil && disk.Blocks > 0 {
		if free := int64(disk.Bavail) * disk.Bsize; free < lowRoom {
			return Warned(fmt.Sprintf("the disk of %s has only %d KiB free", dir, free>>10), room)
		}
	}
	return Passed(dir + " is writable")
}

func tryWrite(dir string) error {
	file, err := os.CreateTemp(dir, ScratchPrefix)
	if err != nil {
		return err
	}
	// It loses its name first, so that a write that hangs leaves nothing.
	if err = os.Remove(file.Name()); err == nil {
		_, err = file.Write(make([]byte, os.Getpagesize()))
	}
	return errors.Join(err, file.Close())
}
