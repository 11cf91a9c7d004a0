package plan

import (
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// Report says where a rollout stands.
type Report struct {
	Phase Phase `json:"phase"`
	// Message is one line for people. Once a rollout is over, it stays the same.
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
	PhaseRolling     Phase = "Rolling"
	PhasePaused      Phase = "Paused"
	PhaseStalled     Phase = "Stalled"
	PhaseFailed      Phase = "Failed"
	PhaseRollingBack Phase = "RollingBack"
	PhaseRolledBack  Phase = "RolledBack"
)

// Phases lists every phase.
func Phases() []Phase {
	return []Phase{PhaseComplete, PhaseCanary, PhaseWaiting, PhaseRolling, PhasePaused, PhaseStalled, PhaseFailed, PhaseRollingBack, PhaseRolledBack}
}

// Note says why one node is skipped, blocking or dropped.
type Note struct {
	Node    string `json:"node"`
	Reason  Reason `json:"reason"`
	Message string `json:"message"`
}

// Reason is one of the constants below, a [Setback], a [view.Trouble] or a scheduling reason.
type Reason string

// The reasons that are the planner's own.
const (
	ReasonTainted        Reason = "UntoleratedTaint"
	ReasonNodeNotReady   Reason = "NodeNotReady"
	ReasonNodeDied       Reason = "NodeDied"
	ReasonGateEvicts     Reason = "GateEvicts"
	ReasonAlreadyFailing Reason = "AlreadyFailing"
	ReasonOldPodStopping Reason = "OldPodStopping"
	ReasonPodMissing     Reason = "PodMissing"
	ReasonPodStarting    Reason = "PodStarting"
)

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
	r := Report{Revision: p.target.ID, Desired: f.desired, Joining: len(f.by[joining]), Dropped: p.dropped(f), Status: p.status(f)}
	r.Updated = count(f.by[updated], func(s *spot) bool { return s.fit.Start })
	if !p.onDelete() {
		r.Restarts = len(f.by[outdated])
	}
	for _, s := range f.spots {
		switch tries := s.memo.Replace; {
		case s.standing == skipped:
			r.Skipped = append(r.Skipped, s.note)
		// A node stays skipped through each further try, until one gets somewhere.
		case s.surging && tries.Setback != NoSetback && (s.held == nil || s.held.Started.IsZero()):
			r.Skipped = append(r.Skipped, Note{Node: s.Name, Reason: Reason(tries.Setback), Message: tries.Message})
		case !p.Record.Settled && (s.counted || tries.Setback == Refused):
			r.Blocking = append(r.Blocking, p.diagnose(s))
		}
	}
	// Nodes in trouble come before those that are only on their way.
	slices.SortStableFunc(r.Blocking, func(a, b Note) int { return onItsWay(a) - onItsWay(b) })
	r.Phase, r.Message = p.phase(f, &r)
	return r
}

func onItsWay(note Note) int {
	if note.Reason == ReasonPodStarting || note.Reason == ReasonOldPodStopping || note.Reason == ReasonPodMissing {
		return 1
	}
	return 0
}

func (p *planner) phase(f *fleet, r *Report) (Phase, string) {
	record := p.Record
	progress := fmt.Sprintf("revision %s is available on %d of %d nodes", r.Revision, r.Updated, r.Desired)
	if r.Joining > 0 {
		progress += fmt.Sprintf("; %d newly joined", r.Joining)
	}
	if len(r.Blocking) > 0 {
		progress += "; waiting for " + Summarize(r.Blocking)
	}
	switch {
	case record.Halted():
		return PhaseFailed, record.Failure.Message
	case record.Settled && record.Failure != nil:
		return PhaseRolledBack, fmt.Sprintf("back at revision %s: %s", record.Proven.ID, record.Failure.Message)
	case record.Settled && p.onDelete():
		return PhaseComplete, fmt.Sprintf("revision %s is stored; under OnDelete, a node gets it when its pod is deleted", r.Revision)
	case record.Settled:
		return PhaseComplete, fmt.Sprintf("revision %s is on every node that can take it", r.Revision)
	case record.Paused:
		return PhasePaused, progress
	}
	if p.candidate != nil {
		if why := p.promotionNeeded(f); why != "" {
			return PhaseWaiting, fmt.Sprintf("revision %s waits for `rollout promote`: %s", r.Revision, why)
		}
	}
	switch {
	case p.stalled(f):
		if len(r.Blocking) == 0 && len(r.Skipped) > 0 {
			progress += "; skipped " + Summarize(r.Skipped)
		}
		return PhaseStalled, progress
	case p.candidate != nil:
		return PhaseCanary, progress
	case record.Failure != nil:
		return PhaseRollingBack, progress
	default:
		return PhaseRolling, progress
	}
}

// promotionNeeded says why no canary can decide on the candidate, if none can.
func (p *planner) promotionNeeded(f *fleet) string {
	if why := p.shrinkage(f); why != "" {
		return why
	}
	c := p.canary(f)
	if len(c.nodes) > c.passed {
		return ""
	}
	// Only the proven revision can come to these nodes, and it has had its time.
	lost := count(f.spots, func(s *spot) bool {
		return s.counted && !slices.Contains(c.choices, s) && !s.memo.Down.IsZero() && p.reached(s.memo.Down.Add(brokenAfter))
	})
	usable := slices.DeleteFunc(c.choices, func(s *spot) bool {
		// Going on without surge waits until no other node is down.
		return s.note.Reason == Reason(NoRoom) || lost > 0 && p.method(s) == Replace && p.surges()
	})
	switch {
	case len(usable) == 0 && lost == f.counted:
		return "no node with a pod can take a canary of it"
	case lost >= p.budget(f) && !slices.ContainsFunc(usable, func(s *spot) bool { return !s.pod.Ready }):
		return "the budget is spent on nodes that have no Ready pod and can take no canary"
	}
	return ""
}

// stalled reports whether the rollout has stopped for a reason that waiting is unlikely to mend.
func (p *planner) stalled(f *fleet) bool {
	dead := count(f.by[replacing], func(s *spot) bool { return s.Node.Dead })
	if dead >= p.budget(f) {
		return true
	}
	last := p.Record.Clock
	for _, s := range f.spots {
		if s.tried && s.pod != nil && !s.joined {
			last = view.Latest(last, s.pod.CreationTimestamp.Time)
		}
		if s.tried && s.held != nil && s.held.Bound {
			last = view.Latest(last, s.held.CreationTimestamp.Time)
		}
	}
	return p.reached(last.Add(p.patience()))
}

// status counts as upstream does, except that a gated node is desired, and that
// a node is judged by its best pod where upstream takes the oldest.
func (p *planner) status(f *fleet) appsv1.DaemonSetStatus {
	var status appsv1.DaemonSetStatus
	if p.Builtin {
		return status
	}
	tally := func(n *int32, holds bool) {
		if holds {
			*n++
		}
	}
	for _, s := range f.spots {
		occupied := s.pod != nil || s.held != nil || len(s.ended)+len(s.leaving) > 0
		if !p.provenOpen.Check(&s.Node.Node).Start {
			tally(&status.NumberMisscheduled, occupied)
			continue
		}
		status.DesiredNumberScheduled++
		tally(&status.CurrentNumberScheduled, occupied)
		tally(&status.NumberReady, ready(s.pod) || ready(s.held))
		tally(&status.NumberAvailable, p.available(s, s.pod) || p.available(s, s.held))
		tally(&status.UpdatedNumberScheduled, p.runs(s.pod, p.Record.Proven) || p.runs(s.held, p.Record.Proven))
	}
	status.NumberUnavailable = status.DesiredNumberScheduled - status.NumberAvailable
	return status
}
