package nri

import (
	"context"
	"fmt"

	"github.com/gpugraft/gpugraft/internal/doctor"
	"github.com/gpugraft/gpugraft/nri/internal/cri"
	"github.com/gpugraft/gpugraft/nri/internal/preflight"
)

// checkSizes only warns: a driver that is connected stays so, and one that is not says so itself.
func (d *Diagnosis) checkSizes(ctx context.Context) doctor.Outcome {
	survey := preflight.Survey{CRI: cri.New(d.opts.CRISockets)}
	defer survey.CRI.Close()
	switch obstacles, err := survey.Obstacles(ctx); {
	case err != nil:
		return doctor.Warned(fmt.Sprint("cannot tell whether a plugin can connect: ", err), stuckRuntime)
	case len(obstacles) > 0:
		return doctor.Warned(obstacles[0].Error(), "Delete that pod, or move its large values into a volume. Otherwise gpugraft stops its containers when it next has to connect.")
	}
	return doctor.Passed("the runtime can send its pods and containers to a plugin that connects")
}
