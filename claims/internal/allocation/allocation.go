// Package allocation reads one driver's part of a ResourceClaim's allocation.
package allocation

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpugraft/gpugraft/internal/device"
)

// MonitorDriver is the driver name under which monitors are published. Under the GPUs' own,
// a class or selector that was written for NVIDIA's driver would take one for a GPU.
const MonitorDriver = "monitor.gpugraft.io"

// Allocation is what a claim has been given by one driver.
type Allocation struct {
	Results []resourceapi.DeviceRequestAllocationResult
	Config  []resourceapi.DeviceAllocationConfiguration
	// Slots and ChannelConfig are the same for IMEX channels.
	Slots         []resourceapi.DeviceRequestAllocationResult
	ChannelConfig []resourceapi.DeviceAllocationConfiguration
}

// WithSlots returns both kinds of result.
func (a Allocation) WithSlots() []resourceapi.DeviceRequestAllocationResult {
	return slices.Concat(a.Results, a.Slots)
}

// Of returns a driver's part of a claim, with its monitors and slots. It is empty if there is none.
func Of(claim *resourceapi.ResourceClaim, driver string) Allocation {
	var a Allocation
	if claim.Status.Allocation == nil {
		return a
	}
	for _, result := range claim.Status.Allocation.Devices.Results {
		if result.Driver == driver || result.Driver == MonitorDriver {
			a.Results = append(a.Results, result)
		} else if result.Driver == device.ChannelDriver && device.IsSlot(result.Device) {
			a.Slots = append(a.Slots, result)
		}
	}
	for _, config := range claim.Status.Allocation.Devices.Config {
		if config.Opaque != nil && config.Opaque.Driver == driver {
			a.Config = append(a.Config, config)
		} else if config.Opaque != nil && config.Opaque.Driver == device.ChannelDriver && len(a.Slots) > 0 {
			a.ChannelConfig = append(a.ChannelConfig, config)
		}
	}
	return a
}

// DriverOf returns the name under which a claim was given one of a driver's devices.
func DriverOf(claim *resourceapi.ResourceClaim, driver, name string) string {
	for _, result := range Of(claim, driver).WithSlots() {
		if result.Device == name {
			return result.Driver
		}
	}
	return driver
}

// HasForeignChannel reports whether a claim has a channel from NVIDIA's driver.
func HasForeignChannel(claim *resourceapi.ResourceClaim) bool {
	return claim.Status.Allocation != nil && slices.ContainsFunc(claim.Status.Allocation.Devices.Results, func(result resourceapi.DeviceRequestAllocationResult) bool {
		return result.Driver == device.ChannelDriver && !device.IsSlot(result.Device)
	})
}

// IsAdmin reports whether a result is for admin access, which holds no device.
func IsAdmin(result resourceapi.DeviceRequestAllocationResult) bool {
	return result.AdminAccess != nil && *result.AdminAccess
}

// ShareID returns a result's, or "" for one that is not a share.
func ShareID(result resourceapi.DeviceRequestAllocationResult) string {
	if result.ShareID == nil {
		return ""
	}
	return string(*result.ShareID)
}

// Digest is equal for equal allocations. It is stored, so it must stay the
// same in every release, and so it names each field that it covers.
func (a Allocation) Digest() string {
	var text []byte
	for _, result := range a.WithSlots() {
		text = fmt.Appendf(text, "result %q %q %q %t", result.Request, result.Pool, result.Device, IsAdmin(result))
		if result.ShareID != nil {
			text = fmt.Appendf(text, " %q", *result.ShareID)
		}
		text = append(text, '\n')
	}
	for _, config := range slices.Concat(a.Config, a.ChannelConfig) {
		text = fmt.Appendf(text, "config %q %q %x\n", config.Source, config.Requests, config.Opaque.Parameters.Raw)
	}
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:])
}

// RequestOf returns what a result was asked for with. A 1.34 scheduler does not even copy the tolerations into the result.
func RequestOf(claim *resourceapi.ResourceClaim, result resourceapi.DeviceRequestAllocationResult) resourceapi.DeviceSubRequest {
	for _, request := range claim.Spec.Devices.Requests {
		if exactly := request.Exactly; exactly != nil && request.Name == result.Request {
			return resourceapi.DeviceSubRequest{DeviceClassName: exactly.DeviceClassName, Tolerations: exactly.Tolerations, Capacity: exactly.Capacity}
		}
		for _, sub := range request.FirstAvailable {
			if request.Name+"/"+sub.Name == result.Request {
				return sub
			}
		}
	}
	return resourceapi.DeviceSubRequest{Tolerations: result.Tolerations}
}
