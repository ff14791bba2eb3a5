package recorddir

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

// watch learns from inotify which files of a folder have changed. The kernel
// queues an event before the call that caused it returns, in whichever process.
type watch struct {
	fd      int
	folder  fs.FileInfo
	cleanup runtime.Cleanup
	buffer  [4096]byte
}

// newWatch returns nil if the folder is missing, or the node has no inotify instance to spare.
func newWatch(path string) *watch {
	folder, err := os.Stat(path)
	if err != nil {
		return nil
	}
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	if err != nil {
		return nil
	}
	w := &watch{fd: fd, folder: folder}
	w.cleanup = runtime.AddCleanup(w, func(fd int) { _ = unix.Close(fd) }, fd)
	if _, err := unix.InotifyAddWatch(fd, path, unix.IN_CREATE|unix.IN_MODIFY|unix.IN_ATTRIB|unix.IN_MOVE|unix.IN_DELETE); err != nil {
		w.close()
		return nil
	}
	return w
}

func (w *watch) close() {
	if w != nil {
		w.cleanup.Stop()
		_ = unix.Close(w.fd)
	}
}

// drain names the files that have changed since the last call. It reports false if
// it cannot tell: events were lost, or path is another folder by now.
func (w *watch) drain(path string, changed func(name string)) bool {
	if now, err := os.Stat(path); w == nil || err != nil || !os.SameFile(now, w.folder) {
		return false
	}
	for {
		n, err := unix.Read(w.fd, w.buffer[:])
		if err != nil {
			return errors.Is(err, unix.EAGAIN)
		}
		for events := w.buffer[:n]; len(events) > 0; {
			mask, end := binary.NativeEndian.Uint32(events[4:]), unix.SizeofInotifyEvent+binary.NativeEndian.Uint32(events[12:])
			if mask&(unix.IN_Q_OVERFLOW|unix.IN_IGNORED) != 0 {
				return false
			}
			changed(strings.TrimRight(string(events[unix.SizeofInotifyEvent:end]), "\x00"))
			events = events[end:]
		}
	}
}
