package lab

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/gpugraft/gpugraft/hack/sim"
)

const (
	// SetUpGuestCommand is the argument with which the lab's program calls SetUpGuest.
	SetUpGuestCommand = "set-up-guest"
	// SharedLabel lets every container use a file under SELinux.
	SharedLabel = "system_u:object_r:container_file_t:s0"
	bootIDFile  = "/proc/sys/kernel/random/boot_id"
)

// SetUpGuest runs in a guest at each boot. It makes the guest look like a node
// with a driver container, if its firmware names any cards.
func SetUpGuest() error {
	opts, err := (&Lab{Dir: guestHome}).Options()
	if err != nil {
		return fmt.Errorf("only a guest of the lab runs this: %w", err)
	}
	options := "mode=755"
	if opts.SELinux {
		options += ",context=" + SharedLabel
	}
	err = errors.Join(os.Mkdir(home, 0o755), bind(guestHome, home), os.MkdirAll(SimHome, 0o755), mount("tmpfs", SimHome, "tmpfs", 0, options))
	if err != nil {
		return err
	}
	description, err := os.ReadFile("/sys/firmware/qemu_fw_cfg/by_name/opt/" + cardsFile + "/raw")
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var kernel sim.Kernel
	bootID, bootErr := os.ReadFile(bootIDFile)
	if err := errors.Join(err, bootErr, json.Unmarshal(description, &kernel)); err != nil {
		return err
	}
	kernel.Root, kernel.BootID = SimHome, strings.TrimSpace(string(bootID))
	err = errors.Join(kernel.Load(), os.MkdirAll(DriverHome, 0o755), bind(home+"/driver", DriverHome), mountCleanKernel())
	if err != nil {
		return err
	}
	if opts.IOMMU {
		return errors.Join(showSimulatedModule(), disguiseTestDevices())
	}
	return showSimulatedKernel()
}
