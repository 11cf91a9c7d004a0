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

// takeStock notes how the fleet's pods are doing as a whole.
func (p *planner) takeStock(f *fleet) {
	var previous, all tally
	for _, n := range f.nodes {
		if n.pod == nil || n.Node.Dead || p.onlyStarting(n) {
			continue
		}
		all.add(!n.pod.Ready)
		if p.runsPrevious(n) {
			previous.add(!n.pod.Ready)
		}
	}
	f.mostlyBroken, f.previousWorks = all.mostFail(), 2*previous.failing < previous.pods
}

func (p *planner) runsPrevious(n *nodeState) bool {
	return p.previous != nil && p.runs(n.pod, p.previous) && !p.runs(n.pod, p.target)
}

// outage reports whether a verdict is pending while most pods of the previous
// revision, and most pods in all, are failing too.
func (p *planner) outage(f *fleet) bool {
	var previous, all tally
	pending := false
	for _, n := range f.nodes {
		_, troubled := p.troubled(n)
		experiment, _ := p.experimentOn(n)
		pending = pending || troubled || experiment != nil
		if !p.canShowOutage(n) {
			continue
		}
		h := &n.memo.pod
		failing := !h.working() || p.crashLoops(h)
		all.add(failing)
		if p.runsPrevious(n) {
			previous.add(failing)
		}
	}
	return pending && previous.mostFail() && all.mostFail()
}

// canShowOutage reports whether the node has a pod that would work if there were no outage.
func (p *planner) canShowOutage(n *nodeState) bool {
	switch {
	case n.pod == nil || p.onlyStarting(n):
		return false
	// The rollout has left this old pod behind, and it might fail for ever.
	case !p.runs(n.pod, p.target) && (n.progress == setAside || p.restored(n.origin)):
		return false
	default:
		return !n.Node.Dead && n.fit.Start && !p.knownBad(n)
	}
}

// onlyStarting reports whether the node's pod is young, has never been Ready, and shows no trouble.
func (p *planner) onlyStarting(n *nodeState) bool {
	h := &n.memo.pod
	return !h.wasReady && n.pod.Trouble == view.NoTrouble && !p.timers.lasted(h.troubleSince(), brokenAfter)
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
