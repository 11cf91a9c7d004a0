package plan

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// progress is how far a node is on its way to the target.
type progress int

const (
	notMeant  progress = iota // the target is not meant for it
	dropping                  // it has an old pod, and gets no new one
	outdated                  // it waits for its turn
	updating                  // its new pod is not available yet
	joining                   // the same, but the rollout has not touched it, and does not wait for it
	restoring                 // it is going back to an earlier revision
	updated                   // its new pod is available
	setAside                  // the rollout goes on without it
	progressKinds
)

// assessment is the answers to the three questions. Only a whole plan has them.
type assessment struct {
	progress progress
	verdict  verdict
	cost     cost
	rank     rank // set for nodes in the queue

	fit scheduling.Fit // of the target, were the node alive
	// rule is the name of the one that gave the verdict.
	rule string
	// note says why a node is set aside, and kept that it runs an earlier revision because of the target.
	note Note
	kept bool
	// retryAt is when a node that is set aside may be tried again. It is zero if that takes a change.
	retryAt time.Time
}

// fleet is every node, assessed.
type fleet struct {
	nodes []*nodeState
	by    [progressKinds][]*nodeState
	// desired is the number of nodes that the target is meant for.
	desired int
	// confirmed are the target's confirmed failures, the oldest first.
	confirmed []Finding
	// mostlyBroken is set if most pods on live nodes are not Ready. Those that are only starting are left out.
	mostlyBroken bool
	// previousWorks is set if the previous revision has pods, and most of them are Ready.
	previousWorks bool
	// previousFails is set if it has pods, and most of them are not.
	previousFails bool
	// candidateMends is set if an available pod of the candidate has taken the place of a failing one.
	candidateMends bool
	budget         budget

	// While there is a candidate, either canary or step is set, and trial is part of that one.
	trial  *trial
	canary *canary
	step   *step
}

func (p *planner) assess(nodes []*nodeState) *fleet {
	f := &fleet{nodes: filter(nodes, func(n *nodeState) bool { return n.Node != nil }), confirmed: p.Record.confirmedFailures()}
	for _, n := range f.nodes {
		n.fit = p.targetMeant.Check(&n.Node.Node)
		if n.fit.Start {
			f.desired++
		}
	}
	p.takeStock(f)
	for _, n := range f.nodes {
		p.assessNode(n, f)
		n.cost = p.costOf(n)
		f.by[n.progress] = append(f.by[n.progress], n)
	}
	p.assessTrial(f)
	f.budget = p.newBudget(f)
	return f
}

// assessNode sets the node's progress and verdict. The first case that applies decides.
func (p *planner) assessNode(n *nodeState, f *fleet) {
	hasTarget := p.runs(n.pod, p.target)
	// A pod of the target that is on the node already may stay where a new one could not start.
	keepsTarget := hasTarget && n.pod.Bound && n.fit.Stay
	origin, previousPod := p.experimentOn(n)
	switch {
	case n.Busy == Surge || n.Busy == Replace || n.Busy == Mend:
		n.progress = updating
	case n.Busy == Restore:
		n.progress = restoring
	case n.held == nil && !n.fit.Start && !keepsTarget:
		p.assessUnfit(n)
	case n.Node.Dead && !p.thisAttempt(n.origin) && n.held == nil:
		p.assessLongDead(n)
	case origin != nil:
		p.judge(n, restoring, experimentRules, p.experimentEvidence(n, previousPod, origin, f))
	// A held pod that is not the target's is being handed over or removed.
	case n.held != nil && !p.runs(n.held, p.target) && !n.Node.Dead:
		n.progress = restoring
	case n.held == nil && hasTarget && p.available(n, n.pod):
		n.progress = updated
	case n.evicts:
		n.setAside(ReasonGateEvicts, "the gate has the effect NoExecute there, which needs gate.placement: builtin")
	case n.held != nil || hasTarget || n.pod == nil:
		p.assessNewPod(n, f)
	default:
		p.assessOldPod(n)
	}
}

func (n *nodeState) noting(reason Reason, message string) Note {
	return Note{Node: n.Name, Reason: reason, Message: message}
}

func (n *nodeState) setAside(reason Reason, message string) {
	n.progress, n.note = setAside, n.noting(reason, message)
}

// joined reports whether the node came during this attempt, which has not touched it.
func (p *planner) joined(n *nodeState) bool {
	return n.Node.CreationTimestamp.After(p.Record.Since) && !p.thisAttempt(n.origin) && n.held == nil
}

// assessUnfit is for a node that takes no new pod.
func (p *planner) assessUnfit(n *nodeState) {
	if n.pod == nil || !n.fit.Stay || p.runs(n.pod, p.target) {
		return
	}
	own := scheduling.For(&corev1.PodSpec{Tolerations: n.pod.Tolerations})
	if revision := p.revisionOf(n.pod); revision != nil {
		own = revision.constraints
	}
	// If the pod's own template would not start there either, it was the node
	// that changed, and its workloads may still need the pod.
	if p.meant(own).Check(&n.Node.Node).Start {
		n.progress = dropping
	} else {
		n.setAside(ReasonTainted, n.fit.String())
	}
}

// assessLongDead is for a node that is not Ready, by no doing of this attempt.
func (p *planner) assessLongDead(n *nodeState) {
	if p.joined(n) && n.pod == nil {
		n.progress = joining
		return
	}
	n.setAside(ReasonNodeNotReady, "the node is not Ready")
	// The failing pod may be why the node is not Ready, as with a network plugin.
	oldPodFails := n.pod != nil && !n.pod.Ready && !p.runs(n.pod, p.target)
	kubeletRuns := !n.memo.notReadySince.IsZero()
	ruledOut := p.found(n, Skipped) != nil || p.found(n, Confirmed) != nil
	if oldPodFails && kubeletRuns && !ruledOut && p.targetOpen.Check(&n.Node.Node).Start {
		n.retryAt = n.memo.notReadySince.Add(brokenAfter)
	}
}

// judge applies a table of rules. Unless they report the node, it has the given progress.
func (p *planner) judge(n *nodeState, meanwhile progress, rules []rule, e evidence) {
	applied := firstRule(rules, e)
	n.progress, n.verdict, n.rule = meanwhile, applied.verdict, applied.name
	if n.verdict.action != report {
		return
	}
	switch note := p.diagnose(n); {
	case e.skipped:
		n.setAside(ReasonSkipped, "skipped by rollout skip")
	case e.nodeDown || e.oldPodStuck:
		n.setAside(note.Reason, note.Message)
	case e.knownBad:
		n.setAside(ReasonBadNode, "the previous revision failed there too: "+note.Message)
	case e.alreadyFailing:
		n.setAside(ReasonAlreadyFailing, "its old pod was already failing: "+note.Message)
	default:
		n.setAside(note.Reason, note.Message)
	}
}

// assessNewPod is for a node that has a pod of the target that is not available, or no pod at all.
func (p *planner) assessNewPod(n *nodeState, f *fleet) {
	meanwhile := updating
	if p.joined(n) {
		meanwhile = joining
	}
	empty := n.newest() == nil
	// Until the promotion, a node that is no canary waits for a pod of the proven revision.
	if empty && p.candidate != nil && !p.thisAttempt(n.origin) {
		meanwhile = joining
		if !p.provenMeant.Check(&n.Node.Node).Start {
			return
		}
	}
	if empty && p.previous != nil && p.refusal(n) != nil && p.found(n, Confirmed) == nil {
		if e := p.refusalEvidence(n); e.comparable {
			p.judge(n, meanwhile, refusalRules, e)
			return
		}
	}
	p.judge(n, meanwhile, newPodRules, p.newPodEvidence(n, f))
}

// assessOldPod is for a node whose pod is of another revision. The first case that applies decides.
func (p *planner) assessOldPod(n *nodeState) {
	tries, origin := &n.memo.Replace, n.origin
	e := p.podEvidence(n, n.pod)
	confirmed := p.found(n, Confirmed)
	fit := p.targetOpen.Check(&n.Node.Node)
	tooLarge := p.target.demand.Exceeds(n.Node.Status.Allocatable)
	switch {
	// The skip must not hide the cause.
	case e.skipped && confirmed != nil:
		n.verdict = verdict{action: report}
		p.keep(n, ReasonFailedHere, confirmed.Message, time.Time{})
	case e.skipped:
		n.verdict = verdict{action: report}
		p.keep(n, ReasonSkipped, "skipped by rollout skip", time.Time{})
	// One of nodeRules applies.
	case e.nodeDown, e.oldPodStuck && n.pod.Waits:
		p.judge(n, outdated, newPodRules, e)
	// The restored pod is still starting.
	case p.restored(origin) && !origin.Experiment() && !p.available(n, n.pod) && !e.overdue && !e.noRoom:
		n.progress = restoring
	case confirmed != nil && p.keptBeforeRejected(n) != nil && p.broken(n):
		n.progress, n.verdict = restoring, verdict{action: restore}
	case confirmed != nil:
		p.keep(n, ReasonFailedHere, confirmed.Message, time.Time{})
	case !fit.Start:
		n.setAside(ReasonTainted, fit.String())
	case tooLarge != "":
		p.keep(n, ReasonNodeTooSmall, tooLarge, time.Time{})
	case n.memo.pull.stage == missing:
		n.progress, n.verdict = outdated, verdict{conclude, releaseFault}
	case n.wasPostponed():
		p.keep(n, n.memo.pull.last.reason, n.memo.pull.last.message, n.memo.pull.last.until)
	case p.restoredForNow(n):
		retryAt := view.Latest(origin.At.Add(p.catchUpAfter(origin.Restores)), p.nextTry(n))
		p.keep(n, Reason(origin.Cause), origin.Message, retryAt)
	case p.refusal(n) != nil:
		p.judge(n, outdated, refusalRules, p.refusalEvidence(n))
	case p.backsOff(n):
		p.keep(n, Reason(tries.Setback), tries.Message, tries.Next)
	default:
		n.progress = outdated
	}
}

// restoredForNow reports whether the node was restored for a cause that may pass by itself: its room, its kubelet or the registry.
func (p *planner) restoredForNow(n *nodeState) bool {
	if !p.restored(n.origin) || p.knownBad(n) || n.memo.Replace.notAdmitted() {
		return false
	}
	return n.origin.Cause != view.PodFailed && n.origin.Cause != view.FailedBefore
}

// backsOff reports whether the last try came to nothing on this node, so that the rollout goes on without it.
func (p *planner) backsOff(n *nodeState) bool {
	switch tries := &n.memo.Replace; {
	case tries.Setback == NoSetback:
		return false
	// Every other node would meet the same quota.
	case tries.quota:
		return false
	// A surge that found no room goes on without surge at once.
	case tries.Setback == NoRoom && p.fallsBack(n):
		return false
	default:
		return true
	}
}

// keep sets aside a node that stays on its revision because of the target.
func (p *planner) keep(n *nodeState, reason Reason, message string, retryAt time.Time) {
	n.progress, n.note, n.kept, n.retryAt = setAside, p.keptNote(n, reason, message), true, retryAt
}

func (p *planner) keptNote(n *nodeState, reason Reason, message string) Note {
	if n.pod != nil && p.revisionOf(n.pod) != nil {
		message = fmt.Sprintf("keeps revision %s instead of %s: %s", p.revisionOf(n.pod).ID, p.target.ID, message)
	}
	return n.noting(reason, message)
}
