package nri

import (
	"strings"

	"github.com/containerd/nri/pkg/api"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpugraft/gpugraft/internal/device"
)

// isPrivileged reports whether a container's cgroup lets it open every
// character device. NRI has no flag for privilege, but containerd and CRI-O both
// grant it with such a rule, and nothing else in a pod's spec yields one. The
// rule is also what matters: without it, a device node alone opens no GPU.
func isPrivileged(resources *api.LinuxResources) bool {
	isWildcard := func(number *api.OptionalInt64) bool { return number == nil || number.GetValue() < 0 }
	allowed := false
	for _, rule := range resources.GetDevices() {
		// Any container may be allowed "m", which is to make nodes that it cannot open.
		opens := rule.GetAccess() == "" || strings.ContainsAny(rule.GetAccess(), "rw")
		if opens && rule.GetType() != "b" && isWildcard(rule.GetMajor()) && isWildcard(rule.GetMinor()) {
			allowed = rule.GetAllow() // The last rule wins.
		}
	}
	return allowed
}

func hasPrivilegedSpec(spec *specs.Spec) bool {
	return spec.Linux != nil && isPrivileged(api.FromOCILinuxResources(spec.Linux.Resources, nil))
}

// describe returns a privileged container's mark, or else one with no devices.
func (s *session) describe(pod *api.PodSandbox, ctr *api.Container) mark {
	if m, ok := readMark(ctr.GetId(), ctr.GetAnnotations()); ok {
		return m
	}
	entitlement, _ := s.opts.Resolver.Entitlement(containerOf(pod, ctr))
	return markOf(recordOf(s.runtime, pod, ctr, device.Grant{Entitlement: device.Entitlement{ServiceAccount: entitlement.ServiceAccount}}))
}
