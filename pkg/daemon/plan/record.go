package plan

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// Record is what must outlive a restart for one DaemonSet. It holds nothing per
// node. Its JSON form is part of the stored state's format.
type Record struct {
	// Source is a hash of the manifest that Desired was made from.
	Source  string    `json:"source"`
	Desired *Revision `json:"desired"`
	// Proven is the template of the stored DaemonSet, and of every new node's pod.
	Proven *Revision `json:"proven"`
	// Previous is where a rollback leads. It is set from promotion until the rollout settles.
	Previous *Revision `json:"previous,omitempty"`
	// Failure is the verdict on Desired, and stands until Desired changes.
	Failure *Failure `json:"failure,omitempty"`
	// Settled is set once no node is left that could take the proven revision.
	Settled bool `json:"settled,omitempty"`
	// OnDelete is set if it settled only because the manifest asks for no rollout.
	OnDelete bool `json:"onDelete,omitempty"`
	Paused   bool `json:"paused,omitempty"`
	// Released is the UID of the ConfigMap from which `release` took the DaemonSet.
	Released types.UID `json:"released,omitempty"`

	// Began is when the fleet was last in order: the start of the first of
	// several attempts. A pod that was failing well before is no release's fault.
	Began time.Time `json:"began"`
	// Since is the start of this attempt. A node that died earlier was not touched by it.
	Since time.Time `json:"since"`
	// Clock is the earliest start of a deadline: Since, or the last promotion or resumption.
	Clock time.Time `json:"clock"`
	// Horizon is at or after the creation of every node that we have touched. It
	// is stored before a younger one is, so that such a node is known to have just joined.
	Horizon time.Time `json:"horizon"`

	History []Entry `json:"history,omitempty"`
}

// Failure says why a release was given up.
type Failure struct {
	Message string `json:"message"`
	// RolledBack is unset while the rollout stands where it failed.
	RolledBack bool `json:"rolledBack,omitempty"`
}

// Entry is one line of `rollout history`.
type Entry struct {
	Revision RevisionID `json:"revision"`
	Images   []string   `json:"images"`
	Verdict  Verdict    `json:"verdict"`
	Time     time.Time  `json:"time"`
	Message  string     `json:"message,omitempty"`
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

// NewRecord starts a record at the template that the DaemonSet has, or will be created with.
func NewRecord(proven *Revision, now time.Time) Record {
	return Record{Desired: proven, Proven: proven, Began: now, Since: now, Clock: now}
}

// Propose makes a revision the desired one, under the ID that it already has, if any.
func (r Record) Propose(revision *Revision, now time.Time) Record {
	if revision.Equal(r.Desired) {
		return r
	}
	for _, known := range []*Revision{r.Proven, r.Previous} {
		if known != nil && revision.Equal(known) {
			revision = known
		}
	}
	r = r.attempt(now)
	r.Desired, r.Failure = revision, nil
	return r.note(revision, Started, "", now)
}

// Restart puts each revision through change, as `kubectl rollout restart` asks.
// The proven one stays proven, so a restart needs no canary.
func (r Record) Restart(change func(*Revision) *Revision, now time.Time) Record {
	r = r.attempt(now)
	r.Desired, r.Proven = change(r.Desired), change(r.Proven)
	if r.Previous != nil {
		r.Previous = change(r.Previous)
	}
	return r.note(r.Proven, Started, "by kubectl rollout restart", now)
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

// Candidate is the revision that waits for promotion, or nil.
func (r Record) Candidate() *Revision {
	if r.Desired.ID == r.Proven.ID || r.Failure != nil && r.Failure.RolledBack {
		return nil
	}
	return r.Desired
}

// Halted reports whether a failed rollout stands where it failed.
func (r Record) Halted() bool { return r.Failure != nil && !r.Failure.RolledBack }

func (r Record) attempt(now time.Time) Record {
	if r.Settled && r.Failure == nil {
		r.Began = now
	}
	r.Settled, r.OnDelete, r.Since, r.Clock = false, false, now, now
	return r
}

func (r Record) promote(why string, now time.Time) Record {
	switch {
	case r.Previous == nil:
		r.Previous = r.Proven
	case r.Previous.ID == r.Desired.ID:
		r.Previous = nil
	}
	r.Proven, r.Failure, r.Settled, r.Clock = r.Desired, nil, false, now
	return r.note(r.Proven, Promoted, why, now)
}

// Reversible reports whether there is an unfinished release to give up.
func (r Record) Reversible() bool {
	return r.Candidate() != nil || r.Previous != nil && r.Desired.ID == r.Proven.ID
}

func (r Record) halt(why string, now time.Time) Record {
	r.Failure = &Failure{Message: why}
	return r.note(r.Desired, Failed, why, now)
}

func (r Record) rollBack(why string, now time.Time) Record {
	// What is promoted and unfinished has proved too little to go back to.
	if r.Previous != nil {
		r.Proven, r.Previous = r.Previous, nil
	}
	r.Failure = &Failure{Message: why, RolledBack: true}
	return r.attempt(now).note(r.Desired, RolledBack, why, now)
}

func (r Record) settle(onDelete bool, now time.Time) Record {
	r.Settled, r.OnDelete, r.Previous = true, onDelete, nil
	// Nodes that catch up later are no news.
	if last := len(r.History) - 1; r.Failure != nil || last >= 0 && r.History[last].Verdict == Completed {
		return r
	}
	return r.note(r.Proven, Completed, "", now)
}

func (r Record) note(revision *Revision, verdict Verdict, message string, now time.Time) Record {
	const kept = 30
	entry := Entry{Revision: revision.ID, Images: revision.Images(), Verdict: verdict, Time: now, Message: message}
	r.History = slices.Concat(r.History[max(0, len(r.History)-kept+1):], []Entry{entry})
	return r
}
