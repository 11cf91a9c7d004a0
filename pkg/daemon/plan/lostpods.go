package plan

// This file follows pods that do not stay: a kubelet rejects or evicts them, or somebody
// deletes them. The built-in controller then creates another, which has no origin.

import (
	"cmp"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// mostLostPods is how many pods of one revision a node may lose, before we give up there for a while.
const mostLostPods = 3

// followOrigin keeps a pod's origin for its successor, so that we still know what we took from the node.
func (p *planner) followOrigin(n *nodeState) {
	m := &n.memo
	// After a restart, a pod that has ended or is stopping may be all that still shows it.
	for _, pod := range n.Pods {
		if m.origin == nil && p.owns(pod) {
			m.origin = pod.Origin
		}
	}
	n.origin = m.origin
	if n.pod == nil {
		return
	}
	n.origin = cmp.Or(n.pod.Origin, m.origin)
	if n.pod.UID != m.pod.pod {
		m.origin = n.origin
		p.noteLostUpdate(n)
	}
}

// noteLostUpdate is for a node whose pod we see for the first time. If that is an
// old revision in the place of our update, somebody has removed the new pod.
func (p *planner) noteLostUpdate(n *nodeState) {
	m := &n.memo
	wasUpdated := p.thisAttempt(m.origin) && m.origin.Why != view.Restore
	refilledWithOld := n.pod.Origin == nil && !p.runs(n.pod, p.target)
	// A setback means that the loss is explained, and counted already.
	if !wasUpdated || !refilledWithOld || m.Replace.Setback != NoSetback {
		return
	}
	m.losses++
	if m.losses >= mostLostPods {
		why := cmp.Or(p.recentWriteError(n), "the new pod was removed each time, before it was available")
		p.setBack(n, Rejected, why, p.catchUpAfter(m.losses-mostLostPods+1))
	}
}

// noteEndedPod takes note of a pod that the kubelet has rejected or evicted, once.
func (p *planner) noteEndedPod(n *nodeState) {
	m, pod := &n.memo, p.newlyEnded(n)
	m.ended = nil
	if pod == nil || !p.owns(pod) {
		return
	}
	m.noted = pod.UID
	switch {
	// A node that shuts down ends all its pods.
	case n.Node.Dead:
	case p.runs(pod, p.target):
		m.hadTarget = m.hadTarget || pod.WasReady
		p.setBackForLong(n, Rejected, pod.Message)
	case p.restored(pod.Origin) && pod.Origin.At.Equal(m.restoreAt):
		m.endedRestores++
	case p.restored(pod.Origin):
		m.endedRestores, m.restoreAt = 1, pod.Origin.At
	}
}

// newlyEnded returns an ended pod that no plan has noted, or nil. The one that
// was reported to [Ledger.Ended] comes first, as it may be gone from the snapshot.
func (p *planner) newlyEnded(n *nodeState) *view.Pod {
	if reported := n.memo.ended; reported != nil && reported.UID != n.memo.noted {
		return reported
	}
	for _, pod := range n.ended {
		switch {
		// [planner.clear] sees to it.
		case pod.Held(p.Stored.Name):
		case pod.UID == n.memo.noted:
			return nil
		default:
			return pod
		}
	}
	return nil
}
