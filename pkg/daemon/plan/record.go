package plan

import (
	"cmp"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// Record is what must outlive a restart for one DaemonSet. Its JSON form is part
// of the stored state's format. Its methods return a changed copy.
//
// A release is the rollout of one new revision. An attempt is one try to bring
// the nodes to one revision: each release, rollback and retry starts another.
type Record struct {
	// Source is a hash of the manifest that Desired was made from.
	Source string `json:"source"`
	// Desired is the ConfigMap's template, with the latest restart that was asked for.
	Desired *Revision `json:"desired"`
	// Proven is the template of the stored DaemonSet, and of every new node's pod.
	Proven *Revision `json:"proven"`
	// Previous was proven before Proven. It is set from a promotion until the watch
	// ends, and is where a rollback leads. A rollback itself has none.
	Previous *Revision `json:"previous,omitempty"`
	// Failure is the verdict on Desired, and stands until Desired changes.
	Failure *Failure `json:"failure,omitempty"`

	// While Desired stands rejected the fleet stays on Proven, which can itself be
	// restarted or halted. Restarting is then the candidate of a restart, and
	// ProvenHalt says why the rollout is halted. Both are unset at any other time.
	Restarting *Revision `json:"restarting,omitempty"`
	ProvenHalt string    `json:"provenHalt,omitempty"`

	// Settled is set once this attempt has reached every node that it can: while it is watched, and after.
	Settled bool `json:"settled,omitempty"`
	// OnDelete is set from when an attempt settles only because the manifest asks for no rollout, until it asks for one.
	OnDelete bool `json:"onDelete,omitempty"`
	Paused   bool `json:"paused,omitempty"`
	// Outage is set while old and new pods fail alike, and no deadline runs.
	Outage bool `json:"outage,omitempty"`
	// Released is the UID of the ConfigMap from which `release` took the DaemonSet.
	Released types.UID `json:"released,omitempty"`

	// Began is the start of the first attempt since the record was last settled.
	Began time.Time `json:"began"`
	// Since is the start of this attempt. It also names the attempt, on the pods that it creates.
	Since time.Time `json:"since"`
	// Clock is the earliest start of a deadline: Since, the promotion, or the end of the last pause, halt or outage.
	Clock time.Time `json:"clock"`
	// CompletedAt is when the rollout of Proven was complete, which starts the watch. It is zero before.
	CompletedAt time.Time `json:"completedAt,omitzero"`
	// Horizon is kept as format 1 stored it. Nothing depends on it.
	Horizon time.Time `json:"horizon,omitzero"`

	Steps Steps `json:"steps,omitzero"`
	// Checks are the last answers about the candidate, or about the one that was rejected.
	Checks []CheckState `json:"checks,omitempty"`
	// Abandoned are the revisions that have been given up since the last release was promoted.
	Abandoned []RevisionID `json:"abandoned,omitempty"`

	Findings  []Finding `json:"findings,omitempty"`
	NoAnswers NoAnswers `json:"noAnswers,omitzero"`
	// Answered is the ID of the last request from a subcommand that was acted on.
	Answered string  `json:"answered,omitempty"`
	History  []Entry `json:"history,omitempty"`
}

// Failure says why a release was given up.
type Failure struct {
	Message string `json:"message"`
	// RolledBack is unset while the rollout stands where it failed.
	RolledBack bool `json:"rolledBack,omitempty"`
}

// NewRecord starts a record at the template that the DaemonSet has, or will be created with.
func NewRecord(proven *Revision, now time.Time) Record {
	return Record{Desired: proven, Proven: proven, Began: now, Since: now, Clock: now}
}

// stage is where a rollout stands. A pause stops a rollout at any stage.
type stage int

// The stages, in the order in which a good release passes them.
const (
	// stageCanary tries the candidate on a few nodes.
	stageCanary stage = iota
	// stageSteps brings it to more nodes, one step at a time. It is still a candidate.
	stageSteps
	// stageRolling brings the proven revision to the other nodes. A rollback is at this stage too.
	stageRolling
	// stageWatching follows completion. The release is still judged, and can still be aborted.
	stageWatching
	// stageSettled has only nodes to update that could not take the revision before.
	stageSettled
	// stageHalted is a failed release that stays where it is, under onFailure: pause.
	stageHalted
)

// stage derives the stage. Nothing else should do so from the record's fields.
func (r Record) stage() stage {
	switch {
	case r.Halted():
		return stageHalted
	case r.Candidate() != nil && r.Steps.entered():
		return stageSteps
	case r.Candidate() != nil:
		return stageCanary
	case !r.Settled:
		return stageRolling
	case r.Previous != nil:
		return stageWatching
	default:
		return stageSettled
	}
}

// Rejected reports whether the ConfigMap's template has been rolled back.
func (r Record) Rejected() bool { return r.Failure != nil && r.Failure.RolledBack }

// Halted reports whether a failed rollout stands where it failed.
func (r Record) Halted() bool { return r.ProvenHalt != "" || r.Failure != nil && !r.Failure.RolledBack }

// Candidate is the revision that waits for promotion, or nil.
func (r Record) Candidate() *Revision {
	switch {
	case r.Rejected():
		return r.Restarting
	case r.Desired.ID == r.Proven.ID:
		return nil
	default:
		return r.Desired
	}
}

// Target is what replaced pods become: the candidate, or else the proven revision.
func (r Record) Target() *Revision { return cmp.Or(r.Candidate(), r.Proven) }

// Fallback is the revision that Target is judged against, and that rejecting it
// leads back to. It is nil when there is no release to judge.
func (r Record) Fallback() *Revision {
	if r.Candidate() != nil {
		return r.Proven
	}
	return r.Previous
}

// Reversible reports whether there is an unfinished release to give up.
func (r Record) Reversible() bool {
	return r.Candidate() != nil || r.Previous != nil && (r.CompletedAt.IsZero() || r.Halted())
}
