package doctor

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"
)

// File is an entry of a bundle.
type File struct {
	Name string
	Data []byte
}

// JSONFile returns a value as a file.
func JSONFile[T any](name string, value T) (File, error) {
	data, err := json.MarshalIndent(value, "", "  ")
	return File{name, append(data, '\n')}, err
}

// ReadFiles returns the end of each file under root that matches a pattern. It
// stops once it has more than a Part may hold.
func ReadFiles(root Host, patterns ...string) (files []File, err error) {
	size := 0
	for _, name := range root.Glob(patterns...) {
		data, readErr := readEnd(root.Path(name))
		if readErr == nil {
			files = append(files, File{name, data})
		} else if !errors.Is(readErr, fs.ErrNotExist) {
			err = errors.Join(err, readErr)
		}
		if size += len(data); size > MaxPartSize {
			break
		}
	}
	return files, err
}

// readEnd returns a file, or the whole lines in its last MaxFileSize bytes.
func readEnd(path string) ([]byte, error) {
	// Opening a named pipe would wait for a writer.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	if info.Size() <= MaxFileSize {
		// Those of /proc claim to be empty.
		return io.ReadAll(io.LimitReader(file, MaxFileSize))
	}
	data, err := io.ReadAll(io.NewSectionReader(file, info.Size()-MaxFileSize, MaxFileSize))
	return data[bytes.IndexByte(data, '\n')+1:], err
}
