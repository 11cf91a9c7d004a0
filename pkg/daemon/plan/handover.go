package plan

// This file keeps the Alone and Budget promises through a hand-over.
//
// We delete the old pod, and then hand the new one to the DaemonSet. If the old
// pod is gone or has ended before that lands, the hand-over is late: the built-in
// controller may have seen an empty node, and may create a pod at any time. While
// that is in doubt, a waiting pod keeps our scheduling gate, and the node of a surge
// pod keeps its slot.
//
// That controller sees pod events in the order in which we do. So if our cache shows
// both pods as the DaemonSet's, the hand-over was in time. If we never see that, we
// disown the new pod, and let the built-in controller adopt it. It syncs a DaemonSet
// one sync at a time, and each sync waits for its creates. By the adoption, any
// pod that it was going to create is there. It then deletes one of the two.

import (
	"slices"
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

const (
	// offerDelay lets the built-in controller's pod arrive, as it mostly does at once. If that
	// controller deletes our pod just as we disown it, it misses the deletion and waits for another.
	offerDelay = 500 * time.Millisecond
	// adoptionTimeout is how long the built-in controller gets to adopt a pod. After
	// that we take it not to be running, so that it has no create under way either.
	adoptionTimeout = time.Minute
)

func (p *planner) noteHandOver(n *nodeState) {
	m := &n.memo
	if n.held != nil && !n.held.Waits {
		m.surgePod = n.held.UID
	}
	if n.handedOver() && p.owns(n.pod) && (slices.ContainsFunc(n.leaving, p.owns) || slices.ContainsFunc(n.ended, p.owns)) {
		m.handedOverInTime = n.pod.UID
	}
	m.aloneSince = since(m.aloneSince, p.handOverInDoubt(n) && n.alone(), p.Now)
}

// alone reports whether the node has no pod beside its own that runs or is stopping.
func (n *nodeState) alone() bool { return n.held == nil && len(n.extra)+len(n.leaving) == 0 }

// handedOver reports whether the node's own pod was held before. Of a surge pod only the memo tells.
func (n *nodeState) handedOver() bool {
	return n.pod != nil && (n.pod.Waits || n.pod.UID == n.memo.surgePod)
}

// handOverInDoubt reports whether the built-in controller may yet create a pod beside the one that we handed over.
func (p *planner) handOverInDoubt(n *nodeState) bool {
	if !p.Builtin || !n.handedOver() {
		return false
	}
	adopted := n.pod.Offered && p.owns(n.pod)
	return !adopted && n.memo.handedOverInTime != n.pod.UID
}

// surgeLingers reports whether the hand-over of a surge pod has brought the node a second pod, or still may.
func (p *planner) surgeLingers(n *nodeState) bool {
	return n.handedOver() && !n.pod.Waits && (p.handOverInDoubt(n) || len(n.extra) > 0)
}

// survivesLateHandOver reports whether the built-in controller would keep the surge pod, and not one
// that it creates from now on. It keeps the older, Ready or not, by timestamps that have whole seconds.
func (p *planner) survivesLateHandOver(n *nodeState) bool {
	// The second test is for an apiserver whose clock is ahead of ours.
	return !p.Builtin || p.timers.passed(view.EndOfSecond(n.held.CreationTimestamp.Time)) || p.timers.lasted(n.memo.held.firstSeen, time.Second)
}

// ungate lets a waiting pod start once it is alone on its node, and sure to stay so.
func (p *planner) ungate(n *nodeState) {
	switch pod := n.pod; {
	case pod == nil || !pod.Waits:
	case !p.wanted(pod) && !p.runs(pod, p.Record.Proven):
		p.start(n, Upkeep, "its release is over", remove(pod))
	case n.alone() && !p.handOverInDoubt(n):
		p.start(n, Upkeep, "the old pod is gone", Step{Op: Ungate, Pod: pod})
	}
}

// offer ends the doubt about a hand-over, by leaving the pod for the built-in controller to adopt.
func (p *planner) offer(n *nodeState) {
	if p.timers.lasted(n.memo.aloneSince, offerDelay) {
		p.start(n, Upkeep, "the hand-over may have been late", Step{Op: Offer, Pod: n.pod})
	}
}

// createOwed creates a pod that had to wait until the one before it was gone.
func (p *planner) createOwed(n *nodeState) {
	owed := n.memo.owed
	switch {
	case owed == nil:
	case n.memo.owedTried || !p.stillOwed(n):
		n.memo.owed, n.memo.owedTried = nil, false
	case len(n.leaving) == 0:
		steps := []Step{*owed}
		steps[0].Deferrable, steps[0].AwaitsQuota = false, true
		if owed.Waits {
			steps = append(steps, handOver(nil))
		}
		p.start(n, Upkeep, "the pod before it is gone", steps...)
	}
}

func (p *planner) stillOwed(n *nodeState) bool {
	switch owed := n.memo.owed; {
	case !p.thisAttempt(owed.Origin) || n.held != nil || !p.takes(n, owed.Revision):
		return false
	// Whoever fills the node gives it the proven revision anyway, and may have done so already.
	case owed.Waits:
		return n.pod == nil && owed.Revision.ID != p.Record.Proven.ID
	default:
		return n.pod != nil && !p.runs(n.pod, p.target)
	}
}
