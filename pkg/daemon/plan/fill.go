package plan

import (
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

const (
	// builtinLag is how long a create can sit in the built-in controller's rate limiter.
	builtinLag = 15 * time.Second
	// storing is how long empty nodes wait for a promoted template that cannot be stored.
	storing = time.Minute
)

// fills reports whether it is for us to give the node a pod.
func (p *planner) fills(n *nodeState) bool {
	node := &n.Node.Node
	if n.evicts || !p.provenOpen.Check(node).Start {
		return false
	}
	stored := p.Stored.Constraints
	return !p.Builtin || n.gated && !stored.Check(node).Start && stored.Tolerating(p.Gate.Toleration()).Check(node).Start
}

// fill gives an empty node the proven revision.
func (p *planner) fill(n *nodeState) {
	if n.newest() != nil || len(n.ended)+len(n.leaving) > 0 || n.memo.owed != nil {
		return
	}
	if !p.fills(n) {
		p.askWhyEmpty(n)
		return
	}
	// Until then the node was the built-in controller's to fill, and its create may still be queued.
	oursSince := view.Latest(n.Node.TaintedLate[p.Gate.Taint.Key], p.Stored.Withdrawn)
	if p.Builtin && !p.timers.passed(oursSince.Add(builtinLag)) {
		return
	}
	if !p.timers.passed(n.memo.Fill.Next) {
		return
	}
	// A promotion is whole only once the DaemonSet has the template.
	if !p.Stored.Proven && p.Record.Previous != nil && !p.timers.passed(p.Record.Clock.Add(storing)) {
		return
	}
	step := p.newPod(Create, p.Record.Proven)
	// After a pod that came to nothing, the scheduler may know why.
	step.Bound = n.gated && n.memo.Fill.Count == 0 && scheduling.BindsDirectly(&p.Record.Proven.Template)
	p.start(n, Fill, "the node has no pod", step)
}

// askWhyEmpty finds out whether admission or a quota keeps the built-in
// controller from giving a node the release that is being judged.
func (p *planner) askWhyEmpty(n *nodeState) {
	if p.previous != nil && p.candidate == nil && !n.evicts &&
		p.timers.lasted(n.memo.emptySince, min(builtinLag, p.deadline()/2)) && p.timers.passed(n.memo.Fill.Next) {
		p.start(n, Fill, "the node still has no pod", p.newPod(DryRun, p.target))
	}
}

// patch brings a running pod's tolerations and labels up to date, which restarts nothing.
func (p *planner) patch(n *nodeState) {
	pod := n.pod
	if pod == nil || n.evicts {
		return
	}
	step := Step{Op: Patch, Pod: pod}
	why := "the pod lacks the gate's toleration"
	proven := p.Record.Proven
	switch match := p.compare(p.revisionOf(pod), proven); {
	case match == differs || !p.Stored.Proven:
	// A canary may differ from the proven revision by just the toleration that it drops.
	case p.candidate != nil && p.compare(p.revisionOf(pod), p.candidate) == same:
	case match == patchable && !p.onDelete():
		why, step.Labels = "the template only adds tolerations", p.labelsOf(proven)
		for _, wanted := range proven.Template.Spec.Tolerations {
			if !slices.ContainsFunc(pod.Tolerations, func(has corev1.Toleration) bool { return has.MatchToleration(&wanted) }) {
				step.Tolerations = append(step.Tolerations, wanted)
			}
		}
	case match == same && p.Stored.Hash != "" && pod.Labels[appsv1.ControllerRevisionHashLabelKey] != p.Stored.Hash:
		why, step.Labels = "the pod runs the stored template", p.labelsOf(proven)
	}
	needsGateToleration := n.gated || p.Gate.Placement == config.PlacementBuiltin
	if needsGateToleration && !scheduling.Tolerates(slices.Concat(pod.Tolerations, step.Tolerations), &p.Gate.Taint) {
		step.Tolerations = append(step.Tolerations, p.Gate.Toleration())
	}
	if step.Labels != nil || step.Tolerations != nil {
		p.start(n, Upkeep, why, step)
	}
}
