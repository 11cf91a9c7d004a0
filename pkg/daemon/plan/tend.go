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
	// recheck covers a write whose event a cache skipped while it listed anew.
	recheck = 10 * time.Second
)

// tend plans the job, if any, that one node needs and that costs no budget.
func (p *planner) tend(s *spot) {
	if s.Busy != Idle {
		p.reached(p.Now.Add(recheck))
	}
	if s.Name == "" || !p.free(s) {
		return
	}
	if s.Node == nil {
		p.sweep(s)
		return
	}
	for _, chore := range []func(*spot){p.claim, p.clear, p.tendHeld, p.ungate, p.fill, p.patch} {
		if chore(s); s.planned {
			return
		}
	}
}

// sweep removes the pods of a node that is gone. Beside the built-in
// controller, it and the pod collector see to all but held pods.
func (p *planner) sweep(s *spot) {
	var steps []Step
	for _, pod := range slices.Concat(s.running(), s.ended, s.leaving) {
		if pod.Held(p.Stored.Name) || !p.Builtin && pod.Controller.UID == p.Stored.UID {
			steps = append(steps, Step{Op: Sweep, Pod: pod})
		}
	}
	if steps != nil {
		p.start(s, Upkeep, "the node is gone", steps...)
	}
}

// claim does what the built-in controller and the garbage collector would.
func (p *planner) claim(s *spot) {
	if p.Builtin || len(s.unclaimed) == 0 {
		return
	}
	switch pod := s.unclaimed[0]; {
	case pod.Controller.UID == "":
		p.start(s, Upkeep, "the orphan matches the selector", Step{Op: Adopt, Pod: pod})
	case pod.Controller.UID == p.Stored.UID:
		p.start(s, Upkeep, "the pod no longer matches the selector", Step{Op: Disown, Pod: pod})
	// A younger pod may be of a newer DaemonSet than the one that we see.
	case !pod.CreationTimestamp.After(p.Stored.Created):
		p.start(s, Upkeep, "the pod's DaemonSet is gone", removeFailing(pod))
	}
}

// clear deletes a pod that has no business on the node.
func (p *planner) clear(s *spot) {
	if s.gated {
		for _, pod := range s.running() {
			if pod.Predates(s.Node) {
				p.start(s, Upkeep, "the pod was made for an earlier machine of this name", remove(pod))
				return
			}
		}
	}
	for _, pod := range s.ended {
		switch {
		case pod.Held(p.Stored.Name):
			p.setBack(s, pod, Rejected)
		// The pod stays through the back-off, for people to look at.
		case (!p.Builtin || p.fills(s)) && p.reached(s.memo.Fill.Next):
			p.start(s, Upkeep, "the pod has ended", remove(pod))
		default:
			continue
		}
		return
	}
	for _, pod := range s.extra {
		if !p.Builtin || pod.Held(p.Stored.Name) {
			p.start(s, Upkeep, "the node has a better pod", removeFailing(pod))
			return
		}
	}
	if !p.Builtin && s.pod != nil {
		if fit := p.provenOpen.Check(&s.Node.Node); !fit.Stay {
			p.start(s, Upkeep, fit.String(), remove(s.pod))
		}
	}
}

// ungate lets a waiting pod start once it is alone on its node.
func (p *planner) ungate(s *spot) {
	switch {
	case s.pod == nil || !s.pod.Waits:
	case !p.runs(s.pod, p.target):
		p.start(s, Upkeep, "its release is over", remove(s.pod))
	case s.held == nil && len(s.extra)+len(s.leaving)+len(s.unclaimed) == 0:
		p.start(s, Upkeep, "the old pod is gone", Step{Op: Ungate, Pod: s.pod})
	}
}

// fills reports whether it is for us to give the node a pod.
func (p *planner) fills(s *spot) bool {
	node := &s.Node.Node
	if s.evicts || !p.provenOpen.Check(node).Start {
		return false
	}
	stored := p.Stored.Constraints
	return !p.Builtin || s.gated && !stored.Check(node).Start && stored.Tolerating(p.Gate.Toleration()).Check(node).Start
}

func (p *planner) fill(s *spot) {
	if s.pod != nil || s.held != nil || len(s.ended)+len(s.leaving)+len(s.unclaimed) > 0 || !p.fills(s) {
		return
	}
	if p.Builtin && !p.reached(view.Latest(s.Node.TaintedLate[p.Gate.Taint.Key], p.Stored.Withdrawn).Add(builtinLag)) || !p.reached(s.memo.Fill.Next) {
		return
	}
	// A promotion is whole only once the DaemonSet has the template.
	if !p.Stored.Proven && p.Record.Previous != nil && !p.reached(p.Record.Clock.Add(storing)) {
		return
	}
	step := p.newPod(Create, p.Record.Proven)
	// After a pod that came to nothing, the scheduler may know why.
	step.Bound = s.gated && s.memo.Fill.Count == 0 && scheduling.BindsDirectly(&p.Record.Proven.Template)
	p.start(s, Fill, "the node has no pod", step)
}

// patch brings a running pod's tolerations and labels up to date, which restarts nothing.
func (p *planner) patch(s *spot) {
	pod := s.pod
	if pod == nil || s.evicts {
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
	if (s.gated || p.Gate.Placement == config.PlacementBuiltin) && !scheduling.Tolerates(slices.Concat(pod.Tolerations, step.Tolerations), &p.Gate.Taint) {
		step.Tolerations = append(step.Tolerations, p.Gate.Toleration())
	}
	if step.Labels != nil || step.Tolerations != nil {
		p.start(s, Upkeep, why, step)
	}
}
