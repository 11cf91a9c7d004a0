// Package cli is the subcommands: moving in, looking, steering and moving out.
package cli

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/state"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/untaint"
)

// Commands returns the subcommands.
func Commands(streams genericiooptions.IOStreams) []*cobra.Command {
	var all []*cobra.Command
	for _, build := range []func(*session) *cobra.Command{
		importCommand, validateCommand, planCommand, statusCommand, explainCommand, rolloutCommand, gateCommand, releaseCommand,
	} {
		s := &session{IOStreams: streams, kube: genericclioptions.NewConfigFlags(true)}
		cmd := build(s)
		flags := cmd.PersistentFlags()
		s.kube.AddFlags(flags)
		flags.StringVar(&s.key.Name, "configmap", names.Program, "The ConfigMap that holds the DaemonSets and the settings.")
		flags.VarP(&s.format, "output", "o", "Print json or yaml.")
		// This fails only for a flag that does not exist.
		_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{string(asJSON), string(asYAML)}, cobra.ShellCompDirectiveNoFileComp))
		all = append(all, cmd)
	}
	return all
}

// session is one run of a subcommand.
type session struct {
	genericiooptions.IOStreams
	kube   *genericclioptions.ConfigFlags
	format format
	key    config.Key // of the ConfigMap
	client kubernetes.Interface
}

func (s *session) connect() error {
	c, err := s.kube.ToRESTConfig()
	if err != nil {
		return err
	}
	if s.key.Namespace, _, err = s.kube.ToRawKubeConfigLoader().Namespace(); err != nil {
		return err
	}
	// Not the controller's own name, by which it tells its writes from others'.
	c.UserAgent, c.QPS, c.Burst = names.Program+"-cli", 100, 200
	c.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	c.WarningHandler = rest.NewWarningWriter(s.ErrOut, rest.WarningWriterOptions{Deduplicate: true})
	s.client, err = kubernetes.NewForConfig(c)
	return err
}

// connected makes a command's RunE of a function that needs the cluster.
func (s *session) connected(run func(context.Context, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if err := s.connect(); err != nil {
			return err
		}
		return run(cmd.Context(), args)
	}
}

// installation is the user's ConfigMap and our state.
type installation struct {
	configMap *corev1.ConfigMap // nil if there is none
	*state.State
	// Records are those of the state, read.
	Records   map[config.Key]plan.Record
	report    untaint.Report
	bypassEnd time.Time
}

// managed returns a DaemonSet's record, and reports whether the controller has adopted it and not let go of it.
func (i installation) managed(key config.Key) (plan.Record, bool) {
	record, recorded := i.Records[key]
	return record, recorded && record.Released == ""
}

// existing turns "not found" into nil.
func existing[T any](object *T, err error) (*T, error) {
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return object, err
}

func (s *session) load(ctx context.Context) (installation, error) {
	configMaps := s.client.CoreV1().ConfigMaps(s.key.Namespace)
	inst := installation{State: &state.State{}}
	var err error
	if inst.configMap, err = existing(configMaps.Get(ctx, s.key.Name, metav1.GetOptions{})); err != nil {
		return inst, err
	}
	stored, err := existing(configMaps.Get(ctx, names.State(s.key.Name), metav1.GetOptions{}))
	if err != nil || stored == nil {
		return inst, err
	}
	decoded, err := state.Decode(stored)
	if err == nil {
		inst.State, inst.Records = decoded, daemon.Records(decoded)
		inst.report, inst.bypassEnd = untaint.ReadReport(stored), state.BypassEnd(stored)
	}
	return inst, err
}

// loadAccepted fails unless a controller has accepted some input.
func (s *session) loadAccepted(ctx context.Context) (installation, error) {
	inst, err := s.load(ctx)
	switch {
	case err != nil || inst.Accepted != nil:
		return inst, err
	case inst.configMap == nil:
		return inst, s.errNoConfigMap()
	case inst.refused():
		return inst, inst.errRefused()
	default:
		return inst, fmt.Errorf("no controller has read ConfigMap %s yet; check that one runs, with this --namespace and --configmap", s.key)
	}
}

func (s *session) errNoConfigMap() error {
	return fmt.Errorf("ConfigMap %s does not exist; pass the controller's namespace with -n, or create it with `import`", s.key)
}

func (i installation) errRefused() error {
	return fmt.Errorf("the controller refused the ConfigMap:\n%s", i.Refusal.Message)
}

func (i installation) refused() bool {
	return i.configMap != nil && i.Refusal != nil && i.Refusal.Digest == config.Digest(i.configMap)
}

// current reports whether the ConfigMap, as it is now, is the accepted input.
func (i installation) current() bool {
	return i.configMap != nil && i.Accepted != nil && i.Accepted.UID == i.configMap.UID && i.Accepted.Digest == config.Digest(i.configMap)
}

// pick returns the named DaemonSets, or all of them.
func (i installation) pick(named []string) ([]config.DaemonSet, error) {
	if len(named) == 0 {
		return i.Accepted.DaemonSets, nil
	}
	var picked []config.DaemonSet
	for _, name := range named {
		ds, err := i.Accepted.Resolve(name)
		if err != nil {
			return nil, err
		}
		picked = append(picked, *ds)
	}
	return picked, nil
}

// completing offers no names where the cluster cannot be asked.
func (s *session) completing(list func(context.Context) ([]string, error)) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
		var offered []string
		if s.connect() == nil {
			offered, _ = list(cmd.Context())
		}
		return slices.DeleteFunc(offered, func(name string) bool { return slices.Contains(args, name) }), cobra.ShellCompDirectiveNoFileComp
	}
}
