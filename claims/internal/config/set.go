package config

import (
	"encoding/json"
	"fmt"
	"path"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
)

// Set is the decoded config of one allocation.
type Set struct {
	allocation allocation.Allocation
	// blocks is parallel to the allocation's Config.
	blocks []Config
}

// Parse decodes every block, whether or not it applies to a device.
func Parse(a allocation.Allocation) (Set, error) {
	set := Set{allocation: a, blocks: make([]Config, len(a.Config))}
	for i, config := range a.Config {
		var err error
		if set.blocks[i], err = decode(config.Opaque.Parameters.Raw); err != nil {
			return Set{}, set.blame(i, err)
		}
	}
	return set, nil
}

// IsForGPUs reports whether parameters are of a kind that only a driver of NVIDIA's GPUs reads.
func IsForGPUs(parameters []byte) bool {
	var header metav1.TypeMeta
	_ = json.Unmarshal(parameters, &header)
	sameGroup := func(version string) bool { return path.Dir(header.APIVersion) == path.Dir(version) }
	return sameGroup(ownAPIVersion) || sameGroup(apiVersion) && (header.Kind == kindGPU || header.Kind == kindMIG || header.Kind == kindVFIO)
}

// stronger chooses between a block, or -1, and a later one of its kind. A claim's
// beats a class's, a later one beats an earlier one, and blocks are not merged.
func (s Set) stronger(earlier, later int) int {
	configs := s.allocation.Config
	if earlier < 0 || configs[later].Source == resourceapi.AllocationConfigSourceClaim || configs[earlier].Source == configs[later].Source {
		return later
	}
	return earlier
}

// blame says which block an error is about.
func (s Set) blame(i int, err error) error {
	config, owner := s.allocation.Config[i], "the claim's config"
	if config.Source == resourceapi.AllocationConfigSourceClass {
		owner = "the DeviceClass's config"
	}
	if len(config.Requests) > 0 {
		owner += fmt.Sprintf(" for the requests %v", config.Requests)
	}
	return fmt.Errorf("%s: %w", owner, err)
}
