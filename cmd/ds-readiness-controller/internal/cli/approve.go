package cli

import (
	"context"
	"fmt"
	"slices"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// approval is what the user says is being approved. Either field may be empty, for whatever waits now.
type approval struct {
	revision plan.RevisionID
	step     plan.StepName
}

func (s *session) approve(ctx context.Context, named []string, a approval) error {
	inst, picked, err := s.loadPicked(ctx, named)
	if err != nil {
		return err
	}
	keys := keysOf(picked)
	if given := a.alreadyGiven(inst, keys); len(given) > 0 {
		return s.confirm(given, a.repeated())
	}
	for _, key := range keys {
		if record, recorded := inst.Records[key]; recorded && !a.awaitedBy(record) && (len(named) > 0 || len(keys) == 1) {
			return fmt.Errorf("%s has nothing to approve: %s", key, a.whyNot(record))
		}
	}
	approved, failure := s.send(ctx, named, a.command())
	if failure == nil {
		return s.confirmRequest(ctx, approved, a.command())
	}
	// Somebody else may have sent the same approval meanwhile.
	inst, err = s.load(ctx)
	if given := a.alreadyGiven(inst, keys); err == nil && len(given) > 0 {
		return s.confirm(given, a.repeated())
	}
	return failure
}

// alreadyGiven picks the DaemonSets that have had this approval. It picks none while one of them waits for it.
func (a approval) alreadyGiven(inst installation, keys []config.Key) []config.Key {
	if slices.ContainsFunc(keys, func(key config.Key) bool { return a.awaitedBy(inst.Records[key]) }) {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(keys), func(key config.Key) bool { return !a.givenIn(inst.Records[key]) })
}

func (a approval) repeated() string {
	return fmt.Sprintf("revision %s is already past step %s", a.revision, a.step)
}

func (a approval) command() command {
	return command{
		verb: plan.Approve, done: "approved", hint: "name the DaemonSet to see why",
		argue: func(r plan.Record, request *plan.Request) { request.Step = r.Steps.Current.Name },
		revision: func(r plan.Record, _ bool) *plan.Revision {
			if a.awaitedBy(r) {
				return r.Target()
			}
			return nil
		},
	}
}

func (a approval) awaitedBy(r plan.Record) bool {
	return r.Steps.AwaitsApproval() && !r.Halted() && (a.revision == "" || a.revision == r.Target().ID) && (a.step == "" || a.step == r.Steps.Current.Name)
}

// givenIn reports whether this very approval is no longer needed, so that sending it again is no error.
func (a approval) givenIn(r plan.Record) bool {
	if r.Proven == nil || a.step == "" || a.revision != r.Target().ID {
		return false
	}
	done := slices.ContainsFunc(r.Steps.Done, func(step plan.NamedStep) bool { return step.Name == a.step })
	return done || r.Candidate() == nil || a.step == r.Steps.Current.Name && !r.Steps.ApprovedAt.IsZero()
}

func (a approval) whyNot(r plan.Record) string {
	switch current := r.Steps.Current.Name; {
	case r.Halted():
		return "the release is halted; see `status`"
	case r.Candidate() == nil && r.Rejected():
		return fmt.Sprintf("revision %s was rolled back: %s", r.Desired.ID, r.Failure.Message)
	case r.Candidate() == nil:
		return "no release is on its way through steps"
	case a.revision != "" && a.revision != r.Target().ID:
		return fmt.Sprintf("the release under way is revision %s, and not %s", r.Target().ID, a.revision)
	case current == "":
		return "the release is still at its canary"
	case a.step != "" && a.step != current:
		return fmt.Sprintf("the release is at step %s, and not at step %s", current, a.step)
	default:
		return fmt.Sprintf("step %s is not waiting for an approval, and none is kept for later; `rollout status` says when it is", current)
	}
}
