// Package selinux labels what gpugraft mounts into containers. NRI relabels no
// mount, and a confined container may not use files with the label of /var/lib or /run.
package selinux

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"
)

const labelAttribute = "security.selinux"

// Label is an SELinux context.
type Label string

// These have no categories, so they hold for every container that has the mount.
const (
	ReadOnly Label = "system_u:object_r:container_ro_file_t:s0"
	Writable Label = "system_u:object_r:container_file_t:s0"
)

// ErrDenied is no reason to stop. A policy that lets no container change a label, as Bottlerocket's, may well let them use the files as they are.
var ErrDenied = errors.New("the node's policy does not allow that")

// Share relabels a tree that has a label.
func Share(tree string, label Label) error {
	if _, err := unix.Lgetxattr(tree, labelAttribute, nil); err != nil {
		return nil
	}
	return filepath.WalkDir(tree, func(path string, _ fs.DirEntry, err error) error {
		if err == nil {
			err = unix.Lsetxattr(path, labelAttribute, []byte(label), 0)
		}
		if errors.Is(err, fs.ErrPermission) {
			err = fmt.Errorf("%w (%w)", ErrDenied, err)
		}
		// A policy without that type, or a mount with one fixed label, has its own rules.
		if err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOTSUP) {
			return fmt.Errorf("give %s the SELinux label %s: %w", path, label, err)
		}
		return nil
	})
}

// WriteReadOnly makes a file that any container with its mount can read, and its folder with the given mode.
// A file with that text stays as it is. One with another is replaced, so a container keeps the text that it was started with.
func WriteReadOnly(path, text string, folder fs.FileMode) error {
	if stored, _ := os.ReadFile(path); string(stored) == text {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), folder); err != nil {
		return err
	}
	if err := renameio.WriteFile(path, []byte(text), 0o644, renameio.WithTempDir(filepath.Dir(path)), renameio.IgnoreUmask()); err != nil {
		return err
	}
	if err := Share(path, ReadOnly); !errors.Is(err, ErrDenied) {
		return err
	}
	return nil
}
