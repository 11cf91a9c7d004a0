package plan

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

const (
	// brokenAfter is how long a pod must be in trouble before it is free to replace.
	// Upstream frees a pod at once, and so loses a fleet to a short loss of readiness.
	brokenAfter = 30 * time.Second
	// roomGrace is how long a pod may be unschedulable before we take its node to be full.
	roomGrace = 5 * time.Second
)

// health is what we have seen of one pod. Its times are by our own clock, since
// a kubelet's can be hours off. Each is zero while its condition does not hold.
//
// A pod works while it is Ready on a Ready node, with the CSI drivers that the node
// had. It is available once it has worked for minReadySeconds.
type health struct {
	pod       types.UID
	firstSeen time.Time
	// readyStamp and restarts are as the pod last showed them. A change tells of
	// something that happened between two plans.
	readyStamp time.Time
	restarts   int32

	workingSince time.Time
	// A run is a time of work that only a crash or a long break ends. The pod last stopped working at stoppedAt.
	runSince, stoppedAt time.Time
	// lasted is its longest run, up to the last time that it stopped working.
	lasted time.Duration
	// wasReady stays set, and firstAvailable keeps its time.
	wasReady       bool
	firstAvailable time.Time
	// unavailableSince runs only while the pod could be running.
	unavailableSince time.Time
	noRoomSince      time.Time
	pull             view.PullFailure
	// heldUp is set while the pod waits for the scheduler or a registry. Its own time starts afterwards.
	heldUp bool
	// stumbled is set if the pod was in visible trouble, or was slow, before it first worked.
	stumbled bool
	// outages counts those that have started the pod's deadline again, in its present stretch of trouble.
	outages  int
	inOutage bool
	// lastTrouble is the last stretch of trouble that has ended.
	lastTrouble struct{ from, to time.Time }

	// A crash loop is a run of restarts, each soon after the last. It lasts through the moments in which the pod is Ready.
	// Containers that restart together, with no moment of work between, are one crash.
	crashes              int
	loopSince, lastCrash time.Time
	workedSinceCrash     bool
}

// troubleSince is when the pod's present stretch of trouble began, or zero. A single crash is no loop.
func (h *health) troubleSince() time.Time {
	if h.crashes > 1 {
		return h.loopSince
	}
	return h.unavailableSince
}

func (h *health) working() bool { return !h.workingSince.IsZero() }

// since keeps the time at which a condition began to hold.
func since(began time.Time, holds bool, now time.Time) time.Time {
	if !holds {
		return time.Time{}
	}
	return cmp.Or(began, now)
}

// loopEnds is when the pod has run for long enough that its next crash would be a first one again.
func (p *planner) loopEnds(h *health) time.Time {
	return view.Latest(h.lastCrash, h.workingSince).Add(max(p.deadline(), 2*time.Minute))
}

// outlivedCrashes reports whether the pod has worked for so long that it is in no crash loop.
func (p *planner) outlivedCrashes(h *health) bool {
	return h.working() && p.timers.passed(p.loopEnds(h))
}

// crashLoops reports whether the pod has crashed more than once, and may do so again.
func (p *planner) crashLoops(h *health) bool { return h.crashes > 1 && !p.outlivedCrashes(h) }

// lastReport bounds how long a pod has had its status, for a pod that we see for the first time.
func (p *planner) lastReport(pod *view.Pod) time.Time {
	if at := view.EndOfSecond(pod.Reported); !pod.Reported.IsZero() && at.Before(p.Now) {
		return at
	}
	return p.Now
}

// firstSight is what a pod's status tells of its past.
func (p *planner) firstSight(pod *view.Pod, works bool) health {
	h := health{pod: pod.UID, firstSeen: p.Now, readyStamp: pod.Changed, restarts: pod.Restarts}
	if works {
		h.startWork(p.lastReport(pod))
	}
	// It may have been available while we were not looking.
	if pod.WasReady && !pod.Ready {
		h.firstAvailable = pod.CreationTimestamp.Time
		h.lasted = max(0, p.lastReport(pod).Sub(h.firstAvailable)) / time.Duration(pod.Restarts+1)
	}
	return h
}

// follow brings what we know of a pod up to date.
func (p *planner) follow(n *nodeState, pod *view.Pod, known ...health) health {
	if pod == nil {
		return health{}
	}
	works := pod.Ready && !n.Node.Dead && p.missingDriver(n, pod) == "" && !p.driversInDoubt(n, pod)
	var h health
	if i := slices.IndexFunc(known, func(h health) bool { return h.pod == pod.UID }); i >= 0 {
		h = known[i]
	} else {
		h = p.firstSight(pod, works)
	}
	// The pod may have become available since the last plan, even if it is not so now.
	p.endTrouble(n, pod, &h)

	crashed := pod.Restarts > h.restarts
	if !works || crashed || !pod.Changed.Equal(h.readyStamp) {
		h.stopWork(crashed, p.Now)
	}
	if works {
		h.startWork(p.Now)
	}
	h.readyStamp, h.restarts, h.wasReady = pod.Changed, pod.Restarts, h.wasReady || pod.WasReady
	h.noRoomSince = since(h.noRoomSince, pod.Trouble == view.Unschedulable && !n.Node.Dead, p.Now)
	p.followStart(pod, &h)
	if crashed {
		h.noteCrash(p.Now)
	}
	h.workedSinceCrash = h.workedSinceCrash || works
	if couldRun := !n.Node.Dead && !pod.Waits && !n.awaitsStop(pod); !couldRun {
		h.unavailableSince, h.loopSince, h.crashes = time.Time{}, time.Time{}, 0
	}
	p.endTrouble(n, pod, &h)
	h.countOutages(p.Record.Outage)
	return h
}

// followStart keeps the clock of a pod that is not available, and notes what holds it up.
func (p *planner) followStart(pod *view.Pod, h *health) {
	// Between two tries to pull an image, the status may not say what went wrong.
	if pod.Pull != view.PullUnknown || pod.Trouble != view.CannotStart && pod.Phase != corev1.PodPending {
		h.pull = pod.Pull
	}
	wasHeldUp := h.heldUp
	h.heldUp = !pod.Bound || h.pull == view.PullUnreachable
	if h.unavailableSince.IsZero() || wasHeldUp && !h.heldUp {
		h.unavailableSince = p.Now
	}
	if h.firstAvailable.IsZero() {
		slow := cmp.Or(h.workingSince, p.Now).Sub(h.unavailableSince) > p.deadline()/4
		h.stumbled = h.stumbled || slow || pod.Trouble == view.CannotStart || pod.Trouble == view.CrashLooping
	}
}

func (h *health) stopWork(crashed bool, now time.Time) {
	if h.working() {
		h.lasted, h.stoppedAt, h.workingSince = max(h.lasted, now.Sub(h.runSince)), now, time.Time{}
	}
	if crashed {
		h.runSince = time.Time{}
	}
}

func (h *health) startWork(now time.Time) {
	if !h.working() && now.Sub(h.stoppedAt) >= brokenAfter {
		h.runSince = time.Time{}
	}
	h.workingSince = cmp.Or(h.workingSince, now)
	h.runSince = cmp.Or(h.runSince, h.workingSince)
}

func (h *health) noteCrash(now time.Time) {
	if h.crashes == 0 || h.workedSinceCrash {
		h.crashes++
	}
	h.lastCrash, h.loopSince, h.workedSinceCrash = now, cmp.Or(h.loopSince, h.unavailableSince), false
}

// endTrouble notes what time alone has changed for a pod that works.
func (p *planner) endTrouble(n *nodeState, pod *view.Pod, h *health) {
	if !h.working() || p.Now.Before(p.availableAt(n, pod, h)) {
		return
	}
	began := h.troubleSince()
	h.unavailableSince, h.firstAvailable = time.Time{}, cmp.Or(h.firstAvailable, p.availableAt(n, pod, h))
	if !p.Now.Before(p.loopEnds(h)) {
		h.crashes, h.loopSince = 0, time.Time{}
	}
	if !began.IsZero() && began.Before(p.Now) && h.troubleSince().IsZero() {
		h.lastTrouble.from, h.lastTrouble.to = began, p.Now
	}
}

func (p *planner) availableAt(n *nodeState, pod *view.Pod, h *health) time.Time {
	if p.bringsDrivers(n, pod) {
		return h.workingSince.Add(max(p.MinReady, driverGrace))
	}
	return h.workingSince.Add(p.MinReady)
}

// healthOf is for the node's pod or its held pod. For nil, it is that of a pod that has never worked.
func (n *nodeState) healthOf(pod *view.Pod) *health {
	if pod != nil && pod == n.held {
		return &n.memo.held
	}
	return &n.memo.pod
}

func (p *planner) available(n *nodeState, pod *view.Pod) bool {
	h := n.healthOf(pod)
	return pod != nil && h.working() && p.timers.passed(p.availableAt(n, pod, h))
}

// broken reports whether the node has been without a Ready pod for more than a moment.
func (p *planner) broken(n *nodeState) bool {
	return !ready(n.pod) && (p.timers.lasted(n.memo.Down, brokenAfter) || p.timers.lasted(n.memo.pod.troubleSince(), brokenAfter))
}

// outOfOrder is also true if the node's pod is Ready, and has lacked its CSI driver for more than a moment.
func (p *planner) outOfOrder(n *nodeState) bool {
	h := &n.memo.pod
	return p.broken(n) || !h.working() && p.timers.lasted(h.troubleSince(), brokenAfter)
}
