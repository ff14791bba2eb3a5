package config

import (
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	kindVFIO      = "VfioDeviceConfig"
	preferIOMMUFD = "PreferIommuFD"
)

type vfioConfig struct {
	header
	IOMMU struct {
		BackendPolicy   string `json:"backendPolicy"`
		EnableAPIDevice bool   `json:"enableAPIDevice"`
	} `json:"iommu"`
}

func decodeVFIO(raw []byte) (device.VFIOUse, error) {
	var config vfioConfig
	err := decodeStrictly(raw, &config)
	policy := config.IOMMU.BackendPolicy
	if err == nil && policy != "" {
		err = oneOf(field.NewPath("iommu", "backendPolicy"), policy, "LegacyOnly", preferIOMMUFD)
	}
	return device.VFIOUse{PreferIOMMUFD: policy == preferIOMMUFD, APIDevice: config.IOMMU.EnableAPIDevice}, err
}
