package plan

// This file takes a candidate through rollout.steps. The record has the current step,
// so neither a restart nor a new label value makes two run at once. A step goes:
//
//	entered -> begun -> soaking -> [passed -> approved] -> done

import (
	"cmp"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// step is where the current step stands.
type step struct {
	trial
	config.Step
	// index is its place in rollout.steps, or -1 if an edit has removed it or changed its nodes.
	index int
	// selected are the nodes that it selects, and members are those of them that existed when it began.
	selected, members []*nodeState
	// asked is how many members its settings ask for. The candidate works on some, and others are doubtful.
	asked, working, doubtful int
}

// valueOf is the node's value for a step's `by`, or empty if the step has none.
func valueOf(spec config.Step, n *nodeState) string {
	if spec.By == "" {
		return ""
	}
	return cmp.Or(n.Node.Labels[spec.By], unlabelled)
}

func selects(spec config.Step, value string, n *nodeState) bool {
	return n.fit.Start && n.progress != notMeant && spec.Selector.Matches(n.Node.Labels) && valueOf(spec, n) == value
}

func (p *planner) assessStep(f *fleet) *step {
	at := p.Record.Steps
	s := &step{trial: trial{name: at.Current.Name}, index: slices.Index(stepKeys(p.staging.Steps), at.Current.Key)}
	if s.index < 0 {
		return s
	}
	s.Step = p.staging.Steps[s.index]
	isSelected := func(n *nodeState) bool { return selects(s.Step, at.Current.Value, n) }
	isMember := func(n *nodeState) bool {
		return isSelected(n) && (at.Began.IsZero() || !n.Node.CreationTimestamp.After(at.Began))
	}
	s.selected = filter(f.nodes, isSelected)
	s.members = filter(s.selected, isMember)
	s.nodes, s.asked = filter(s.members, p.onTrial), scale(&s.Nodes, len(s.members), true)
	s.working, s.doubtful = count(s.nodes, (*nodeState).isUpdated), count(s.members, p.doubtful)
	s.choices = filter(p.queue(f), func(n *nodeState) bool { return isMember(n) && p.mayTry(n) })

	// A node that is set aside leaves its place to another. If there is none, the step makes do with fewer.
	s.wanted = min(s.asked, len(s.nodes)+count(s.choices, (*nodeState).isOutdated)+count(s.members, p.soonOutdated))
	if !at.Began.IsZero() && at.PassedAt.IsZero() {
		s.more = s.asked - len(s.nodes)
	}
	if !at.SoakSince.IsZero() {
		s.soakEnd = at.SoakSince.Add(s.Soak.Duration)
	}
	return s
}

// doubtful reports whether the node is set aside for a cause that may be the release, or may meet
// every node: it has died or got stuck in its update, or the registry does not give it the images.
func (p *planner) doubtful(n *nodeState) bool {
	noImages := n.note.Reason == Reason(view.PullFailed) || n.note.Reason == ReasonPullDenied
	return n.progress == setAside && (n.cost != free || noImages)
}

// usableInStep reports whether a step that selects the node has anything to do or to wait for there.
func (p *planner) usableInStep(n *nodeState) bool {
	getsPod := n.progress == joining && !n.Node.Dead
	return p.onTrial(n) || n.isOutdated() && p.mayTry(n) || p.soonOutdated(n) || getsPod || p.doubtful(n)
}

// lacksNodes reports whether the step has yet to start on some of its nodes.
func (s *step) lacksNodes() bool { return len(s.nodes) < s.wanted }

// tooDoubtful reports whether the step is short of nodes, and more of them are doubtful than work.
func (s *step) tooDoubtful() bool { return s.working < s.asked && s.doubtful > s.working }

// reached reports whether the candidate is available on the step's nodes.
func (p *planner) reached(s *step) bool {
	return !s.lacksNodes() && s.working > 0 && !s.tooDoubtful() && !slices.ContainsFunc(s.nodes, p.awaited)
}

// verdictsUnderWay reports whether a verdict is on its way, in this step or an earlier one, for trouble that began before a time.
func (p *planner) verdictsUnderWay(f *fleet, before time.Time) bool {
	return slices.ContainsFunc(f.nodes, func(n *nodeState) bool { return p.verdictUnderWay(n, before) })
}

// endStep returns the record with the current step taken one state further, or nil.
func (p *planner) endStep(f *fleet) *Record {
	r, s := p.Record, f.step
	at := &r.Steps
	switch {
	case s.index < 0:
		return p.leaveEditedStep(f)
	case at.Current != p.nameStep(s.index, at.Current.StepID):
		at.Current = p.nameStep(s.index, at.Current.StepID)
	case !at.PassedAt.IsZero():
		if s.Approve && at.AwaitsApproval() || p.verdictsUnderWay(f, cmp.Or(at.ApprovedAt, p.Now)) {
			return nil
		}
		return p.finishStep(f)
	case !slices.ContainsFunc(s.members, p.usableInStep):
		return p.leaveEmptyStep(f)
	// Nodes that join while the window is closed still belong to the step.
	case at.Began.IsZero():
		if s.lacksNodes() && !p.inWindow {
			return nil
		}
		at.Began = p.Now
	case !p.reached(s):
		return nil
	case at.SoakSince.IsZero():
		at.SoakSince, at.SoakEnds = p.Now, p.Now.Add(s.Soak.Duration)
	case !p.soakIsOver(&s.trial) || !p.checksPass(&s.trial) || p.verdictsUnderWay(f, s.soakEnd):
		return nil
	case s.Approve:
		at.PassedAt = p.Now
	default:
		return p.finishStep(f)
	}
	return &r
}

const lastStepPassed = "its last step passed"

func (p *planner) finishStep(f *fleet) *Record {
	r := p.Record
	r.Steps = r.Steps.finish()
	return p.goOn(f, r, f.step.index, lastStepPassed)
}

// leaveEditedStep goes on with the first step that is not done, once no node is half replaced.
func (p *planner) leaveEditedStep(f *fleet) *Record {
	if slices.ContainsFunc(f.nodes, func(n *nodeState) bool { return p.onTrial(n) && p.awaited(n) }) {
		return nil
	}
	return p.goOn(f, p.Record, 0, "it has passed every step that is left in the ConfigMap")
}

// leaveEmptyStep is for a step with no usable member. That never passes. It begins again for
// nodes that have joined since, and gives way if it is one value of a `by` that has others.
func (p *planner) leaveEmptyStep(f *fleet) *Record {
	r := p.Record
	if slices.ContainsFunc(f.step.selected, p.usableInStep) {
		r.Steps = r.Steps.enter(r.Steps.Current)
		return &r
	}
	if next, exists := p.nextStep(f, r.Steps, f.step.index); exists && next.StepID == r.Steps.Current.StepID {
		return nil
	}
	return p.goOn(f, r, f.step.index, lastStepPassed)
}

// goOn enters the next step, looking from an index. If there is none, it promotes the candidate.
func (p *planner) goOn(f *fleet, r Record, from int, whyPromoted string) *Record {
	next, exists := p.nextStep(f, r.Steps, from)
	if !exists {
		return new(p.promote(r, whyPromoted))
	}
	r.Steps = r.Steps.enter(next)
	return &r
}

// nextStep is the first step that is not done, looking from an index.
func (p *planner) nextStep(f *fleet, steps Steps, from int) (next NamedStep, exists bool) {
	done, begun := sets.New[StepID](), sets.New[string]()
	for _, step := range steps.Done {
		done.Insert(step.StepID)
		begun.Insert(step.Key)
	}
	keys := stepKeys(p.staging.Steps)
	for i := from; i < len(keys); i++ {
		for _, value := range valuesOf(p.staging.Steps[i], filter(f.nodes, p.usableInStep)) {
			if id := (StepID{keys[i], value}); !done.Has(id) {
				return p.nameStep(i, id), true
			}
		}
		// It has no usable node, and waits for one.
		if !begun.Has(keys[i]) {
			return p.nameStep(i, StepID{Key: keys[i]}), true
		}
	}
	return NamedStep{}, false
}

// valuesOf lists a step's values among some nodes, in the order in which they get their turn.
func valuesOf(spec config.Step, nodes []*nodeState) []string {
	values := sets.New[string]()
	for _, n := range nodes {
		if value := valueOf(spec, n); selects(spec, value, n) {
			values.Insert(value)
		}
	}
	if values.Has(unlabelled) {
		return append(sets.List(values.Delete(unlabelled)), unlabelled)
	}
	return sets.List(values)
}
