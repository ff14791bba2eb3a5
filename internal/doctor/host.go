package doctor

import (
	"os"
	"path/filepath"

	securejoin "github.com/cyphar/filepath-securejoin"
)

// Host is where this process sees the node's root.
type Host string

// Path returns where this process sees a file of the node. Links resolve as they do there.
func (h Host) Path(path string) string {
	if resolved, err := securejoin.SecureJoin(filepath.Clean(string(h)), path); err == nil {
		return resolved
	}
	return filepath.Join(string(h), path) // Whoever opens it meets the same error.
}

// Folder is Path for a folder that the driver's pod mounts under its own name.
// That mount is writable, while the node's root there is not.
func (h Host) Folder(path string) string {
	if _, err := os.Stat(path); err == nil {
		return path
	}
	return h.Path(path)
}

// Glob returns the node's paths that match. Wildcards may not be under a link.
func (h Host) Glob(patterns ...string) (paths []string) {
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(filepath.Join(string(h), pattern))
		for _, match := range matches {
			if relative, err := filepath.Rel(string(h), match); err == nil {
				paths = append(paths, "/"+relative)
			}
		}
	}
	return paths
}
