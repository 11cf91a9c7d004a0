// Command ds-readiness-controller owns a cluster's node DaemonSets, rolls them
// safely, and opens each node once their pods are Ready there.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	"k8s.io/client-go/tools/clientcmd"
	logsapi "k8s.io/component-base/logs/api/v1"
	_ "k8s.io/component-base/logs/json/register" // --logging-format=json
	"k8s.io/klog/v2"

	"github.com/dsreadinesscontroller/ds-readiness-controller/cmd/ds-readiness-controller/internal/cli"
	"github.com/dsreadinesscontroller/ds-readiness-controller/cmd/ds-readiness-controller/internal/manager"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	err := command().ExecuteContext(ctx)
	klog.Flush()
	if err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}

func command() *cobra.Command {
	options := manager.Options{Builtin: daemon.BuiltinAuto}
	loading, overrides := clientcmd.NewDefaultClientConfigLoadingRules(), &clientcmd.ConfigOverrides{}
	logging := logsapi.NewLoggingConfiguration()
	root := &cobra.Command{
		Use:   names.Program,
		Short: "Own node DaemonSets, roll them safely, and open nodes once their pods are Ready",
		Long: `With no subcommand, this runs the controller. It manages the DaemonSets in a
ConfigMap, and removes a node's not-ready taint once their pods are Ready there.`,
		Version: version(), SilenceUsage: true, SilenceErrors: true,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := logsapi.ValidateAndApply(logging, nil); err != nil {
				return fmt.Errorf("%w; --logging-format is text or json", err)
			}
			if options.QPS <= 0 || options.Burst < 1 {
				return fmt.Errorf("--kube-api-qps and --kube-api-burst must be above 0, and are %v and %d", options.QPS, options.Burst)
			}
			kubeconfig := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(loading, overrides)
			var err error
			if options.REST, err = kubeconfig.ClientConfig(); err != nil {
				return fmt.Errorf("no cluster to run against (%w); run in a pod, or pass --kubeconfig", err)
			}
			if options.ConfigMap.Namespace, _, err = kubeconfig.Namespace(); err != nil {
				return err
			}
			// The heap is mostly caches that stay, so Go's habit of doubling it buys little.
			if os.Getenv("GOGC") == "" {
				debug.SetGCPercent(50)
			}
			return manager.Run(cmd.Context(), options)
		},
	}
	flags := root.Flags()
	flags.StringVar(&loading.ExplicitPath, "kubeconfig", "", "Path of a kubeconfig file. In a pod, its ServiceAccount is used.")
	flags.StringVar(&overrides.CurrentContext, "context", "", "The kubeconfig's context to use.")
	flags.StringVarP(&overrides.Context.Namespace, "namespace", "n", "", "The ConfigMap's namespace. Defaults to the pod's own, or the context's.")
	flags.StringVar(&options.ConfigMap.Name, "configmap", names.Program, "The ConfigMap that holds the DaemonSets and the settings.")
	flags.Var(&options.Builtin, "builtin-controller", "Whether Kubernetes' own DaemonSet controller runs in this cluster.")
	flags.BoolVar(&options.LeaderElect, "leader-elect", true, "Work only while holding a Lease, so that several replicas can run.")
	flags.StringVar(&options.MetricsAddress, "metrics-bind-address", ":8080", "Where to serve /metrics; 0 is off.")
	flags.StringVar(&options.HealthAddress, "health-probe-bind-address", ":8081", "Where to serve /healthz and /readyz; 0 is off.")
	flags.BoolVar(&options.Profiling, "profiling", false, "Serve /debug/pprof beside /metrics.")
	flags.Float32Var(&options.QPS, "kube-api-qps", manager.DefaultQPS, "Requests a second for pods and DaemonSets, and as many again for gates.")
	flags.IntVar(&options.Burst, "kube-api-burst", manager.DefaultBurst, "Requests that may exceed --kube-api-qps in a burst.")
	flags.Var(&options.CheckEndpoints, "check-endpoint", "An address that rollout.checks may ask with the credentials and the CA in a folder. Can be repeated.")
	flags.VarP(logsapi.VerbosityLevelPflag(&logging.Verbosity), "v", "v", "Log more: 1 adds each gate that opens, 2 each pod write.")
	flags.StringVar(&logging.Format, "logging-format", logging.Format, "text or json.")

	if plugin, is := strings.CutPrefix(filepath.Base(os.Args[0]), "kubectl-"); is {
		root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl " + strings.ReplaceAll(plugin, "_", "-")}
		// Whoever types the plugin's name alone does not mean to run a controller on a laptop.
		root.RunE, root.Long = nil, ""
		root.ResetFlags()
	}
	root.AddCommand(cli.Commands(genericiooptions.IOStreams{In: os.Stdin, Out: os.Stdout, ErrOut: os.Stderr})...)
	return root
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
