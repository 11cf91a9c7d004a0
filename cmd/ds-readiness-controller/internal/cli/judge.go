package cli

import (
	"context"
	"fmt"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/untaint"
)

// gatedNode is the gate's own decision on a node.
type gatedNode struct {
	Node string `json:"node"`
	untaint.Decision
}

// judge returns the decisions on those of the nodes that are gated, the longest-gated first. They are the
// controller's, from its report. We decide ourselves only on a node that it has not reported, or if none leads.
func (s *session) judge(ctx context.Context, inst installation, leader leadership, nodes []*view.Node) ([]gatedNode, error) {
	reported := map[string]untaint.Gated{}
	for _, g := range inst.report.Gated {
		reported[g.Node] = g
	}
	gated := []gatedNode{}
	var own *ownJudge
	for _, node := range gatedAmong(inst.Accepted.Gate, nodes) {
		report := reported[node.Name]
		isReported := report.UID == node.UID
		if own == nil && (leader == noLeader || !isReported) {
			var err error
			if own, err = s.newOwnJudge(ctx, inst); err != nil {
				return nil, err
			}
		}
		// An old report says more than we can without our own permissions.
		if isReported && (leader != noLeader || own.denied) {
			gated = append(gated, gatedNode{node.Name, report.Decision})
		} else {
			gated = append(gated, gatedNode{node.Name, own.decide(node)})
		}
	}
	slices.SortStableFunc(gated, func(a, b gatedNode) int { return a.Since.Compare(b.Since) })
	return gated, nil
}

// ownJudge decides as the controller would, on what the user can read.
type ownJudge struct {
	base     untaint.Snapshot
	pods     map[string][]*view.Pod // by node
	csiNodes map[string]*view.CSINode
	// denied is set if the user may not read something that the controller can.
	denied bool
}

func (s *session) newOwnJudge(ctx context.Context, inst installation) (*ownJudge, error) {
	now := time.Now()
	j := &ownJudge{pods: map[string][]*view.Pod{}, base: untaint.Snapshot{
		Now: now, Began: now, Gate: untaint.InForce(inst.State), Required: untaint.Awaited(inst.State),
		RulesSince: inst.Accepted.RulesSince, BypassEnd: inst.bypassEnd, AcceptedRegate: inst.Accepted.Gate.Regate,
	}}
	for i := range j.base.Required {
		required := &j.base.Required[i]
		if required.Denial = inst.report.Unreadable[required.Key]; required.Denial != "" {
			continue
		}
		o, err := s.observeKey(ctx, required.Key)
		if apierrors.IsForbidden(err) {
			j.denied, required.Denial = true, "the controller has not reported on this node, and you may not read this DaemonSet and its pods"
			continue
		}
		if err != nil {
			return nil, err
		}
		*required = required.Stored(o.live)
		for _, pod := range o.pods {
			j.pods[pod.Node] = append(j.pods[pod.Node], pod)
		}
	}
	if len(j.base.Gate.Drivers()) == 0 {
		return j, nil
	}
	var err error
	if j.csiNodes, err = s.csiNodes(ctx); apierrors.IsForbidden(err) {
		s.remark("CSI drivers may be shown as missing on nodes that the controller has not reported: %v", err)
		j.denied, err = true, nil
	}
	return j, err
}

func (j *ownJudge) decide(node *view.Node) untaint.Decision {
	snapshot := j.base
	snapshot.Node, snapshot.CSINode, snapshot.Required = node, j.csiNodes[node.Name], slices.Clone(j.base.Required)
	for i := range snapshot.Required {
		required := &snapshot.Required[i]
		required.Pods = slices.DeleteFunc(slices.Clone(j.pods[node.Name]), func(pod *view.Pod) bool { return pod.Namespace != required.Key.Namespace })
	}
	return untaint.Decide(snapshot)
}

// outages are the controller's, for those of the nodes that are still open. With no leader they may be long over.
func (i installation) outages(leader leadership, nodes []*view.Node) []untaint.Outage {
	if leader == noLeader {
		return nil
	}
	open := map[string]bool{}
	for _, node := range nodes {
		open[node.Name] = !i.Accepted.Gate.Closes(&node.Node)
	}
	return slices.DeleteFunc(slices.Clone(i.report.Outages), func(o untaint.Outage) bool { return !open[o.Node] })
}

// gateWarnings say what keeps the gate from doing its job on these nodes.
func (i installation) gateWarnings(nodes []*view.Node) []string {
	var warnings []string
	if time.Now().Before(i.bypassEnd) {
		warnings = append(warnings, bypassNotice(i.bypassEnd))
	}
	return slices.Concat(warnings, i.unreadableWarnings(i.Input()), strandedWarnings(i, nodes))
}

// unreadableWarnings names those of an input's DaemonSets of other teams that the controller has reported it cannot read.
func (i installation) unreadableWarnings(in *config.Input) []string {
	var warnings []string
	for _, key := range in.Foreign() {
		if denial := i.report.Unreadable[key]; denial != "" {
			warnings = append(warnings, fmt.Sprintf("nodes that need DaemonSet %s stay gated: %s; add the namespace to the chart's `readNamespaces`", key, denial))
		}
	}
	return warnings
}

func strandedWarnings(inst installation, nodes []*view.Node) []string {
	if inst.Accepted == nil {
		return nil
	}
	stranded := map[string][]string{}
	for _, node := range nodes {
		if key := inst.Accepted.FormerGate(&node.Node); key != "" {
			stranded[key] = append(stranded[key], node.Name)
		}
	}
	var warnings []string
	for _, key := range inst.Accepted.FormerTaintKeys {
		if on := stranded[key]; on != nil {
			warnings = append(warnings, fmt.Sprintf(
				"the gate's former taint %[1]s is on %[2]s (%[3]s), and nothing removes it; set it in gate.taint again, or run `kubectl taint node NODE %[1]s-`",
				key, counted(len(on), "node"), someOf(on)))
		}
	}
	return warnings
}
