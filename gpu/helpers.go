package gpu

import (
	"context"
	"errors"
	"io"
	"os"
	"strings"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/gpu/internal/mps"
	"github.com/gpugraft/gpugraft/gpu/internal/probe"
	"github.com/gpugraft/gpugraft/gpu/internal/vfio"
)

// Probe is the child process's side: it loads the NVML library at path, and answers
// the requests on its standard input. If there are none it writes what it finds to out.
func Probe(path string, out io.Writer) error {
	var requests io.Reader = os.Stdin
	if info, err := os.Stdin.Stat(); err != nil || info.Mode()&os.ModeNamedPipe == 0 {
		requests = strings.NewReader("")
	}
	return probe.Serve(path, requests, out)
}

// Rebind is the side of the child that moves a card between drivers. Its arguments are those that a Manager adds to the RebindCommand.
func Rebind(args []string) error {
	if len(args) < 3 {
		return errors.New("it takes the node's root, a driver and PCI addresses")
	}
	return vfio.Rebind(args[0], args[1], args[2], args[3:])
}

// SuperviseMPS runs the MPS daemons that a Manager with the same RunDir asks for, until ctx ends.
func SuperviseMPS(ctx context.Context, runDir string, log logrus.FieldLogger) error {
	return mps.Supervisor{Folder: mps.FolderIn(runDir), Log: log}.Run(ctx)
}
