package pluginconfig

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Label is that of a Node, and names its config.
const Label = "nvidia.com/device-plugin.config"

// Source is where the configs are. The zero value has none.
type Source struct {
	// Dir has a file for each, as a ConfigMap's volume does.
	Dir string
	// Default names the one for a Node with no Label. MIGStrategy is for a file that has none.
	Default, MIGStrategy string
}

// Load returns the config for a Node with the given labels.
func (s Source) Load(labels map[string]string) (config Config, err error) {
	if s.Dir != "" {
		config, err = s.read(cmp.Or(labels[Label], s.Default))
	} else if labels[Label] != "" {
		config.Ignored = []string{"the Node's label " + Label}
	}
	config.MIGStrategy = cmp.Or(config.MIGStrategy, s.MIGStrategy)
	return config, err
}

// read falls back as NVIDIA's chart does, to a config named default or to the only one. After that it takes none, as the GPU Operator does.
func (s Source) read(name string) (Config, error) {
	entries, err := os.ReadDir(s.Dir)
	if err != nil {
		return Config{}, fmt.Errorf("list the device plugin's configs: %w", err)
	}
	var names []string
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), "..") { // Those are the kubelet's.
			names = append(names, entry.Name())
		}
	}
	switch {
	case name != "" && !slices.Contains(names, name):
		return Config{}, fmt.Errorf("the label %s or the chart's devicePlugin.config.default names the config %q, but there are only %q", Label, name, names)
	case name != "":
	case slices.Contains(names, "default"):
		name = "default"
	case len(names) == 1:
		name = names[0]
	default:
		return Config{}, nil
	}
	var config Config
	text, err := os.ReadFile(filepath.Join(s.Dir, name))
	if err == nil {
		config, err = Parse(text)
	}
	if err != nil {
		return Config{}, fmt.Errorf("the device plugin's config %q: %w", name, err)
	}
	return config, nil
}
