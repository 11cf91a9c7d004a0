package plan

// Controls are the failing new pods that an experiment leaves alone. If they recover
// while it runs, its pod of the previous revision has only been lucky.

import (
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// controlsResult is what became of most of the controls, or of one.
type controlsResult int

const (
	controlsStillFail controlsResult = iota
	controlsUndecided
	controlsRecovered
)

// longTroubled reports whether the trouble of the node's new pod has lasted long
// enough to be more than a start. Such a pod is a control of an experiment that starts now.
func (p *planner) longTroubled(n *nodeState) bool {
	h, troubled := p.troubled(n)
	return troubled && h.noRoomSince.IsZero() && p.longBefore(n, h.troubleSince(), p.Now)
}

// longBefore reports whether trouble began long before a time. That of a pod that we have recreated began with the pod before it.
func (p *planner) longBefore(n *nodeState, began, t time.Time) bool {
	return p.recreated(n) || !t.Before(began.Add(p.recoveryTime()))
}

// failedBeforeUpdate reports whether the node's old pod was failing too.
func (p *planner) failedBeforeUpdate(n *nodeState) bool {
	return p.thisAttempt(n.origin) && n.origin.Was == view.WasFailing
}

// failedAlone reports whether its old pod was failing while most others worked, so that the node is likely to have a fault of its own.
func (p *planner) failedAlone(n *nodeState) bool {
	return p.failedBeforeUpdate(n) && !n.origin.InOutage
}

// checkControls asks whether most controls have failed again since the previous revision became steady on a node.
func (p *planner) checkControls(f *fleet, tested *nodeState, origin *view.Origin, steadyAt time.Time) controlsResult {
	counts := map[controlsResult]int{}
	for _, n := range f.nodes {
		if result, isControl := p.checkControl(n, origin.At, steadyAt); isControl {
			counts[result]++
		}
	}
	failing, undecided, recovered := counts[controlsStillFail], counts[controlsUndecided], counts[controlsRecovered]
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

// checkControl says what has become of one node's pod since an experiment began, if it is a control of that.
func (p *planner) checkControl(n *nodeState, began, steadyAt time.Time) (result controlsResult, isControl bool) {
	pod := n.newest()
	switch h, troubled := p.troubled(n); {
	case !p.runs(pod, p.target) || pod.CreationTimestamp.After(began):
		return 0, false
	case !troubled:
		return controlsRecovered, p.longBefore(n, h.lastTrouble.from, began) && !h.lastTrouble.to.Before(began)
	// Its recovery would say something, but that it goes on failing does not.
	case p.failedAlone(n):
		return 0, false
	case !h.working() || h.workingSince.After(steadyAt):
		return controlsStillFail, true
	// It works, but a crash loop passes through Ready.
	default:
		p.timers.wakeAt(view.Latest(p.loopEnds(h), p.availableAt(n, pod, h)))
		return controlsUndecided, true
	}
}
