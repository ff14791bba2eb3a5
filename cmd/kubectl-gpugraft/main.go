// Command kubectl-gpugraft is a kubectl plugin that answers questions about a whole cluster's GPUs.
// It has only its caller's rights, and builds for any system with no cgo.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"

	"github.com/spf13/cobra"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/gpugraft/gpugraft/cmd/kubectl-gpugraft/internal/cluster"
	"github.com/gpugraft/gpugraft/internal/termsafe"
)

// version is set by the linker.
var version = "devel"

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := newRootCommand().ExecuteContext(ctx)
	if stop(); err != nil {
		fmt.Fprintln(os.Stderr, "error:", termsafe.Clean(err.Error()))
		os.Exit(1)
	}
}

// options are the flags of every command.
type options struct {
	rules                   *clientcmd.ClientConfigLoadingRules
	overrides               clientcmd.ConfigOverrides
	driver, driverNamespace string
	output                  format
}

func newRootCommand() *cobra.Command {
	o := &options{rules: clientcmd.NewDefaultClientConfigLoadingRules(), output: table}
	root := &cobra.Command{
		Use: "kubectl-gpugraft", Short: "See who holds which GPU, and why a pod has none", Version: version, SilenceUsage: true, SilenceErrors: true,
		Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl gpugraft"},
	}
	flags, names := root.PersistentFlags(), clientcmd.RecommendedConfigOverrideFlags("")
	names.ClusterOverrideFlags.APIServer.ShortName = "s"
	clientcmd.BindOverrideFlags(&o.overrides, flags, names)
	flags.StringVar(&o.rules.ExplicitPath, clientcmd.RecommendedConfigPathFlag, "", "the kubeconfig file to use")
	flags.StringVar(&o.driver, "driver-name", "gpu.nvidia.com", "the chart's driverName")
	flags.StringVar(&o.driverNamespace, "driver-namespace", "gpugraft", "the namespace that gpugraft is installed in")
	flags.VarP(&o.output, "output", "o", "table, wide or json, or for audit hours csv")
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		if o.output == asCSV && cmd.Name() != hoursCommand {
			return errors.New("only audit hours has CSV output")
		}
		return nil
	}
	root.AddCommand(o.gpusCommand(), o.topCommand(), o.whyCommand(), o.auditCommand())
	root.AddCommand(o.nodeCommands()...)
	return root
}

func (o *options) connect() (cluster.Drivers, error) {
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(o.rules, &o.overrides)
	config, err := loader.ClientConfig()
	if err != nil {
		return cluster.Drivers{}, err
	}
	namespace, _, err := loader.Namespace()
	if err != nil {
		return cluster.Drivers{}, err
	}
	config.QPS = -1 // A list's pages come one after another anyway.
	kube, err := kubernetes.NewForConfig(config)
	return cluster.Drivers{Cluster: cluster.New(kube, o.driver, namespace), Config: config, In: o.driverNamespace}, err
}
