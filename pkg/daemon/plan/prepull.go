package plan

// Under prePull, a node keeps its old pod until a pre-pull pod has fetched the new images:
//
//	notPulled -> pulling -> pulled, or passedOver if the pre-pull pod cannot run
//	                |-> postponed, if the node is full or the registry does not answer
//	                '-> denied -> comparing -> compared -> pulling again -> missing
//
// Comparing is the experiment for an image. A second pod pulls those of the previous revision, and a third
// asks for the new ones again, in case the cause has just ended. If the second fails, the node is postponed.
// All of this is in the memo. After a restart, another pod finds the images on the node.

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

type pullStage int

const (
	notPulled pullStage = iota
	pulling
	pulled
	// passedOver nodes are updated as if there were no prePull.
	passedOver
	// postponed nodes are set aside, and tried again later.
	postponed
	// denied nodes have been refused an image for a whole deadline, and need a pod to compare with.
	denied
	comparing
	compared
	// missing is a confirmed failure: the previous revision's images can be pulled, and the new ones cannot.
	missing
)

// prePull is what we remember of fetching the target's images to one node.
type prePull struct {
	revision RevisionID
	stage    pullStage
	since    time.Time // when the stage began
	// Each of these is since when the pod has been so, or zero.
	deniedSince, noRoomSince time.Time
	message                  string
	// again is set while the node is pulling after it was compared.
	again bool
	// refused is set if the node was passed over because admission refused the pod, and announce until that has been told.
	refused, announce bool

	// last is kept through the next try, so that the node stays set aside until one succeeds.
	last postponement
}

type postponement struct {
	count   int
	reason  Reason
	message string
	until   time.Time
}

func (pull *prePull) enter(stage pullStage, message string, now time.Time) {
	*pull = prePull{revision: pull.revision, last: pull.last, stage: stage, since: now, message: message}
	if stage == pulled || stage == passedOver {
		pull.last = postponement{}
	}
}

// noteCreate is for a job that has created a pre-pull pod, or was refused.
func (pull *prePull) noteCreate(revision RevisionID, outcome *Outcome, now time.Time) {
	switch {
	// With no pod to compare with, that stage ends at once.
	case pull.stage == denied:
		pull.enter(comparing, pull.message, now)
	case outcome.Refusal != NoSetback:
		pull.enter(passedOver, outcome.Message, now)
		pull.revision, pull.refused = revision, true
	default:
		again := pull.stage == compared
		pull.enter(pulling, "", now)
		pull.revision, pull.again = revision, again
	}
}

// puller returns the pre-pull pod of a revision, which may be nil, or nil.
func (n *nodeState) puller(revision *Revision) *view.Pod {
	for _, pod := range n.prePulls {
		if revision != nil && !pod.Terminating() && pod.Labels[names.PrePull] == string(revision.ID) {
			return pod
		}
	}
	return nil
}

// followPrePull takes the node's pre-pull one stage further.
func (p *planner) followPrePull(n *nodeState) {
	pull := &n.memo.pull
	rolls := p.Rollout.PrePull && !p.Record.Paused && !p.Record.Halted() && !p.onDelete()
	awaitsUpdate := n.pod != nil && n.held == nil && !n.Node.Dead && !p.runs(n.pod, p.target)
	if !rolls || !awaitsUpdate || pull.revision != p.target.ID {
		*pull = prePull{}
	}
	switch pod := n.puller(p.target); {
	case !rolls || !awaitsUpdate || n.Busy == PrePull:
	// We have restarted since we created it.
	case pull.stage == notPulled && pod != nil:
		*pull = prePull{revision: p.target.ID, stage: pulling, since: p.Now}
		p.followPulling(n, pod)
	case pull.stage == pulling:
		p.followPulling(n, pod)
	case pull.stage >= denied && p.previous == nil:
		p.postpone(n, ReasonPullDenied, pull.message)
	case pull.stage == comparing:
		p.followComparing(n, n.puller(p.previous))
	}
}

func (p *planner) followPulling(n *nodeState, pod *view.Pod) {
	pull := &n.memo.pull
	if pod == nil {
		pull.enter(passedOver, "its pre-pull pod was deleted", p.Now)
		return
	}
	// Between two tries, the status may not say what went wrong.
	if failure := pod.PrePull.Failure; failure != view.PullUnknown {
		pull.deniedSince, pull.message = since(pull.deniedSince, failure == view.PullDenied, p.Now), pod.PrePull.Message
	}
	pull.message = cmp.Or(pull.message, pod.PrePull.Message)
	pull.noRoomSince = since(pull.noRoomSince, pod.Trouble == view.Unschedulable, p.Now)
	switch unschedulable := p.timers.lasted(pull.noRoomSince, roomGrace); {
	case pod.PrePull.Done:
		pull.enter(pulled, "", p.Now)
	case unschedulable && p.lacksRoomToGrow(n, pod):
		p.postpone(n, Reason(NoRoom), pod.Message)
	// The new pod may still fit, as on a node that only has too many pods for one more.
	case unschedulable || pod.Terminal():
		p.passOver(n, pod.Message)
	case pull.again && !pull.deniedSince.IsZero():
		pull.enter(missing, pull.message, p.Now)
	case p.overdue(pull.deniedSince):
		pull.enter(denied, pull.message, p.Now)
	case !pull.deniedSince.IsZero() || !p.overdue(pull.since):
	case pull.message != "":
		p.postpone(n, Reason(view.PullFailed), pull.message)
	default:
		p.passOver(n, fmt.Sprintf("its pre-pull pod has not finished within %s", p.deadline()))
	}
}

func (p *planner) followComparing(n *nodeState, pod *view.Pod) {
	switch pull := &n.memo.pull; {
	case pod != nil && pod.PrePull.Done:
		pull.enter(compared, pull.message, p.Now)
	case pod == nil || pod.Terminal() || pod.PrePull.Message != "" || p.overdue(pull.since):
		p.postpone(n, ReasonPullDenied, pull.message+"; the previous revision's images could not be pulled either")
	}
}

// lacksRoomToGrow reports whether the scheduler has found too little of a resource that the new pod needs more of.
func (p *planner) lacksRoomToGrow(n *nodeState, pod *view.Pod) bool {
	for name := range p.growth(n) {
		if strings.Contains(pod.Message, "Insufficient "+string(name)) {
			return true
		}
	}
	return false
}

func (p *planner) passOver(n *nodeState, why string) {
	n.memo.pull.enter(passedOver, why, p.Now)
	n.memo.pull.announce = true
}

// postpone waits less than after a restore, as another try restarts no pod.
func (p *planner) postpone(n *nodeState, reason Reason, message string) {
	pull := &n.memo.pull
	pull.enter(postponed, "", p.Now)
	count := pull.last.count + 1
	pull.last = postponement{count: count, reason: reason, message: message, until: p.Now.Add(surgeBackoff.Exactly(count))}
}

// clearPrePull deletes a pre-pull pod that has told us all that it can.
func (p *planner) clearPrePull(n *nodeState) {
	pull := &n.memo.pull
	for _, pod := range n.prePulls {
		inUse := pull.stage == pulling && pod == n.puller(p.target) || pull.stage == comparing && pod == n.puller(p.previous)
		if inUse || pod.Terminating() {
			continue
		}
		step := remove(pod)
		if pull.announce {
			step.WithoutPrePull = pull.message
		}
		p.start(n, Upkeep, "the pre-pull is over", step)
		return
	}
}

// growth is by how much the target's pod is larger than the node's own.
func (p *planner) growth(n *nodeState) corev1.ResourceList {
	if old := p.revisionOf(n.pod); old != nil {
		return p.target.demand.Beyond(old.demand)
	}
	return nil
}

// needsPrePull reports whether the node's pod has to stay for now, because of a pre-pull that is to come or under way.
func (p *planner) needsPrePull(n *nodeState) bool {
	switch pull := &n.memo.pull; {
	case !p.Rollout.PrePull || p.goesBack(n):
		return false
	// The new pod needs the room and the quota of the pre-pull pod. One that does not stop must not block the node.
	case pull.stage == pulled || pull.stage == passedOver:
		return len(n.prePulls) > 0 && !p.timers.lasted(pull.since, brokenAfter)
	default:
		old := p.revisionOf(n.pod)
		return old == nil || len(p.growth(n)) > 0 || slices.ContainsFunc(p.target.Pulls(), func(image Image) bool {
			return image.Policy == corev1.PullAlways || !slices.Contains(old.Pulls(), image)
		})
	}
}

// prePullBegun reports whether the node is next in line, so that no other must take its place.
func (n *nodeState) prePullBegun() bool {
	stage := n.memo.pull.stage
	return n.Busy == PrePull || stage != notPulled && stage != postponed
}

// wasPostponed reports whether the node's last pre-pull came to nothing.
func (n *nodeState) wasPostponed() bool { return n.memo.pull.last.count > 0 }

// prePulling reports whether a pre-pull pod is at work on the node, or on its way in or out.
func (n *nodeState) prePulling() bool {
	return n.Busy == PrePull || n.prePullBegun() && len(n.prePulls) > 0
}

// startPrePull creates the pod that the node's stage calls for, if any.
func (p *planner) startPrePull(n *nodeState) {
	step := Step{Op: Create, PrePull: true, Tolerations: []corev1.Toleration{p.Gate.Toleration()}}
	switch n.memo.pull.stage {
	case notPulled, postponed, compared:
		step.Revision, step.Requests = p.target, p.growth(n)
		p.start(n, PrePull, "the node is next in line", step)
	case denied:
		step.Revision = p.previous
		p.start(n, PrePull, "to see whether the previous revision's images can be pulled there", step)
	default:
	}
}
