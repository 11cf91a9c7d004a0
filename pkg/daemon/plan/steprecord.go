package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// StepName is what people call a step: its number from 1, and for a step with `by` a slash and the label's value.
type StepName string

// CanaryStep stands for the canary where a step's name is expected.
const CanaryStep StepName = "canary"

// unlabelled stands for the value of a label that a node lacks. No real value starts with an underscore.
const unlabelled = "_none"

// StepID identifies a step by the nodes that it selects, so that it stays the same when the list around it is edited.
type StepID struct {
	Key string `json:"key"`
	// Value is that of the label `by`. It is empty if there is no `by`, or no node that could give it a value.
	Value string `json:"value,omitempty"`
}

// NamedStep is a step, with the name and the description that it had when it was reached.
type NamedStep struct {
	StepID
	Name  StepName `json:"name"`
	About string   `json:"about,omitempty"`
}

// Steps is how far the candidate has come. Each time is about the current step, and is zero until it has come.
type Steps struct {
	// Current is zero during the canary.
	Current NamedStep `json:"current,omitzero"`
	// Began is when it could first update a node. It covers the nodes that existed then.
	Began     time.Time `json:"began,omitzero"`
	SoakSince time.Time `json:"soakSince,omitzero"`
	// SoakEnds is stored only for the subcommands to show, and for the canary too.
	SoakEnds time.Time `json:"soakEnds,omitzero"`
	// EmptySince is when it lost its last usable node, having begun. It lasts until the next soak.
	EmptySince time.Time `json:"emptySince,omitzero"`
	// PassedAt is since when it has lacked only an approval. It and ApprovedAt are set only for a step that needs one.
	PassedAt   time.Time `json:"passedAt,omitzero"`
	ApprovedAt time.Time `json:"approvedAt,omitzero"`

	// Done are the steps before it.
	Done []NamedStep `json:"done,omitempty"`
	// Ended are the keys of the entries of rollout.steps that it has left behind. A new value of their `by` gets no turn.
	Ended []string `json:"ended,omitempty"`
}

func (s Steps) entered() bool { return s.Current.Key != "" }

// StepName is that of the candidate's step or of its canary. It is empty if there is no candidate.
func (r Record) StepName() StepName {
	if r.Candidate() == nil {
		return ""
	}
	return cmp.Or(r.Steps.Current.Name, CanaryStep)
}

// AwaitsApproval reports whether the current step has passed, and needs `rollout approve`.
func (s Steps) AwaitsApproval() bool { return !s.PassedAt.IsZero() && s.ApprovedAt.IsZero() }

// enter makes a step the current one, from its start.
func (s Steps) enter(step NamedStep) Steps { return Steps{Current: step, Done: s.Done, Ended: s.Ended} }

// finish adds the current step to those that are done.
func (s Steps) finish() Steps {
	s.Done = append(slices.Clone(s.Done), NamedStep{StepID: s.Current.StepID, Name: s.Current.Name})
	return s
}

// stepKeys has the key of each step. Steps that select the same nodes are told apart by their order. Their
// number is part of the key too, so that none passes for done when an earlier one is removed.
func stepKeys(steps []config.Step) []string {
	selections, total := make([]string, len(steps)), map[string]int{}
	for i, step := range steps {
		selections[i] = fmt.Sprintf("%s;%s;%s", &step.Nodes, step.Selector, step.By)
		total[selections[i]]++
	}
	keys, seen := make([]string, len(steps)), map[string]int{}
	for i, selection := range selections {
		seen[selection]++
		keys[i] = fmt.Sprintf("%s;%d/%d", selection, seen[selection], total[selection])
	}
	return keys
}

func (p *planner) nameStep(index int, id StepID) NamedStep {
	spec := p.staging.Steps[index]
	named := NamedStep{StepID: id, Name: StepName(strconv.Itoa(index + 1))}
	switch id.Value {
	case "":
		spec.By = ""
		named.About = spec.Describe("")
	case unlabelled:
		named.Name, named.About = named.Name+"/"+unlabelled, spec.Describe("")
	default:
		named.Name, named.About = named.Name+"/"+StepName(id.Value), spec.Describe(id.Value)
	}
	return named
}
