package cli

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/apis/core"
	"k8s.io/kubernetes/pkg/apis/core/helper"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// neverOpens warns of settings under which no node could open, or none that a rule matches.
// It knows only our own manifests: `plan` also looks at other teams' DaemonSets.
func neverOpens(in *config.Input) []string {
	var warnings []string
	if in.Gate.DryRun {
		warnings = append(warnings, "gate.dryRun is set, so no node opens")
	}
	var everywhere []config.Key
	for _, ds := range in.DaemonSets {
		if ds.Required && in.Gate.IfIneligible == config.IneligibleHold {
			everywhere = append(everywhere, ds.Key())
		}
	}
	var conditions []config.Condition
	for _, rule := range in.Gate.Rules {
		if rule.Nodes.IsZero() {
			conditions = append(conditions, rule.Conditions...)
		}
	}
	if !scheduling.Satisfiable(placementsOf(in, everywhere)...) {
		return append(warnings, fmt.Sprintf("no node can open: every node waits for %s, and no labels satisfy their node selectors together; "+
			"name each in a rule under gate.rules, or set `ifIneligible: skip`", joined(everywhere)))
	}
	if clash := clashing(conditions); clash != "" {
		return append(warnings, "no node can open: "+clash)
	}
	for i, rule := range in.Gate.Rules {
		for _, slip := range misspelled(rule) {
			warnings = append(warnings, fmt.Sprintf("gate.rules[%d]: %s", i, slip))
		}
		if why := ruleNeverHolds(in, rule, everywhere, conditions); why != "" {
			warnings = append(warnings, fmt.Sprintf("gate.rules[%d], for the nodes %q: %s", i, rule.Nodes, why))
		}
	}
	return warnings
}

// misspelled finds names in a rule that no node is going to report.
func misspelled(rule config.Rule) []string {
	var slips []string
	for _, c := range rule.Conditions {
		for _, known := range []corev1.NodeConditionType{corev1.NodeReady, corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure, corev1.NodeNetworkUnavailable} {
			if c.Type != known && strings.EqualFold(string(c.Type), string(known)) {
				slips = append(slips, fmt.Sprintf("no node has the condition %s; write %s", c.Type, known))
			}
		}
	}
	for _, name := range rule.Resources {
		if !strings.Contains(string(name), "/") && !helper.IsStandardResourceName(core.ResourceName(name)) {
			slips = append(slips, fmt.Sprintf("no node has the resource %s; a device's name has a domain, as in nvidia.com/gpu", name))
		}
	}
	return slips
}

// ruleNeverHolds is given the DaemonSets and the conditions that every node waits for.
func ruleNeverHolds(in *config.Input, rule config.Rule, everywhere []config.Key, conditions []config.Condition) string {
	if rule.Nodes.IsZero() {
		return ""
	}
	nodes := scheduling.Placement{rule.Nodes.Requirements()}
	possible := func(keys ...config.Key) bool { return scheduling.Satisfiable(append(placementsOf(in, keys), nodes)...) }
	// A node that this rule matches also waits for what a wider rule asks.
	required, conditions := slices.Clone(everywhere), slices.Clone(conditions)
	for _, other := range in.Gate.Rules {
		if !other.Nodes.IsZero() && narrows(rule.Nodes, other.Nodes) {
			required, conditions = append(required, other.DaemonSets...), append(conditions, other.Conditions...)
		}
	}
	switch {
	case !possible():
		return "no node can have such labels; correct the selector"
	case !possible(everywhere...):
		return fmt.Sprintf("none of them can open, as every node waits for %s, whose node selectors exclude them; name those in a rule, or set `ifIneligible: skip`", joined(everywhere))
	case !possible(required...):
		return fmt.Sprintf("none of them can open, as no such node satisfies the node selectors of %s; correct the rule or the manifests", joined(required))
	case len(rule.AnyOf) > 0 && !slices.ContainsFunc(rule.AnyOf, func(key config.Key) bool { return possible(append(slices.Clone(required), key)...) }):
		return fmt.Sprintf("none of them can open, as none of %s can select them; correct the rule or the manifests", joined(rule.AnyOf))
	case clashing(conditions) != "":
		return "none of them can open: " + clashing(conditions)
	default:
		return ""
	}
}

// narrows reports whether a selector has all the terms of a wider one.
func narrows(narrow, wide config.Selector) bool {
	for _, term := range wide.Requirements() {
		if !slices.ContainsFunc(narrow.Requirements(), term.Equal) {
			return false
		}
	}
	return true
}

func placementsOf(in *config.Input, keys []config.Key) []scheduling.Placement {
	var placements []scheduling.Placement
	for _, key := range keys {
		if ds, ours := in.Find(key); ours {
			placements = append(placements, scheduling.PlacementOf(&ds.Manifest.Spec.Template.Spec))
		}
	}
	return placements
}

// clashing names conditions that cannot hold together, or is empty.
func clashing(conditions []config.Condition) string {
	for _, condition := range conditions {
		same := slices.DeleteFunc(slices.Clone(conditions), func(c config.Condition) bool { return c.Type != condition.Type })
		satisfies := func(status corev1.ConditionStatus) bool {
			return !slices.ContainsFunc(same, func(c config.Condition) bool { return !c.Accepts(status) })
		}
		if !slices.ContainsFunc([]corev1.ConditionStatus{"", corev1.ConditionTrue, corev1.ConditionFalse, corev1.ConditionUnknown}, satisfies) {
			return fmt.Sprintf("the conditions %s cannot hold together; remove one", joined(same))
		}
	}
	return ""
}

func joined[T fmt.Stringer](values []T) string {
	texts := make([]string, len(values))
	for i, value := range values {
		texts[i] = value.String()
	}
	return strings.Join(texts, ", ")
}
