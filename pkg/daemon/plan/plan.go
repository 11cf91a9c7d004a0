// Package plan decides what to do about one DaemonSet's pods. [Decide] is a
// pure function from a snapshot to a plan, shared by the controller and the
// subcommands.
//
// The target is the revision that is being rolled out. A plan asks three questions
// of each node:
//
//   - How far is it on the way to the target? See progress.go.
//   - If its pod is in trouble, whose fault is that? See verdict.go, which also
//     says when a release is rolled back.
//   - What budget does it use? See budget.go.
//
// From the answers, stage.go moves the rollout from one stage to the next, and
// restore.go and replace.go choose the pods to replace. While the target is a candidate,
// canary.go and steps.go say which nodes may get it. Work that needs no budget is
// planned node by node: see cleanup.go, surge.go, handover.go and fill.go.
//
// Each pod that we create in place of another is annotated with its origin, and
// verdicts are in the [Record], so a restart resumes anywhere. It loses only the
// [Memo] of each node, so that deadlines and back-offs start again.
package plan

import (
	"cmp"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// Plan is what to do next.
type Plan struct {
	// Record, if set, must be stored and the plan made again. Jobs then has
	// none that roll.
	Record *Record
	// Jobs are in the order to start them: gated nodes first, rollouts last.
	Jobs []Job
	// Questions are the checks to ask now, unless they are being asked already.
	Questions []Question
	// Memos are those that differ from the snapshot's, by node.
	Memos map[string]Memo
	// Next is when time alone changes the plan. It is zero if it never does.
	Next time.Time
	// RollsBack is set, for a whole snapshot, while a rollback is under way that a new template would cut short.
	RollsBack bool
	// Report is set for a whole snapshot.
	Report Report
}

// planner holds what is worked out once for all nodes.
type planner struct {
	*Snapshot
	jobs   []Job
	timers timers

	staging *config.Staging
	// inWindow is set if the windows let pods be replaced now. Only a whole plan needs to know.
	inWindow bool

	candidate *Revision // nil unless a revision waits for its promotion
	target    *Revision // what replaced pods become: the candidate, or else the proven revision
	previous  *Revision // what the target is judged against; nil if it is not judged
	known     map[RevisionID]*Revision
	findings  map[types.UID][]Finding // by node

	// Our pods pass the gate. A node is meant for a revision if it would take
	// it while alive, and is open to it if it takes it now.
	provenOpen, targetOpen   scheduling.Constraints
	provenMeant, targetMeant scheduling.Constraints
}

func newPlanner(snapshot *Snapshot) *planner {
	record := &snapshot.Record
	p := &planner{
		Snapshot: snapshot, timers: timers{now: snapshot.Now}, candidate: record.Candidate(), target: record.Target(),
		known: map[RevisionID]*Revision{}, findings: map[types.UID][]Finding{}, staging: snapshot.Rollout.Staged(),
	}
	p.inWindow = snapshot.Whole && p.staging.Windows.Open(snapshot.Now)
	// If a pod of the previous revision would count as one of the target, there is nothing to compare.
	if fallback := record.Fallback(); fallback != nil && p.compare(fallback, p.target) == differs {
		p.previous = fallback
	}
	for _, revision := range snapshot.History {
		p.known[revision.ID] = revision
	}
	for _, revision := range []*Revision{record.Previous, record.Restarting, record.Desired, record.Proven} {
		if revision != nil {
			p.known[revision.ID] = revision
		}
	}
	for _, finding := range record.Findings {
		p.findings[finding.NodeUID] = append(p.findings[finding.NodeUID], finding)
	}
	p.provenOpen, p.provenMeant = p.open(record.Proven), p.meant(record.Proven.constraints)
	p.targetOpen, p.targetMeant = p.provenOpen, p.provenMeant
	if p.candidate != nil {
		p.targetOpen, p.targetMeant = p.open(p.target), p.meant(p.target.constraints)
	}
	return p
}

func (p *planner) open(revision *Revision) scheduling.Constraints {
	return revision.constraints.Tolerating(p.Gate.Toleration())
}

// meant tolerates the gate, and the taints that only say that a node is down.
func (p *planner) meant(constraints scheduling.Constraints) scheduling.Constraints {
	return constraints.Tolerating(
		p.Gate.Toleration(),
		corev1.Toleration{Key: corev1.TaintNodeNotReady, Operator: corev1.TolerationOpExists},
		corev1.Toleration{Key: corev1.TaintNodeUnreachable, Operator: corev1.TolerationOpExists},
	)
}

// Decide makes the plan for a snapshot, which it does not change.
func Decide(snapshot Snapshot) Plan {
	p := newPlanner(&snapshot)
	nodes := p.readNodes()
	for _, gated := range []bool{true, false} {
		for _, n := range nodes {
			if n.gated == gated {
				p.planUpkeep(n)
			}
		}
	}
	var plan Plan
	if p.Whole {
		f := p.assess(nodes)
		plan.Record = p.nextRecord(f)
		if plan.Record == nil && p.mayReplace(f) {
			p.restoreNodes(f)
			p.updateNodes(f)
		}
		if plan.Record == nil {
			plan.Questions = p.questions(f)
		}
		if change := p.staging.Windows.NextChange(p.Now); !change.IsZero() {
			p.timers.wakeAt(change)
		}
		plan.Report, plan.RollsBack = p.report(f), p.rollsBack(f)
	}
	for _, n := range nodes {
		if n.memo != n.Memo {
			if plan.Memos == nil {
				plan.Memos = map[string]Memo{}
			}
			plan.Memos[n.Name] = n.memo
		}
	}
	plan.Jobs, plan.Next = p.jobs, p.timers.next
	return plan
}

// readNodes returns the state of each site, by name.
func (p *planner) readNodes() []*nodeState {
	storage := make([]nodeState, len(p.Sites))
	nodes := make([]*nodeState, len(p.Sites))
	for i := range p.Sites {
		nodes[i] = &storage[i]
		p.readNode(&p.Sites[i], nodes[i])
	}
	slices.SortFunc(nodes, func(a, b *nodeState) int { return cmp.Compare(a.Name, b.Name) })
	return nodes
}

// planUpkeep plans the job, if any, that one node needs and that costs no budget.
func (p *planner) planUpkeep(n *nodeState) {
	// A cache that lists anew may skip the event of a write.
	const recheck = 10 * time.Second
	if n.Busy != Idle {
		p.timers.wakeAt(p.Now.Add(recheck))
	}
	switch {
	case n.Name == "" || !p.idle(n):
	case n.Node == nil:
		p.sweep(n)
	case len(n.unclaimed) > 0:
		p.claim(n)
	default:
		for _, chore := range []func(*nodeState){p.clear, p.finishHeld, p.createOwed, p.ungate, p.fill, p.patch, p.clearPrePull} {
			if chore(n); n.planned {
				return
			}
		}
	}
}

func (p *planner) onDelete() bool { return p.Strategy.Type == appsv1.OnDeleteDaemonSetStrategyType }

func (p *planner) deadline() time.Duration { return p.Rollout.ProgressDeadline.Duration }

// idle reports whether a job may be started on the node.
func (p *planner) idle(n *nodeState) bool {
	return n.Busy == Idle && !n.planned && p.timers.passed(n.memo.NextWrite)
}

func (p *planner) start(n *nodeState, purpose Purpose, why string, steps ...Step) {
	n.planned = true
	job := Job{Node: n.Name, Purpose: purpose, Why: why, Steps: steps}
	if n.Node != nil {
		job.NodeUID = n.Node.UID
	}
	p.jobs = append(p.jobs, job)
}
