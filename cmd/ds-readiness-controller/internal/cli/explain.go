package cli

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/untaint"
)

type explanation struct {
	Node  string `json:"node"`
	Gated bool   `json:"gated"`
	Taint string `json:"taint"`
	*untaint.Decision
	// Regated says why the controller gated the node again, if it did.
	Regated view.RegateCause `json:"regated,omitempty"`
	// Unready is set if the node is open, and a required pod there has been down for long.
	Unready  *untaint.Outage `json:"unready,omitempty"`
	Advice   []string        `json:"advice,omitempty"`
	Warnings []string        `json:"warnings,omitempty"`

	onTimeout config.OnTimeout
}

func explainCommand(s *session) *cobra.Command {
	return &cobra.Command{
		Use:               "explain NODE",
		Short:             "Say why a node is still gated, and what to do",
		Args:              cobra.ExactArgs(1),
		RunE:              s.connected(func(ctx context.Context, args []string) error { return s.explain(ctx, args[0]) }),
		ValidArgsFunction: s.completing(s.nodeNames),
	}
}

func (s *session) nodeNames(ctx context.Context) ([]string, error) {
	nodes, err := view.ListNodes(ctx, s.client, metav1.ListOptions{})
	var all []string
	for _, node := range nodes {
		all = append(all, node.Name)
	}
	return all, err
}

func (s *session) explain(ctx context.Context, name string) error {
	inst, err := s.loadAccepted(ctx)
	if err != nil {
		return err
	}
	stored, err := s.client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return fmt.Errorf("%w; `status` lists the gated nodes", err)
	}
	node, gate := view.OfNode(stored, nil, time.Now()), inst.Accepted.Gate
	e := explanation{Node: name, Gated: gate.Closes(stored), Taint: gate.Taint.Key, onTimeout: gate.OnTimeout}
	nodes := []*view.Node{node}
	leader := s.leadership(ctx)
	e.Warnings = inst.gateWarnings(nodes)
	if !e.Gated {
		if outages := inst.outages(leader, nodes); len(outages) > 0 {
			e.Unready, e.Advice = &outages[0], []string{outages[0].Reason.Advice()}
		}
		return s.print(e)
	}
	gated, err := s.judge(ctx, inst, leader, nodes)
	if err != nil {
		return err
	}
	e.Decision, e.Regated, e.Warnings = &gated[0].Decision, node.Marks.Regated, append(s.health(inst, leader), e.Warnings...)
	e.Advice = adviceOn(e.Decision)
	if node.Dead && e.Reason != untaint.NodeStarting && e.Reason != untaint.NodeUnreachable {
		e.Advice = append(e.Advice, "The node itself is not Ready: see `kubectl describe node "+name+"`.")
	}
	e.Advice = append(e.Advice, s.lockedOut(ctx, inst.Input(), node)...)
	return s.print(e)
}

// adviceOn has the advice for the node's reason, and then that for each other check that fails.
func adviceOn(d *untaint.Decision) []string {
	reasons := []untaint.Reason{d.Reason}
	for _, f := range d.Findings {
		// A node that is starting or unreachable is cause enough for a missing pod.
		waits := f.Reason == untaint.PodMissing && (d.Reason == untaint.NodeStarting || d.Reason == untaint.NodeUnreachable)
		if !waits && !slices.Contains(reasons, f.Reason) {
			reasons = append(reasons, f.Reason)
		}
	}
	var advice []string
	for _, reason := range slices.DeleteFunc(reasons, func(r untaint.Reason) bool { return r == "" }) {
		advice = append(advice, reason.Advice())
	}
	return advice
}

// lockedOut names the network DaemonSets that only the gate keeps off the node.
// The required pods may need them first, and then neither ever starts.
func (s *session) lockedOut(ctx context.Context, in *config.Input, node *view.Node) []string {
	list, err := s.client.AppsV1().DaemonSets(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if err != nil {
		s.remark("Other DaemonSets were not checked: %v", err)
		return nil
	}
	var found []string
	for _, ds := range list.Items {
		key, spec := config.Key{Namespace: ds.Namespace, Name: ds.Name}, &ds.Spec.Template.Spec
		_, ours := in.Find(key)
		network := spec.HostNetwork && ds.Namespace == metav1.NamespaceSystem || mounts(spec, "/cni") || mounts(spec, "xtables.lock")
		// A node with no network is not Ready, and has the taint that says so.
		constraints := scheduling.For(spec).Tolerating(corev1.Toleration{Key: corev1.TaintNodeNotReady, Operator: corev1.TolerationOpExists})
		if !ours && network && !constraints.Check(&node.Node).Start && constraints.Tolerating(in.Gate.Toleration()).Check(&node.Node).Start {
			found = append(found, fmt.Sprintf(
				"DaemonSet %s looks like part of the network and does not tolerate the gate, so pods that need it cannot start. Give it a toleration of %s.",
				key, in.Gate.Taint.Key))
		}
	}
	return found
}

func (e explanation) write(p *page) {
	p.warnings(e.Warnings)
	if e.Gated {
		e.writeChecks(p)
	} else {
		p.line("Node %s is %s: it has no taint %s.", e.Node, p.in(green, "open"), e.Taint)
	}
	if o := e.Unready; o != nil {
		p.line("\nA check has been failing for %s: %s\n  %s", age(o.Since), p.in(red, string(o.Reason)), o.Message)
		if o.Spared != "" {
			p.line("The node is not gated again: %s.", o.Spared.Meaning())
		}
	}
	if len(e.Advice) > 0 {
		p.line("\nWhat to do")
	}
	for _, line := range e.Advice {
		p.line("  %s", line)
	}
}

var regatedAfter = map[view.RegateCause]string{view.AfterReboot: "it rebooted", view.AfterUnready: "a required pod stayed unready"}

func (e explanation) writeChecks(p *page) {
	state := string(e.Phase)
	if e.Reason != "" {
		state += " (" + string(e.Reason) + ")"
	}
	p.line("Node %s has been gated for %s: %s", e.Node, age(e.Since), p.in(gateColour(e.Phase), state))
	if why := regatedAfter[e.Regated]; why != "" {
		p.line("It had been open, and was gated again because %s.", why)
	}
	if e.Cause != "" {
		p.line("%s", e.Message)
	}
	for _, f := range e.Findings {
		p.line("\n%s", f.Subject)
		if f.Failed == "" && f.Message != "" {
			p.line("  %s", f.Message)
		}
		if f.Failed == "" && len(f.Held) > 0 {
			p.line("  %s    %s", p.in(green, "ok"), f.Held[len(f.Held)-1])
			continue
		}
		for _, fact := range f.Held {
			p.line("  %s    %s", p.in(green, "ok"), fact)
		}
		if f.Failed != "" {
			p.line("  %s  %s\n        %s", p.in(red, "FAIL"), f.Failed, f.Message)
		}
	}
	if left := time.Until(e.Deadline); left > 0 {
		p.line("\nIt times out in %s (onTimeout: %s).", duration.HumanDuration(left), e.onTimeout)
	}
}
