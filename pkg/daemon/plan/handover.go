package plan

// This file keeps the Alone and Budget promises through a hand-over.
//
// We delete the old pod, and then hand the new one to the DaemonSet. If the old
// pod is gone or has ended before that lands, the hand-over is late: the built-in
// controller may have seen an empty node, and may create a pod at any time. It sees
// pod events in the order in which we do. So if our cache shows both pods as the
// DaemonSet's, the hand-over was in time. If we never see that, it is in doubt.
//
// We then disown a waiting pod, and let the built-in controller adopt it. It syncs a
// DaemonSet one sync at a time, and each sync waits for its creates. By the adoption,
// any pod that it was going to create is there. It then deletes one of the two.
//
// A surge pod is serving, and must never be disowned: the built-in controller lists owned
// pods and then orphans, so it can find one pod twice, and delete it as its own duplicate.
// The node keeps its slot for a moment instead.

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

const (
	// offerDelay lets the built-in controller's pod arrive, as it mostly does at once. If that
	// controller deletes our pod just as we disown it, it misses the deletion and waits for another.
	offerDelay = 500 * time.Millisecond
	// adoptionTimeout is how long the built-in controller gets to adopt a pod. After
	// that we take it not to be running, so that it has no create under way either.
	adoptionTimeout = time.Minute
	// duplicateWait is how long a surge pod's node waits for the built-in controller's pod. It is
	// short because none may come, and one that comes later is only a second pod for a moment.
	duplicateWait = 3 * time.Second
)

// doubt is whether the built-in controller may yet create a pod beside one that we handed over.
type doubt struct {
	pod types.UID
	// since is since when that pod has waited for nothing else.
	since time.Time
	over  bool
}

func (p *planner) noteHandOver(n *nodeState) {
	if n.held != nil && !n.held.Waits {
		n.memo.surgePod = n.held.UID
	}
	if n.pod == nil || !n.pod.Waits && !n.hasSurged() {
		return
	}
	d := &n.memo.doubt
	if d.pod != n.pod.UID {
		*d = doubt{pod: n.pod.UID}
	}
	d.since = since(d.since, n.hasSurged() || n.alone(), p.Now)
	inTime := slices.ContainsFunc(n.leaving, p.owns) || slices.ContainsFunc(n.ended, p.owns)
	duplicateCame := n.hasSurged() && len(n.extra) > 0
	if p.owns(n.pod) && (inTime || duplicateCame || n.pod.Offered) {
		d.over = true
	}
}

// alone reports whether the node has no pod beside its own that runs or is stopping.
func (n *nodeState) alone() bool { return n.held == nil && len(n.extra)+len(n.leaving) == 0 }

// hasSurged reports whether the node's own pod came as a surge pod.
func (n *nodeState) hasSurged() bool { return n.pod != nil && n.pod.UID == n.memo.surgePod }

// handOverInDoubt is about the node's own pod, which waits or has surged. No doubt lasts longer than limit.
func (p *planner) handOverInDoubt(n *nodeState, limit time.Duration) bool {
	return p.Builtin && !n.memo.doubt.over && !p.timers.lasted(n.memo.doubt.since, limit)
}

// surgeLingers reports whether the hand-over of a surge pod has brought the node a second pod, or still may.
func (p *planner) surgeLingers(n *nodeState) bool {
	return n.hasSurged() && p.found(n, Skipped) == nil && (len(n.extra) > 0 || p.handOverInDoubt(n, duplicateWait))
}

// survivesLateHandOver reports whether the built-in controller would keep the surge pod, and not one
// that it creates from now on. It keeps the older, Ready or not, by timestamps that have whole seconds.
func (p *planner) survivesLateHandOver(n *nodeState) bool {
	return !p.Builtin || p.timers.lasted(n.memo.held.firstSeen, time.Second)
}

// ungate lets a waiting pod start once it is alone on its node, and sure to stay so.
func (p *planner) ungate(n *nodeState) {
	switch pod := n.pod; {
	case pod == nil || !pod.Waits:
	case !p.wanted(pod) && !p.runs(pod, p.Record.Proven):
		p.start(n, Upkeep, "its release is over", remove(pod))
	case !n.alone():
	// The limit is for an admission policy that does not let us disown the pod.
	case !p.handOverInDoubt(n, adoptionTimeout):
		p.start(n, Upkeep, "the old pod is gone", Step{Op: Ungate, Pod: pod})
	case p.timers.lasted(n.memo.doubt.since, offerDelay):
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
