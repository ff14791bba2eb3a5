// Package settings picks what bears on NRI and on NVIDIA's toolkit out of the
// runtimes' config files, which may also hold registry credentials.
//
// It takes a setting only if both its key is listed and its value is one plain word.
package settings

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/gpugraft/gpugraft/internal/doctor"
)

// Setting is one key of a config file.
type Setting struct {
	File  string `json:"file"`
	Key   string `json:"key"`
	Value string `json:"value"`
}

func (s Setting) String() string { return s.File + " has " + s.Key + " = " + s.Value }

// files has each runtime's usual ones, by the name that it gives over CRI.
var files = map[string][]string{
	"containerd": {
		"/etc/containerd/config.toml", "/etc/containerd/conf.d/*.toml", "/etc/k0s/containerd.toml", "/etc/k0s/containerd.d/*.toml",
		"/var/lib/rancher/*/agent/etc/containerd/config.toml", "/var/snap/microk8s/current/args/containerd.toml",
	},
	"cri-o": {"/etc/crio/crio.conf", "/etc/crio/crio.conf.d/*"},
}

// runtimeKeys has the keys by their table, whose name is without its quotes.
var runtimeKeys = map[string][]string{
	"plugins.io.containerd.nri.v1.nri": {"disable", "disable_connections", "socket_path", "plugin_registration_timeout", "plugin_request_timeout"},
	"crio.nri":                         {"enable_nri", "nri_disable_connections", "nri_listen", "nri_plugin_registration_timeout", "nri_plugin_request_timeout"},
	"plugins.io.containerd.nri.v1.nri.default_validator": {"enable"},
	"crio.nri.default_validator":                         {"nri_enable_default_validator"},
	"crio.runtime":                                       {"default_runtime"},
}

// AcceptsVariable is the toolkit's key for heeding NVIDIA_VISIBLE_DEVICES in any container.
const AcceptsVariable = "accept-nvidia-visible-devices-envvar-when-unprivileged"

// OfRuntime returns a runtime's settings, in the order in which they override
// each other. With no name it returns those of all.
func OfRuntime(host doctor.Host, name string) []Setting {
	patterns, ok := files[name]
	if !ok {
		patterns = slices.Concat(files["containerd"], files["cri-o"])
	}
	return read(host, runtimeKeys, patterns...)
}

// OfToolkit returns the AcceptsVariable of each of the toolkit's config files:
// its packages', and the GPU Operator's. It is true in a file that lacks it.
func OfToolkit(host doctor.Host) (all []Setting) {
	for _, file := range host.Glob("/etc/nvidia-container-runtime/config.toml", "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml") {
		found := read(host, map[string][]string{"": {AcceptsVariable}}, file)
		all = append(all, append(found, Setting{file, AcceptsVariable, "true"})[0])
	}
	return all
}

var plainWord = regexp.MustCompile(`^[\w./-]{1,200}$`)

// read passes over a file that is not TOML. The parser's error would quote it.
func read(host doctor.Host, keys map[string][]string, patterns ...string) (found []Setting) {
	files, _ := doctor.ReadFiles(host, patterns...)
	for _, file := range files {
		var visit func(name string, table map[string]any)
		visit = func(name string, table map[string]any) {
			for _, key := range slices.Sorted(maps.Keys(table)) {
				if inner, ok := table[key].(map[string]any); ok {
					visit(strings.TrimPrefix(name+"."+key, "."), inner)
				} else if value := fmt.Sprint(table[key]); slices.Contains(keys[name], key) && plainWord.MatchString(value) {
					found = append(found, Setting{file.Name, key, value})
				}
			}
		}
		var root map[string]any
		if toml.Unmarshal(file.Data, &root) == nil {
			visit("", root)
		}
	}
	return found
}

// Last returns the setting that holds for any of the keys.
func Last(all []Setting, keys ...string) (Setting, bool) {
	for _, setting := range slices.Backward(all) {
		if slices.Contains(keys, setting.Key) {
			return setting, true
		}
	}
	return Setting{}, false
}
