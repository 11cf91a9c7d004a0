package cli

import (
	"cmp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	podutil "k8s.io/kubernetes/pkg/api/pod"
	"k8s.io/kubernetes/pkg/apis/apps"
	appsconversion "k8s.io/kubernetes/pkg/apis/apps/v1"
	appsvalidation "k8s.io/kubernetes/pkg/apis/apps/validation"
	"k8s.io/kubernetes/pkg/capabilities"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

type validation struct {
	Valid      bool         `json:"valid"`
	DaemonSets []config.Key `json:"daemonSets,omitempty"`
	Problems   []string     `json:"problems,omitempty"`
	Warnings   []string     `json:"warnings,omitempty"`
}

func (v validation) write(p *page) {
	if !v.Valid {
		return
	}
	p.warnings(v.Warnings)
	p.line("%s %s", p.in(green, "Valid:"), cmp.Or(joined(v.DaemonSets), "the gate alone, with no DaemonSet to manage"))
}

func validateCommand(s *session) *cobra.Command {
	var paths []string
	cmd := &cobra.Command{
		Use:     "validate -f FILE",
		Short:   "Check the ConfigMap, or the files that it is made from, with no cluster",
		Example: "  ds-readiness-controller validate -f agent.yaml -f csi.yaml -f config.yaml",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			s.key.Namespace = cmp.Or(*s.kube.Namespace, metav1.NamespaceDefault)
			in, err := s.validate(paths)
			v := validation{Valid: err == nil}
			if err != nil {
				v.Problems = strings.Split(err.Error(), "\n")
			} else {
				v.Warnings = warningsOf(in)
				for _, ds := range in.DaemonSets {
					v.DaemonSets = append(v.DaemonSets, ds.Key())
				}
			}
			return cmp.Or(s.print(v), err)
		},
	}
	fileFlag(cmd, &paths)
	return cmd
}

func (s *session) validate(paths []string) (*config.Input, error) {
	files, err := s.readFiles(paths)
	if err != nil {
		return nil, err
	}
	cm, _, err := s.asConfigMap(files)
	if err != nil {
		return nil, err
	}
	in, err := config.Parse(cm)
	if err != nil {
		return nil, err
	}
	return in, checkAsAPIServer(in)
}

// checkAsAPIServer stands in for the dry run that the controller makes.
func checkAsAPIServer(in *config.Input) error {
	capabilities.Setup(true, 0)
	var problems config.Problems
	for _, entry := range in.DaemonSets {
		defaulted, internal := entry.Manifest.DeepCopy(), &apps.DaemonSet{}
		appsconversion.SetObjectDefaults_DaemonSet(defaulted)
		if err := appsconversion.Convert_v1_DaemonSet_To_apps_DaemonSet(defaulted, internal, nil); err != nil {
			return err
		}
		for _, err := range appsvalidation.ValidateDaemonSet(internal, podutil.GetValidationOptionsFromPodTemplate(&internal.Spec.Template, nil)) {
			problems = append(problems, config.Problem{Key: entry.Source, Field: err.Field, Cause: view.Line(err.ErrorBody()), Mend: "correct the manifest"})
		}
	}
	if problems != nil {
		return problems
	}
	return nil
}

// warningsOf finds what is allowed and likely to hurt.
func warningsOf(in *config.Input) []string {
	warnings := neverOpens(in)
	for _, ds := range in.DaemonSets {
		template := &ds.Manifest.Spec.Template
		if config.Surges(ds.Manifest.Spec.UpdateStrategy) && ds.IsCSIPlugin() {
			warnings = append(warnings, ds.Key().String()+" is a CSI plugin and rolls by maxSurge: two copies on a node fight over one socket. Use maxUnavailable.")
		}
		if scheduling.PriorityClass(template) == "" {
			warnings = append(warnings, ds.Key().String()+" has no priority class, so a full node has no room for it. Set priorityClassName: system-node-critical.")
		}
		if ds.Rollout.SkipsChecks() {
			warnings = append(warnings, ds.Key().String()+" has canaryNodes: 0 and no steps, so its checks are never asked. Add a step, allow a canary, or set checks: [] for it.")
		}
	}
	if len(in.NotApplied) > 0 {
		warnings = append(warnings, view.Line("only DaemonSets are applied, and not "+strings.Join(in.NotApplied, ", ")))
	}
	return warnings
}

// mounts reports whether the pod has a host path with this part.
func mounts(spec *corev1.PodSpec, part string) bool {
	return slices.ContainsFunc(spec.Volumes, func(v corev1.Volume) bool { return v.HostPath != nil && strings.Contains(v.HostPath.Path, part) })
}
