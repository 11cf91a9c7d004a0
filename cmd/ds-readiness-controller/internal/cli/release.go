package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon"
)

type handedBack struct {
	DaemonSets []daemon.Released `json:"daemonSets"`
	Opened     []string          `json:"opened,omitempty"`
	StillGated []string          `json:"stillGated,omitempty"`
	Taint      string            `json:"taint"`

	gateAlone bool
	placement config.Placement
}

func (h handedBack) write(p *page) {
	for _, r := range h.DaemonSets {
		p.line("%s: %s", r.DaemonSet, r)
	}
	if len(h.Opened) > 0 {
		p.line("Removed the gate from %s.", counted(len(h.Opened), "node"))
	}
	if len(h.StillGated) > 0 {
		p.warnings([]string{fmt.Sprintf("the gate is still on %s; `release --open-gates` removes it", counted(len(h.StillGated), "node"))})
	}
	if h.gateAlone {
		p.line("The ConfigMap holds no DaemonSet, and the controller keeps the gate for as long as it runs. To leave, stop")
		p.line("registering nodes with the taint %s, uninstall the controller, and run `gate open --all`.", h.Taint)
		return
	}
	if h.placement == config.PlacementBuiltin {
		p.line("Stop registering nodes with the taint %s, unless you keep the controller for the gate alone.", h.Taint)
		return
	}
	p.line("Stop registering nodes with the taint %s: nothing will place their pods.", h.Taint)
}

func releaseCommand(s *session) *cobra.Command {
	var openGates bool
	cmd := &cobra.Command{
		Use:   "release",
		Short: "Hand the DaemonSets back to the built-in controller, restarting no pod",
		Long: `Hands every DaemonSet of the ConfigMap back. It works whether or not the controller
still runs, and can be repeated.`,
		Args: cobra.NoArgs,
		RunE: s.connected(func(ctx context.Context, _ []string) error { return s.release(ctx, openGates) }),
	}
	cmd.Flags().BoolVar(&openGates, "open-gates", false, "Also remove the gate from every node, Ready or not.")
	return cmd
}

func (s *session) release(ctx context.Context, openGates bool) error {
	inst, err := s.load(ctx)
	if err != nil {
		// The way out must not depend on our state being readable.
		s.remark("Going by the DaemonSets' labels alone: %v", err)
	}
	keys, err := s.owned(ctx, inst)
	if err != nil {
		return err
	}
	gate := s.lastGate(ctx, inst)
	result := handedBack{Taint: gate.Taint.Key, placement: gate.Placement, gateAlone: inst.Accepted != nil && len(keys) == 0}
	var failures []error
	if err := s.withdraw(ctx, keys, inst.uid()); err != nil {
		return err
	}
	for _, key := range keys {
		r, err := daemon.Release(ctx, s.client, key, s.key)
		if err != nil {
			failures = append(failures, fmt.Errorf("releasing %s: %w", key, err))
			continue
		}
		result.DaemonSets = append(result.DaemonSets, r)
	}

	stopGating := patch.Object{"data": patch.Object{names.ParameterTaintKey: nil}}
	_, err = existing(s.client.CoreV1().ConfigMaps(s.key.Namespace).Patch(ctx, names.Parameters(s.key.Name), types.MergePatchType, patch.JSON(stopGating), metav1.PatchOptions{}))
	nodes, listErr := view.ListNodes(ctx, s.client, metav1.ListOptions{})
	failures = append(failures, err, listErr)
	for _, node := range gatedAmong(gate, nodes) {
		if openGates {
			_, err = s.forceOpen(ctx, gate, node.Name)
			failures = append(failures, err)
		}
		if openGates && err == nil {
			result.Opened = append(result.Opened, node.Name)
		} else {
			result.StillGated = append(result.StillGated, node.Name)
		}
	}
	return errors.Join(append(failures, s.print(result))...)
}

// uid is of the ConfigMap that a controller goes by, or will when it starts.
func (i installation) uid() types.UID {
	switch {
	case i.Accepted != nil && (i.configMap == nil || i.refused()):
		return i.Accepted.UID
	case i.configMap != nil:
		return i.configMap.UID
	default:
		return ""
	}
}

func (s *session) owned(ctx context.Context, inst installation) ([]config.Key, error) {
	keys, managed := inst.Keys(), metav1.ListOptions{LabelSelector: names.Managed}
	list, err := s.client.AppsV1().DaemonSets(metav1.NamespaceAll).List(ctx, managed)
	if apierrors.IsForbidden(err) {
		list, err = s.client.AppsV1().DaemonSets(s.key.Namespace).List(ctx, managed)
	}
	if err != nil {
		return nil, err
	}
	others := ""
	for _, ds := range list.Items {
		if owner := ds.Annotations[names.Owner]; owner == s.key.String() {
			keys = append(keys, config.Key{Namespace: ds.Namespace, Name: ds.Name})
		} else {
			others = fmt.Sprintf(" (%s/%s belongs to ConfigMap %s)", ds.Namespace, ds.Name, view.Line(owner))
		}
	}
	if len(keys) == 0 && inst.configMap == nil && others != "" {
		return nil, fmt.Errorf("no DaemonSet belongs to ConfigMap %s%s; pass the controller's --namespace and --configmap", s.key, others)
	}
	slices.SortFunc(keys, config.Key.Compare)
	return slices.Compact(keys), nil
}

// lastGate goes by whatever is left of the installation.
func (s *session) lastGate(ctx context.Context, inst installation) config.Gate {
	if inst.Accepted != nil {
		return inst.Accepted.Gate
	}
	if inst.configMap != nil {
		if in, err := config.Parse(inst.configMap); err == nil {
			return in.Gate
		}
	}
	gate := config.DefaultGate()
	parameters, err := s.client.CoreV1().ConfigMaps(s.key.Namespace).Get(ctx, names.Parameters(s.key.Name), metav1.GetOptions{})
	if err == nil && parameters.Data[names.ParameterTolerationKeys] != "" {
		gate.Taint.Key = parameters.Data[names.ParameterTolerationKeys]
	}
	return gate
}
