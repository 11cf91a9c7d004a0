package plan

// This file tells an outage from a bad release. In an outage, such as one of a
// backend, old and new pods fail alike. Deadlines start again when it ends.

import (
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// tally counts pods, and those of them that are failing.
type tally struct{ pods, failing int }

func (t *tally) add(failing bool) {
	t.pods++
	if failing {
		t.failing++
	}
}

func (t tally) mostFail() bool { return 2*t.failing > t.pods }

// outage reports whether new pods are in trouble while most pods of the previous
// revision, and most pods in all, are failing too.
func (p *planner) outage(f *fleet) bool {
	var previous, all tally
	newPodTroubled := false
	for _, n := range f.nodes {
		if _, troubled := p.troubled(n); troubled {
			newPodTroubled = true
		}
		if !p.canShowOutage(n) {
			continue
		}
		h := &n.memo.pod
		failing := !h.working() || h.crashes > 1 && !p.outlivedCrashes(h)
		all.add(failing)
		if p.runs(n.pod, p.previous) && !p.runs(n.pod, p.target) {
			previous.add(failing)
		}
	}
	return newPodTroubled && previous.mostFail() && all.mostFail()
}

// canShowOutage reports whether the node has a pod that would work if there were no outage.
func (p *planner) canShowOutage(n *nodeState) bool {
	h := &n.memo.pod
	switch {
	case n.pod == nil:
		return false
	// The pod is only starting.
	case !h.wasReady && n.pod.Trouble == view.NoTrouble && !p.timers.lasted(h.troubleSince(), brokenAfter):
		return false
	// The rollout has left this old pod behind, and it might fail for ever.
	case !p.runs(n.pod, p.target) && (n.progress == setAside || p.restored(n.origin)):
		return false
	default:
		return !n.Node.Dead && n.fit.Start && !p.knownBad(n)
	}
}

func (h *health) countOutages(outage bool) {
	switch {
	case h.troubleSince().IsZero():
		h.outages = 0
	case outage && !h.inOutage:
		h.outages++
	}
	h.inOutage = outage
}

// deadlineNeverEnds reports whether one outage after another puts off the verdict on the node's pod.
func (p *planner) deadlineNeverEnds(n *nodeState) bool {
	const tooMany = 3
	h := n.healthOf(n.newest())
	awaitsVerdict := n.verdict.action == wait && (n.progress == updating || n.progress == restoring)
	return awaitsVerdict && h.outages >= tooMany && p.timers.lasted(h.troubleSince(), p.deadline())
}
