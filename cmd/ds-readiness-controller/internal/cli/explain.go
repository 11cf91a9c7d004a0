package cli

import (
	"context"
	"fmt"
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
	Advice   []string `json:"advice,omitempty"`
	Warnings []string `json:"warnings,omitempty"`

	onTimeout config.OnTimeout
}

var advice = map[untaint.Reason]string{
	untaint.DaemonSetUnknown:    "Grant the controller its Role in that namespace.",
	untaint.DaemonSetMissing:    "Run `status`, which says what keeps the DaemonSet from being stored.",
	untaint.NodeIneligible:      "Label the node, or set `ifIneligible: skip` under gate if it does not need this DaemonSet.",
	untaint.UntoleratedTaint:    "Remove that taint, or add a toleration to the manifest, which restarts no pod.",
	untaint.GateEvicts:          "Register nodes with the effect NoSchedule, or set `placement: builtin` under gate.",
	untaint.PodRefused:          "Mend the policy, quota or ServiceAccount that the message names. The pod is tried again by itself.",
	untaint.PodMissing:          "Wait a moment. If no pod comes, check that the controller runs, and read the DaemonSet's events.",
	untaint.PodStale:            "Wait: the pod of the earlier machine is being replaced.",
	untaint.PodTerminating:      "Wait for the pod to go. If it stays, look at its finalizers and at the kubelet.",
	untaint.PodFailed:           "Read the kubelet's message. The pod is replaced after a back-off.",
	untaint.PodUnschedulable:    "Make room on the node, or give the pod priorityClassName: system-node-critical.",
	untaint.PodUnscheduled:      "Wait a moment. If the pod stays unbound, check the scheduler and the pod's scheduling gates.",
	untaint.PodCrashLooping:     "Read the pod's log with `kubectl logs --previous`.",
	untaint.PodCannotStart:      "Mend the image, Secret or ConfigMap that the message names.",
	untaint.PodNotReady:         "Wait for the pod. If it stays unready, `kubectl describe pod` shows what it waits for.",
	untaint.DriverNotRegistered: "Read the log of the plugin's registrar, and check the name under gate.csiDrivers.",
	untaint.RemovalRefused:      "Let the controller's ServiceAccount remove this taint, or gate with a taint that it may remove.",
	untaint.DryRun:              "Remove `dryRun: true` from the settings.",
}

func explainCommand(s *session) *cobra.Command {
	return &cobra.Command{
		Use:   "explain NODE",
		Short: "Say why a node is still gated, and what to do",
		Args:  cobra.ExactArgs(1),
		RunE:  s.connected(func(ctx context.Context, args []string) error { return s.explain(ctx, args[0]) }),
		ValidArgsFunction: s.completing(func(ctx context.Context) ([]string, error) {
			nodes, err := view.ListNodes(ctx, s.client, metav1.ListOptions{})
			var offered []string
			for _, node := range nodes {
				offered = append(offered, node.Name)
			}
			return offered, err
		}),
	}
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
	if !e.Gated {
		return s.print(e)
	}
	daemonSets, err := s.observeAll(ctx, inst.Input())
	if err != nil {
		return err
	}
	gated, err := s.judge(ctx, inst.Accepted, daemonSets, []*view.Node{node})
	if err != nil {
		return err
	}
	e.Decision, e.Warnings = &gated[0].Decision, s.health(ctx, inst)
	if e.Reason != "" {
		e.Advice = append(e.Advice, advice[e.Reason])
	}
	if node.Dead {
		e.Advice = append(e.Advice, "The node itself is not Ready: see `kubectl describe node "+name+"`.")
	}
	e.Advice = append(e.Advice, s.lockedOut(ctx, inst.Input(), node)...)
	return s.print(e)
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
	if !e.Gated {
		p.line("Node %s is %s: it has no taint %s.", e.Node, p.in(green, "open"), e.Taint)
		return
	}
	p.warnings(e.Warnings)
	state := string(e.Phase)
	if e.Reason != "" {
		state += " (" + string(e.Reason) + ")"
	}
	p.line("Node %s has been gated for %s: %s", e.Node, age(e.Since), p.in(gateColour(e.Phase), state))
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
	if len(e.Advice) > 0 {
		p.line("\nWhat to do")
	}
	for _, line := range e.Advice {
		p.line("  %s", line)
	}
}
