package claims

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/gpugraft/gpugraft/claims/internal/checkpoint"
	"github.com/gpugraft/gpugraft/claims/internal/deviceplugin"
	"github.com/gpugraft/gpugraft/claims/internal/kubelet"
	"github.com/gpugraft/gpugraft/internal/doctor"
)

const replaceDriverPod = "Delete the driver's pod on this node, so that a new one registers."

func (d *Diagnosis) registry() string {
	return d.opts.Host.Folder(kubelet.RegistryDir(d.opts.KubeletDir))
}

// checkKubelet tries the one socket that every kubelet has under its root. The
// folders alone prove nothing: a kubelet with another root may have left them.
func (d *Diagnosis) checkKubelet(ctx context.Context) doctor.Outcome {
	const otherRoot = "the chart's node.kubeletDir, and --kubelet-dir here, to the kubelet's --root-dir."
	if _, err := os.ReadDir(d.registry()); err != nil {
		return doctor.FailedWith(fmt.Errorf("%s is not a kubelet's root folder: %w", d.opts.KubeletDir, err), "Set "+otherRoot)
	}
	connection, err := new(net.Dialer).DialContext(ctx, "unix", d.opts.Host.Path(filepath.Join(d.opts.KubeletDir, kubelet.PodResourcesSocket)))
	if err != nil {
		return doctor.FailedWith(fmt.Errorf("no kubelet runs in %s: %w", d.opts.KubeletDir, err), "Start the kubelet. If it runs, set "+otherRoot)
	}
	_ = connection.Close()
	return doctor.Passed("a kubelet runs in " + d.opts.KubeletDir)
}

func (d *Diagnosis) checkRegistration(ctx context.Context) doctor.Outcome {
	// Only the driver hears the kubelet's verdict.
	unready := d.opts.Driver.Unready()
	i := slices.IndexFunc(unready, func(reason string) bool { return strings.HasPrefix(reason, "the kubelet") })
	switch {
	case d.opts.DevicePlugin && i >= 0:
		return doctor.Failed(unready[i], "Search the kubelet's log for nvidia.com. Restarting it makes every plugin register anew.")
	case d.opts.DevicePlugin:
		return d.checkPluginSockets(ctx)
	case i >= 0:
		return doctor.Failed(unready[i], "Search the kubelet's log for "+d.opts.DriverName+". On 1.32 and 1.33 it needs --feature-gates=DynamicResourceAllocation=true. Restarting it makes it register every plugin anew.")
	}
	var others []string
	for _, socket := range kubelet.Sockets(d.registry(), kubelet.RegistrationSockets) {
		if name, err := registersAs(ctx, socket); err == nil && name == d.opts.DriverName {
			return doctor.Passed(fmt.Sprintf("%s answers the kubelet on %s", name, filepath.Base(socket)))
		} else if err == nil {
			others = append(others, name)
		}
	}
	switch {
	case len(others) > 0:
		return doctor.Failed(fmt.Sprintf("gpugraft registers as %s, not as %s", others[0], d.opts.DriverName), "Set --driver-name here to the chart's driverName, which claims and classes must use too.")
	case !d.opts.Driver.Installed():
		return doctor.Skip("no driver was found on this node")
	}
	return doctor.Failed("the driver has no socket that answers in "+d.registry(),
		"See the checks driver and rivals. If they pass, the chart's node.kubeletDir is not "+d.opts.KubeletDir+".")
}

func (d *Diagnosis) checkPluginSockets(ctx context.Context) doctor.Outcome {
	sockets := kubelet.Sockets(d.opts.Host.Path(checkpoint.Dir), deviceplugin.Sockets)
	if sockets = slices.DeleteFunc(sockets, func(socket string) bool { return kubelet.IsDead(ctx, socket) }); len(sockets) == 0 {
		return doctor.Skip("no driver offers the kubelet a resource on this node")
	}
	return doctor.Passed("the device plugin answers the kubelet on " + doctor.Count(len(sockets), "socket"))
}

// registersAs asks what the kubelet asks first, which changes nothing in a plugin.
func registersAs(ctx context.Context, socket string) (string, error) {
	connection, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return "", err
	}
	defer connection.Close()
	info, err := registerapi.NewRegistrationClient(connection).GetInfo(ctx, &registerapi.InfoRequest{})
	return info.GetName(), err
}
