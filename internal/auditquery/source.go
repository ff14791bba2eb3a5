package auditquery

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/gpugraft/gpugraft/internal/audit"
)

// Source says what to read.
type Source struct {
	// Paths are files, folders, or "-" for Stdin.
	Paths []string
	Stdin io.Reader
	// NodeLog is read with its rotated files if there are no Paths.
	NodeLog string
}

type visitFile func(name string, content io.Reader) error

func (s Source) each(visit visitFile) error {
	if len(s.Paths) == 0 {
		return s.eachRotation(visit)
	}
	for _, path := range s.Paths {
		var err error
		if path == "-" {
			err = visit("standard input", s.Stdin)
		} else if info, statErr := os.Stat(path); statErr == nil && info.IsDir() {
			err = eachInFolder(path, visit)
		} else {
			err = open(path, visit)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// eachRotation goes from the newest file to the oldest, so that a rotation in
// the meantime repeats a file and skips none.
func (s Source) eachRotation(visit visitFile) error {
	names := []string{s.NodeLog}
	for age := 1; age < audit.MostFiles; age++ {
		name := fmt.Sprint(s.NodeLog, ".", age)
		names = append(names, name, name+".gz")
	}
	found := false
	for _, name := range names {
		if err := open(name, visit); err == nil {
			found = true
		} else if !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if !found {
		return fmt.Errorf("there is no audit log at %s; set --audit-log, or name files, folders or - for standard input", s.NodeLog)
	}
	return nil
}

func eachInFolder(folder string, visit visitFile) error {
	entries, err := os.ReadDir(folder)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		path := filepath.Join(folder, entry.Name())
		switch {
		case strings.HasPrefix(entry.Name(), "."):
		case entry.IsDir():
			err = eachInFolder(path, visit)
		default:
			// The kubelet's /var/log/containers is made of links to files.
			var info fs.FileInfo
			if info, err = os.Stat(path); err == nil && info.Mode().IsRegular() {
				err = open(path, visit)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func open(path string, visit visitFile) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return visit(path, file)
}

// textOf undoes gzip, and the encoding that a byte order mark names.
func textOf(content io.Reader) (io.Reader, error) {
	buffered := bufio.NewReader(content)
	if head, _ := buffered.Peek(2); bytes.Equal(head, []byte{0x1f, 0x8b}) {
		unzipped, err := gzip.NewReader(buffered)
		if err != nil {
			return nil, err
		}
		buffered = bufio.NewReader(unzipped)
		_, _ = buffered.Peek(1)
	}
	// Waiting for more than has come would hold up a live pipe.
	head, _ := buffered.Peek(buffered.Buffered())
	for _, format := range []struct {
		name, magic string
		offset      int
	}{{"tar", "\x00ustar", 256}, {"zip", "PK\x03\x04", 0}, {"zstd", "\x28\xb5\x2f\xfd", 0}, {"xz", "\xfd7zXZ", 0}, {"bzip2", "1AY&SY", 4}} {
		if len(head) > format.offset && bytes.HasPrefix(head[format.offset:], []byte(format.magic)) {
			return nil, fmt.Errorf("it is a %s file; unpack it first", format.name)
		}
	}
	return transform.NewReader(buffered, unicode.BOMOverride(transform.Nop)), nil
}
