package plan

// A rollback waits for no window and no pre-pull. Which replacements belong to one is
// told node by node, since an unfinished release can go on beside the rollback of a later one.

import (
	"slices"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
)

// abandon notes that a revision has been given up.
func (r Record) abandon(revision *Revision) Record {
	const kept = 10
	others := slices.DeleteFunc(slices.Clone(r.Abandoned), func(id RevisionID) bool { return id == revision.ID })
	r.Abandoned = slices.Concat(others[max(0, len(others)-kept+1):], []RevisionID{revision.ID})
	return r
}

// abandoned reports whether the node's pod is of a revision that has been given up.
func (p *planner) abandoned(n *nodeState) bool {
	if n.pod == nil || len(p.Record.Abandoned) == 0 || p.runs(n.pod, p.Record.Proven) || p.runs(n.pod, p.target) {
		return false
	}
	// A candidate that another has replaced is known only by the label on its pods.
	id := RevisionID(n.pod.Labels[names.Revision])
	if revision := p.revisionOf(n.pod); revision != nil {
		id = revision.ID
	}
	return slices.Contains(p.Record.Abandoned, id)
}

// goesBack reports whether replacing the node's pod is part of a rollback.
func (p *planner) goesBack(n *nodeState) bool { return p.candidate == nil && p.abandoned(n) }

// InRollback reports whether the attempt began with a revision being given up, and has not settled.
func (r Record) InRollback() bool { return r.stage() == stageRolling && len(r.Abandoned) > 0 }

// rollsBack reports whether a rollback has nodes left to take back, and is free to do so.
func (p *planner) rollsBack(f *fleet) bool {
	isLeft := func(n *nodeState) bool { return p.awaited(n) && p.goesBack(n) }
	if !p.Record.InRollback() || p.Record.Paused || !slices.ContainsFunc(f.nodes, isLeft) {
		return false
	}
	_, stalled := p.stall(f, WaitsForPods)
	return !stalled
}

// inTime reports whether the windows let the node's pod be replaced now.
func (p *planner) inTime(n *nodeState) bool { return p.inWindow || p.goesBack(n) }

// brokenByAbandoned reports whether an earlier candidate has left the node broken, where the proven revision should work.
// It should not while its own pods fail too, as in an outage.
func (p *planner) brokenByAbandoned(n *nodeState, f *fleet) bool {
	provenFailsHere := n.origin != nil && n.origin.Kept
	return !f.previousFails && n.isOutdated() && p.abandoned(n) && p.broken(n) && p.mayTry(n) && !provenFailsHere
}

// clearAbandoned deletes the pods of such nodes if they have not got the candidate, as
// their turn may be days away. Like any empty node, they then get the proven revision.
func (p *planner) clearAbandoned(f *fleet) {
	for _, n := range f.nodes {
		if p.brokenByAbandoned(n, f) && p.Stored.Observed && p.mayTouch(n) {
			p.start(n, Drop, "its release is over, and the pod does not work", removeFailing(n.pod))
		}
	}
}
