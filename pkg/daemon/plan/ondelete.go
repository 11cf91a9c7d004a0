package plan

// Under OnDelete a revision is stored with no canary, and is never rolled out. This
// file has the way into that strategy, and the way back to RollingUpdate.

import (
	"slices"
	"time"
)

// StoredOnly is the message of a [Completed] entry under OnDelete.
const StoredOnly = "under OnDelete, a node gets it when its pod is deleted"

// settleOnDelete ends an attempt that replaces no pod, and so has nothing to watch.
func (r Record) settleOnDelete(now time.Time) Record {
	// What [Record.leaveOnDelete] goes on with must not be an attempt that had run its course.
	if r.Settled {
		r = r.attempt(now)
	}
	r = r.settle(StoredOnly, now).endWatch()
	r.OnDelete = true
	return r
}

// leaveOnDelete goes on with the same attempt, so the nodes that have lost their pod to it still use budget.
//
// If most nodes are still running an earlier revision, nothing has proved the stored
// one. The earlier one is then proven again, and the ConfigMap's template is a candidate.
func (r Record) leaveOnDelete(stillRunning *Revision, now time.Time) Record {
	wasSettled := r.Settled
	r.Settled, r.OnDelete, r.Clock = false, false, now
	if stillRunning != nil {
		r.Proven = stillRunning
		if stillRunning.Equal(r.Desired) {
			r.Proven = r.Desired
		}
		r = r.withoutFailuresOf(r.Desired.ID)
	}
	// Otherwise a new template has just started its own rollout.
	if wasSettled {
		r = r.note(r.Target(), Started, "as its manifest no longer says OnDelete", now)
	}
	return r
}

// stillRunning returns the earlier revision that is Ready on most nodes, if it can be the proven one again, or nil.
func (p *planner) stillRunning(f *fleet) *Revision {
	if p.Record.Failure != nil || p.Record.Previous != nil {
		return nil
	}
	pods := map[RevisionID]int{}
	for _, n := range f.nodes {
		if ready(n.pod) && p.revisionOf(n.pod) != nil {
			pods[p.revisionOf(n.pod).ID]++
		}
	}
	withPod := count(f.nodes, func(n *nodeState) bool { return n.pod != nil })
	for id, running := range pods {
		if 2*running > withPod && p.mayBeProvenAgain(p.known[id], f) {
			return p.known[id]
		}
	}
	return nil
}

func (p *planner) mayBeProvenAgain(revision *Revision, f *fleet) bool {
	// Storing a revision that selects other nodes would create and delete pods.
	meant := p.meant(revision.constraints)
	selectsOtherwise := func(n *nodeState) bool {
		then, now := meant.Check(&n.Node.Node), p.provenMeant.Check(&n.Node.Node)
		return then.Start != now.Start || then.Stay != now.Stay
	}
	return p.compare(revision, p.Record.Proven) == differs && p.Record.trusts(revision.ID) && !slices.ContainsFunc(f.nodes, selectsOtherwise)
}
