package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime/debug"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/gpugraft/gpugraft/claims"
	"github.com/gpugraft/gpugraft/cmd/internal/service"
	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/doctor"
	"github.com/gpugraft/gpugraft/nri"
)

func newRunCommand() *cobra.Command {
	var flags runFlags
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Run the driver on this node",
		Long:  "Run the driver on this node.\n\nEach flag can also be set as a variable: GPUGRAFT_NODE_NAME for --node-name.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			log, err := flags.logging.setUp()
			if err = errors.Join(err, flags.validate()); err != nil {
				return err
			}
			ctx, stop := service.UntilSignalled(cmd.Context())
			defer stop()
			debug.SetGCPercent(40) // Most of the heap is Kubernetes' type tables, which would otherwise be matched in garbage.
			return run(ctx, &flags, log)
		},
	}
	flags.register(cmd.Flags())
	return cmd
}

// run wires the parts together, and runs them until ctx ends or one fails.
func run(ctx context.Context, flags *runFlags, log *logrus.Logger) error {
	metrics := prometheus.NewRegistry()
	metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))

	auditLog, err := newAuditLog(flags, log)
	if err != nil {
		return err
	}
	var driver *claims.Driver
	gpus := newManager(flags, log, &driver)
	driver, err = newDriver(flags, gpus, auditLog, log, metrics)
	if err != nil {
		return err
	}
	plugin := nri.New(nri.Options{
		Socket:          flags.onNode(flags.nriSocket),
		CRISockets:      flags.criSockets(),
		MaxConnectWait:  flags.maxConnectWait,
		RefusedHandlers: flags.handlers(),
		StandbyDir:      flags.standbyDir(),
		BeforeStart:     driver.LimitMemory,
		Resolver:        driver,
		Cluster:         driver,
		Audit:           auditLog,
		Log:             log,
		Metrics:         metrics,
		MayStopOversized: func() bool {
			inventory, _ := gpus.Inventory()
			return flags.stopOversized && len(inventory.All()) > 0
		},
	})
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", flags.httpAddress)
	if err != nil {
		return fmt.Errorf("--http-address: %w", err)
	}
	ready := func() error {
		_, err := gpus.Inventory()
		return errors.Join(err, driver.Ready(), plugin.Ready())
	}
	public := publicHandler(metrics, ready)

	log.WithFields(logrus.Fields{"version": currentStamp().version, "node": flags.nodeName, "driver": flags.driverName, "http": listener.Addr().String()}).Info("Starting")
	// They stop in this order: no claim is prepared once the NRI plugin has gone, and
	// the audit log outlasts all who write to it.
	err = service.Run(ctx, service.StopLimit,
		func(ctx context.Context) error { return driver.Run(ctx, plugin) },
		plugin.Run,
		func(ctx context.Context) error { auditLog.Run(ctx); return nil },
		func(ctx context.Context) error { gpus.Run(ctx); return nil },
		func(ctx context.Context) error {
			return serveControl(ctx, flags.stateDir, controlAPI{driver, gpus, ready}.handler(public), log)
		},
		func(ctx context.Context) error { return service.Serve(ctx, listener, public) },
	)
	if err == nil {
		log.Info("Stopped")
	}
	return err
}

func publicHandler(metrics *prometheus.Registry, ready func() error) http.Handler {
	promauto.With(metrics).NewGaugeFunc(prometheus.GaugeOpts{Name: "gpugraft_ready", Help: "1 while /readyz answers 200."}, func() float64 {
		if ready() != nil {
			return 0
		}
		return 1
	})
	return service.Handler(ready, promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
}

// newManager takes the place of a driver that is made next, since each needs the other.
func newManager(flags *runFlags, log *logrus.Logger, driver **claims.Driver) *gpu.Manager {
	opts := flags.managerOptions(log)
	opts.ScanInterval, opts.RunDir, opts.SwitchMIGMode = flags.scanInterval, flags.runDir, flags.offering.SwitchMIGMode
	opts.Recorded, opts.IMEX = flags.standby, flags.imex()
	opts.Paused, opts.Idle = func() bool { return (*driver).InMaintenance() }, func() bool { return (*driver).Idle() }
	opts.ProbeCommand[0] = cmp.Or(flags.helper, opts.ProbeCommand[0])
	opts.Health, opts.VFIO = flags.health, flags.vfio
	opts.VFIO.RebindCommand = []string{"/proc/self/exe", rebindName}
	opts.Health.Dir, opts.Health.Spared = filepath.Join(flags.stateDir, "health"), func(card device.GPU) bool { return (*driver).Excludes(card) }
	opts.Health.SelfTestCommand = []string{"/proc/self/exe", "selftest"}
	for _, xid := range flags.ignoredXIDs {
		opts.Health.IgnoredXIDs = append(opts.Health.IgnoredXIDs, uint64(xid))
	}
	return gpu.NewManager(opts)
}

func newAuditLog(flags *runFlags, log *logrus.Logger) (*audit.Log, error) {
	opts := audit.Options{Path: flags.auditLog, MaxFileSize: flags.auditFileSize.Value(), MaxFiles: flags.auditFiles, Node: flags.nodeName, Log: log}
	if flags.auditStdout {
		opts.Mirror = os.Stdout
	}
	return audit.New(opts)
}

func newDriver(flags *runFlags, gpus *gpu.Manager, auditLog *audit.Log, log *logrus.Logger, metrics prometheus.Registerer) (*claims.Driver, error) {
	client, err := newClient(flags.kubeconfig)
	if err != nil {
		return nil, err
	}
	bootID, err := service.BootID(flags.hostRoot)
	if err != nil {
		return nil, err
	}
	sysfs, _ := os.DirFS(filepath.Join(flags.hostRoot, "sys")).(fs.ReadLinkFS)
	extras, _ := parseExtras("", flags.allowedExtraDevices)
	devicePlugin := flags.devicePlugin
	if flags.mode == doctor.DevicePluginMode {
		devicePlugin.Dir = claims.DevicePluginDir
	}
	return claims.New(claims.Options{
		DriverName: flags.driverName,
		NodeName:   flags.nodeName,
		BootID:     bootID,
		InstanceID: flags.podUID,
		DaemonSet:  flags.daemonSet,
		KubeletDir: flags.kubeletDir,
		StateDir:   flags.stateDir,
		HostRoot:   flags.hostRoot,
		Sysfs:      sysfs,
		Client:     client,
		GPUs:       gpus,
		Audit:      auditLog,
		Log:        log,
		Metrics:    metrics,

		AllowedExtraDevices: extras,
		Power:               flags.power,
		BlockToolkit:        flags.blockToolkit,
		ToolkitNamespaces:   flags.toolkitNamespaces,
		Offering:            flags.offering,
		ReportHealth:        flags.health.Watch,
		ResetGPUs:           flags.resetGPUs,
		MaxPause:            flags.maxPause,
		ReportStatus:        flags.claimStatus,
		Enforcement:         claims.Enforcement(flags.enforcement),
		DCGMNames:           flags.dcgmNames,

		ExtendedResourceName: flags.extendedResource,
		DevicePlugin:         devicePlugin,
		Domains:              claims.Domains{Namespace: flags.domainsNamespace, HostManaged: flags.imexHostSocket != ""},
		NodeLabels:           flags.nodeLabels,
		// The host root is read-only. A volume for a folder in /etc would keep the pod off the nodes where that is read-only too.
		WritableRoot: filepath.Join(flags.hostRoot, "proc/1/root"),
	})
}

func newClient(kubeconfig string) (kubernetes.Interface, error) {
	config, err := clientConfig(kubeconfig)
	if err != nil {
		return nil, err
	}
	return kubernetes.NewForConfig(config)
}

func clientConfig(kubeconfig string) (*rest.Config, error) {
	config, err := rest.InClusterConfig()
	if kubeconfig != "" {
		config, err = clientcmd.BuildConfigFromFlags("", kubeconfig)
	}
	if err != nil {
		return nil, fmt.Errorf("find the API server; outside a pod, set --kubeconfig: %w", err)
	}
	config.UserAgent = "gpugraft/" + currentStamp().version
	config.ContentType = runtime.ContentTypeProtobuf
	// Each Prepare is a GET, so a rate limit would pace pod starts. All other
	// calls come from a few workers, one at a time and with back-off.
	config.QPS = -1
	return config, nil
}
