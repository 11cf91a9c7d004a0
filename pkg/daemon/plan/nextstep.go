package plan

// This file says how a step is left, and which one follows it.

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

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
// The candidate may be why a step has lost its nodes, so that saves it neither its soak nor its approval.
func (p *planner) leaveEmptyStep(f *fleet) *Record {
	r, s := p.Record, f.step
	switch at := &r.Steps; {
	case !at.Began.IsZero() && at.EmptySince.IsZero():
		at.EmptySince, at.SoakSince = p.Now, time.Time{}
	case slices.ContainsFunc(s.selected, p.usableInStep):
		at.Began = time.Time{}
	case !p.givesWay(f, s) || !p.timers.passed(s.givesWayAt):
		return nil
	case s.Approve && !at.EmptySince.IsZero():
		at.PassedAt = p.Now
	default:
		return p.goOn(f, r, s.index, lastStepPassed)
	}
	return &r
}

// givesWay reports whether a step that has no usable node need not wait for one.
func (p *planner) givesWay(f *fleet, s *step) bool {
	next, exists := p.nextStep(f, p.Record.Steps, s.index)
	return !exists || next.StepID != p.Record.Steps.Current.StepID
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

// nextStep is the first step that is not done, looking from an index. An entry
// before that has had its turn, unless an edit has put it there since.
func (p *planner) nextStep(f *fleet, steps Steps, from int) (next NamedStep, exists bool) {
	done, begun := sets.New[StepID](), sets.New[string]()
	for _, step := range steps.Done {
		done.Insert(step.StepID)
		begun.Insert(step.Key)
	}
	keys := stepKeys(p.staging.Steps)
	for i := range keys {
		if i < from && begun.Has(keys[i]) {
			continue
		}
		for _, value := range valuesOf(nodesByValue(p.staging.Steps[i], filter(f.nodes, p.usableInStep))) {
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

// nodesByValue sorts those of some nodes that a step selects by their value for its `by`.
func nodesByValue(spec config.Step, nodes []*nodeState) map[string][]*nodeState {
	byValue := map[string][]*nodeState{}
	for _, n := range nodes {
		if value := valueOf(spec, n); selects(spec, value, n) {
			byValue[value] = append(byValue[value], n)
		}
	}
	return byValue
}

// valuesOf lists the values in the order in which they get their turn.
func valuesOf(byValue map[string][]*nodeState) []string {
	values := sets.KeySet(byValue)
	if values.Has(unlabelled) {
		return append(sets.List(values.Delete(unlabelled)), unlabelled)
	}
	return sets.List(values)
}
