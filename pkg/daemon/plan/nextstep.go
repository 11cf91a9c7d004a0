package plan

// This file says how a step is left, and which one follows it.

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

func (p *planner) finishStep(f *fleet) *Record {
	r := p.Record
	r.Steps = r.Steps.finish()
	return p.goOn(f, r, "its last step passed")
}

// leaveEditedStep goes on with the first step that is not done, once no node is half replaced.
func (p *planner) leaveEditedStep(f *fleet) *Record {
	if slices.ContainsFunc(f.nodes, func(n *nodeState) bool { return p.onTrial(n) && p.awaited(n) }) {
		return nil
	}
	return p.goOn(f, p.Record, "it has passed every step that is left in the ConfigMap")
}

// leaveEmptyStep is for a step with no usable member. It begins again for nodes that have joined since.
// Otherwise it waits, or gives way. It is then done only if a person has approved that.
func (p *planner) leaveEmptyStep(f *fleet) *Record {
	const why = "its last step has no usable node, and the others have passed"
	r, s := p.Record, f.step
	switch at := &r.Steps; {
	case !at.Began.IsZero() && at.EmptySince.IsZero():
		at.EmptySince, at.SoakSince = p.Now, time.Time{}
	case !s.empty:
		at.Began = time.Time{}
	case !s.givesWay:
		return nil
	// It never began.
	case at.EmptySince.IsZero():
		return p.goOn(f, r, why)
	case !p.nothingAgainst(f, s.soakEnd):
		return nil
	case s.Approve:
		at.PassedAt = p.Now
	default:
		return p.goOn(f, r, why)
	}
	return &r
}

// goOn enters the next step. If there is none, it promotes the candidate.
func (p *planner) goOn(f *fleet, r Record, whyPromoted string) *Record {
	next, exists := p.nextStep(f, r.Steps)
	if !exists {
		return new(p.promote(r, whyPromoted))
	}
	keys := stepKeys(p.staging.Steps)
	r.Steps.Ended = sets.List(sets.New(r.Steps.Ended...).Insert(keys[:slices.Index(keys, next.Key)]...))
	r.Steps = r.Steps.enter(next)
	return &r
}

// nextStep is the first step that is not done, of an entry that has not ended.
func (p *planner) nextStep(f *fleet, steps Steps) (next NamedStep, exists bool) {
	done, begun := sets.New[StepID](), sets.New[string]()
	for _, step := range steps.Done {
		done.Insert(step.StepID)
		begun.Insert(step.Key)
	}
	usable := filter(f.nodes, p.usableInStep)
	for i, key := range stepKeys(p.staging.Steps) {
		if slices.Contains(steps.Ended, key) {
			continue
		}
		for _, value := range valuesOf(nodesByValue(p.staging.Steps[i], usable)) {
			if id := (StepID{key, value}); !done.Has(id) {
				return p.nameStep(i, id), true
			}
		}
		// It has no usable node, and waits for one.
		if !begun.Has(key) {
			return p.nameStep(i, StepID{Key: key}), true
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
