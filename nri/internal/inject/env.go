package inject

import (
	"slices"
	"strings"

	"github.com/containerd/nri/pkg/api"

	"github.com/gpugraft/gpugraft/internal/device"
)

// setEnv makes a variable's value the one that the process sees.
//
// Where the container resists, only an entry under another name gets through. So the
// value goes into the name, up to its own "=", which NRI puts back. A value that has
// none must be a list: the "=" becomes its last, meaningless element.
func setEnv(adjustment *api.ContainerAdjustment, container device.Container, variable device.EnvVar) {
	if !container.Resists(variable) {
		adjustment.AddEnv(variable.Name, variable.Value)
		return
	}
	head, tail, exact := strings.Cut(variable.Value, "=")
	switch {
	case exact:
	case variable.Name == device.NoToolkitDevices.Name:
		head += ","
	default:
		head += ":/"
	}
	adjustment.AddEnv(variable.Name+"="+head, tail)
}

// blockToolkit keeps a container toolkit from giving GPUs to a container that
// has none from this driver. It returns nil where there is nothing to do.
func (s *Session) blockToolkit(container device.Container) *api.ContainerAdjustment {
	value, _ := container.Getenv(device.NoToolkitDevices.Name)
	// It may be the other instance of a rollout that has set it.
	if slices.Contains(strings.Split(value, ","), device.NoToolkitDevices.Value) || !s.Cluster.BlocksToolkit(container) {
		return nil
	}
	if value != "" && value != "none" {
		s.Metrics.Blocked()
	}
	adjustment := &api.ContainerAdjustment{}
	setEnv(adjustment, container, device.NoToolkitDevices)
	return adjustment
}
