package kernel

import (
	"os"
	"path/filepath"
	"strings"
)

// Switches counts the NVSwitches that the module is bound to.
func Switches(hostRoot string) int {
	switches, _ := os.ReadDir(filepath.Join(hostRoot, "proc/driver/nvidia-nvswitch/devices"))
	return len(switches)
}

// FabricManager returns the ID of its process. Its socket would outlast a crash.
func FabricManager(hostRoot string) (pid string, running bool) {
	return FindProcess(hostRoot, "nv-fabricmanager")
}

// FindProcess returns the ID of one that runs a program.
func FindProcess(hostRoot, program string) (pid string, running bool) {
	processes, _ := os.ReadDir(filepath.Join(hostRoot, "proc"))
	for _, process := range processes {
		// The kernel keeps 15 bytes of a name.
		if name, _ := os.ReadFile(filepath.Join(hostRoot, "proc", process.Name(), "comm")); strings.TrimSpace(string(name)) == program[:min(len(program), 15)] {
			return process.Name(), true
		}
	}
	return "", false
}
