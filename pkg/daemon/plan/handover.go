package plan

// This file keeps the Alone promise for a pod that waits behind our scheduling gate.
//
// We delete the old pod, and then hand the waiting one to the DaemonSet. If the
// old pod is gone or has ended before that lands, the hand-over is late: the
// built-in controller may have seen an empty node, and may create a pod at any time.
//
// It sees pod events in the order in which we do. So if our cache shows both pods
// as the DaemonSet's, the hand-over was in time. If we never see that, we disown
// the waiting pod, and let the built-in controller adopt it. It syncs a DaemonSet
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
	owned := func(pod *view.Pod) bool { return pod.Controller.UID == p.Stored.UID }
	if n.pod != nil && n.pod.Waits && owned(n.pod) && (slices.ContainsFunc(n.leaving, owned) || slices.ContainsFunc(n.ended, owned)) {
		n.memo.handedOverInTime = n.pod.UID
	}
	n.memo.aloneSince = since(n.memo.aloneSince, n.pod != nil && n.pod.Waits && len(n.extra)+len(n.leaving) == 0, p.Now)
}

// ungate lets a waiting pod start once it is alone on its node, and sure to stay so.
func (p *planner) ungate(n *nodeState) {
	switch pod := n.pod; {
	case pod == nil || !pod.Waits:
	case !p.wanted(pod) && !p.runs(pod, p.Record.Proven):
		p.start(n, Upkeep, "its release is over", remove(pod))
	case n.held != nil || len(n.extra)+len(n.leaving) > 0:
	case !p.Builtin || pod.Offered || n.memo.handedOverInTime == pod.UID:
		p.start(n, Upkeep, "the old pod is gone", Step{Op: Ungate, Pod: pod})
	case p.timers.lasted(n.memo.aloneSince, offerDelay):
		p.start(n, Upkeep, "the hand-over may have been late", Step{Op: Offer, Pod: pod})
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
