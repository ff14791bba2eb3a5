package driverfiles

import (
	"fmt"
	"path/filepath"

	"github.com/gpugraft/gpugraft/gpu/internal/selinux"
)

// ProfilePath is where the driver reads the profile in a container.
const ProfilePath = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"

// Profile returns a file under parent that keeps EGL and Vulkan to the GPUs with
// the given minors. Without one they list the node's other GPUs too.
func Profile(parent string, minors []int) (string, error) {
	var mask uint64
	for _, minor := range minors {
		if minor >= 64 {
			return "", fmt.Errorf("the driver cannot keep graphics to a GPU with the minor number %d; the limit is 63", minor)
		}
		mask |= 1 << minor
	}
	// The format is not quite JSON: it has a hexadecimal number.
	text := fmt.Sprintf(`{"profiles": [{"name": "container", "settings": ["EGLVisibleDGPUDevices", %#x]}], "rules": [{"pattern": [], "profile": "container"}]}`+"\n", mask)
	path := filepath.Join(parent, "profiles", fmt.Sprintf("%x.conf", mask))
	return path, selinux.WriteReadOnly(path, text, 0o755)
}
