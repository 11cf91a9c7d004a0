package plan

import (
	"fmt"
	"slices"
	"time"
)

// MayUndoTo reports whether `rollout undo` may return to a revision that the DaemonSet once
// had. It may not if that was rolled back, unless that was by an undo, which a person may regret.
func (r Record) MayUndoTo(revision RevisionID) bool {
	if revision == r.Target().ID {
		return false
	}
	for _, entry := range slices.Backward(r.History) {
		if entry.Revision == revision && entry.Verdict == RolledBack {
			return entry.Undone
		}
		if entry.Revision == revision && (entry.Verdict == Promoted || entry.Verdict == Completed) {
			break
		}
	}
	return true
}

// UndoTarget is where `rollout undo` leads if it is given no revision, or nil.
// Stored are the revisions that the DaemonSet has had, the newest first.
func (r Record) UndoTarget(stored []*Revision) *Revision {
	if fallback := r.Fallback(); fallback != nil {
		return fallback
	}
	for _, revision := range stored {
		if !revision.Equal(r.Proven) && r.MayUndoTo(revision.ID) && !r.wasRolledBack(revision.ID) {
			return revision
		}
	}
	return nil
}

// undo rolls back to an earlier revision. As after any rollback, the ConfigMap's template stands rejected until it changes.
func (r Record) undo(to *Revision, now time.Time) Record {
	const undone = "undone by rollout undo"
	why := fmt.Sprintf("%s, to revision %s", undone, to.ID)
	// The failure outlasts a further undo, so it names no revision.
	failure := &Failure{Message: undone, RolledBack: true}
	if r.Rejected() {
		failure = r.Failure
	}
	if fallback := r.Fallback(); fallback != nil && fallback.ID == to.ID {
		r = r.rollBack(why, now).markUndone()
		r.Failure = failure
		return r
	}
	candidate, proven := r.Candidate(), r.Proven
	r.Failure = failure
	if to.Equal(r.Desired) {
		to, r.Failure = r.Desired, nil
	}
	r.Proven, r.Previous, r.Restarting, r.CompletedAt = to, nil, nil, time.Time{}
	r = r.withoutSkips().withoutStaleFailures().attempt(now).note(to, Promoted, "by rollout undo", now)
	if candidate != nil {
		r = r.abandon(candidate).note(candidate, RolledBack, why, now).markUndone()
	}
	return r.abandon(proven).note(proven, RolledBack, why, now).markUndone()
}

// markUndone is for a record to whose history a rollback has just been added.
func (r Record) markUndone() Record {
	r.History[len(r.History)-1].Undone = true
	return r
}
