package lab

import (
	"context"
	"fmt"
	"os/exec"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
	"github.com/gpugraft/gpugraft/hack/sim"
)

// HostDriver stands for NVIDIA's module as the PCI driver of the cards of a guest with an IOMMU.
const HostDriver = "uio_pci_generic"

// iommuArgs gives each card a test device of QEMU's, on a bus of its own. The last has a second function.
func iommuArgs(cards int) []string {
	args := []string{"-machine", "kernel-irqchip=split", "-device", "intel-iommu,intremap=on"}
	for i := range cards {
		args = append(args, "-device", fmt.Sprintf("pcie-root-port,id=port%d,chassis=%d", i, i+1), "-device", fmt.Sprintf("edu,bus=port%d,addr=0.0,multifunction=on", i))
	}
	return append(args, "-device", fmt.Sprintf("edu,bus=port%d,addr=0.1", cards-1))
}

// moveToTestDevices gives the simulated cards the addresses of those.
func moveToTestDevices(kernel *sim.Kernel) {
	for i := range kernel.GPUs {
		kernel.GPUs[i].PCIAddress = fmt.Sprintf("0000:%02x:00.0", i+1)
	}
}

// disguiseTestDevices runs in the guest, and has sysfs call them GPUs of NVIDIA's.
func disguiseTestDevices() error {
	const script = `modprobe "$0"
echo 1234 11e8 >"/sys/bus/pci/drivers/$0/new_id"
cd /run/lab/tmp
echo 0x10de >vendor; echo 0x2330 >device; echo 0x030200 >class
for card in "/sys/bus/pci/drivers/$0"/*.0; do
	for name in vendor device class; do mount --bind $name "$card/$name"; done
done`
	return checkout.Run(exec.CommandContext(context.Background(), "sh", "-ec", script, HostDriver))
}
