package untaint

import (
	"slices"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// result is a finding, with the facts behind it that only decisions need.
type result struct {
	Finding
	phase Phase
	// skipped is set if the node does not wait for the subject, as that does not select it.
	skipped bool
	// subject is the DaemonSet that the finding is about. It is nil for the other kinds of check.
	subject *subject
	// unseen is set if a DaemonSet that the finding depends on cannot be read.
	unseen bool
}

func (r result) fails() bool { return r.Reason != "" }

// absent reports whether the check fails because a pod is not on the node.
func (r result) absent() bool { return r.subject != nil && r.fails() && !r.subject.placed() }

// fact is the result of a check that has one step. The message says how it fails, and is empty if it holds.
func fact(subject, statement string, reason Reason, message string) result {
	if message == "" {
		return result{Finding: Finding{Subject: subject, Held: []string{statement}}}
	}
	return result{Finding: Finding{Subject: subject, Failed: statement, Reason: reason, Message: message}, phase: Starting}
}

// results are those of all the checks on one node.
type results []result

// first returns the failure that gives the node its reason, or nil if every check holds.
func (all results) first() *result {
	var first *result
	for i := range all {
		if r := &all[i]; r.fails() && (first == nil || r.Reason.rank() < first.Reason.rank()) {
			first = r
		}
	}
	return first
}

func (all results) some(holds func(result) bool) bool { return slices.ContainsFunc(all, holds) }

// runChecks tests everything that the node waits for.
func runChecks(snapshot Snapshot) results {
	var all results
	rules := snapshot.Gate.RulesFor(&snapshot.Node.Node)
	for _, required := range snapshot.Required {
		if need := needOf(snapshot.Gate, rules, required); need != notNeeded {
			all = append(all, checkDaemonSet(snapshot, required, need))
		}
	}
	for _, rule := range rules {
		if len(rule.AnyOf) > 0 {
			all = append(all, checkAnyOf(snapshot, rule))
		}
	}
	for _, driver := range snapshot.Gate.DriversFor(&snapshot.Node.Node) {
		all = append(all, checkDriver(snapshot, driver))
	}
	for _, condition := range distinct(rules, func(r config.Rule) []config.Condition { return r.Conditions }) {
		all = append(all, checkCondition(snapshot.Node, condition))
	}
	for _, resource := range distinct(rules, resourcesOf) {
		all = append(all, checkResource(snapshot.Node, resource))
	}
	if starting := checkNode(snapshot, all); starting.fails() {
		all = slices.Insert(all, 0, starting)
	}
	return all
}

func distinct[T comparable](rules []config.Rule, of func(config.Rule) []T) []T {
	var all []T
	for _, rule := range rules {
		for _, value := range of(rule) {
			if !slices.Contains(all, value) {
				all = append(all, value)
			}
		}
	}
	return all
}

// need is what a DaemonSet means to a node that it does not select. The strictest that applies counts.
type need int

const (
	notNeeded need = iota
	ifSelected
	// onceSelected holds the node until it gets the labels that the DaemonSet selects.
	onceSelected
	// always holds it too, but no label is expected.
	always
)

func needOf(gate config.Gate, rules []config.Rule, required Required) need {
	strictest := notNeeded
	switch {
	case required.ByRule:
	case gate.IfIneligible == config.IneligibleSkip:
		strictest = ifSelected
	default:
		strictest = always
	}
	for _, rule := range rules {
		if slices.Contains(rule.DaemonSets, required.Key) {
			strictest = max(strictest, needBy(rule))
		}
	}
	return strictest
}

func needBy(rule config.Rule) need {
	if rule.Nodes.IsZero() {
		return ifSelected
	}
	return onceSelected
}
