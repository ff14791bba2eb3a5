package driverfiles

import (
	"debug/elf"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
)

// roots are the folders of a node in which a driver may be installed. A driver
// container's comes first, since it is what loaded the module. The last is GKE's.
var roots = []string{"/run/nvidia/driver", "/", "/home/kubernetes/bin/nvidia"}

// The folders of a root. A staged tree is a root too, so each list has its folder.
var (
	programDirs  = []string{"/usr/bin", "/bin", "/usr/sbin", "/sbin", "/usr/libexec/nvidia/tesla/bin", "/usr/local/bin", "/usr/local/sbin", "/opt/bin"}
	dataDirs     = []string{"/etc", "/usr/share", "/usr/local/share", "/opt/nvidia/current/usr/share", "/share", "/"}
	firmwareDirs = []string{"/lib/firmware/updates", "/lib/firmware", "/usr/lib/firmware", "/firmware"}
)

// platform is what tells one architecture's libraries from another's.
type platform struct {
	machine elf.Machine
	name    string
}

func (p platform) multiarchDir() string { return "/usr/lib/" + p.name + "-linux-gnu" }

var platforms = map[string]platform{"amd64": {elf.EM_X86_64, "x86_64"}, "arm64": {elf.EM_AARCH64, "aarch64"}}

// MultiarchDir returns the folder in which Debian keeps this machine's libraries.
func MultiarchDir() string { return platforms[runtime.GOARCH].multiarchDir() }

// root is a driver root. Links in it, absolute ones too, resolve inside it.
type root struct {
	dir string
	platform
	libraryDirs []string
	// folders holds what each has resolved to, or "" for a missing one. Most files are looked for in vain, in the same few.
	folders map[string]string
}

func openRoot(dir string, p platform) root {
	multiarch := p.multiarchDir()
	r := root{dir: dir, platform: p, folders: map[string]string{}, libraryDirs: []string{
		multiarch, multiarch + "/nvidia/current", "/usr/lib64", "/lib64", "/usr/lib",
		"/usr/bin/lib64",                             // AKS's Ubuntu
		"/usr/lib/nvidia/tesla",                      // Bottlerocket
		"/usr/local/lib", "/usr/local/glibc/usr/lib", // Talos
		"/opt/nvidia/current/usr/lib64", // Flatcar
		multiarch + "/vdpau", "/usr/lib64/vdpau", "/lib64/vdpau", "/usr/lib/vdpau",
	}}
	for _, named := range r.loaderDirs("/etc/ld.so.conf", map[string]bool{}) {
		if !slices.Contains(r.libraryDirs, named) {
			r.libraryDirs = append(r.libraryDirs, named)
		}
	}
	return r
}

// loaderDirs returns the folders that one of the loader's config files names.
func (r root) loaderDirs(name string, seen map[string]bool) (dirs []string) {
	file, ok := r.file(name)
	if !ok || seen[file.source] {
		return nil
	}
	seen[file.source] = true
	text, _ := os.ReadFile(file.source)
	for line := range strings.Lines(string(text)) {
		line, _, _ = strings.Cut(line, "#")
		switch words := strings.Fields(line); {
		case len(words) > 0 && words[0] == "include":
			for _, pattern := range words[1:] {
				if !path.IsAbs(pattern) {
					pattern = path.Join(path.Dir(name), pattern)
				}
				for _, included := range r.glob(pattern) {
					dirs = append(dirs, r.loaderDirs(included, seen)...)
				}
			}
		case len(words) > 0 && path.IsAbs(words[0]):
			dirs = append(dirs, path.Clean(words[0]))
		}
	}
	return dirs
}

// folder returns "" for one that the root lacks.
func (r root) folder(name string) string {
	dir, known := r.folders[name]
	if !known {
		dir, _ = securejoin.SecureJoin(r.dir, name)
		if _, err := os.Stat(dir); err != nil {
			dir = ""
		}
		r.folders[name] = dir
	}
	return dir
}

// glob takes wildcards in the last element only.
func (r root) glob(pattern string) (names []string) {
	entries, _ := os.ReadDir(r.folder(path.Dir(pattern)))
	for _, entry := range entries {
		if ok, _ := path.Match(path.Base(pattern), entry.Name()); ok {
			names = append(names, path.Join(path.Dir(pattern), entry.Name()))
		}
	}
	return names
}

func (r root) file(name string) (File, bool) {
	dir := r.folder(path.Dir(name))
	if dir == "" {
		return File{}, false
	}
	source := filepath.Join(dir, path.Base(name))
	info, err := os.Lstat(source)
	if err == nil && info.Mode().Type() == os.ModeSymlink {
		if source, err = securejoin.SecureJoin(r.dir, name); err == nil {
			info, err = os.Stat(source)
		}
	}
	if err != nil || !info.Mode().IsRegular() {
		return File{}, false
	}
	return File{source: source, size: info.Size(), modified: info.ModTime()}, true
}

// first returns the first file of the given names in the folders.
func (r root) first(dirs []string, names ...string) (File, bool) {
	for _, dir := range dirs {
		for _, name := range names {
			if file, ok := r.file(path.Join(dir, name)); ok {
				return file, true
			}
		}
	}
	return File{}, false
}

// soname reports false unless the file is a 64-bit library for the root's machine.
func (r root) soname(name string) (string, bool) {
	file, err := elf.Open(name)
	if err != nil {
		return "", false
	}
	defer file.Close()
	if file.Class != elf.ELFCLASS64 || file.Machine != r.machine {
		return "", false
	}
	names, err := file.DynString(elf.DT_SONAME)
	if err != nil || len(names) == 0 {
		return "", err == nil
	}
	return names[0], names[0] == filepath.Base(names[0])
}
