package plan

import (
	"slices"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// fallsBack reports whether a surge rollout goes on without surge on this node.
func (p *planner) fallsBack(n *nodeState) bool {
	if !p.surges() || p.Rollout.SurgeFallback != config.FallbackReplace {
		return false
	}
	_, hostPort := scheduling.HostPort(&p.target.Template.Spec)
	return hostPort || n.memo.Replace.Setback == NoRoom
}

// wanted reports whether a pod that we created still has a purpose.
func (p *planner) wanted(pod *view.Pod) bool { return p.runs(pod, p.target) || p.restored(pod.Origin) }

// finishHeld takes a held pod one step further. The budget for it was spent when it was created.
func (p *planner) finishHeld(n *nodeState) {
	held, old := n.held, n.pod
	if held == nil {
		return
	}
	fit := p.targetOpen.Check(&n.Node.Node)
	// Under OnDelete, only a node with no other pod is to get this one.
	wanted := p.wanted(held) && (old == nil || !p.onDelete())
	withdraw := func(why string) { p.start(n, Upkeep, why, remove(held)) }
	switch {
	case p.Stored.Holder != "" && held.Controller.UID != p.Stored.Holder:
		withdraw("its holder is gone")
	case !wanted && !n.onlyHeldServes():
		withdraw("its release is over")
	case wanted && (!fit.Stay || !held.Bound && !fit.Start):
		withdraw(fit.String())
	case old == nil:
		p.start(n, Upkeep, "the old pod is deleted", handOver(held))
	// The other pod is mostly one that the built-in controller has just created, and gets time to start.
	case !wanted:
		if p.broken(n) {
			p.takeOver(n, "its release is over, but the other pod does not work")
		}
	// A waiting pod is still held only if its job was cut short. Whether the
	// budget allows stopping a Ready pod must then be asked again.
	case old.Ready && (held.Waits || p.runs(old, p.target)):
		withdraw("the node has a better pod")
	// The built-in controller has filled the node with the same revision.
	case held.Waits && p.runs(held, p.target) && p.runs(old, p.target):
		withdraw("the node has such a pod already")
	case held.Waits:
		p.start(n, Upkeep, "the new pod waits for the old one to go", removeFailing(old), handOver(held))
	case p.restored(held.Origin):
		p.finishHeldExperiment(n)
	case p.available(n, held):
		p.takeOver(n, "the new pod is available")
	// Left in place, the pod might start at a moment when the budget is spent.
	case p.timers.lasted(n.memo.held.noRoomSince, roomGrace):
		p.setBack(n, NoRoom, held.Message, surgeBackoff.Exactly(n.memo.Replace.Count))
		withdraw(held.Message)
	}
}

// onlyHeldServes reports whether the node would have no Ready pod without its held one.
func (n *nodeState) onlyHeldServes() bool { return ready(n.held) && !ready(n.pod) }

// takeOver deletes first: the built-in controller would delete the younger of
// two running pods, and creates none while the old one is still stopping.
func (p *planner) takeOver(n *nodeState, why string) {
	if !p.survivesLateHandOver(n) {
		return
	}
	steps := []Step{remove(n.pod), handOver(n.held)}
	if !n.pod.Ready {
		steps[0] = removeFailing(n.pod)
	}
	// While hand-overs are refused, each try would cost the pod with which the built-in controller has filled the node.
	if p.recentWriteError(n) != "" {
		steps = slices.Insert(steps, 0, rehearse(handOver(n.held)))
	}
	p.start(n, Upkeep, why, steps...)
}

// finishHeldExperiment removes a held pod of the previous revision once its experiment has been read.
func (p *planner) finishHeldExperiment(n *nodeState) {
	switch origin := n.held.Origin; {
	case p.experimenting(n, origin):
	case n.onlyHeldServes():
		p.takeOver(n, "the previous revision is Ready, and the old pod is not")
	default:
		if bad := p.found(n, BadNode); bad != nil {
			p.setBackForLong(n, Unstarted, bad.Message)
		} else if origin.Cause == view.PullFailed {
			p.setBackForLong(n, Unstarted, origin.Message)
		}
		p.start(n, Upkeep, "its experiment is over", remove(n.held))
	}
}
