package claims

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/gpugraft/gpugraft/claims/internal/checkpoint"
	"github.com/gpugraft/gpugraft/claims/internal/offers"
	"github.com/gpugraft/gpugraft/claims/internal/pluginconfig"
	"github.com/gpugraft/gpugraft/internal/device"
)

// Offering holds the operator's choices of what to offer, spelled as the flags have them.
type Offering struct {
	// MIGProfiles, unless empty, limits the partitions that are made on demand.
	MIGProfiles []string
	// MIGLayouts are such as "A100 80GB=1g.10gb:2,3g.40gb:1".
	MIGLayouts []string
	// SwitchMIGMode must be set in the hardware's options too.
	SwitchMIGMode bool
	// Shares is "memory", a count, or empty.
	Shares string
	// EvictUnhealthy has the pods of a GPU with a fault deleted.
	EvictUnhealthy bool
	// ExcludedGPUs are indexes, UUIDs, device names or PCI addresses.
	ExcludedGPUs []string
}

// Validate names each choice that cannot be read.
func (o Offering) Validate() error {
	_, err := o.parse()
	return err
}

func (o Offering) parse() (settings offers.Settings, err error) {
	note := func(flag string, problem error) {
		if problem != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", flag, problem))
		}
	}
	settings.SwitchMode, settings.Evict = o.SwitchMIGMode, o.EvictUnhealthy
	for _, text := range o.MIGProfiles {
		profile, problem := offers.ParseProfile(text)
		note("--mig-profiles", problem)
		settings.Profiles = append(settings.Profiles, profile)
	}
	for _, text := range o.MIGLayouts {
		layout, problem := offers.ParseLayout(text)
		note("--mig-layout", problem)
		settings.Layouts = append(settings.Layouts, layout)
	}
	var problem error
	settings.Shares, problem = offers.ParseShares(o.Shares)
	note("--shares", problem)
	settings.Excluded, problem = device.ParseSelectors(strings.Join(o.ExcludedGPUs, ","))
	note("--exclude-gpus", problem)
	return settings, err
}

// DevicePluginDir is the node's folder for device plugins, whatever the kubelet's root.
const DevicePluginDir = checkpoint.Dir

// DevicePlugin holds the settings of device-plugin mode, in which the kubelet allocates the GPUs to containers' limits.
type DevicePlugin struct {
	// Dir is where this process can write to DevicePluginDir. It is empty in DRA mode.
	Dir string
	// ConfigDir, unless empty, has config files of NVIDIA's device plugin. DefaultConfig is for a Node whose label names none.
	ConfigDir, DefaultConfig string
	// MIGStrategy, unless empty, is for a config that has none.
	MIGStrategy string
}

// Validate names each setting that cannot be used.
func (d DevicePlugin) Validate() (err error) {
	if d.ConfigDir != "" && !filepath.IsAbs(d.ConfigDir) {
		err = fmt.Errorf("--device-plugin-configs must be an absolute path, not %q", d.ConfigDir)
	}
	if problem := pluginconfig.CheckStrategy(d.MIGStrategy); problem != nil {
		err = errors.Join(err, fmt.Errorf("--mig-strategy %w", problem))
	}
	return err
}
