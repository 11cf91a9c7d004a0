package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"
	"k8s.io/client-go/util/workqueue"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/untaint"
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
that joins, and gates none again. Pods are placed and rolled as before.`,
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
	switch {
	// The way out must not depend on our state being readable.
	case err != nil:
		s.remark("Going on without the controller's state: %v", err)
	case inst.Accepted == nil && inst.configMap == nil:
		s.remark("ConfigMap %s does not exist; if the gate's key is not the default, pass the controller's namespace with -n.", s.key)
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
	// Open nodes are marked too, or they would be gated in place of those that we open.
	result, err := s.force(ctx, gate, nodes, gate.Regate.On(), "by `gate open`"+s.asUser(ctx))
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
		s.remarkLostEvents(s.leaveEvent(ctx, configMap, "GateBypassEnded", "The bypass was ended"+user))
		return s.print(bypassEnded{Ended: true})
	}
	s.remarkLostEvents(s.leaveEvent(ctx, configMap, "GateBypassed", fmt.Sprintf("The gate is bypassed for %s%s", duration.HumanDuration(length), user)))

	// A controller does this too, but none may be running.
	result, err := s.force(ctx, inst.Accepted.Gate, nodes, false, "by `gate bypass`"+user)
	if result.BypassUntil = until; s.noLeader(ctx) {
		result.Warnings = append(result.Warnings, "no controller holds the Lease, so nodes that join stay gated; open them with `gate open --all`")
	}
	return errors.Join(listErr, err, s.print(result))
}

// force opens the gated nodes, and then marks the open ones if asked to. One failure stops no other node.
func (s *session) force(ctx context.Context, gate config.Gate, nodes []*view.Node, markOpen bool, by string) (opened, error) {
	const inFlight = 16
	wasGated, failures, lostEvents := make([]bool, len(nodes)), make([]error, len(nodes)), make([]error, len(nodes))
	for _, gated := range []bool{true, false} {
		workqueue.ParallelizeUntil(ctx, inFlight, len(nodes), func(i int) {
			node := nodes[i]
			if gate.Closes(&node.Node) != gated || !gated && !markOpen {
				return
			}
			removed, err := s.patchGate(ctx, gate, node.Name, untaint.Force)
			// The controller may have been faster, and has left the event then.
			if wasGated[i], failures[i] = err == nil && (gated || removed), err; removed {
				about := corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}
				lostEvents[i] = s.leaveEvent(ctx, about, names.EventOpened, "Removed the gate: "+by)
			}
		})
	}
	s.remarkLostEvents(lostEvents...)
	result := opened{Opened: []string{}, Taint: gate.Taint.Key}
	var failed []string
	var firstFailure error
	for i, node := range nodes {
		switch {
		case failures[i] != nil:
			failed, firstFailure = append(failed, node.Name), cmp.Or(firstFailure, failures[i])
		case wasGated[i]:
			result.Opened = append(result.Opened, node.Name)
		default:
			result.AlreadyOpen++
		}
	}
	if firstFailure != nil {
		return result, fmt.Errorf("cannot open %s (%s): %w", counted(len(failed), "node"), someOf(failed), firstFailure)
	}
	return result, ctx.Err()
}

// gateWriter is [untaint.Remove] or [untaint.Force].
type gateWriter func(context.Context, kubernetes.Interface, config.Gate, *corev1.Node) error

// patchGate reports whether it took the gate off the node.
func (s *session) patchGate(ctx context.Context, gate config.Gate, name string, write gateWriter) (removed bool, err error) {
	// A node that is starting changes often.
	conflicts := wait.Backoff{Steps: 10, Duration: 10 * time.Millisecond, Factor: 1.5, Jitter: 1}
	err = retry.RetryOnConflict(conflicts, func() error {
		node, err := existing(s.client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{}))
		if err != nil || node == nil {
			return err
		}
		err = write(ctx, s.client, gate, node)
		removed = err == nil && gate.Closes(node)
		return err
	})
	return removed, err
}

// asUser is for the end of an event's message. It is empty if the apiserver does not say who we are.
func (s *session) asUser(ctx context.Context) string {
	review, err := s.client.AuthenticationV1().SelfSubjectReviews().Create(ctx, &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	if err != nil {
		return ""
	}
	return ", as user " + view.Line(review.Status.UserInfo.Username)
}

// leaveEvent does not use a recorder, which would still be sending when the command exits.
func (s *session) leaveEvent(ctx context.Context, about corev1.ObjectReference, reason, message string) error {
	now := metav1.Now()
	_, err := s.client.CoreV1().Events(cmp.Or(about.Namespace, metav1.NamespaceDefault)).Create(ctx, &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{GenerateName: about.Name + "-"}, InvolvedObject: about, Source: corev1.EventSource{Component: names.Program},
		Type: corev1.EventTypeWarning, Reason: reason, Message: message, FirstTimestamp: now, LastTimestamp: now, Count: 1,
	}, metav1.CreateOptions{})
	return err
}

func (s *session) remarkLostEvents(failures ...error) {
	if err := cmp.Or(failures...); err != nil {
		s.remark("No event records this: %v", err)
	}
}
