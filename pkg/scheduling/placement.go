package scheduling

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
)

// Placement is the labels that a pod asks of a node: all the requirements of any one of its alternatives.
type Placement []labels.Requirements

var operators = map[corev1.NodeSelectorOperator]selection.Operator{
	corev1.NodeSelectorOpIn: selection.In, corev1.NodeSelectorOpNotIn: selection.NotIn,
	corev1.NodeSelectorOpExists: selection.Exists, corev1.NodeSelectorOpDoesNotExist: selection.DoesNotExist,
}

// PlacementOf reads a pod's node selector and required node affinity. It leaves out
// comparisons of numbers and of fields, so it may allow more nodes than the pod does.
func PlacementOf(spec *corev1.PodSpec) Placement {
	require := func(all labels.Requirements, key string, operator selection.Operator, values ...string) labels.Requirements {
		requirement, err := labels.NewRequirement(key, operator, values)
		if err != nil {
			return all
		}
		return append(slices.Clip(all), *requirement)
	}
	var selector labels.Requirements
	for _, key := range slices.Sorted(maps.Keys(spec.NodeSelector)) {
		selector = require(selector, key, selection.Equals, spec.NodeSelector[key])
	}
	if spec.Affinity == nil || spec.Affinity.NodeAffinity == nil || spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution == nil {
		return Placement{selector}
	}
	var placement Placement
	for _, term := range spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms {
		alternative := selector
		for _, e := range term.MatchExpressions {
			alternative = require(alternative, e.Key, operators[e.Operator], e.Values...)
		}
		placement = append(placement, alternative)
	}
	return placement
}

// Satisfiable reports whether some node could satisfy all the placements. It also
// reports true if they have too many combinations of alternatives to try.
func Satisfiable(placements ...Placement) bool {
	triesLeft := 10_000
	var search func(chosen labels.Requirements, rest []Placement) bool
	search = func(chosen labels.Requirements, rest []Placement) bool {
		if triesLeft--; len(rest) == 0 || triesLeft < 0 {
			return true
		}
		return slices.ContainsFunc(rest[0], func(alternative labels.Requirements) bool {
			all := slices.Concat(chosen, alternative)
			return consistent(all) && search(all, rest[1:])
		})
	}
	return search(nil, placements)
}

// consistent tries, for each key, no label, each value that is named, and one that is not.
func consistent(all labels.Requirements) bool {
	const unnamed = "not a label value"
	byKey := map[string]labels.Requirements{}
	for _, r := range all {
		if r.Operator() != selection.GreaterThan && r.Operator() != selection.LessThan {
			byKey[r.Key()] = append(byKey[r.Key()], r)
		}
	}
	for key, requirements := range byKey {
		candidates := []labels.Set{{}, {key: unnamed}}
		for _, r := range requirements {
			for _, value := range r.ValuesUnsorted() {
				candidates = append(candidates, labels.Set{key: value})
			}
		}
		if selector := labels.NewSelector().Add(requirements...); !slices.ContainsFunc(candidates, func(set labels.Set) bool { return selector.Matches(set) }) {
			return false
		}
	}
	return true
}
