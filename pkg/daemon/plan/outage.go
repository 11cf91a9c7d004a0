package plan

// This file tells an outage from a bad release. In an outage, such as one of a
// backend, old and new pods fail alike. Deadlines start again when it ends.

import (
	"slices"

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

// tallies counts the pods of some nodes: those of the previous revision, and all.
func (p *planner) tallies(f *fleet, counts, failing func(*nodeState) bool) (previous, all tally) {
	for _, n := range f.nodes {
		if n.pod == nil || n.Node.Dead || p.onlyStarting(n) || !counts(n) {
			continue
		}
		all.add(failing(n))
		if p.runsPrevious(n) {
			previous.add(failing(n))
		}
	}
	return previous, all
}

// takeStock notes how the fleet's pods are doing as a whole.
func (p *planner) takeStock(f *fleet) {
	every := func(*nodeState) bool { return true }
	previous, all := p.tallies(f, every, func(n *nodeState) bool { return !n.pod.Ready })
	f.mostlyBroken, f.previousWorks, f.previousFails = all.mostFail(), 2*previous.failing < previous.pods, previous.mostFail()
	f.candidateMends = p.candidate != nil && slices.ContainsFunc(f.nodes, p.mendedByCandidate)
}

func (p *planner) mendedByCandidate(n *nodeState) bool {
	return p.failedBeforeUpdate(n) && p.runs(n.pod, p.candidate) && p.available(n, n.pod)
}

func (p *planner) runsPrevious(n *nodeState) bool {
	return p.previous != nil && p.runs(n.pod, p.previous) && !p.runs(n.pod, p.target)
}

// outage reports whether a verdict is pending while most pods of the previous
// revision, and most pods in all, are failing too.
func (p *planner) outage(f *fleet) bool {
	if !slices.ContainsFunc(f.nodes, p.verdictPending) {
		return false
	}
	previous, all := p.tallies(f, p.canShowOutage, func(n *nodeState) bool { return !n.memo.pod.working() || p.crashLoops(&n.memo.pod) })
	return previous.mostFail() && all.mostFail()
}

func (p *planner) verdictPending(n *nodeState) bool {
	_, troubled := p.troubled(n)
	experiment, _ := p.experimentOn(n)
	return troubled || experiment != nil
}

// canShowOutage reports whether the node's pod would work if there were no outage.
func (p *planner) canShowOutage(n *nodeState) bool {
	// An old pod that the rollout has left behind might fail for ever.
	leftBehind := !p.runs(n.pod, p.target) && (n.progress == setAside || p.restored(n.origin))
	return !leftBehind && n.fit.Start && !p.knownBad(n)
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
