package plan

import (
	"slices"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// sweep removes the pods of a node that is gone. Beside the built-in
// controller, it and the pod collector see to all but held and pre-pull pods.
func (p *planner) sweep(n *nodeState) {
	var steps []Step
	for _, pod := range slices.Concat(n.running(), n.ended, n.leaving, n.prePulls) {
		if pod.Held(p.Stored.Name) || pod.PrePull != nil || !p.Builtin && p.owns(pod) {
			steps = append(steps, Step{Op: Sweep, Pod: pod})
		}
	}
	if steps != nil {
		p.start(n, Upkeep, "the node is gone", steps...)
	}
}

// claim does what the built-in controller and the garbage collector would.
func (p *planner) claim(n *nodeState) {
	switch pod := n.unclaimed[0]; {
	case p.Builtin && (!pod.Offered || !p.timers.lasted(n.memo.unclaimedSince, adoptionTimeout)):
	case pod.Controller.UID == "":
		p.start(n, Upkeep, "the orphan matches the selector", Step{Op: Adopt, Pod: pod})
	case p.owns(pod):
		p.start(n, Upkeep, "the pod no longer matches the selector", Step{Op: Disown, Pod: pod})
	// A younger pod may be of a newer DaemonSet than the one that we see.
	case !pod.CreationTimestamp.After(p.Stored.Created):
		p.start(n, Upkeep, "the pod's DaemonSet is gone", removeFailing(pod))
	}
}

// clear deletes a pod that has no business on the node.
func (p *planner) clear(n *nodeState) {
	if n.gated {
		for _, pod := range n.running() {
			if pod.Predates(n.Node) {
				p.start(n, Upkeep, "the pod was made for an earlier machine of this name", remove(pod))
				return
			}
		}
	}
	for _, pod := range n.ended {
		switch {
		case pod.Held(p.Stored.Name):
			if p.wanted(pod) {
				p.setBack(n, Rejected, pod.Message, podBackoff.Exactly(n.memo.Replace.Count))
			}
			p.start(n, Upkeep, pod.Message, remove(pod))
		// The pod stays through the back-off, for people to look at.
		case (!p.Builtin || p.fills(n)) && p.timers.passed(n.memo.Fill.Next):
			p.start(n, Upkeep, "the pod has ended", remove(pod))
		default:
			continue
		}
		return
	}
	for _, pod := range n.extra {
		// The built-in controller chooses between two pods of its DaemonSet. If we did too, both might go.
		overdue := pod.Waits && p.timers.passed(view.Latest(pod.CreationTimestamp.Time, n.newest().CreationTimestamp.Time).Add(adoptionTimeout))
		if !p.Builtin || pod.Held(p.Stored.Name) || overdue {
			p.start(n, Upkeep, "the node has a better pod", removeFailing(pod))
			return
		}
	}
	if !p.Builtin && n.pod != nil {
		// A revision is proven before it is stored, and admission may yet refuse that.
		if fit := p.provenOpen.Check(&n.Node.Node); !fit.Stay && !p.Stored.Constraints.Check(&n.Node.Node).Stay {
			p.start(n, Upkeep, fit.String(), remove(n.pod))
		}
	}
}
