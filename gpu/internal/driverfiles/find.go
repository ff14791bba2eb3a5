package driverfiles

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	securejoin "github.com/cyphar/filepath-securejoin"

	"github.com/gpugraft/gpugraft/internal/device"
)

// File is one file of the driver.
type File struct {
	// Path is its place in a staged tree, such as "lib64/libcuda.so.550.163.01".
	Path string `json:"path"`
	// Links are its other names in the same folder.
	Links []string `json:"links,omitempty"`
	// Exposed are the places where a container with the Capability has it too.
	Exposed    []string          `json:"exposed,omitempty"`
	Capability device.Capability `json:"capability"`

	// Its content is text, if that is not empty, and otherwise the file source.
	text, source string
	size         int64
	modified     time.Time
}

// Files are the files of one driver version.
type Files struct {
	Version string `json:"version"`
	// Root is the node's folder in which they were found.
	Root  string `json:"root"`
	Files []File `json:"files"`
}

// Covers reports whether f has a file for each of other's.
func (f Files) Covers(other Files) bool {
	return !slices.ContainsFunc(other.Files, func(theirs File) bool {
		return !slices.ContainsFunc(f.Files, func(ours File) bool { return ours.Path == theirs.Path })
	})
}

// OtherVersionError means that the node has a driver, but not the version that was asked for.
type OtherVersionError struct{ error }

// Find looks for the files of a driver version on the node whose root is
// hostRoot: in driverRoot, or in the usual places if that is empty.
func Find(hostRoot, driverRoot, version string) (Files, error) {
	return find(hostRoot, driverRoot, version, platforms[runtime.GOARCH])
}

func find(hostRoot, driverRoot, version string, p platform) (Files, error) {
	candidates := roots
	if driverRoot != "" {
		candidates = []string{driverRoot}
	}
	var findings, searched []string
	upgraded := false
	for _, name := range candidates {
		dir, err := securejoin.SecureJoin(hostRoot, name)
		if err != nil {
			return Files{}, fmt.Errorf("resolve the driver root %s: %w", name, err)
		}
		r := openRoot(dir, p)
		files, lacking := r.collect(version)
		if lacking == "" {
			return Files{Version: version, Root: name, Files: files}, nil
		}
		finding := fmt.Sprintf("%s has no %s.so.%s", name, lacking, version)
		if others := r.versionsOf(lacking, version); len(others) > 0 {
			finding += " (only " + strings.Join(others, ", ") + ")"
			upgraded = true
		}
		findings, searched = append(findings, finding), append(searched, r.libraryDirs...)
	}
	err := fmt.Errorf("the libraries of the loaded NVIDIA module, version %s, were not found: %s; looked in %s; reload the module after an upgrade, or set --driver-root",
		version, strings.Join(findings, ", "), strings.Join(slices.Compact(slices.Sorted(slices.Values(searched))), ", "))
	if upgraded {
		err = OtherVersionError{err}
	}
	return Files{}, err
}

// collect returns the root's files, or the required library that it lacks.
func (r root) collect(version string) (files []File, lacking string) {
	for _, stem := range required {
		if _, ok := r.library(stem, version); !ok {
			return nil, stem
		}
	}
	found := map[string]device.Capability{}
	for _, capability := range slices.Sorted(maps.Keys(libraries)) {
		for _, stem := range libraries[capability] {
			if file, ok := r.library(stem, cmp.Or(ownVersions[stem], version)); ok {
				file.Capability, found[stem] = capability, capability
				files = append(files, file)
			}
		}
		for _, name := range programs[capability] {
			if file, ok := r.first(programDirs, name); ok {
				file.Path, file.Exposed, file.Capability = path.Join(BinDir, name), []string{"/usr/bin/" + name}, capability
				files = append(files, file)
			}
		}
	}
	files = append(files, r.unlistedLibraries(version, found)...)
	for _, name := range treeOnlyPrograms {
		if file, ok := r.first(programDirs, name); ok {
			file.Path, file.Capability = path.Join(BinDir, name), device.Utility
			files = append(files, file)
		}
	}
	for _, wanted := range plugins {
		if file, ok := r.plugin(wanted, version); ok {
			found[wanted.name], files = wanted.capability, append(files, file)
		}
	}
	for _, wanted := range dataFiles {
		if file, ok := r.data(wanted); ok && found[wanted.library] != "" {
			file.Capability = found[wanted.library]
			files = append(files, file)
		}
	}
	return append(files, r.firmware(version)...), ""
}

func (r root) library(stem, version string) (File, bool) {
	name := stem + ".so." + version
	for _, dir := range r.libraryDirs {
		file, ok := r.file(path.Join(dir, name))
		if !ok {
			continue
		}
		soname, ok := r.soname(file.source)
		if !ok {
			continue // A 32-bit twin, or no library at all.
		}
		names := []string{cmp.Or(soname, name)}
		if slices.Contains(bareNames, stem) && soname != stem+".so" {
			names = append(names, stem+".so")
		}
		// These are searched even with a cleared environment. The image is unknown: the
		// loaders of Debian, Arch and Wolfi search /usr/lib, and RHEL's /usr/lib64. Debian's first searches
		// the multiarch folder, where an image that was saved from the toolkit's container has empty files.
		for _, exposed := range names {
			file.Exposed = append(file.Exposed, "/usr/lib/"+exposed, "/usr/lib64/"+exposed, path.Join(r.multiarchDir(), exposed))
		}
		file.Path = path.Join(LibDir, name)
		if soname != name && !slices.Contains(names, stem+".so") {
			names = append(names, stem+".so")
		}
		file.Links = slices.DeleteFunc(append(names, treeOnlyLinks[stem]), func(link string) bool { return link == name || link == "" })
		return file, true
	}
	return File{}, false
}

// unlistedLibraries returns those of the version that are beside libcuda, and that no capability names.
func (r root) unlistedLibraries(version string, listed map[string]device.Capability) (files []File) {
	cuda, _ := r.library("libcuda", version)
	dir, _ := filepath.Rel(r.dir, filepath.Dir(cuda.source))
	for _, name := range r.glob(path.Join("/", dir, "lib*.so."+version)) {
		stem := strings.TrimSuffix(path.Base(name), ".so."+version)
		if listed[stem] != "" || ownVersions[stem] != "" || slices.Contains(unwanted, stem) {
			continue
		}
		if file, ok := r.library(stem, version); ok {
			file.Exposed, file.Capability = nil, device.Utility
			files = append(files, file)
		}
	}
	return files
}

func (r root) plugin(wanted plugin, version string) (File, bool) {
	name := wanted.name
	if wanted.versioned {
		name += "." + version
	}
	// After its usual place come Ubuntu's and Debian's.
	file, ok := r.first(r.libraryDirs, path.Join(wanted.dir, name), "nvidia/xorg/"+name, "nvidia/current/"+name, name)
	if ok {
		_, ok = r.soname(file.source)
	}
	file.Path, file.Capability = path.Join(LibDir, wanted.dir, name), wanted.capability
	for _, dir := range []string{"/usr/lib", "/usr/lib64", r.multiarchDir()} {
		file.Exposed = append(file.Exposed, path.Join(dir, wanted.dir, wanted.name))
	}
	return file, ok
}

// libraryFolder matches the node's folder in a reference to a library, which a container lacks.
var libraryFolder = regexp.MustCompile(`(?m)(^|"library_path"\s*:\s*")/[^"\n]*/`)

// maxTextSize is far above that of any loader's file.
const maxTextSize = 1 << 20

func (r root) data(wanted dataFile) (File, bool) {
	// RPM packages put the architecture into the name.
	file, ok := r.first(dataDirs, wanted.name, strings.TrimSuffix(wanted.name, ".json")+"."+r.name+".json")
	if !ok && path.Ext(wanted.name) == ".bin" {
		file, ok = r.first(r.libraryDirs, path.Base(wanted.name)) // As in Debian's package.
	}
	if !ok {
		file.text = wanted.fallback
	} else if path.Ext(wanted.name) != ".bin" && file.size <= maxTextSize {
		text, _ := os.ReadFile(file.source)
		file.text = libraryFolder.ReplaceAllString(string(text), "$1")
	}
	file.Path, file.Exposed = path.Join(shareDir, wanted.name), []string{path.Join(wanted.under, wanted.name)}
	return file, ok || file.text != ""
}

// firmware is for a GPU that the kernel wakes when a container opens it.
func (r root) firmware(version string) (files []File) {
	for _, dir := range firmwareDirs {
		for _, name := range r.glob(path.Join(dir, "nvidia", version, "gsp*.bin")) {
			if file, ok := r.file(name); ok {
				file.Path = path.Join("firmware", strings.TrimPrefix(name, dir))
				file.Exposed, file.Capability = []string{path.Join("/lib", file.Path)}, device.Utility
				files = append(files, file)
			}
		}
		if len(files) > 0 {
			break
		}
	}
	return files
}

// versionsOf lists the other versions of a library that the root has.
func (r root) versionsOf(stem, except string) []string {
	var versions []string
	for _, dir := range r.libraryDirs {
		for _, name := range r.glob(path.Join(dir, stem+".so.*.*")) {
			if version := strings.TrimPrefix(path.Base(name), stem+".so."); version != except {
				versions = append(versions, version)
			}
		}
	}
	slices.Sort(versions)
	return slices.Compact(versions)
}
