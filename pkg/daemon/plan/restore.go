package plan

import (
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// restoreNodes carries out the verdicts on pods in trouble.
func (p *planner) restoreNodes(f *fleet) {
	var experiments, recreations []*nodeState
	for _, n := range f.nodes {
		switch action := n.verdict.action; {
		case action == wait || !p.mayTouch(n):
		case action == report && n.held != nil && !n.Node.Dead && !n.onlyHeldServes():
			p.setBackForLong(n, Unstarted, n.note.Message)
			p.start(n, Upkeep, n.note.Message, remove(n.held))
		case action == probe:
			p.start(n, Probe, "admission still refuses the pod", p.dryRun(n, p.previous), p.dryRun(n, p.target))
		case action == report || n.held != nil && n.held.Waits || !p.timers.passed(n.memo.restore.Next):
		case action == restore:
			p.restore(n)
		case action == experiment:
			experiments = append(experiments, n)
		case action == recreate:
			recreations = append(recreations, n)
		}
	}
	// A gated node is of no use to anybody until it has a pod that works.
	if p.experimentsStopped() {
		experiments, recreations = filter(experiments, (*nodeState).isGated), filter(recreations, (*nodeState).isGated)
	}
	if len(experiments)+len(recreations) > 0 {
		p.startRound(f, experiments, recreations)
	}
}

// dryRun asks admission about the pod in the form in which it would be created.
func (p *planner) dryRun(n *nodeState, revision *Revision) Step {
	step := p.newPod(DryRun, revision)
	step.Held = n.pod != nil
	step.Waits = step.Held && !p.surges()
	return step
}

// startRound starts a few experiments together, and no more until they have all
// been read. Half of the failing pods, rounded down, stay as they are, as controls.
func (p *planner) startRound(f *fleet, experiments, recreations []*nodeState) {
	limit := min(max(fewExperiments, p.failureLimit(f)+1), mostExperiments)
	running := 0
	for _, n := range f.by[restoring] {
		switch origin, _ := p.experimentOn(n); {
		// Outlasting a pod that failed late can take long, and a gated node must not wait for that.
		case origin != nil && origin.Lasted > 0 && p.timers.lasted(origin.At, p.deadline()):
			experiments, recreations = filter(experiments, (*nodeState).isGated), filter(recreations, (*nodeState).isGated)
		case origin != nil && p.Now.Sub(origin.At) > roundOpenFor:
			return
		case origin != nil || n.Busy == Restore:
			running++
		}
	}
	canControl := func(n *nodeState) bool { return n.Busy != Restore && p.longTroubled(n) }
	failing := count(f.nodes, canControl)
	// A node that cannot be a control still gets its own experiment.
	half := max(1, (failing+running+1)/2)
	experiments = firstOf(experiments, min(limit, half)-running)
	controls := max(0, failing-count(experiments, canControl))
	for _, n := range experiments {
		p.experiment(n, controls)
	}
	if running > 0 || len(experiments) > 0 {
		return
	}
	for _, n := range firstOf(recreations, limit-count(f.nodes, p.onProbation)) {
		origin := p.carriedOrigin(n, view.Recreate)
		origin.Lasted = n.memo.pod.lasted
		p.replace(n, Restore, "a fresh pod may cure it", p.heldPod(p.target, origin))
	}
}

func firstOf(nodes []*nodeState, most int) []*nodeState { return nodes[:max(0, min(len(nodes), most))] }

// onProbation reports whether the node's pod was recreated, and has yet to show whether that cured it.
func (p *planner) onProbation(n *nodeState) bool {
	h := &n.memo.pod
	cured := h.crashes == 0 && p.timers.lasted(h.workingSince, p.recoveryTime()) || p.outlivedCrashes(h)
	return p.recreated(n) && p.runs(n.pod, p.target) && !cured && n.progress != setAside
}

// carriedOrigin is for a pod that replaces one of the target. It keeps what the node had before the update.
func (p *planner) carriedOrigin(n *nodeState, why view.Why) *view.Origin {
	origin := &view.Origin{Why: why, Attempt: p.Record.Since, Was: view.WasAbsent}
	before := n.origin
	if n.held != nil {
		before = n.held.Origin
	}
	if p.recentAttempt(before) {
		origin.Replaced, origin.Kept, origin.Was, origin.Drivers = before.Replaced, before.Kept, before.Was, before.Drivers
		origin.InOutage = before.InOutage
	} else if n.cost != free {
		origin.Was = view.WasUnready
	}
	if p.thisAttempt(before) {
		origin.Restores = before.Restores
	}
	return origin
}

func (p *planner) restoreOrigin(n *nodeState, cause view.Cause, message string) *view.Origin {
	origin := p.carriedOrigin(n, view.Restore)
	origin.At, origin.Cause, origin.Message = p.Now, cause, message
	origin.Restores++
	return origin
}

func (p *planner) experiment(n *nodeState, controls int) {
	const why = "to see whether the previous revision works there"
	cause := view.PodFailed
	if n.healthOf(n.newest()).pull == view.PullUnreachable {
		cause = view.PullFailed
	}
	origin := p.restoreOrigin(n, cause, p.failureMessage(n))
	h := n.healthOf(n.newest())
	origin.Controls, origin.Lasted, origin.AfterOutage = controls, h.lasted, h.outages > 0
	create := p.heldPod(p.previousFor(n, origin), origin)
	if n.held == nil {
		p.replace(n, Restore, why, create)
		return
	}
	// The old pod still runs, but that proves nothing about starting a pod. The
	// failed surge pod goes first, so that the node never has three.
	n.memo.owed = &create
	p.start(n, Restore, why, removeFailing(n.held))
}

// restore takes a node back with no new experiment.
func (p *planner) restore(n *nodeState) {
	revision, origin := p.previousFor(n, n.origin), n.origin
	switch confirmed := p.found(n, Confirmed); {
	case confirmed != nil && p.keptBeforeRejected(n) != nil:
		revision, origin = p.keptBeforeRejected(n), p.restoreOrigin(n, view.FailedBefore, confirmed.Message)
	case confirmed != nil && p.takes(n, revision):
		origin = p.restoreOrigin(n, view.FailedBefore, confirmed.Message)
	// The experiment lost its pod, and goes on with another.
	case p.experimenting(n, origin) && p.takes(n, revision):
	case n.memo.Replace.Setback == Rejected:
		revision, origin = p.wayBack(n), p.restoreOrigin(n, view.PodRejected, n.memo.Replace.Message)
	default:
		revision, origin = p.wayBack(n), p.restoreOrigin(n, view.NoRoom, p.diagnose(n).Message)
	}
	p.replace(n, Restore, origin.Message, p.heldPod(revision, origin))
}

// previousFor is the revision that the target is compared with on a node. One that
// could not run the previous revision is compared with what it had kept instead.
func (p *planner) previousFor(n *nodeState, origin *view.Origin) *Revision {
	if p.thisAttempt(origin) && origin.Kept && p.mayReturnTo(n, p.replacedBy(origin)) {
		return p.replacedBy(origin)
	}
	return p.previous
}

// keptBeforeRejected is for a node whose pod is of a release that has been rolled back.
// It returns the revision that the node had kept until that release, or nil.
func (p *planner) keptBeforeRejected(n *nodeState) *Revision {
	if n.pod == nil || n.origin == nil || !n.origin.Kept || p.runs(n.pod, p.target) {
		return nil
	}
	has, kept := p.revisionOf(n.pod), p.replacedBy(n.origin)
	if has == nil || !p.Record.wasRolledBack(has.ID) || !p.mayReturnTo(n, kept) {
		return nil
	}
	return kept
}

// wayBack is the revision for a node on which the target finds no room, or nil.
// A full node may be several releases behind, so it gets back what it had.
func (p *planner) wayBack(n *nodeState) *Revision {
	// After the watch only a node that is catching up goes back, and none whose pod is evicted some day.
	if p.thisAttempt(n.origin) && (p.previous != nil || !n.memo.hadTarget) && p.mayReturnTo(n, p.replacedBy(n.origin)) {
		return p.replacedBy(n.origin)
	}
	if p.takes(n, p.previous) {
		return p.previous
	}
	return nil
}

// replacedBy is the revision that a node ran before we updated it, or nil if that is not known.
func (p *planner) replacedBy(origin *view.Origin) *Revision {
	return p.known[RevisionID(origin.Replaced)]
}

func (p *planner) mayReturnTo(n *nodeState, revision *Revision) bool {
	return p.takes(n, revision) && p.compare(revision, p.target) == differs && p.Record.trusts(revision.ID)
}
