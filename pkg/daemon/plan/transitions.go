package plan

import (
	"slices"
	"time"
)

// Entry is one line of `rollout history`.
type Entry struct {
	Revision RevisionID `json:"revision"`
	Images   []string   `json:"images"`
	Verdict  Verdict    `json:"verdict"`
	Time     time.Time  `json:"time"`
	Message  string     `json:"message,omitempty"`
	// StoredOnly marks a [Completed] entry under OnDelete, where no node need have the revision.
	StoredOnly bool `json:"storedOnly,omitempty"`
	// Undone marks a [RolledBack] entry that `rollout undo` made.
	Undone bool `json:"undone,omitempty"`
}

// Verdict is a turn in a revision's life.
type Verdict string

// The verdicts, which are also the reasons of their events.
const (
	Started    Verdict = "RolloutStarted"
	Promoted   Verdict = "Promoted"
	Completed  Verdict = "RolloutComplete"
	Failed     Verdict = "RolloutFailed"
	RolledBack Verdict = "RolledBack"
)

// Propose makes a revision the desired one, under the ID that it already has, if any.
func (r Record) Propose(revision *Revision, now time.Time) Record {
	return r.propose(revision, "", now)
}

func (r Record) propose(revision *Revision, why string, now time.Time) Record {
	if revision.Equal(r.Desired) {
		return r
	}
	for _, known := range []*Revision{r.Proven, r.Previous} {
		if known != nil && revision.Equal(known) {
			revision = known
		}
	}
	r = r.withoutCandidate()
	r.Desired, r.Failure, r.Restarting = revision, nil, nil
	return r.startRelease(why, now)
}

// withoutCandidate notes that the candidate, if there is one, is about to give way to another template.
func (r Record) withoutCandidate() Record {
	if candidate := r.Candidate(); candidate != nil {
		return r.abandon(candidate)
	}
	return r
}

func (r Record) startRelease(why string, now time.Time) Record {
	r.Checks = nil
	r = r.withoutSkips().withoutStaleFailures()
	if candidate := r.Candidate(); candidate != nil && !r.reverts(candidate) {
		r = r.withoutFailuresOf(candidate.ID)
	}
	return r.attempt(now).note(r.Target(), Started, why, now)
}

// Restart starts a release of the same template, put through change, as
// `kubectl rollout restart` asks. A template that stands rejected is not tried
// again by that: the proven one is restarted instead.
func (r Record) Restart(change func(*Revision) *Revision, now time.Time) Record {
	const why = "to restart the pods"
	desired, proven := change(r.Desired), change(r.Proven)
	if !r.Rejected() || desired.Equal(proven) {
		return r.propose(desired, why, now)
	}
	r = r.withoutCandidate()
	r.Restarting = proven
	return r.startRelease(why, now)
}

// Respell takes the proven template as the apiserver has stored it. A newer
// server adds defaults, which is no reason to restart a pod.
func (r Record) Respell(stored *Revision) Record {
	stored = stored.Named(r.Proven.ID)
	if r.Desired.ID == r.Proven.ID {
		r.Desired = stored
	}
	r.Proven = stored
	return r
}

// attempt starts a new attempt. What an experiment left open belongs to the last one.
func (r Record) attempt(now time.Time) Record {
	// An attempt that OnDelete has ended is unfinished.
	if r.Settled && !r.OnDelete {
		r.Began = now
	}
	r.Settled, r.Outage, r.ProvenHalt, r.NoAnswers = false, false, "", NoAnswers{}
	r.Since, r.Clock, r.Steps = now, now, Steps{}
	return r.forget(func(f Finding) bool { return f.Kind == Inconclusive })
}

// promote makes the candidate the proven revision. With no candidate, it promotes the rejected template.
func (r Record) promote(why string, now time.Time) Record {
	if r.Restarting == nil {
		if r.Rejected() {
			r = r.attempt(now)
		}
		r.Failure = nil
	}
	promoted := r.Target()
	if r.reverts(promoted) {
		r = r.abandon(r.Proven)
		r.Previous = nil
	} else {
		r.Previous, r.Abandoned = r.Proven, nil
	}
	r.Proven, r.Restarting, r.ProvenHalt, r.CompletedAt, r.Clock = promoted, nil, "", time.Time{}, now
	r.NoAnswers, r.Steps, r.Checks = NoAnswers{}, Steps{}, nil
	return r.withoutStaleFailures().note(promoted, Promoted, why, now)
}

// reverts reports whether a revision is the one that an unfinished release
// started from. Going back to it is a rollback, which needs no canary.
func (r Record) reverts(revision *Revision) bool {
	return r.Previous != nil && r.Previous.ID == revision.ID && r.CompletedAt.IsZero()
}

// halt stops a failed release where it is.
func (r Record) halt(why string, now time.Time) Record {
	if r.Rejected() {
		r.ProvenHalt = why
	} else {
		r.Failure = &Failure{Message: why}
	}
	return r.note(r.Target(), Failed, why, now)
}

// resume lifts a halt.
func (r Record) resume() Record {
	r.ProvenHalt = ""
	if !r.Rejected() {
		r.Failure = nil
	}
	return r
}

// rollBack rejects the target, for which there must be a [Record.Fallback]. After
// a candidate, the proven revision's own rollout goes on from where it was.
func (r Record) rollBack(why string, now time.Time) Record {
	rejected := r.Target()
	if r.Candidate() == nil {
		r.Proven, r.Previous, r.CompletedAt = r.Previous, nil, time.Time{}
	}
	if !r.Rejected() {
		r.Failure = &Failure{Message: why, RolledBack: true}
	}
	r.Restarting = nil
	r = r.withoutSkips().withoutFailuresOf(rejected.ID).abandon(rejected)
	return r.attempt(now).note(rejected, RolledBack, why, now)
}

// retry starts another attempt at a revision: the target, or the template that stands
// rejected. It forgets all that was found, but for the failures of other revisions.
// A candidate stays in its step, which begins again.
func (r Record) retry(revision RevisionID, now time.Time) Record {
	var steps Steps
	if revision == r.Target().ID {
		steps = r.Steps.enter(r.Steps.Current)
	} else {
		r = r.withoutCandidate()
	}
	if r.Desired.ID == revision {
		r.Failure, r.Restarting = nil, nil
	}
	if r.Candidate() == nil && r.Previous != nil {
		r.CompletedAt = time.Time{}
	}
	r = r.forget(func(f Finding) bool { return f.Kind != Confirmed }).withoutFailuresOf(r.Target().ID)
	r = r.attempt(now).note(r.Target(), Started, "again, by rollout retry", now)
	r.Steps, r.Checks = steps, nil
	return r
}

// settle ends the attempt. The message names the nodes that it left behind.
func (r Record) settle(message string, now time.Time) Record {
	completes := !r.Rejected() || r.Previous != nil && r.CompletedAt.IsZero()
	r.Settled = true
	if r.CompletedAt.IsZero() {
		r.CompletedAt = now
	}
	if last := len(r.History) - 1; !completes || last >= 0 && r.History[last].Verdict == Completed {
		return r
	}
	return r.note(r.Proven, Completed, message, now)
}

// endWatch stops judging the proven revision.
func (r Record) endWatch() Record {
	r.Previous = nil
	if r.Candidate() == nil {
		r.NoAnswers, r.Outage = NoAnswers{}, false
	}
	return r.withoutStaleFailures()
}

func (r Record) note(revision *Revision, verdict Verdict, message string, now time.Time) Record {
	const kept = 30
	entry := Entry{Revision: revision.ID, Images: revision.Images(), Verdict: verdict, Time: now, Message: message}
	entry.StoredOnly = verdict == Completed && r.OnDelete
	r.History = slices.Concat(r.History[max(0, len(r.History)-kept+1):], []Entry{entry})
	return r
}

// wasRolledBack reports whether the last that the history has on a revision is its rollback.
func (r Record) wasRolledBack(revision RevisionID) bool {
	for _, entry := range slices.Backward(r.History) {
		if entry.Revision == revision {
			return entry.Verdict == RolledBack
		}
	}
	return false
}

// trusts reports whether a revision was proven, and has not been rolled back since.
// One that the history does not know is older than the history.
func (r Record) trusts(revision RevisionID) bool {
	entries := slices.DeleteFunc(slices.Clone(r.History), func(e Entry) bool { return e.Revision != revision })
	proven := slices.ContainsFunc(entries, func(e Entry) bool { return e.Verdict == Promoted || e.Verdict == Completed })
	return len(entries) == 0 || proven && !r.wasRolledBack(revision)
}
