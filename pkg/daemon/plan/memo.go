package plan

import (
	"cmp"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/backoff"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// Memo is what we remember of a node between plans, and forget at a restart.
type Memo struct {
	Node types.UID
	// Down is since when the node has been alive with no Ready pod, through any number of pods.
	Down time.Time
	// Fill and Replace are the tries to give the node a first pod, and one of the target.
	Fill, Replace Tries
	// Errors counts jobs that failed in a row for no reason of the pod's.
	Errors    int
	NextWrite time.Time

	firstSeen time.Time
	// notReadySince is since when the node's kubelet has been running, and reporting the node not Ready.
	notReadySince time.Time
	pod, held     health
	// origin is that of the last pod that we put on the node, which may be gone.
	origin *view.Origin
	// Each of these is since when the node has had such a pod, or no pod at all.
	stoppingSince, unclaimedSince, emptySince time.Time
	// handedOverInTime is a waiting pod that the built-in controller is sure to see before the node looks empty.
	handedOverInTime types.UID
	// aloneSince is since when a waiting pod has been the only one on the node.
	aloneSince time.Time
	// ended is the last pod that was reported to have ended, and noted the last that a plan took into account.
	ended *view.Pod
	noted types.UID

	attemptMemo
}

// attemptMemo is the part of a memo that each attempt starts afresh.
type attemptMemo struct {
	attempt time.Time
	// restore is the tries to replace a failing new pod.
	restore Tries
	// owed is a pod to create as soon as the one that we deleted for it is gone.
	owed      *Step
	owedTried bool
	// losses counts the pods of the target that came to nothing after they had cost a restart or a deadline.
	losses int
	// refusedAlone is set once admission has taken the previous revision, and then refused the target again.
	refusedAlone bool
	// endedRestores counts the pods that the kubelet has ended during the restore that began at restoreAt.
	endedRestores int
	restoreAt     time.Time
	// hadTarget is set once a pod of the target has been available on the node.
	hadTarget bool
}

// Tries are the attempts with one revision since a pod of it was last Ready.
type Tries struct {
	Revision    RevisionID
	Count       int
	First, Next time.Time
	Setback     Setback
	Message     string

	// quota tells a full quota from a full node, where the setback is NoRoom.
	quota bool
	// refusedSince is the first of the refusals by admission that have come in a row.
	refusedSince time.Time
}

// Setback is how the last try came to nothing.
type Setback string

// The setbacks.
const (
	NoSetback Setback = ""
	Refused   Setback = "PodRefused"  // by admission
	NoRoom    Setback = "NoRoom"      // on the node, or in the namespace's quota
	Rejected  Setback = "PodRejected" // by the kubelet
	Unstarted Setback = "PodFailed"   // a surge pod did not become available, and was withdrawn
)

var (
	podBackoff = backoff.Doubling{First: time.Second, Most: time.Minute}
	// Asking admission again costs one request and no pod, and a gated node may be waiting.
	refusalBackoff = backoff.Doubling{First: time.Second, Most: 10 * time.Second}
	// A surge pod that finds no room holds a slot for some seconds.
	surgeBackoff = backoff.Doubling{First: 15 * time.Second, Most: 5 * time.Minute}
)

// catchUpAfter is the wait before a try that restarts the node's pod, or holds a slot for a deadline.
func (p *planner) catchUpAfter(losses int) time.Duration {
	first := max(p.deadline(), 30*time.Second)
	return backoff.Doubling{First: first, Most: max(first, 6*time.Hour)}.Exactly(losses)
}

// notAdmitted reports whether the last try got no pod past admission or a quota.
func (t *Tries) notAdmitted() bool { return t.Setback == Refused || t.quota }

// setBack notes that a pod of the target came to nothing, and when to try again.
func (p *planner) setBack(n *nodeState, setback Setback, message string, wait time.Duration) {
	t := &n.memo.Replace
	*t = Tries{Revision: p.target.ID, Count: t.Count, First: cmp.Or(t.First, p.Now), Next: p.Now.Add(wait), Setback: setback, Message: message}
}

func (p *planner) setBackForLong(n *nodeState, setback Setback, message string) {
	n.memo.losses++
	p.setBack(n, setback, message, p.catchUpAfter(n.memo.losses))
}

func (p *planner) updateMemo(n *nodeState) {
	m := &n.memo
	if n.Node == nil || m.Node != n.Node.UID {
		*m = Memo{NextWrite: m.NextWrite, Errors: m.Errors}
	}
	if n.Node == nil {
		if len(n.Pods) == 0 {
			*m = Memo{}
		}
		return
	}
	firstSight := m.firstSeen.IsZero()
	m.firstSeen = cmp.Or(m.firstSeen, p.Now)
	if m.Node = n.Node.UID; !m.attempt.Equal(p.Record.Since) {
		m.Replace, m.attemptMemo = Tries{}, attemptMemo{attempt: p.Record.Since}
	}
	p.noteEndedPods(n)
	p.followOrigin(n)
	m.pod, m.held = p.follow(n, n.pod, m.pod, m.held), p.follow(n, n.held, m.held)

	m.hadTarget = m.hadTarget || !m.pod.firstAvailable.IsZero() && p.runs(n.pod, p.target)

	alive := !n.Node.Dead
	if firstSight && n.pod != nil {
		m.Down = p.lastReport(n.pod)
	}
	m.Down = since(m.Down, alive && !ready(n.pod) && (n.pod != nil || p.provenMeant.Check(&n.Node.Node).Start), p.Now)
	m.notReadySince = since(m.notReadySince, n.Node.Dead && !n.Node.Silent, p.Now)
	m.stoppingSince = since(m.stoppingSince, alive && len(n.leaving) > 0, p.Now)
	m.unclaimedSince = since(m.unclaimedSince, len(n.unclaimed) > 0, p.Now)
	m.emptySince = since(m.emptySince, alive && n.pod == nil && n.held == nil && len(n.leaving) == 0 && p.provenOpen.Check(&n.Node.Node).Start, p.Now)
	p.noteHandOver(n)

	if m.Fill.Revision != p.Record.Proven.ID || ready(n.pod) {
		m.Fill = Tries{}
	}
	if n.pod != nil && m.Fill.notAdmitted() {
		m.Fill.Setback, m.Fill.Message, m.Fill.quota, m.Fill.refusedSince = NoSetback, "", false, time.Time{}
	}
	if m.Replace.Revision != p.target.ID || ready(n.pod) && p.runs(n.pod, p.target) {
		m.Replace = Tries{}
	}
	m.refusedAlone = m.refusedAlone && (m.Fill.Setback == Refused || m.Replace.Setback == Refused)
}

// vanishings is how often a pod that is removed is put on the same node again, before we give up there.
const vanishings = 3

// followOrigin keeps a pod's origin for its successor. The built-in controller
// replaces a pod that is evicted, and knows nothing of what we took from the node.
func (p *planner) followOrigin(n *nodeState) {
	m := &n.memo
	for _, pod := range n.Pods {
		if m.origin == nil && pod.Controller.UID == p.Stored.UID {
			m.origin = pod.Origin
		}
	}
	if n.origin = m.origin; n.pod == nil {
		return
	}
	if n.origin = cmp.Or(n.pod.Origin, m.origin); n.pod.UID == m.pod.pod {
		return
	}
	m.origin = n.origin
	vanished := n.pod.Origin == nil && p.thisAttempt(m.origin) && m.origin.Why != view.Restore && !p.runs(n.pod, p.target)
	if vanished && m.Replace.Setback == NoSetback {
		if m.losses++; m.losses >= vanishings {
			p.setBack(n, Rejected, "the new pod was removed each time, before it was available", p.catchUpAfter(m.losses-vanishings+1))
		}
	}
}

// noteEndedPods takes note of pods that the kubelet rejected or evicted. Held ones are left to [planner.clear].
func (p *planner) noteEndedPods(n *nodeState) {
	m, pod := &n.memo, n.memo.ended
	if i := slices.IndexFunc(n.ended, func(pod *view.Pod) bool { return !pod.Held(p.Stored.Name) }); i >= 0 && (pod == nil || pod.UID == m.noted) {
		pod = n.ended[i]
	}
	if m.ended = nil; pod == nil || pod.UID == m.noted || pod.Controller.UID != p.Stored.UID {
		return
	}
	switch m.noted = pod.UID; {
	// A node that shuts down ends all its pods.
	case n.Node.Dead:
	case p.runs(pod, p.target):
		m.hadTarget = m.hadTarget || pod.WasReady
		p.setBackForLong(n, Rejected, pod.Message)
	case p.restored(pod.Origin) && pod.Origin.At.Equal(m.restoreAt):
		m.endedRestores++
	case p.restored(pod.Origin):
		m.endedRestores, m.restoreAt = 1, pod.Origin.At
	}
}
