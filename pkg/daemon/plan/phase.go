package plan

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// phase turns the stage into what users see.
func (p *planner) phase(f *fleet, r *Report) (Phase, string) {
	record := &p.Record
	now := record.stage()
	switch {
	case now == stageHalted:
		fix := "fix or `rollout skip` the node"
		if slices.ContainsFunc(record.Checks, func(c CheckState) bool { return c.Result == Fail }) {
			fix = "fix the cause or the check"
		}
		return PhaseFailed, fmt.Sprintf("%s; go back with `rollout abort`, or %s and go on with `rollout resume`", cmp.Or(record.ProvenHalt, record.Failure.Message), fix)
	case now == stageSettled, now == stageWatching && p.covers(f) && !p.verdictsStuck(f):
		return p.finalPhase(f, r)
	case record.Paused:
		return PhasePaused, progressMessage(r, "; nothing is replaced or judged during the pause"+p.waitRemark(f, r))
	}
	if p.candidate != nil {
		switch why := p.promotionNeeded(f, r); {
		case why == "":
		case record.Previous != nil && f.mostlyBroken:
			return PhaseWaiting, fmt.Sprintf("most pods of the proven revision %s are failing; `rollout abort` gives up revision %s, so that they are judged again: %s",
				record.Proven.ID, r.Revision, why)
		default:
			return PhaseWaiting, fmt.Sprintf("revision %s waits for `rollout promote`: %s", r.Revision, why)
		}
	}
	remark := p.waitRemark(f, r)
	if why, stalled := p.stall(f, r.WaitingFor); stalled {
		if record.Rejected() {
			why = "; the ConfigMap's template was rolled back" + why
		}
		return PhaseStalled, progressMessage(r, why+remark) + skippedMessage(r)
	}
	switch message := progressMessage(r, remark); {
	case now == stageCanary:
		return PhaseCanary, message
	case r.WaitingFor == WaitsForApproval:
		return PhaseApproval, message
	case now == stageSteps:
		return PhaseStepping, message
	case record.Rejected():
		return PhaseRollingBack, message
	default:
		return PhaseRolling, message
	}
}

func (p *planner) finalPhase(f *fleet, r *Report) (Phase, string) {
	switch {
	case p.Record.Rejected():
		return PhaseRolledBack, fmt.Sprintf("back at revision %s: %s", p.Record.Proven.ID, p.Record.Failure.Message)
	case p.onDelete():
		return PhaseComplete, fmt.Sprintf("revision %s is stored; %s", r.Revision, storedOnlyMessage)
	}
	message := fmt.Sprintf("revision %s is on every node that can take it", r.Revision)
	if r.WaitingFor == WaitsForWindow {
		message = fmt.Sprintf("revision %s is complete, and some nodes have yet to catch up%s", r.Revision, p.waitRemark(f, r))
	}
	if p.Record.Paused {
		message += "; nothing is replaced or judged during the pause"
	} else if len(r.Blocking) > 0 {
		message += "; watching " + Summarize(r.Blocking)
	}
	return PhaseComplete, message
}

// progressMessage has the remark before the nodes, since a long message is cut short.
func progressMessage(r *Report, remark string) string {
	message := fmt.Sprintf("revision %s is available on %d of %d nodes%s", r.Revision, r.Updated, r.Desired, remark)
	if r.Joining > 0 {
		message += fmt.Sprintf("; %d newly joined", r.Joining)
	}
	if len(r.Blocking) > 0 {
		message += "; waiting for " + Summarize(r.Blocking)
	}
	return message
}

// skippedMessage names the skipped nodes, if no other node explains why nothing moves.
func skippedMessage(r *Report) string {
	if len(r.Blocking) > 0 || len(r.Skipped) == 0 {
		return ""
	}
	return "; skipped " + Summarize(r.Skipped)
}

// verdictsStuck reports whether a failing pod waits for an experiment that will not be run.
func (p *planner) verdictsStuck(f *fleet) bool {
	return p.experimentsStopped() && slices.ContainsFunc(f.nodes, func(n *nodeState) bool {
		awaitsExperiment := n.verdict.action == experiment || n.verdict.action == recreate
		return awaitsExperiment && !n.gated || n.progress == outdated && !p.Record.Settled
	})
}

// stall reports whether the rollout has stopped for a reason that waiting is
// unlikely to fix. It names the reason if the blocking nodes do not.
func (p *planner) stall(f *fleet, waitingFor Wait) (why string, stalled bool) {
	stuck := count(f.nodes, func(n *nodeState) bool {
		return n.cost != free && (n.verdict.action == report || n.progress == outdated && p.knownBad(n) && p.candidate != nil)
	})
	switch {
	case waitingFor == WaitsForApproval:
		return "", false
	case p.verdictsStuck(f):
		const advice = "fix their cause and run `rollout retry`, or `rollout skip` the nodes that fail"
		return fmt.Sprintf("; %d experiments in a row gave no answer, so %s", p.Record.NoAnswers.Count, advice), true
	case stuck >= f.budget.limit:
		return "; stuck nodes use the whole budget, and `rollout skip NODE` frees a slot", true
	case slices.ContainsFunc(f.nodes, p.deadlineNeverEnds):
		return "; most pods of the previous revision fail again and again, which keeps starting the deadline again", true
	case p.Record.Outage:
		return "; most pods of the previous revision are failing too, so no deadline runs", p.overdue(p.Record.Clock)
	case waitingFor == WaitsForSoak || waitingFor == WaitsForWindow:
		return "", false
	case waitingFor == WaitsForChecks:
		return "", p.overdue(f.trial.soakEnd) && slices.ContainsFunc(p.Record.Checks, func(c CheckState) bool { return c.Result != Pass })
	case waitingFor == WaitsForNodes:
		return "", !f.step.givesWay
	case f.step != nil && f.step.tooDoubtful() && !f.step.lacksNodes() && !slices.ContainsFunc(f.step.nodes, p.awaited):
		return "; most of the step's nodes have died, are stuck or cannot pull the images, and `rollout skip NODE` goes on without one", true
	}
	return p.nothingMoves(f)
}

// nothingMoves reports whether the rollout has made no progress for longer than a pod may take.
func (p *planner) nothingMoves(f *fleet) (why string, stalled bool) {
	last := view.Latest(p.Record.Clock, p.Record.Steps.Began, p.Record.Steps.ApprovedAt)
	if f.step != nil {
		last = view.Latest(last, f.step.soakEnd)
	}
	for _, finding := range p.Record.Findings {
		last = view.Latest(last, finding.Experiment.Add(p.deadline()))
	}
	admitted := !slices.ContainsFunc(f.nodes, func(n *nodeState) bool { return n.memo.Replace.notAdmitted() || n.wasPostponed() })
	for _, n := range f.nodes {
		if p.movesOn(n, admitted) {
			return "", false
		}
		if pull := &n.memo.pull; pull.stage == pulled || pull.stage == passedOver && !pull.refused {
			last = view.Latest(last, n.memo.pull.since)
		}
		if p.thisAttempt(n.origin) && n.pod != nil && n.origin.Restores == 0 && !p.writesFail(n) {
			last = view.Latest(last, n.memo.pod.firstSeen, n.memo.pod.firstAvailable)
		}
	}
	// The rules for a pod that is overdue get a moment to act first.
	patience := p.deadline() + p.MinReady + roomGrace
	if f.canary != nil {
		patience += p.Rollout.CanarySoak.Duration
	}
	if opened := p.staging.Windows.NextChange(p.Now.Add(-patience)); !opened.After(p.Now) {
		last = view.Latest(last, opened)
	}
	if p.candidate == nil && !p.covers(f) && !slices.ContainsFunc(f.nodes, p.awaited) {
		why = "; it is not complete while most live nodes lack it"
	}
	return why, p.timers.lasted(last, patience)
}

// movesOn reports whether the node is sure to move on by itself, when a deadline passes if not before.
// Admitted is unset while admission or a quota refuses pods, or a pre-pull has failed, as this node is likely to meet the same.
func (p *planner) movesOn(n *nodeState, admitted bool) bool {
	origin, _ := p.experimentOn(n)
	switch pod := n.newest(); {
	case p.writesFail(n):
		return false
	case n.memo.pull.stage == pulling || n.memo.pull.stage == comparing:
		return admitted
	case n.verdict.action == experiment || n.verdict.action == recreate:
		return !n.memo.restore.notAdmitted() && n.memo.Errors == 0
	case n.verdict.action == report || p.retrying(n):
		return false
	// The experiment goes on if it loses its pod.
	case origin != nil || n.Busy == Restore || p.experimenting(n, n.origin):
		return n.memo.Errors == 0 && !n.memo.restore.notAdmitted()
	// Under a full quota, the node is empty for a moment and its new pod has no origin.
	case n.progress == updating && p.recreated(n):
		return n.memo.Errors == 0 && n.memo.Fill.Setback == NoSetback
	case n.planned && n.progress == outdated || n.Busy.Rolls():
		return admitted && n.memo.Errors == 0 && n.memo.Replace.Setback == NoSetback && !p.restored(n.origin)
	default:
		return n.progress == updating && p.runs(pod, p.target) && pod.Origin != nil && pod.Origin.Restores == 0
	}
}
