package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"

	"github.com/gpugraft/gpugraft/claims"
	"github.com/gpugraft/gpugraft/cmd/internal/service"
)

// maxCliqueSize is past the largest rack that NVIDIA has announced.
const maxCliqueSize = 1024

type controllerFlags struct {
	claims.ControllerOptions
	kubeconfig, httpAddress string
	logging                 logFlags
}

func newControllerCommand() *cobra.Command {
	var f controllerFlags
	cmd := &cobra.Command{Use: "controller", Short: "Give the cluster's ComputeDomains their channels, claim templates and status", Args: cobra.NoArgs}
	flags := cmd.Flags()
	flags.StringVar(&f.Namespace, "namespace", "", "gpugraft's namespace, which has the Lease and the records (required)")
	flags.IntVar(&f.CliqueSize, "max-nodes-per-clique", 18, "the most nodes of one NVLink clique that gpugraft runs an IMEX daemon on")
	flags.StringSliceVar(&f.AllChannelsNamespaces, "all-channels-namespaces", nil, "namespaces whose domains may have allocationMode All, which opens every tenant's channel")
	flags.StringVar(&f.kubeconfig, "kubeconfig", "", "kubeconfig file, in place of the pod's service account")
	flags.StringVar(&f.httpAddress, "http-address", ":8080", "address for /healthz and /metrics")
	f.logging.register(flags)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		log, err := f.logging.setUp()
		if err = errors.Join(err, f.validate()); err != nil {
			return err
		}
		ctx, stop := service.UntilSignalled(cmd.Context())
		defer stop()
		return f.run(ctx, log)
	}
	return cmd
}

func (f *controllerFlags) validate() error {
	return errors.Join(
		check(isName(f.Namespace), "--namespace must be the name of gpugraft's namespace, not %q", f.Namespace),
		check(f.CliqueSize >= 1 && f.CliqueSize <= maxCliqueSize, "--max-nodes-per-clique must be from 1 to "+strconv.Itoa(maxCliqueSize)+", not %s", strconv.Itoa(f.CliqueSize)),
		check(!slices.ContainsFunc(f.AllChannelsNamespaces, func(name string) bool { return !isName(name) }),
			"--all-channels-namespaces must be names of namespaces, not %q", strings.Join(f.AllChannelsNamespaces, ",")),
	)
}

func (f *controllerFlags) run(ctx context.Context, log *logrus.Logger) error {
	config, err := clientConfig(f.kubeconfig)
	if err != nil {
		return err
	}
	opts, metrics := f.ControllerOptions, prometheus.NewRegistry()
	host, hostErr := os.Hostname()
	opts.Identity, opts.Log, opts.Metrics = host+"_"+rand.Text()[:8], log, metrics
	var clientErr error
	opts.Client, clientErr = kubernetes.NewForConfig(config)
	opts.Dynamic, err = dynamic.NewForConfig(config)
	if err = errors.Join(hostErr, clientErr, err); err != nil {
		return err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", f.httpAddress)
	if err != nil {
		return fmt.Errorf("--http-address: %w", err)
	}
	controller := claims.NewController(opts)
	handler := service.Handler(func() error { return nil }, promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
	log.WithFields(logrus.Fields{"version": currentStamp().version, "identity": opts.Identity}).Info("Starting")
	return service.Run(ctx, service.StopLimit, controller.Run, func(ctx context.Context) error { return service.Serve(ctx, listener, handler) })
}
