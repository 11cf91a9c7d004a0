package config

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/util/validation"
)

// stagingFields replace a list whole, so that an override can also empty it.
func stagingFields(into *Staging) fields {
	return fields{
		"canarySelector": selector(&into.CanarySelector),
		"canaryPer":      func(s setting) { into.CanaryPer = nil; each(&into.CanaryPer, setting.labelKey)(s) },
		"steps":          func(s setting) { into.Steps = s.readSteps() },
		"checks":         func(s setting) { into.Checks = s.readChecks() },
		"windows":        func(s setting) { into.Windows = s.readWindows() },
	}
}

func (s setting) labelKey() string {
	if !s.isText() || len(validation.IsQualifiedName(s.text())) > 0 {
		s.refuse(fmt.Sprintf("invalid label key %q", s.text()), "write only the key, such as topology.kubernetes.io/zone")
	}
	return s.text()
}

func (s setting) readSteps() []Step {
	var steps []Step
	for _, entry := range s.items("this is not a list of steps", "start each step with a dash, as in `- {nodes: 10%, soak: 30m}`") {
		step := Step{Nodes: allNodes}
		if entry.readWhole(fields{
			"nodes":    amount(&step.Nodes),
			"selector": selector(&step.Selector),
			"by":       func(s setting) { step.By = s.labelKey() },
			"soak":     duration(&step.Soak, 0),
			"approve":  boolean(&step.Approve),
		}) && entry.checkStep(step, steps) {
			steps = append(steps, step)
		}
	}
	return steps
}

func (s setting) checkStep(step Step, earlier []Step) bool {
	larger := slices.IndexFunc(earlier, func(e Step) bool { return e.exceeds(step) })
	switch {
	case !s.has("nodes") && !s.has("selector") && !s.has("by"):
		s.refuse("this step does not say which nodes it is for", "add nodes, selector or by; `nodes: 100%` is every node")
	case s.has("selector") && step.Selector.IsZero():
		s.child("selector", nil).refuse("the selector is empty", "write one, or remove the field to match every node")
	case isZero(&step.Nodes):
		s.child("nodes", nil).refuse("a step needs at least one node", "raise the number, or remove the step")
	case larger >= 0:
		s.refuse(fmt.Sprintf("this step selects fewer nodes than step %d before it", larger+1),
			"steps are cumulative, so count the nodes of earlier steps too, or put this step first")
	default:
		return true
	}
	return false
}

// exceeds reports whether a step reaches more nodes than a later one, in any cluster.
func (s Step) exceeds(later Step) bool {
	sameSelector := s.Selector.Equal(later.Selector)
	if s.Nodes == allNodes && (sameSelector || s.Selector.IsZero()) {
		return later.Nodes != allNodes || !sameSelector
	}
	// Whether a number is more than a percentage depends on the cluster.
	return sameSelector && s.By == later.By && s.Nodes.Type == later.Nodes.Type && ofHundred(&s.Nodes) > ofHundred(&later.Nodes)
}
