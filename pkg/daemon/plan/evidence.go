package plan

import (
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// evidence is the facts about one node that the rules in verdict.go go by. "The
// pod" is the new pod, or during an experiment the pod of the previous revision.
type evidence struct {
	skipped, nodeDown           bool
	oldPodStopping, oldPodStuck bool

	// overdue pods have been in trouble for progressDeadline, and do not work now.
	overdue bool
	// visibleTrouble is more than not being Ready, such as a crash loop.
	visibleTrouble bool
	// noRoom covers a full node, a full quota, a pod that is not scheduled within the
	// deadline, and one that the kubelet rejects or evicts.
	noRoom, noPod       bool
	registryUnreachable bool
	wasAvailable        bool
	// recreated pods took the place of a failing one of the same revision.
	recreated bool
	// surging pods run beside the old one.
	surging bool

	// alreadyFailing nodes had a failing pod when we updated them, and have had no available one since.
	alreadyFailing bool
	// failedWithMost is set if most other pods were failing then too.
	failedWithMost bool
	knownBad       bool
	// cameBack is set if we restored the node after a failure, and that pod is gone.
	cameBack bool
	// comparable is set if there is a previous revision, and the node can take new pods of both.
	comparable bool
	// restorable is set if there is any revision to go back to.
	restorable bool

	// outage is set while most pods fail, and most pods of the previous revision among them.
	outage bool
	// candidateMends is set if the candidate is available on a node whose old pod was failing.
	candidateMends bool
	// haltsRollout is set under onFailure: pause, if the release cannot survive another failure.
	haltsRollout bool

	// steady pods have been available for long enough to end an experiment: see [planner.steadyAt].
	steady bool
	// stumbled pods were in visible trouble at first, or took over a quarter of the deadline to work.
	stumbled bool
	// afterOutage is set if the new pod had been failing through an outage.
	afterOutage bool
	// repeated is set if this is not the first time that this attempt has restored the node.
	repeated bool
	// controls is what became of the failing new pods that the experiment left alone.
	controls controlsResult

	// refusedAlone is set once admission has taken the previous revision, and then refused the target again.
	refusedAlone bool
}

// overdue reports whether trouble that began at since has lasted for the deadline.
func (p *planner) overdue(since time.Time) bool {
	return !since.IsZero() && p.timers.passed(view.Latest(since, p.Record.Clock).Add(p.deadline()))
}

// podEvidence is what all the tables share. The pod may be nil.
func (p *planner) podEvidence(n *nodeState, pod *view.Pod) evidence {
	h := n.healthOf(pod)
	e := evidence{
		skipped:        p.found(n, Skipped) != nil,
		nodeDown:       n.Node.Dead,
		oldPodStopping: n.awaitsStop(pod),
		oldPodStuck:    n.awaitsStop(pod) && p.timers.lasted(n.memo.stoppingSince, p.deadline()),
		overdue:        !h.working() && p.overdue(h.troubleSince()),
		outage:         p.Record.Outage,
		surging:        n.surging(),
	}
	if pod != nil {
		e.visibleTrouble = pod.Trouble != view.NoTrouble
		e.noRoom = p.timers.lasted(h.noRoomSince, roomGrace) || e.overdue && !pod.Bound
		return e
	}
	e.noPod = true
	// A surge pod that is owed has no deadline yet.
	if !e.surging {
		e.overdue = p.overdue(n.memo.emptySince)
	}
	return e
}

func (p *planner) newPodEvidence(n *nodeState, f *fleet) evidence {
	pod := n.newest()
	h, e := n.healthOf(pod), p.podEvidence(n, pod)
	e.comparable, e.knownBad = p.takes(n, p.previous) && n.fit.Start, p.knownBad(n)
	e.candidateMends = f.candidateMends
	e.registryUnreachable = h.pull == view.PullUnreachable
	e.haltsRollout = p.Rollout.OnFailure == config.FailurePause && len(f.confirmed) >= p.failureLimit(f)
	// The rest is about a pod that has taken the old one's place.
	if n.held != nil {
		return e
	}
	e.wasAvailable = !h.firstAvailable.IsZero()
	e.recreated = p.recreated(n)
	// That a pod failed along with most others says nothing of its node, once those have recovered.
	causeMayRemain := p.failedAlone(n) || p.failedBeforeUpdate(n) && !f.previousWorks
	e.alreadyFailing = causeMayRemain && n.origin.Why == view.Update && !e.wasAvailable
	e.failedWithMost = e.alreadyFailing && n.origin.InOutage
	e.cameBack = !h.working() && (p.found(n, Confirmed) != nil || p.experimenting(n, n.origin))
	e.restorable = p.wayBack(n) != nil

	// Pods that the kubelet rejects come and go, and none gets as old as the deadline.
	if rejected := n.memo.Replace.Setback == Rejected; rejected && !h.working() {
		e.noRoom, e.overdue = true, p.overdue(n.memo.Down)
	}
	// A full quota is a reason to go back only if the earlier revision needs less of it.
	if pod == nil && n.memo.Fill.quota && e.restorable {
		e.noRoom = !p.target.demand.WithinQuotaOf(p.wayBack(n).demand)
	}
	return e
}

func (p *planner) experimentEvidence(n *nodeState, pod *view.Pod, origin *view.Origin, f *fleet) evidence {
	h, e := n.healthOf(pod), p.podEvidence(n, pod)
	e.noRoom = e.noRoom || p.restoreEnded(n, origin)
	e.registryUnreachable = origin.Cause == view.PullFailed
	e.stumbled, e.repeated = h.stumbled, origin.Restores > 1
	e.afterOutage, e.candidateMends = origin.AfterOutage, f.candidateMends
	steadyAt := p.steadyAt(h, origin)
	e.steady = p.available(n, pod) && p.timers.passed(steadyAt)
	switch {
	// A pod that is neither steady nor overdue must not hold up other experiments for ever.
	case !e.steady:
		patience := 2*p.deadline() + p.MinReady + p.outlast(origin.Lasted)
		// That we could not put the pod in place is not the node's fault.
		began := view.Latest(origin.At, p.Record.Clock, n.memo.failedWrites.last)
		e.overdue = e.overdue || p.overdue(began.Add(patience))
	case origin.Controls > 0:
		e.controls = p.checkControls(f, n, origin, steadyAt)
	}
	return e
}

// restoreEnded reports whether the kubelet keeps ending the pods of a restore. One eviction says nothing about the node.
func (p *planner) restoreEnded(n *nodeState, origin *view.Origin) bool {
	return n.memo.endedRestores >= mostLostPods && n.memo.restoreAt.Equal(origin.At)
}

// refusal returns the tries with the target that admission refuses on the node, or nil.
func (p *planner) refusal(n *nodeState) *Tries {
	for _, t := range []*Tries{&n.memo.Replace, &n.memo.Fill} {
		if t.Setback == Refused && t.Revision == p.target.ID {
			return t
		}
	}
	return nil
}

func (p *planner) refusalEvidence(n *nodeState) evidence {
	return evidence{
		skipped:      p.found(n, Skipped) != nil,
		nodeDown:     n.Node.Dead,
		overdue:      p.overdue(p.refusal(n).refusedSince),
		comparable:   p.takes(n, p.previous),
		refusedAlone: n.memo.refusedAlone,
	}
}

// takes reports whether a pod of the revision, which may be nil, can start on the node now.
func (p *planner) takes(n *nodeState, revision *Revision) bool {
	return revision != nil && p.open(revision).Check(&n.Node.Node).Start
}
