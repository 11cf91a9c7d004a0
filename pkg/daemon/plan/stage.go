package plan

import (
	"cmp"
	"slices"
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// nextRecord returns the record's next state, or nil if it stays as it is. Each
// stage has a function, which returns the record with which the stage ends:
//
//	Canary -> Steps -> Rolling -> Watching -> Settled
//	   \________|_________|__________/
//	                 v
//	  rejected: Rolling, to the previous revision; or Halted
func (p *planner) nextRecord(f *fleet) *Record {
	r := p.Record
	if answered := p.answerRequest(f); answered != nil {
		return answered
	}
	if paused := p.Rollout.Paused || p.Stored.Paused; paused != r.Paused {
		r.Paused, r.Clock = paused, p.Now
		return &r
	}
	if r.OnDelete && !p.onDelete() {
		return new(p.leaveOnDelete(f))
	}
	switch r.stage() {
	case stageCanary:
		return cmp.Or(p.judgeRelease(f), p.endTrial(f, p.endCanary))
	case stageSteps:
		return cmp.Or(p.judgeRelease(f), p.endTrial(f, p.endStep))
	case stageRolling:
		return cmp.Or(p.judgeRelease(f), p.endRolling(f))
	case stageWatching:
		return cmp.Or(p.judgeRelease(f), p.endWatching(f))
	case stageSettled:
		return cmp.Or(p.recordRecoveries(f), p.endSettled())
	default:
		return p.endHalted()
	}
}

// judgeRelease returns the record after the first of the judgements that changes it, or nil.
func (p *planner) judgeRelease(f *fleet) *Record {
	r := p.Record
	if r.Paused || p.onDelete() || r.reverts(p.target) {
		return nil
	}
	if outage := p.previous != nil && p.outage(f); outage != r.Outage {
		r.Outage, r.Clock = outage, p.Now
		return &r
	}
	return cmp.Or(p.recordAnswers(), p.rollBackOrHalt(f), p.recordFindings(f), p.recordRecoveries(f))
}

// endTrial has what holds for the canary and for each step, and leaves the rest to end.
func (p *planner) endTrial(f *fleet, end func(*fleet) *Record) *Record {
	r := p.Record
	if r.Paused {
		return nil
	}
	// The proven revision is not judged beside a candidate, but its watch runs on, unless it is failing.
	if r.Previous != nil && p.timers.lasted(r.CompletedAt, p.Rollout.Watch.Duration) && !f.mostlyBroken {
		return new(r.endWatch())
	}
	switch why := p.needsNoTrial(f); {
	case why != "":
		return new(p.promote(r, why))
	case p.shrinkage(f) != "":
		return nil
	case p.onDelete():
		return new(p.promote(r, "its manifest says OnDelete"))
	default:
		return cmp.Or(end(f), p.recordSoakEnd(f))
	}
}

// promote promotes the candidate, if there is one, and otherwise the template that stands rejected.
func (p *planner) promote(r Record, why string) Record {
	if p.candidate == nil || p.previous != nil || r.reverts(p.candidate) {
		return r.promote(why, p.Now)
	}
	// Added tolerations restart no pod, so the release that is being judged is still the one before.
	promoted := r.promote(why, p.Now)
	promoted.Previous, promoted.Findings = cmp.Or(r.Previous, promoted.Previous), r.Findings
	return promoted.inheritFailures(r.Proven.ID, p.candidate.ID).withoutStaleFailures()
}

func (p *planner) endRolling(f *fleet) *Record {
	switch {
	case !p.Stored.Proven:
		return nil
	case p.onDelete():
		return new(p.Record.settleOnDelete(p.Now))
	case slices.ContainsFunc(f.nodes, p.awaited) || !p.covers(f):
		return nil
	default:
		return new(p.Record.settle(keptMessage(f), p.Now))
	}
}

// awaited reports whether the rollout cannot end before the node has moved on.
func (p *planner) awaited(n *nodeState) bool {
	switch n.progress {
	case outdated, dropping, restoring:
		return true
	case updating:
		return !p.retrying(n)
	case updated:
		return p.compare(p.revisionOf(n.pod), p.target) == patchable || p.onProbation(n) || p.surgeLingers(n)
	default:
		return false
	}
}

// retrying reports whether the node has a surge pod like one that came to nothing before.
func (p *planner) retrying(n *nodeState) bool {
	return n.cost == doubled && (p.knownBad(n) || n.memo.Replace.Setback != NoSetback)
}

// covers reports whether the target is available on at least half of the live
// nodes. A release that is not is never complete, whatever each node's excuse.
func (p *planner) covers(f *fleet) bool {
	live := count(f.nodes, func(n *nodeState) bool { return !n.Node.Dead && n.progress != notMeant && n.progress != dropping })
	// A pod that has crash-looped for a whole deadline is available now and then, and so is one on a node where all fail after a while.
	working := count(f.by[updated], func(n *nodeState) bool {
		h := &n.memo.pod
		failed := p.crashLoops(h) && h.lastCrash.Sub(h.loopSince) >= p.deadline()
		return !failed && !p.knownBad(n)
	})
	runsNowhere := working == 0 && len(f.by[setAside]) > 0
	return 2*working >= live && !runsNowhere
}

func (p *planner) endWatching(f *fleet) *Record {
	if p.onDelete() {
		return new(p.Record.settleOnDelete(p.Now))
	}
	end := p.Record.CompletedAt.Add(p.Rollout.Watch.Duration)
	if !p.timers.passed(end) || p.watchGoesOn(f, end) {
		return nil
	}
	return new(p.Record.endWatch())
}

// watchGoesOn reports whether the watch outlasts its time: during a pause, for a release
// that most nodes lack, or for a verdict that is on its way.
func (p *planner) watchGoesOn(f *fleet, end time.Time) bool {
	switch {
	case p.Rollout.Watch.Duration == 0:
		return false
	case p.Record.Paused, !p.covers(f):
		return true
	default:
		return p.previous != nil && slices.ContainsFunc(f.nodes, func(n *nodeState) bool { return p.verdictUnderWay(n, end) })
	}
}

func (p *planner) endSettled() *Record {
	if p.onDelete() && !p.Record.OnDelete {
		return new(p.Record.settleOnDelete(p.Now))
	}
	return nil
}

// endHalted lets the experiments decide once onFailure is no longer pause.
func (p *planner) endHalted() *Record {
	if p.Rollout.OnFailure == config.FailurePause {
		return nil
	}
	return new(p.Record.resume())
}

// verdictUnderWay reports whether a verdict is on its way for trouble that began before the end of a watch or a soak.
func (p *planner) verdictUnderWay(n *nodeState, end time.Time) bool {
	h, troubled := p.troubled(n)
	if troubled && p.outlivedCrashes(h) {
		troubled = false
	}
	switch {
	case n.progress == setAside || n.progress == notMeant:
		return false
	case n.progress == restoring || p.onProbation(n):
		return true
	// A fresh pod has cured nothing until it has outlasted the one before it.
	case p.recreated(n) && p.runs(n.pod, p.target) && !p.outlasted(h, n.origin.Lasted):
		return true
	default:
		// We cannot tell since when a pod has been failing that was so when we first saw it.
		foundFailing := h.troubleSince().Equal(n.memo.firstSeen) && n.newest() != nil && n.newest().CreationTimestamp.Time.Before(end)
		return troubled && (h.troubleSince().Before(end) || foundFailing)
	}
}
