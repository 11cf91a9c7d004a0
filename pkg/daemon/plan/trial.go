package plan

// A candidate is on trial: first on its canaries, and then in each step. Each of those
// ends in the same way. Enough nodes have the candidate, they soak, and the checks pass.

import (
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// trial is what the canary and a step have in common.
type trial struct {
	name    StepName
	nodes   []*nodeState // that have the candidate, are getting it, or are under its experiment
	choices []*nodeState // that could get it, best first
	// wanted is how many nodes it needs, and more is how many of the choices may get the candidate now.
	wanted, more int
	// soakEnd is zero until the soak has begun.
	soakEnd time.Time
}

// onTrial reports whether the node has the candidate, is getting it, or is under its experiment.
func (p *planner) onTrial(n *nodeState) bool {
	switch n.progress {
	case updated:
		return true
	case updating, joining:
		return n.Busy.Rolls() || p.runs(n.newest(), p.target) || p.thisAttempt(n.origin)
	case restoring:
		origin, _ := p.experimentOn(n)
		return origin != nil || n.Busy == Restore || p.thisAttempt(n.origin)
	default:
		return false
	}
}

// mayTry reports whether a node with an old pod may get the candidate. The stored
// template must be meant for it too, and a bad node would tell us nothing.
func (p *planner) mayTry(n *nodeState) bool {
	return n.queued() && p.provenOpen.Check(&n.Node.Node).Start && !p.knownBad(n)
}

// soonOutdated reports whether the node's held pod is being removed, as after a rollback, so that it will be a choice soon.
func (p *planner) soonOutdated(n *nodeState) bool { return n.progress == restoring && !p.onTrial(n) }

func (n *nodeState) isOutdated() bool { return n.progress == outdated }
func (n *nodeState) isUpdated() bool  { return n.progress == updated }

// soakIsOver reports whether the trial's soak has begun and ended.
func (p *planner) soakIsOver(t *trial) bool { return !t.soakEnd.IsZero() && p.timers.passed(t.soakEnd) }

// recordSoakEnd returns the record with the end of a soak that has begun or moved, or nil.
func (p *planner) recordSoakEnd(f *fleet) *Record {
	r, end := p.Record, f.trial.soakEnd
	// One that is over in any case is not worth a write.
	if end.Equal(r.Steps.SoakEnds) || !view.Latest(end, r.Steps.SoakEnds).After(p.Now) {
		return nil
	}
	r.Steps.SoakEnds = end
	return &r
}

// inCanary is also true during a halt.
func (p *planner) inCanary() bool { return p.candidate != nil && !p.Record.Steps.entered() }

// assessTrial works out where the candidate stands, if there is one. A halt leaves it where it was.
func (p *planner) assessTrial(f *fleet) {
	switch {
	case p.candidate == nil:
		return
	case !p.inCanary():
		f.step = p.assessStep(f)
		f.trial = &f.step.trial
	default:
		f.canary = p.assessCanary(f)
		f.trial = &f.canary.trial
	}
	// The candidate may be the fix for nodes that an earlier release has broken. If they
	// kept their slots while it is not their turn, it could never get to them.
	choices := sets.New(f.trial.choices...)
	for _, n := range f.by[outdated] {
		if n.cost != free && !choices.Has(n) && !p.thisAttempt(n.origin) && p.outOfOrder(n) && p.mayTry(n) && !p.brokenByAbandoned(n, f) {
			n.cost = free
		}
	}
}
