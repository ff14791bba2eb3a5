package doctor

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"runtime"
	"time"

	"github.com/gpugraft/gpugraft/internal/deadline"
)

// The limits of a bundle, before compression.
const (
	MaxFileSize = 1 << 20
	MaxPartSize = 4 << 20
)

// Part is a folder of a bundle. It picks what it takes by name: nothing is
// copied wholesale and then searched for secrets.
type Part struct {
	Name string
	// Gather may return some files with its error. It is called once the checks are over.
	Gather func(context.Context) ([]File, error)
}

// WriteBundle writes a tar.gz with the report and the parts, each of which has
// limit to answer. What a part cannot give is listed in missing.txt.
func WriteBundle(ctx context.Context, out io.Writer, limit time.Duration, report Report, parts []Part) error {
	var text bytes.Buffer
	if err := report.WriteJSON(&text); err != nil {
		return err
	}
	files := []File{
		{"doctor.json", text.Bytes()},
		{"version.txt", fmt.Appendf(nil, "gpugraft %s %s/%s %s\n", report.Version, runtime.GOOS, runtime.GOARCH, runtime.Version())},
	}
	var missing []byte
	for _, part := range parts {
		gathered, err := part.gather(ctx, limit)
		if files = append(files, gathered...); err != nil {
			missing = fmt.Appendf(missing, "%s: %s\n", part.Name, clean(err.Error()))
		}
	}
	compressed := gzip.NewWriter(out)
	archive := tar.NewWriter(compressed)
	for _, file := range append(files, File{"missing.txt", missing}) {
		header := &tar.Header{Name: "gpugraft-doctor/" + file.Name, Mode: 0o600, Size: int64(len(file.Data)), ModTime: report.Time}
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		if _, err := archive.Write(file.Data); err != nil {
			return err
		}
	}
	return errors.Join(archive.Close(), compressed.Close())
}

func (p Part) gather(ctx context.Context, limit time.Duration) ([]File, error) {
	files, err := deadline.Run(ctx, limit, p.Gather)
	size := 0
	for i, file := range files {
		if size += len(file.Data); size > MaxPartSize {
			return files[:i], errors.Join(err, fmt.Errorf("%s and all after it are past the limit of %d MiB", file.Name, MaxPartSize>>20))
		}
		// Rooting the name first keeps it inside its folder.
		files[i].Name = p.Name + path.Clean("/"+file.Name)
	}
	return files, err
}
