package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/google/renameio/v2"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/gpugraft/gpugraft/claims"
	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/doctor"
	"github.com/gpugraft/gpugraft/nri"
)

type doctorFlags struct {
	runFlags
	output, bundle, kubeContext string
	cluster                     bool
	timeout, linger             time.Duration
}

func newDoctorCommand() *cobra.Command {
	var f doctorFlags
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this node, or list the workloads that moving to gpugraft would break",
		Long: "Check this node, and give the remedy for each failure. It leaves no change behind, and exits with 1 if a check fails.\n\n" +
			"It takes the paths of `gpugraft run`, also as variables: GPUGRAFT_STATE_DIR for --state-dir.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			// The libraries' complaints would repeat the report, and break it up.
			if _, err := (&logFlags{format: "text", level: "fatal"}).setUp(); err != nil {
				return err
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
			defer stop()
			return f.run(ctx, cmd.OutOrStdout(), cmd.ErrOrStderr())
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVarP(&f.output, "output", "o", "text", "text or json")
	flags.StringVar(&f.bundle, "bundle", "", "also write a tar.gz for a bug report to this file, or with - to standard output")
	flags.BoolVar(&f.cluster, "cluster", false, "check the cluster's API and its workloads, in place of this node")
	flags.StringVar(&f.kubeContext, "context", "", "the kubeconfig's context")
	flags.DurationVar(&f.timeout, "timeout", 10*time.Second, "how long a check may take")
	flags.DurationVar(&f.linger, "linger", 0, "how long to stay after the report, so that kubectl exec can reach the pod")

	var ofRun pflag.FlagSet
	f.register(&ofRun)
	ofRun.Lookup("node-name").Usage = "name of this Node; the host's name if empty"
	for _, name := range []string{"standby", "block-toolkit", "vfio", "vfio-rebind"} {
		ofRun.Lookup(name).Usage = "whether the driver has this flag"
	}
	ofRun.Lookup("compute-domains-namespace").Usage = "the driver's value of this flag"
	for _, name := range []string{
		"mode", "node-name", "driver-name", "kubeconfig", "host-root", "driver-root", "state-dir", "kubelet-dir", "nri-socket", "cri-socket",
		"audit-log", "run-dir", "standby", "block-toolkit", "nvml-timeout", "refused-runtime-handlers", "compute-domains-namespace", "imex-host-socket",
		"vfio", "vfio-rebind",
	} {
		flags.AddFlag(ofRun.Lookup(name))
	}
	return cmd
}

func (f *doctorFlags) validate(out io.Writer) error {
	if f.cluster {
		f.nodeName = "unused"
	} else if host, err := os.Hostname(); err == nil {
		f.nodeName = cmp.Or(f.nodeName, strings.ToLower(host)) // As the kubelet names it.
	}
	return errors.Join(f.runFlags.validate(),
		check(f.output == "text" || f.output == "json", "--output must be text or json, not %q", f.output),
		check(f.timeout > 0, "--timeout must be above zero, not %s", f.timeout.String()),
		check(f.linger >= 0, "--linger must not be negative, as %s is", f.linger.String()),
		check(f.kubeContext == "" || f.cluster || f.kubeconfig != "", "--context %s needs --cluster or --kubeconfig", f.kubeContext),
		check(f.bundle == "" || !f.cluster, "--bundle %s is of a node, and does not go with --cluster", f.bundle),
		check(f.bundle != "-" || !isTerminalDevice(out), "--bundle %s does not write to a terminal; redirect it, and leave -t out of kubectl exec", f.bundle),
	)
}

func isTerminalDevice(out io.Writer) bool {
	file, ok := out.(*os.File)
	if !ok {
		return false
	}
	_, err := unix.IoctlGetTermios(int(file.Fd()), unix.TCGETS)
	return err == nil
}

func (f *doctorFlags) run(ctx context.Context, out, errOut io.Writer) error {
	if err := f.validate(out); err != nil {
		return err
	}
	examine := f.examineNode
	if f.cluster {
		examine = f.examineCluster
	}
	report, bundle, tidyErr := examine(ctx)
	if ctx.Err() != nil {
		return errors.Join(errors.New("interrupted"), tidyErr)
	}
	bundleOut, write := out, report.WriteText
	if f.output == "json" {
		write = report.WriteJSON
	}
	if f.bundle == "-" {
		out = errOut
	}
	err := errors.Join(write(out), f.saveBundle(bundleOut, bundle), tidyErr, report.Err())
	deadline.Sleep(ctx, f.linger)
	return err
}

func (f *doctorFlags) saveBundle(out io.Writer, bundle []byte) (err error) {
	if f.bundle == "-" {
		_, err = out.Write(bundle)
	} else if f.bundle != "" {
		err = renameio.WriteFile(f.bundle, bundle, 0o600)
	}
	if err != nil {
		return fmt.Errorf("write the bundle; in a pod, use --bundle -: %w", err)
	}
	return nil
}

// examineNode has tidied up by the time it returns: printing may end the process, by SIGPIPE.
func (f *doctorFlags) examineNode(ctx context.Context) (report doctor.Report, bundle []byte, err error) {
	host := doctor.Host(f.hostRoot)
	stateDir := host.Folder(f.stateDir)
	auditLog := doctor.AuditLog(filepath.Join(host.Folder(filepath.Dir(f.auditLog)), filepath.Base(f.auditLog)))

	seen := f.gpuFlags
	seen.stateDir = stateDir
	options := seen.managerOptions(nil)
	options.RunDir, options.IMEX, options.VFIO = host.Folder(f.runDir), f.imex(), f.vfio
	gpus := gpu.NewDiagnosis(options)
	runtime := nri.NewDiagnosis(nri.DiagnosisOptions{
		Host: host, Socket: f.onNode(f.nriSocket), CRISockets: f.criSockets(), BlockToolkit: f.blockToolkit, RunDir: host.Folder(f.runDir), Standby: f.standby,
	})
	defer runtime.Close()
	driver := &doctor.Driver{Host: host, StateDir: stateDir, Pods: runtime.DriverPods}
	cluster := claims.NewDiagnosis(claims.DiagnosisOptions{
		DriverName: f.driverName, NodeName: f.nodeName, Connect: f.connect, Host: host, KubeletDir: f.kubeletDir, StateDir: f.stateDir, Driver: driver,
		DevicePlugin: f.mode == doctor.DevicePluginMode,
	})

	checks := slices.Concat(gpus.Checks(), runtime.Checks(), []doctor.Check{driver.Check()}, cluster.NodeChecks(), []doctor.Check{auditLog.Check()})
	report = doctor.NewReport(version, f.nodeName, doctor.Run(ctx, f.timeout, checks), nil)
	if err = deadline.Do(ctx, f.timeout, func(context.Context) error { return gpus.Close() }); err != nil {
		err = fmt.Errorf("remove the trial copy of the driver's files: %w", err)
	}
	if f.bundle == "" {
		return report, nil, err
	}
	var archive bytes.Buffer
	parts := slices.Concat([]doctor.Part{gpus.Part(), runtime.Part(), auditLog.Part()}, driver.Parts(), cluster.Parts())
	err = errors.Join(err, doctor.WriteBundle(ctx, &archive, f.timeout, report, parts))
	return report, archive.Bytes(), err
}

func (f *doctorFlags) examineCluster(ctx context.Context) (doctor.Report, []byte, error) {
	cluster := claims.NewDiagnosis(claims.DiagnosisOptions{DriverName: f.driverName, Connect: f.connect, RefusedHandlers: f.handlers(), DevicePlugin: f.mode == doctor.DevicePluginMode})
	results := doctor.Run(ctx, f.timeout, cluster.ClusterChecks())
	report := doctor.NewReport(version, "", results, cluster.Workloads())
	if other, ok := cluster.OtherMode(); ok {
		report.Compare(other)
	}
	return report, nil, nil
}

// connect follows kubectl's rules only for a cluster. On a node, a kubeconfig
// that happens to be there may be that of another one.
func (f *doctorFlags) connect() (kubernetes.Interface, error) {
	config, err := rest.InClusterConfig()
	if f.cluster || f.kubeconfig != "" {
		rules := clientcmd.NewDefaultClientConfigLoadingRules()
		rules.ExplicitPath, rules.MigrationRules = f.kubeconfig, nil
		config, err = clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: f.kubeContext}).ClientConfig()
	}
	switch {
	case errors.Is(err, rest.ErrNotInCluster):
		return nil, nil
	case clientcmd.IsEmptyConfig(err):
		return nil, errors.New("there is no kubeconfig in --kubeconfig, $KUBECONFIG or ~/.kube/config")
	case err != nil:
		return nil, fmt.Errorf("find the API server: %w", err)
	}
	config.UserAgent, config.QPS, config.Burst = "gpugraft-doctor/"+version, 50, 100
	return kubernetes.NewForConfig(config)
}
