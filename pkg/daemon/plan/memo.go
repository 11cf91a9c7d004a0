package plan

import (
	"cmp"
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

	failedWrites failedWrites
	firstSeen    time.Time
	// notReadySince is since when the node's kubelet has been running, and reporting the node not Ready.
	notReadySince time.Time
	pod, held     health
	// origin is that of the last pod that we put on the node, which may be gone.
	origin *view.Origin
	// Each of these is since when the node has had such a pod, or no pod at all.
	stoppingSince, unclaimedSince, emptySince time.Time
	// surgePod is the last pod that was held beside the node's own.
	surgePod types.UID
	doubt    doubt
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
	pull      prePull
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

// updateMemo brings the node's memo up to date with the snapshot.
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
	if m.firstSeen.IsZero() {
		m.Node, m.firstSeen = n.Node.UID, p.Now
		if n.pod != nil {
			m.Down = p.lastReport(n.pod)
		}
	}
	if !m.attempt.Equal(p.Record.Since) {
		m.Replace, m.attemptMemo = Tries{}, attemptMemo{attempt: p.Record.Since}
	}
	p.noteEndedPod(n)
	p.followOrigin(n)
	// A pod that was held may be the node's own by now.
	m.pod, m.held = p.follow(n, n.pod, m.pod, m.held), p.follow(n, n.held, m.held)
	if !m.pod.firstAvailable.IsZero() && p.runs(n.pod, p.target) {
		m.hadTarget = true
	}
	p.followNode(n)
	p.noteHandOver(n)
	p.forgetOldTries(n)
	p.followPrePull(n)
}

// followNode keeps the times since which the node has been in each of its states.
func (p *planner) followNode(n *nodeState) {
	m, node, alive := &n.memo, &n.Node.Node, !n.Node.Dead
	isDown := alive && !ready(n.pod) && (n.pod != nil || p.provenMeant.Check(node).Start)
	isEmpty := alive && n.newest() == nil && len(n.leaving) == 0 && p.provenOpen.Check(node).Start
	m.Down = since(m.Down, isDown, p.Now)
	m.emptySince = since(m.emptySince, isEmpty, p.Now)
	m.notReadySince = since(m.notReadySince, n.Node.Dead && !n.Node.Silent, p.Now)
	m.stoppingSince = since(m.stoppingSince, alive && len(n.leaving) > 0, p.Now)
	m.unclaimedSince = since(m.unclaimedSince, len(n.unclaimed) > 0, p.Now)
}

// forgetOldTries forgets the tries that have ended well, and those with a revision that is no longer wanted.
func (p *planner) forgetOldTries(n *nodeState) {
	m := &n.memo
	if m.Fill.Revision != p.Record.Proven.ID || ready(n.pod) {
		m.Fill = Tries{}
	}
	if n.pod != nil && m.Fill.notAdmitted() {
		m.Fill.Setback, m.Fill.Message, m.Fill.quota, m.Fill.refusedSince = NoSetback, "", false, time.Time{}
	}
	if m.Replace.Revision != p.target.ID || ready(n.pod) && p.runs(n.pod, p.target) {
		m.Replace = Tries{}
	}
	if m.Fill.Setback != Refused && m.Replace.Setback != Refused {
		m.refusedAlone = false
	}
}
