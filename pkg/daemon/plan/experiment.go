package plan

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// This file guards experiments against coincidence, and stores their results.

const (
	// fewExperiments is how many run at once. A larger maxFailed needs more for a verdict, and gets up to mostExperiments.
	fewExperiments, mostExperiments = 3, 20
	// noAnswerLimit is how many experiments in a row may give no answer.
	noAnswerLimit = 3
	// roundOpenFor is how long after the first experiment of a round others may start.
	roundOpenFor = 5 * time.Second
)

// experimenting reports whether a pod's origin is an experiment of this attempt that has no finding yet.
func (p *planner) experimenting(n *nodeState, origin *view.Origin) bool {
	concludes := func(f Finding) bool { return f.Experiment.Equal(origin.At) }
	return p.thisAttempt(origin) && origin.Experiment() && p.previous != nil && !slices.ContainsFunc(p.findings[n.Node.UID], concludes)
}

// experimentOn returns the origin of the experiment that is under way on the node, or nil,
// and its pod. That is nil while it is owed, and after it has vanished.
func (p *planner) experimentOn(n *nodeState) (*view.Origin, *view.Pod) {
	switch owed := n.memo.owed; {
	case n.held != nil:
		if p.experimenting(n, n.held.Origin) {
			return n.held.Origin, n.held
		}
	case owed != nil && p.experimenting(n, owed.Origin):
		return owed.Origin, nil
	case !p.experimenting(n, n.origin):
	case p.restoreEnded(n, n.origin):
		return n.origin, nil
	case n.pod != nil && !p.runs(n.pod, p.target):
		return n.origin, n.pod
	}
	return nil, nil
}

// recoveryTime is how long failing pods may need to recover once their cause is
// gone. The kubelet waits up to five minutes before it restarts a container.
func (p *planner) recoveryTime() time.Duration { return min(p.deadline()/2, 5*time.Minute) }

// steadyAfter is how long the previous revision must work before its experiment is read.
func (p *planner) steadyAfter(origin *view.Origin) time.Duration {
	if origin.Controls > 0 {
		return p.recoveryTime()
	}
	return min(p.recoveryTime(), 30*time.Second)
}

// controlsResult is what became of the controls: the failing new pods that an experiment left alone.
type controlsResult int

const (
	controlsStillFail controlsResult = iota
	controlsUndecided
	controlsRecovered
)

// troubled reports whether the node has a pod of the target in a stretch of trouble, and returns its health.
func (p *planner) troubled(n *nodeState) (*health, bool) {
	pod := n.newest()
	h := n.healthOf(pod)
	return h, p.runs(pod, p.target) && !h.troubleSince().IsZero() && !p.knownBad(n)
}

// canControl reports whether the node's trouble has lasted long enough to be more than a start.
func (p *planner) canControl(n *nodeState) bool {
	h, troubled := p.troubled(n)
	return troubled && h.noRoomSince.IsZero() && !p.Now.Before(h.troubleSince().Add(p.recoveryTime()))
}

// checkControls asks whether most controls have failed again since the previous revision became steady on a node.
func (p *planner) checkControls(f *fleet, tested *nodeState, origin *view.Origin, steadyAt time.Time) controlsResult {
	failing, undecided, recovered := 0, 0, 0
	for _, n := range f.nodes {
		switch h, troubled := p.troubled(n); {
		case !p.runs(n.newest(), p.target) || n.newest().CreationTimestamp.After(origin.At):
		case !troubled:
			if last := h.lastTrouble; !last.to.Before(origin.At) && !last.from.After(origin.At.Add(-p.recoveryTime())) {
				recovered++
			}
		case !h.working() || h.workingSince.After(steadyAt):
			failing++
		// It works, but a crash loop passes through Ready.
		default:
			undecided++
			p.timers.wakeAt(view.Latest(p.loopEnds(h), p.availableAt(n, n.newest(), h)))
		}
	}
	// Controls that are gone say nothing. But if we have restarted meanwhile, they may have recovered unseen.
	if tested.memo.firstSeen.After(origin.At) {
		recovered = origin.Controls - failing - undecided
	}
	switch {
	case failing > undecided+recovered || undecided+recovered == 0:
		return controlsStillFail
	case failing+undecided > recovered:
		return controlsUndecided
	default:
		return controlsRecovered
	}
}

// experimentsStopped reports whether too many experiments in a row have given no answer.
func (p *planner) experimentsStopped() bool { return p.Record.NoAnswers.Count >= noAnswerLimit }

var findingKinds = map[fault]FindingKind{
	releaseFault: Confirmed, nodeFault: BadNode, nobodysFault: Inconclusive, likelyReleaseFault: Inconclusive,
}

// recordFindings returns the record with what this plan has found out, or nil if that is nothing.
func (p *planner) recordFindings(f *fleet) *Record {
	r, changed := p.Record, false
	for _, n := range f.nodes {
		if n.verdict.action != conclude || len(r.confirmedFailures()) > p.failureLimit(f) {
			continue
		}
		finding := p.finding(n, findingKinds[n.verdict.fault], "")
		switch origin, _ := p.experimentOn(n); {
		case origin == nil:
			finding.Message = "admission refuses its pod: " + p.refusal(n).Message
		case n.verdict.fault == releaseFault:
			finding.Experiment, finding.Message, r.NoAnswers = origin.At, origin.Message, NoAnswers{}
		default:
			finding.Experiment, finding.Message = origin.At, n.rule+", after: "+origin.Message
			if n.verdict.fault != likelyReleaseFault {
				r.NoAnswers = NoAnswers{Count: r.NoAnswers.Count + 1, Last: origin.At}
			}
		}
		r, changed = r.withFinding(finding), true
	}
	if changed {
		return &r
	}
	// A new pod that has started to work since shows that the experiments' nodes were at fault, or that the cause is gone.
	answers := func(n *nodeState) bool {
		return n.memo.pod.workingSince.After(r.NoAnswers.Last) && n.memo.pod.crashes == 0
	}
	if r.NoAnswers.Count > 0 && slices.ContainsFunc(f.by[updated], answers) {
		r.NoAnswers = NoAnswers{}
		return &r
	}
	return nil
}

// recordRecoveries returns the record after bad nodes have shown that they can
// start a pod, or have left the cluster. It returns nil if none has.
func (p *planner) recordRecoveries(f *fleet) *Record {
	if len(p.findings) == 0 {
		return nil
	}
	gone := sets.KeySet(p.findings)
	for _, n := range f.nodes {
		gone.Delete(n.Node.UID)
	}
	r := p.Record.withoutNodes(gone)
	changed := len(r.Findings) < len(p.Record.Findings)
	for _, n := range f.nodes {
		bad := p.found(n, BadNode)
		if bad != nil && p.startedPodSince(n, bad.Experiment) {
			r, changed = r.recovered(*bad), true
		}
	}
	if !changed {
		return nil
	}
	return &r
}

// startedPodSince reports whether a pod that was created after a time has proved to work on the node.
func (p *planner) startedPodSince(n *nodeState, t time.Time) bool {
	h := &n.memo.pod
	if !p.available(n, n.pod) || h.crashes > 0 {
		return false
	}
	return view.EndOfSecond(n.pod.CreationTimestamp.Time).After(t) && p.timers.lasted(h.workingSince, brokenAfter)
}
