// Package pluginconfig reads the config file of NVIDIA's device plugin.
package pluginconfig

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"sigs.k8s.io/json"
	"sigs.k8s.io/yaml"
)

// The names of resources.
const (
	domain       = "nvidia.com/"
	GPU          = domain + "gpu"
	MIGPrefix    = domain + "mig-"
	SharedSuffix = ".shared"
)

// The MIG strategies.
const (
	None   = "none"
	Single = "single"
	Mixed  = "mixed"
)

// The sharing strategies, as NVIDIA's labels spell them.
const (
	TimeSlicing = "time-slicing"
	MPS         = "mps"
)

const (
	maxSize     = 1 << 20
	maxReplicas = 1000
	// maxClients is what an MPS server takes.
	maxClients = 48
)

// Config is what a file asks for. The zero value offers each device once.
type Config struct {
	// MIGStrategy is empty where the file leaves that open.
	MIGStrategy string
	// Sharing is a sharing strategy, or empty. Replicas is keyed by resource, as that is named before any renaming.
	Sharing  string
	Replicas map[string]int
	// Rename appends SharedSuffix to the resources that have replicas, and OneReplica refuses a limit of more.
	Rename, OneReplica bool
	// Pack fills one device's replicas before the next one's.
	Pack bool
	// Ignored names the fields that have no effect.
	Ignored []string
}

// Strategy returns the MIG strategy for a node. Unless one is set, that offers whatever the node has.
func (c Config) Strategy(partitioned bool) string {
	if partitioned {
		return cmp.Or(c.MIGStrategy, Mixed)
	}
	return cmp.Or(c.MIGStrategy, None)
}

// MIGResource returns the resource of a profile under the mixed strategy.
func MIGResource(profile string) string { return MIGPrefix + strings.ReplaceAll(profile, "+", ".") }

// file has only the fields that are honoured, so that decoding names all others.
type file struct {
	Version string `json:"version"`
	Flags   struct {
		MIGStrategy string `json:"migStrategy"`
		Plugin      struct {
			Policy string `json:"sharedDevicesAllocationPolicy"`
		} `json:"plugin"`
	} `json:"flags"`
	Sharing struct {
		TimeSlicing *replicated `json:"timeSlicing"`
		MPS         *replicated `json:"mps"`
	} `json:"sharing"`
}

type replicated struct {
	Rename    bool  `json:"renameByDefault"`
	FailMore  *bool `json:"failRequestsGreaterThanOne"`
	Resources []struct {
		Name     string `json:"name"`
		Replicas int    `json:"replicas"`
	} `json:"resources"`
}

// CheckStrategy returns an error unless a text is empty, or a MIG strategy.
func CheckStrategy(text string) error {
	if !slices.Contains([]string{"", None, Single, Mixed}, text) {
		return fmt.Errorf("must be none, single or mixed, not %.80q", text)
	}
	return nil
}

// Parse reads YAML or JSON.
func Parse(text []byte) (Config, error) {
	if len(text) > maxSize {
		return Config{}, errors.New("it is larger than 1 MiB")
	}
	asJSON, err := yaml.YAMLToJSON(text)
	if err != nil {
		return Config{}, err
	}
	var f file
	unknown, err := json.UnmarshalStrict(asJSON, &f, json.DisallowUnknownFields)
	if err != nil {
		return Config{}, err
	}
	config := Config{MIGStrategy: f.Flags.MIGStrategy, Pack: f.Flags.Plugin.Policy == "packed"}
	for _, problem := range unknown {
		if field, ok := errors.AsType[json.FieldError](problem); ok {
			config.Ignored = append(config.Ignored, field.FieldPath())
		}
	}
	switch strategyErr := CheckStrategy(config.MIGStrategy); {
	case f.Version != "" && f.Version != "v1":
		err = fmt.Errorf("version must be v1, not %.80q", f.Version)
	case strategyErr != nil:
		err = fmt.Errorf("flags.migStrategy %w", strategyErr)
	case !slices.Contains([]string{"", "distributed", "packed"}, f.Flags.Plugin.Policy):
		err = fmt.Errorf("flags.plugin.sharedDevicesAllocationPolicy must be distributed or packed, not %.80q", f.Flags.Plugin.Policy)
	case f.Sharing.MPS != nil:
		err = config.replicate(MPS, "sharing.mps", f.Sharing.MPS, maxClients)
		if f.Sharing.TimeSlicing != nil {
			config.Ignored = append(config.Ignored, "sharing.timeSlicing")
		}
		// A container is the client of one daemon, and each device has its own.
		if config.OneReplica = true; f.Sharing.MPS.FailMore != nil && !*f.Sharing.MPS.FailMore {
			config.Ignored = append(config.Ignored, "sharing.mps.failRequestsGreaterThanOne")
		}
	case f.Sharing.TimeSlicing != nil:
		err = config.replicate(TimeSlicing, "sharing.timeSlicing", f.Sharing.TimeSlicing, maxReplicas)
	}
	return config, err
}

func (c *Config) replicate(strategy, path string, block *replicated, most int) error {
	if len(block.Resources) == 0 {
		return fmt.Errorf("%s.resources must list a resource", path)
	}
	c.Sharing, c.Replicas, c.Rename, c.OneReplica = strategy, map[string]int{}, block.Rename, block.FailMore != nil && *block.FailMore
	for i, resource := range block.Resources {
		name, place := domain+strings.TrimPrefix(resource.Name, domain), fmt.Sprintf("%s.resources[%d]", path, i)
		switch {
		case name != GPU && !strings.HasPrefix(name, MIGPrefix), strings.HasSuffix(name, SharedSuffix), strings.ContainsAny(name, "+ "), name != strings.ToLower(name):
			return fmt.Errorf("%s.name must be %s, or such as %s, not %.80q", place, GPU, MIGResource("1g.10gb"), resource.Name)
		case c.Replicas[name] > 0:
			return fmt.Errorf("%s.name repeats %q", place, name)
		case resource.Replicas < 2 || resource.Replicas > most:
			return fmt.Errorf("%s.replicas must be from 2 to %d, not %d", place, most, resource.Replicas)
		}
		c.Replicas[name] = resource.Replicas
	}
	return nil
}
