// Package plan decides what to do about one DaemonSet's pods. [Decide] is a
// pure function from a snapshot to a plan, shared by the controller, the
// simulation and the subcommands.
//
// Every step follows from what the cluster shows and from the [Record], so a
// restart resumes anywhere. What the [Ledger] remembers besides only spares
// futile writes and excuses bad nodes; without it, a plan is more cautious.
package plan

import (
	"cmp"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// Plan is what to do next.
type Plan struct {
	// Record, if set, must be stored and the plan made again. Jobs then has
	// none that roll.
	Record *Record
	// Jobs are in the order to start them: gated nodes first, rollouts last.
	Jobs []Job
	// Memos are those that differ from the snapshot's, by node.
	Memos map[string]Memo
	// Next is when time alone changes the plan. It is zero if it never does.
	Next time.Time
	// Report is set for a whole snapshot.
	Report Report
}

// planner holds what is worked out once for all nodes.
type planner struct {
	Snapshot
	plan Plan

	candidate *Revision // nil outside a canary
	target    *Revision // what replaced pods become: the candidate, or else the proven revision
	known     map[RevisionID]*Revision

	// Our pods pass the gate. A node is meant for a revision if it would take
	// it while alive, and is open to it if it takes it now.
	provenOpen, targetOpen                  scheduling.Constraints
	provenMeant, targetMeant, previousMeant scheduling.Constraints
}

// passing tolerates the gate, and the taints that only say that a node is down.
func (p *planner) passing() []corev1.Toleration {
	return []corev1.Toleration{
		p.Gate.Toleration(),
		{Key: corev1.TaintNodeNotReady, Operator: corev1.TolerationOpExists},
		{Key: corev1.TaintNodeUnreachable, Operator: corev1.TolerationOpExists},
	}
}

func newPlanner(snapshot Snapshot) *planner {
	record := snapshot.Record
	p := &planner{Snapshot: snapshot, candidate: record.Candidate(), known: map[RevisionID]*Revision{}}
	p.target = cmp.Or(p.candidate, record.Proven)
	previous := cmp.Or(record.Previous, record.Proven)
	for _, revision := range snapshot.History {
		p.known[revision.ID] = revision
	}
	for _, revision := range []*Revision{previous, record.Desired, record.Proven} {
		p.known[revision.ID] = revision
	}
	p.provenOpen = record.Proven.constraints.Tolerating(p.Gate.Toleration())
	p.targetOpen = p.target.constraints.Tolerating(p.Gate.Toleration())
	p.provenMeant = record.Proven.constraints.Tolerating(p.passing()...)
	p.targetMeant = p.target.constraints.Tolerating(p.passing()...)
	p.previousMeant = previous.constraints.Tolerating(p.passing()...)
	return p
}

// Decide makes the plan for a snapshot, which it does not change.
func Decide(snapshot Snapshot) Plan {
	p := newPlanner(snapshot)
	storage := make([]spot, len(p.Sites))
	spots := make([]*spot, len(p.Sites))
	for i := range p.Sites {
		spots[i] = &storage[i]
		p.survey(&p.Sites[i], spots[i])
	}
	slices.SortFunc(spots, func(a, b *spot) int { return cmp.Compare(a.Name, b.Name) })

	for _, gated := range []bool{true, false} {
		for _, s := range spots {
			if s.gated == gated {
				p.tend(s)
			}
		}
	}
	if p.Whole {
		f := p.assess(spots)
		if p.plan.Record = p.advance(f); p.plan.Record == nil && p.mayRoll(f) {
			p.roll(f)
		}
		p.plan.Report = p.report(f)
	}
	for _, s := range spots {
		if s.memo != s.Memo {
			if p.plan.Memos == nil {
				p.plan.Memos = map[string]Memo{}
			}
			p.plan.Memos[s.Name] = s.memo
		}
	}
	return p.plan
}

func (p *planner) onDelete() bool { return p.Strategy.Type == appsv1.OnDeleteDaemonSetStrategyType }

// reached reports whether a time has come, and otherwise asks to be woken then.
func (p *planner) reached(t time.Time) bool {
	if !p.Now.Before(t) {
		return true
	}
	if p.plan.Next.IsZero() || t.Before(p.plan.Next) {
		p.plan.Next = t
	}
	return false
}

// free reports whether a job may be started on the node.
func (p *planner) free(s *spot) bool {
	return s.Busy == Idle && !s.planned && p.reached(s.memo.NextWrite)
}

func (p *planner) start(s *spot, purpose Purpose, why string, steps ...Step) {
	s.planned = true
	job := Job{Node: s.Name, Purpose: purpose, Why: why, Steps: steps}
	if s.Node != nil {
		job.NodeUID = s.Node.UID
	}
	p.plan.Jobs = append(p.plan.Jobs, job)
}
