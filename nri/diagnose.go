package nri

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"strings"
	"sync/atomic"

	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpugraft/gpugraft/internal/doctor"
	"github.com/gpugraft/gpugraft/nri/internal/cri"
	"github.com/gpugraft/gpugraft/nri/internal/settings"
)

const (
	containerdName = "containerd"
	crioName       = "cri-o"

	stuckRuntime = "The container runtime does not answer: see its journal on the node, and restart it."
)

// DiagnosisOptions configure a Diagnosis. The sockets are as in Options.
type DiagnosisOptions struct {
	Host         doctor.Host
	Socket       string
	CRISockets   []string
	BlockToolkit bool
	// RunDir is where this process sees the driver's run folder. Standby is set if the driver expects one.
	RunDir  string
	Standby bool
}

// Diagnosis checks the container runtime. It only reads.
type Diagnosis struct {
	opts    DiagnosisOptions
	runtime atomic.Pointer[foundRuntime]
}

type foundRuntime struct {
	runtimeapi.RuntimeServiceClient
	connection    *grpc.ClientConn
	name, version string
}

// NewDiagnosis does no I/O.
func NewDiagnosis(opts DiagnosisOptions) *Diagnosis { return &Diagnosis{opts: opts} }

// Checks are to be run once.
func (d *Diagnosis) Checks() []doctor.Check {
	return []doctor.Check{
		{Name: doctor.RuntimeCheck, IfStuck: stuckRuntime, Run: d.checkRuntime},
		{Name: "nri", After: doctor.RuntimeCheck, IfStuck: stuckRuntime, Run: d.checkSocket},
		{Name: "standby", Needs: doctor.RuntimeCheck, IfStuck: doctor.StuckDisk, Run: d.checkStandby},
		{Name: "pod-sizes", Needs: doctor.RuntimeCheck, IfStuck: stuckRuntime, Run: d.checkSizes},
		{Name: "toolkit", Needs: doctor.RuntimeCheck, IfStuck: stuckRuntime, Run: d.checkToolkit},
	}
}

// Close ends the connection to the runtime.
func (d *Diagnosis) Close() {
	if runtime := d.runtime.Load(); runtime != nil {
		_ = runtime.connection.Close()
	}
}

func (d *Diagnosis) checkRuntime(ctx context.Context) doctor.Outcome {
	var failures error
	for _, socket := range d.opts.CRISockets {
		runtime, err := dialRuntime(ctx, socket)
		if err == nil {
			d.runtime.Store(runtime)
			return runtime.judge(socket)
		}
		if !errors.Is(err, os.ErrNotExist) {
			failures = errors.Join(failures, err)
		}
	}
	if failures == nil {
		failures = fmt.Errorf("there is no socket at %s", strings.Join(d.opts.CRISockets, ", "))
	}
	return doctor.FailedWith(fmt.Errorf("no container runtime answers: %w", failures),
		"Start containerd or CRI-O. If the kubelet uses another socket, set the chart's node.criSocket, and --cri-socket here.")
}

// touch connects to a socket and hangs up.
func touch(ctx context.Context, socket string) error {
	connection, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return err
	}
	return connection.Close()
}

func dialRuntime(ctx context.Context, socket string) (*foundRuntime, error) {
	// gRPC would hide the cause in a string.
	if err := touch(ctx, socket); err != nil {
		return nil, err
	}
	connection, err := cri.Dial(socket)
	if err != nil {
		return nil, err
	}
	service := runtimeapi.NewRuntimeServiceClient(connection)
	response, err := service.Version(ctx, &runtimeapi.VersionRequest{})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%s does not serve CRI: %w", socket, err), connection.Close())
	}
	return &foundRuntime{service, connection, response.GetRuntimeName(), response.GetRuntimeVersion()}, nil
}

// checkSocket must not register: a runtime that takes in a plugin starts no
// container until every graceful stop has ended.
func (d *Diagnosis) checkSocket(ctx context.Context) doctor.Outcome {
	err := touch(ctx, d.opts.Socket)
	if err == nil {
		return doctor.Passed(d.opts.Socket + " takes connections")
	}
	err = fmt.Errorf("the NRI socket does not answer: %w", err)
	runtime := d.runtime.Load()
	if runtime == nil {
		return doctor.FailedWith(err, "Start the container runtime, with NRI switched on.")
	}
	remedy := "Set `disable = false` and `disable_connections = false` under [plugins.\"io.containerd.nri.v1.nri\"] in containerd's config, and restart it. Before 2.0, NRI is off by default."
	if runtime.name == crioName {
		remedy = "Set `enable_nri = true` and `nri_disable_connections = false` under [crio.nri] in CRI-O's config, and restart it."
	} else if isTalos(d.opts.Host) {
		remedy = "Talos has NRI off before 1.14. In the machine config, add /etc/cri/conf.d/20-customization.part to machine.files, with `disable = false` under [plugins.\"io.containerd.nri.v1.nri\"], and reboot the node."
	}
	all := settings.OfRuntime(d.opts.Host, runtime.name)
	for _, off := range []settings.Setting{
		{Key: "disable", Value: "true"}, {Key: "disable_connections", Value: "true"}, {Key: "enable_nri", Value: "false"}, {Key: "nri_disable_connections", Value: "true"},
	} {
		if setting, _ := settings.Last(all, off.Key); setting.Value == off.Value {
			return doctor.FailedWith(fmt.Errorf("%w; %s", err, setting), remedy)
		}
	}
	if setting, ok := settings.Last(all, "socket_path", "nri_listen"); ok && touch(ctx, d.opts.Host.Path(setting.Value)) == nil {
		return doctor.FailedWith(fmt.Errorf("%w; %s", err, setting), "Set the chart's node.nriSocket, and --nri-socket here, to "+setting.Value+".")
	}
	return doctor.FailedWith(err, remedy)
}

var talosID = regexp.MustCompile(`(?m)^ID="?talos"?$`)

// isTalos tells a node whose files are made from its machine config, and cannot be edited.
func isTalos(host doctor.Host) bool {
	files, _ := doctor.ReadFiles(host, "/etc/os-release")
	return len(files) > 0 && talosID.Match(files[0].Data)
}

// Part has the runtime's version, and those of its settings that bear on gpugraft.
func (d *Diagnosis) Part() doctor.Part {
	return doctor.Part{Name: "runtime", Gather: func(context.Context) ([]doctor.File, error) {
		var account struct {
			Name     string             `json:"name"`
			Version  string             `json:"version"`
			Settings []settings.Setting `json:"settings"`
		}
		if runtime := d.runtime.Load(); runtime != nil {
			account.Name, account.Version = runtime.name, runtime.version
		}
		account.Settings = append(settings.OfRuntime(d.opts.Host, account.Name), settings.OfToolkit(d.opts.Host)...)
		file, err := doctor.JSONFile("runtime.json", account)
		return []doctor.File{file}, err
	}}
}
