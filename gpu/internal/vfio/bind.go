package vfio

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/gpugraft/gpugraft/gpu/internal/kernel"
	"github.com/gpugraft/gpugraft/internal/deadline"
)

// probeLimit is for a driver that probes in the background.
const probeLimit = 5 * time.Second

// LoadDriver loads the VFIO driver that the kernel has for a card, and returns its name.
func (f Function) LoadDriver(ctx context.Context) (string, error) {
	module := "vfio_pci"
	release, _ := os.ReadFile(filepath.Join(f.HostRoot, "proc/sys/kernel/osrelease"))
	aliases, _ := os.ReadFile(filepath.Join(f.HostRoot, "lib/modules", strings.TrimSpace(string(release)), "modules.alias"))
	modalias := "vfio_" + f.read("modalias")
	for line := range strings.Lines(string(aliases)) {
		if words := strings.Fields(line); len(words) == 3 && words[2] != "vfio_pci" && strings.HasPrefix(words[1], "vfio_pci:") {
			if matches, _ := path.Match(words[1], modalias); matches {
				module = words[2]
			}
		}
	}
	driver := module
	if module == "vfio_pci" {
		driver = "vfio-pci"
	}
	if _, err := os.Stat(filepath.Join(busDir(f.HostRoot), "drivers", driver)); err == nil {
		return driver, nil
	}
	return driver, kernel.Modprobe(ctx, f.HostRoot, "/", module)
}

func write(path, text string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(text + "\n")
	return errors.Join(err, file.Close())
}

// Rebind moves a card and its companions to a VFIO driver, or with an empty one back to the node's own drivers.
// While the card is open the kernel blocks it for good, even past SIGKILL, so it needs a process of its own.
func Rebind(hostRoot, driver, card string, companions []string) error {
	for _, address := range companions {
		generic := ""
		if driver != "" {
			generic = "vfio-pci"
		}
		// A companion may do without a driver.
		if err := (Function{hostRoot, address}).rebind(generic); err != nil && !errors.Is(err, errUnbound) {
			return err
		}
	}
	return Function{hostRoot, card}.rebind(driver)
}

var errUnbound = errors.New("no driver has taken it; see dmesg on the node")

func (f Function) rebind(driver string) error {
	arrived := func() bool { return f.Driver() != "" && f.OnVFIO() == (driver != "") }
	// The override outlasts an unbind, so it is written even for a function that is in place.
	err := write(f.path("driver_override"), driver)
	if err == nil && !arrived() && f.Driver() != "" {
		err = write(f.path("driver/unbind"), f.Address)
	}
	if err == nil && !arrived() {
		err = write(filepath.Join(busDir(f.HostRoot), "drivers_probe"), f.Address)
	}
	// A probe that binds nothing still succeeds.
	ctx, cancel := context.WithTimeout(context.Background(), probeLimit)
	defer cancel()
	for err == nil && !arrived() {
		if deadline.Sleep(ctx, 20*time.Millisecond) {
			continue
		}
		if err = errUnbound; f.Driver() != "" {
			err = fmt.Errorf("it is bound to %s", f.Driver())
		}
	}
	if err != nil {
		return fmt.Errorf("%s: %w", f.Address, err)
	}
	return nil
}
