package plan

// Under OnDelete a revision is stored with no canary, and is never rolled out. This
// file has the way into that strategy, and the way back to RollingUpdate.

import (
	"fmt"
	"slices"
	"time"
)

const storedOnlyMessage = "under OnDelete, a node gets it when its pod is deleted"

// settleOnDelete ends an attempt that replaces no pod, and so has nothing to watch.
func (r Record) settleOnDelete(now time.Time) Record {
	// What [planner.leaveOnDelete] goes on with must not be an attempt that had run its course.
	if r.Settled {
		r = r.attempt(now)
	}
	r.OnDelete = true
	return r.settle(storedOnlyMessage, now).endWatch()
}

// leaveOnDelete goes on with the same attempt, so the nodes that have lost their pod to it still use budget.
//
// If most nodes are still running an earlier revision, the stored one is an unfinished release, and is
// judged against that. If it works on no node at all, it has not even passed a canary. The earlier
// revision is then the proven one again, and the ConfigMap's template is a candidate.
func (p *planner) leaveOnDelete(f *fleet) Record {
	r, why := p.Record, "as its manifest no longer says OnDelete"
	r.Settled, r.OnDelete, r.Clock = false, false, p.Now
	earlier := p.stillRunning(f)
	if earlier != nil && earlier.Equal(r.Desired) {
		earlier = r.Desired
	}
	storedWorks := slices.ContainsFunc(f.nodes, func(n *nodeState) bool { return ready(n.pod) && p.runs(n.pod, r.Proven) })
	// A new template has announced its own start, and no entry would close the start of a rollback.
	announce := p.Record.Settled && !r.Rejected()
	switch {
	case earlier == nil:
	case storedWorks:
		r.Previous, r.CompletedAt = earlier, time.Time{}
	default:
		why = fmt.Sprintf("%s; no pod of the stored revision %s is Ready, so %s is the proven one again", why, r.Proven.ID, earlier.ID)
		r.Proven = earlier
		r, announce = r.withoutFailuresOf(r.Desired.ID), true
	}
	if !announce {
		return r
	}
	return r.note(r.Target(), Started, why, p.Now)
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
