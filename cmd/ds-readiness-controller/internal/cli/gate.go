package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

func gateCommand(s *session) *cobra.Command {
	parent := &cobra.Command{
		Use: "gate", Short: "Open nodes whatever they wait for", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	parent.AddCommand(openCommand(s), bypassCommand(s))
	return parent
}

func openCommand(s *session) *cobra.Command {
	var selector string
	var all bool
	cmd := &cobra.Command{
		Use:   "open NODE... | -l SELECTOR | --all",
		Short: "Remove the gate from nodes now, Ready or not",
		Long: `Removes the gate from nodes now. It works whether or not the controller runs, and changes
no DaemonSet. The nodes are not gated again until their required pods have been Ready.`,
		Example: `  ds-readiness-controller gate open node-1 node-2
  ds-readiness-controller gate open -l pool=gpu`,
		PreRunE: func(_ *cobra.Command, named []string) error {
			if ways := slices.DeleteFunc([]bool{len(named) > 0, selector != "", all}, func(given bool) bool { return !given }); len(ways) != 1 {
				return errors.New("say which nodes to open in exactly one way: their names, -l SELECTOR, or --all")
			}
			return nil
		},
		RunE:              s.connected(func(ctx context.Context, named []string) error { return s.openGates(ctx, named, selector) }),
		ValidArgsFunction: s.completing(s.nodeNames),
	}
	cmd.Flags().StringVarP(&selector, "selector", "l", "", "Open the nodes with these labels.")
	cmd.Flags().BoolVar(&all, "all", false, "Open every node.")
	return cmd
}

func bypassCommand(s *session) *cobra.Command {
	var length time.Duration
	cmd := &cobra.Command{
		Use:   "bypass --for DURATION",
		Short: "Open every node, and those that join for a while",
		Long: `Opens every gated node now. Until the bypass ends, the controller also opens each node
that joins, and gates none again. Rollouts go on as before.`,
		Example: `  ds-readiness-controller gate bypass --for 30m
  ds-readiness-controller gate bypass --for 0    # end it now`,
		Args: cobra.NoArgs,
		PreRunE: func(cmd *cobra.Command, _ []string) error {
			if !cmd.Flags().Changed("for") || length < 0 {
				return errors.New("say how long the bypass lasts, such as --for 30m; --for 0 ends one")
			}
			return nil
		},
		RunE: s.connected(func(ctx context.Context, _ []string) error { return s.bypass(ctx, length) }),
	}
	cmd.Flags().DurationVar(&length, "for", 0, "How long it lasts from now, such as 30m. 0 ends it.")
	return cmd
}

// opened is the result of both commands.
type opened struct {
	Opened      []string  `json:"opened"`
	AlreadyOpen int       `json:"alreadyOpen"`
	Taint       string    `json:"taint"`
	BypassUntil time.Time `json:"bypassUntil,omitzero"`
	Warnings    []string  `json:"warnings,omitempty"`
}

func (o opened) write(p *page) {
	p.warnings(o.Warnings)
	switch {
	case len(o.Opened) > 0:
		p.line("Removed the gate from %s: %s", counted(len(o.Opened), "node"), someOf(o.Opened))
	case o.AlreadyOpen > 0:
		p.line("Nothing to open: %s had no taint %s.", counted(o.AlreadyOpen, "node"), o.Taint)
	}
	if !o.BypassUntil.IsZero() {
		p.line("%s", bypassNotice(o.BypassUntil))
	}
}

// bypassEnded is the result of `gate bypass --for 0`.
type bypassEnded struct {
	Ended bool `json:"ended"`
}

func (b bypassEnded) write(p *page) {
	if b.Ended {
		p.line("The bypass has ended. Nodes that join wait for their pods again.")
	} else {
		p.line("There is no bypass to end.")
	}
}

func bypassNotice(until time.Time) string {
	return fmt.Sprintf("The gate is bypassed until %s, so nodes open without their pods. `gate bypass --for 0` ends that.", until.UTC().Format(time.RFC3339))
}

func (s *session) openGates(ctx context.Context, named []string, selector string) error {
	inst, err := s.load(ctx)
	if err != nil {
		// The way out must not depend on our state being readable.
		s.remark("Going on without the controller's state: %v", err)
	}
	nodes, err := view.ListNodes(ctx, s.client, metav1.ListOptions{LabelSelector: selector})
	if err != nil {
		return err
	}
	var failures []error
	for _, name := range named {
		if !slices.ContainsFunc(nodes, func(n *view.Node) bool { return n.Name == name }) {
			failures = append(failures, fmt.Errorf("node %q does not exist; `status` lists the gated nodes", name))
		}
	}
	if len(named) > 0 {
		nodes = slices.DeleteFunc(nodes, func(n *view.Node) bool { return !slices.Contains(named, n.Name) })
	} else if len(nodes) == 0 && selector != "" {
		return fmt.Errorf("no node matches the selector %q; see `kubectl get nodes --show-labels`", selector)
	}
	gate := s.lastGate(ctx, inst)
	by := "by `gate open`" + s.asUser(ctx)
	outcomes := map[string]forced{}
	s.force(ctx, gate, gatedAmong(gate, nodes), by, outcomes)
	// Open nodes whose pods are down are marked too, or they would be gated in place of those.
	s.force(ctx, gate, s.atRisk(ctx, inst, gate, nodes), by, outcomes)
	result, err := s.summarize(ctx, gate, nodes, outcomes)
	if inst.Accepted == nil && inst.configMap == nil && len(result.Opened) == 0 {
		failures = append(failures, fmt.Errorf("the gate's key was guessed, as ConfigMap %s is missing or cannot be read; "+
			"pass the controller's namespace with -n, or run `kubectl taint node NODE KEY-`", s.key))
	}
	result.Warnings = strandedWarnings(inst, nodes)
	return errors.Join(append(failures, err, s.print(result))...)
}

func (s *session) bypass(ctx context.Context, length time.Duration) error {
	inst, err := s.loadAccepted(ctx)
	if err != nil {
		return fmt.Errorf("%w\n`gate open --all` needs no controller", err)
	}
	var until time.Time
	note := patch.Object{names.BypassUntil: nil}
	if length > 0 {
		// The annotation has whole seconds, and the bypass must not be shorter than was asked.
		until = view.EndOfSecond(time.Now().Add(length)).Truncate(time.Second).UTC()
		note[names.BypassUntil] = until.Format(time.RFC3339)
	} else if !time.Now().Before(inst.bypassEnd) {
		return s.print(bypassEnded{})
	}
	// This comes first, so that the result also names the nodes which the controller is quicker to open.
	nodes, listErr := view.ListNodes(ctx, s.client, metav1.ListOptions{})
	body := patch.JSON(patch.Object{"metadata": patch.Object{"annotations": note}})
	if _, err := s.client.CoreV1().ConfigMaps(s.key.Namespace).Patch(ctx, names.State(s.key.Name), types.MergePatchType, body, metav1.PatchOptions{}); err != nil {
		return fmt.Errorf("%w; `gate open --all` needs only the right to patch nodes", err)
	}
	user := s.asUser(ctx)
	configMap := corev1.ObjectReference{APIVersion: "v1", Kind: "ConfigMap", Namespace: s.key.Namespace, Name: s.key.Name, UID: inst.uid()}
	if length == 0 {
		s.remarkLostEvent(s.leaveEvent(ctx, configMap, "GateBypassEnded", "The bypass was ended"+user))
		return s.print(bypassEnded{Ended: true})
	}
	s.remarkLostEvent(s.leaveEvent(ctx, configMap, "GateBypassed", fmt.Sprintf("The gate is bypassed for %s%s", duration.HumanDuration(length), user)))

	// A controller does this too, but none may be running.
	gate, outcomes := inst.Accepted.Gate, map[string]forced{}
	s.force(ctx, gate, gatedAmong(gate, nodes), "by `gate bypass`"+user, outcomes)
	result, err := s.summarize(ctx, gate, nodes, outcomes)
	if result.BypassUntil = until; s.leadership(ctx) == noLeader {
		result.Warnings = append(result.Warnings, "no controller holds the Lease, so nodes that join stay gated; open them with `gate open --all`")
	}
	return errors.Join(listErr, err, s.print(result))
}
