package gpu

import (
	"context"
	"fmt"
	"os"

	"github.com/gpugraft/gpugraft/gpu/internal/imex"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/doctor"
)

// checkIMEX goes by the scan of checkNVML.
func (d *Diagnosis) checkIMEX(ctx context.Context) doctor.Outcome {
	const remedy = "Pods with a ComputeDomain cannot start on this node until that is mended: see docs/compute-domains.md."
	trial := d.trial.Load()
	inventory, _ := trial.Inventory()
	clique, err := inventory.Clique()
	if err != nil {
		return doctor.FailedWith(err, remedy)
	} else if clique == "" {
		return doctor.Skip("this node's GPUs are in no NVLink clique")
	}
	channels := *trial.channels
	channels.Folder, channels.HostSocket = imex.FolderIn(d.opts.RunDir), d.opts.IMEX.HostSocket
	state := channels.State(ctx)
	if state.Err != nil {
		return doctor.FailedWith(state.Err, remedy)
	}
	if _, err := os.Stat(d.host.Path(device.ChannelDir + "/channel0")); err == nil {
		return doctor.Warned("the node has "+device.ChannelDir+"/channel0, which CUDA uses in a privileged container in place of its domain's channel",
			"Load the nvidia module without NVreg_CreateImexChannel0=1, and remove that file.")
	}
	return doctor.Passed(fmt.Sprintf("nvidia-imex is ready in the clique %s, with %d channels", clique, state.Channels))
}
