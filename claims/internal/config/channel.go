package config

import (
	"cmp"
	"fmt"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
	strictjson "sigs.k8s.io/json"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/internal/domain"
)

// ForSlot returns the config that says which channel a slot's request wants. As with NVIDIA's driver, the last block that applies counts.
func ForSlot(allocated allocation.Allocation, request string) (domain.Config, error) {
	for _, block := range slices.Backward(allocated.ChannelConfig) {
		if len(block.Requests) == 0 || slices.Contains(block.Requests, request) || slices.Contains(block.Requests, resourceclaim.BaseRequestRef(request)) {
			config, err := decodeChannel(block.Opaque)
			if err != nil {
				err = fmt.Errorf("the config of the request %s: %w", request, err)
			}
			return config, err
		}
	}
	return domain.Config{}, fmt.Errorf("the request %s has no %s; make the claim from the template of a ComputeDomain", request, domain.ConfigKind)
}

func decodeChannel(opaque *resourceapi.OpaqueDeviceConfiguration) (config domain.Config, err error) {
	var head header
	if err := strictjson.UnmarshalCaseSensitivePreserveInts(opaque.Parameters.Raw, &head); err != nil {
		return config, inUsersTerms(err)
	}
	if err := join(oneOf(field.NewPath("apiVersion"), head.APIVersion, domain.APIVersion), oneOf(field.NewPath("kind"), head.Kind, domain.ConfigKind)); err != nil {
		return config, err
	}
	if err := decodeStrictly(opaque.Parameters.Raw, &config); err != nil {
		return config, err
	}
	if config.DomainID == "" {
		return config, field.Required(field.NewPath("domainID"), "it is the UID of a ComputeDomain")
	}
	return config, oneOf(field.NewPath("allocationMode"), cmp.Or(config.AllocationMode, domain.Single), domain.Single, domain.All)
}
