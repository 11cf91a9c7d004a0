package plan

import (
	"slices"
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// This file guards experiments against coincidence.

const (
	// fewExperiments is how many run at once. A larger maxFailed needs more for a verdict, and gets up to mostExperiments.
	fewExperiments, mostExperiments = 3, 20
	// noAnswerLimit is how many experiments in a row may give no answer.
	noAnswerLimit = 3
	// roundOpenFor is how long after the first experiment of a round others may start.
	roundOpenFor = 5 * time.Second
)

// experimenting reports whether a pod's origin is an experiment of this attempt that has no finding yet.
// One that began on an earlier machine of the same name is void.
func (p *planner) experimenting(n *nodeState, origin *view.Origin) bool {
	concludes := func(f Finding) bool { return f.Experiment.Equal(origin.At) }
	return p.thisAttempt(origin) && origin.Experiment() && !n.Node.CreationTimestamp.After(origin.At) &&
		p.previous != nil && !slices.ContainsFunc(p.findings[n.Node.UID], concludes)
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

// steadyAt is when the pod of an experiment, if it goes on working, has shown that the previous revision works there.
func (p *planner) steadyAt(h *health, origin *view.Origin) time.Time {
	least := min(p.recoveryTime(), 30*time.Second)
	unbroken, outlasts := h.workingSince.Add(least), h.runSince.Add(p.outlast(origin.Lasted))
	// Controls need longer to show whether they recover too.
	if origin.Controls > 0 {
		least = p.recoveryTime()
	}
	return view.Latest(unbroken, outlasts, view.Latest(h.firstAvailable, h.lastCrash).Add(least))
}

// outlast is how long a pod must work to do clearly better than one that failed after
// a while. On a node that is short of memory, say, a pod of any revision fails like that.
func (p *planner) outlast(lasted time.Duration) time.Duration {
	return min(2*lasted, max(p.Rollout.Watch.Duration, 2*p.deadline(), 2*p.Rollout.CanarySoak.Duration))
}

func (p *planner) outlasted(h *health, lasted time.Duration) bool {
	return h.working() && p.timers.lasted(h.runSince, p.outlast(lasted))
}

// troubled reports whether the node has a pod of the target in a stretch of trouble, and returns its health.
func (p *planner) troubled(n *nodeState) (*health, bool) {
	pod := n.newest()
	h := n.healthOf(pod)
	return h, p.runs(pod, p.target) && !h.troubleSince().IsZero() && !p.knownBad(n)
}

// experimentsStopped reports whether too many experiments in a row have given no answer.
func (p *planner) experimentsStopped() bool { return p.Record.NoAnswers.Count >= noAnswerLimit }
