package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// Report says where a rollout stands.
type Report struct {
	Phase Phase `json:"phase"`
	// Message is one line for people.
	Message  string     `json:"message"`
	Revision RevisionID `json:"revision"` // that replaced pods become
	Desired  int        `json:"desired"`  // nodes that the revision is meant for
	Updated  int        `json:"updated"`  // those where it is available
	Joining  int        `json:"joining"`  // newly joined nodes whose pod is on its way
	// Restarts is how many pods the rollout has yet to replace.
	Restarts int    `json:"restarts"`
	Skipped  []Note `json:"skipped,omitempty"`
	Blocking []Note `json:"blocking,omitempty"`
	Dropped  []Note `json:"dropped,omitempty"`
	// Kept are those of the skipped nodes that stay on an earlier revision because this one failed or did not fit, or at a person's wish.
	Kept []Note `json:"kept,omitempty"`
	// Step is set while there is a candidate.
	Step       *StepReport  `json:"step,omitempty"`
	Checks     []CheckState `json:"checks,omitempty"`
	WaitingFor Wait         `json:"waitingFor,omitempty"`
	// WindowOpens is set while the windows are closed.
	WindowOpens time.Time `json:"windowOpens,omitzero"`
	// Status has the counts that the built-in controller would write.
	Status appsv1.DaemonSetStatus `json:"-"`
}

// Phase is the one word for where a rollout stands.
type Phase string

// The phases.
const (
	PhaseComplete    Phase = "Complete"
	PhaseCanary      Phase = "Canary"
	PhaseWaiting     Phase = "AwaitingPromotion"
	PhaseStepping    Phase = "Stepping"
	PhaseApproval    Phase = "AwaitingApproval"
	PhaseRolling     Phase = "Rolling"
	PhasePaused      Phase = "Paused"
	PhaseStalled     Phase = "Stalled"
	PhaseFailed      Phase = "Failed"
	PhaseRollingBack Phase = "RollingBack"
	PhaseRolledBack  Phase = "RolledBack"
)

// Phases lists every phase.
func Phases() []Phase {
	return []Phase{
		PhaseComplete, PhaseCanary, PhaseWaiting, PhaseStepping, PhaseApproval, PhaseRolling,
		PhasePaused, PhaseStalled, PhaseFailed, PhaseRollingBack, PhaseRolledBack,
	}
}

// Note says why one node is skipped, blocking or dropped.
type Note struct {
	Node    string `json:"node"`
	Reason  Reason `json:"reason"`
	Message string `json:"message"`
}

// Reason is one of the constants below, a [Setback], a [view.Trouble], a [view.Cause] or a scheduling reason.
type Reason string

// The reasons that are the planner's own.
const (
	ReasonTainted        Reason = "UntoleratedTaint"
	ReasonNodeNotReady   Reason = "NodeNotReady"
	ReasonNodeDied       Reason = "NodeDied"
	ReasonGateEvicts     Reason = "GateEvicts"
	ReasonAlreadyFailing Reason = "AlreadyFailing"
	ReasonOldPodStopping Reason = "OldPodStopping"
	ReasonSecondPod      Reason = "SecondPod"
	ReasonPodMissing     Reason = "PodMissing"
	ReasonPodStarting    Reason = "PodStarting"
	ReasonDriverMissing  Reason = "DriverNotRegistered"
	ReasonFailedHere     Reason = "ReleaseFailed"
	ReasonBadNode        Reason = "BadNode"
	ReasonNodeTooSmall   Reason = "NodeTooSmall"
	ReasonRestoring      Reason = "Restoring"
	ReasonWriteFailed    Reason = "WriteFailed"
	ReasonSkipped        Reason = "SkippedByUser"
	ReasonPulling        Reason = "PullingImages"
	ReasonPullDenied     Reason = "PullDenied"
)

// KeptReasons lists the reasons for which a node can stay on an earlier revision.
func KeptReasons() []Reason {
	return []Reason{ReasonFailedHere, ReasonNodeTooSmall, Reason(NoRoom), Reason(Rejected), Reason(Unstarted), Reason(view.PullFailed), ReasonPullDenied, ReasonSkipped}
}

// Summarize counts some nodes, and names the first few with their reasons.
func Summarize(notes []Note) string {
	const named = 3
	var parts []string
	for _, note := range notes[:min(len(notes), named)] {
		parts = append(parts, fmt.Sprintf("%s (%s: %s)", note.Node, note.Reason, note.Message))
	}
	text := strings.Join(parts, ", ")
	if len(notes) > named {
		text += fmt.Sprintf(" and %d more", len(notes)-named)
	}
	if len(notes) == 1 {
		return "1 node: " + text
	}
	return fmt.Sprintf("%d nodes: %s", len(notes), text)
}

func (p *planner) report(f *fleet) Report {
	r := Report{Revision: p.target.ID, Desired: f.desired, Joining: len(f.by[joining]), Status: p.status(f)}
	r.Updated = count(f.by[updated], func(n *nodeState) bool { return n.fit.Start })
	if !p.onDelete() {
		r.Restarts = len(f.by[outdated])
	}
	for _, n := range f.nodes {
		if n.dropped() {
			r.Dropped = append(r.Dropped, n.noting(Reason(n.fit.Reason), n.fit.String()))
		}
		switch tries := &n.memo.Replace; {
		case n.kept:
			r.Kept = append(r.Kept, n.note)
		// A node stays skipped through each further try, until one gets somewhere.
		case n.cost == doubled && tries.Setback != NoSetback && !tries.notAdmitted() && !ready(n.held):
			r.Kept = append(r.Kept, p.keptNote(n, Reason(tries.Setback), tries.Message))
		// Only a surge can have left a bad node with a Ready pod. It is tried again last.
		case p.knownBad(n) && ready(n.pod) && !p.runs(n.pod, p.target) && p.Record.Settled:
			r.Kept = append(r.Kept, p.keptNote(n, Reason(Unstarted), p.found(n, BadNode).Message))
		case n.progress == setAside && (n.cost == free || p.Record.Settled):
			r.Skipped = append(r.Skipped, n.note)
		// It waits for a slot, to get the proven revision again.
		case n.progress == outdated && p.knownBad(n) && p.Record.Settled:
			r.Skipped = append(r.Skipped, p.noteOf(n))
		case p.holdsUp(n):
			r.Blocking = append(r.Blocking, p.noteOf(n))
		}
	}
	r.Skipped = slices.Concat(r.Kept, r.Skipped)
	// Nodes in trouble come before those that are only on their way.
	slices.SortStableFunc(r.Blocking, func(a, b Note) int { return onItsWay(a) - onItsWay(b) })
	r.Step, r.Checks, r.WaitingFor = p.stepReport(f), p.Record.Checks, p.waitingFor(f)
	if !p.inWindow {
		r.WindowOpens = p.staging.Windows.NextChange(p.Now)
	}
	r.Phase, r.Message = p.phase(f, &r)
	return r
}

// holdsUp reports whether the node is one that the rollout, or the verdict on it, is waiting for.
func (p *planner) holdsUp(n *nodeState) bool {
	if p.Record.Settled {
		return p.previous != nil && (n.progress == restoring || n.verdict.action != wait || p.longTroubled(n))
	}
	return n.cost != free || n.progress == updating || n.progress == restoring || n.verdict.action != wait ||
		n.progress == outdated && (n.memo.Replace.notAdmitted() || p.writesFail(n) || n.prePulling())
}

// noteOf says in one note where a node stands that is not updated.
func (p *planner) noteOf(n *nodeState) Note {
	origin, _ := p.experimentOn(n)
	switch {
	case n.progress == setAside:
		return n.note
	case p.writesFail(n):
		return p.diagnose(n)
	case origin != nil:
		return n.noting(ReasonRestoring, "trying the previous revision, after: "+origin.Message)
	case n.progress == restoring && p.restored(n.origin):
		return n.noting(ReasonRestoring, "going back, after: "+n.origin.Message)
	case n.progress == outdated && n.prePulling():
		return n.noting(ReasonPulling, cmp.Or(n.memo.pull.message, "the new images are being pulled"))
	case n.progress == outdated && p.knownBad(n):
		return n.noting(ReasonBadNode, "the previous revision failed there too: "+p.diagnose(n).Message)
	case n.verdict.action != wait && n.memo.restore.notAdmitted():
		return n.noting(Reason(n.memo.restore.Setback), p.diagnose(n).Message+"; and the pod to replace it is refused: "+n.memo.restore.Message)
	default:
		return p.diagnose(n)
	}
}

func onItsWay(note Note) int {
	if slices.Contains([]Reason{ReasonPodStarting, ReasonOldPodStopping, ReasonSecondPod, ReasonPodMissing}, note.Reason) {
		return 1
	}
	return 0
}

// keptMessage names the nodes that stay on an earlier revision, or is empty if there are none.
func keptMessage(f *fleet) string {
	var notes []Note
	for _, n := range filter(f.by[setAside], func(n *nodeState) bool { return n.kept }) {
		notes = append(notes, n.note)
	}
	if notes == nil {
		return ""
	}
	return "an earlier revision stays on " + Summarize(notes)
}
