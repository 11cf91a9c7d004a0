package plan

import (
	"slices"
	"testing"
)

// ruleCase is evidence for which one rule must decide. Where it can, it has the
// facts of the later rules too, so that the order is tested as well.
type ruleCase struct {
	rule     string
	evidence evidence
	want     verdict
}

func checkRules(t *testing.T, table []rule, cases []ruleCase) {
	t.Helper()
	for _, c := range cases {
		if got := firstRule(table, c.evidence); got.name != c.rule || got.verdict != c.want {
			t.Errorf("%+v:\nwant %q, %+v\ngot  %q, %+v", c.evidence, c.rule, c.want, got.name, got.verdict)
		}
	}
}

func checkEachRuleHasACase(t *testing.T, table []rule, cases []ruleCase) {
	t.Helper()
	for _, r := range table {
		if !slices.ContainsFunc(cases, func(c ruleCase) bool { return c.rule == r.name }) {
			t.Errorf("the rule %q has no case", r.name)
		}
	}
}

func TestNoPodSaysAnythingOnANodeInTrouble(t *testing.T) {
	cases := []ruleCase{
		{"a person has skipped the node", evidence{skipped: true, nodeDown: true, overdue: true, comparable: true, steady: true}, verdict{action: report}},
		{"the node is down", evidence{nodeDown: true, oldPodStuck: true, overdue: true, comparable: true}, verdict{action: report}},
		{"the old pod does not stop", evidence{oldPodStuck: true, oldPodStopping: true, overdue: true, comparable: true}, verdict{action: report}},
		{"the old pod is still stopping", evidence{oldPodStopping: true, overdue: true, noRoom: true, restorable: true}, verdict{action: wait}},
	}
	checkEachRuleHasACase(t, nodeRules, cases)
	for _, table := range [][]rule{newPodRules, experimentRules, refusalRules} {
		checkRules(t, table, cases)
	}
}

func TestAFailingNewPodIsNeverBlamedAtOnce(t *testing.T) {
	const (
		cameBack  = "the new revision has come back to a restored node"
		noRoom    = "there is no room for the pod"
		knownBad  = "the node is known to be bad"
		already   = "the node's pod was already failing"
		young     = "the deadline has not passed"
		noCompare = "there is no previous revision to compare with"
		failed    = "the pod has failed"
	)
	cases := []ruleCase{
		{cameBack, evidence{cameBack: true, comparable: true}, verdict{action: restore}},
		{young, evidence{cameBack: true}, verdict{action: wait}},
		{noRoom, evidence{noRoom: true, restorable: true, alreadyFailing: true, visibleTrouble: true, outage: true}, verdict{action: restore}},
		{young, evidence{noRoom: true}, verdict{action: wait}},
		{knownBad, evidence{knownBad: true, comparable: true}, verdict{action: report}},
		{knownBad, evidence{knownBad: true, surging: true, overdue: true, comparable: true}, verdict{action: report}},
		{young, evidence{knownBad: true, surging: true}, verdict{action: wait}},
		{"the node's pod was failing along with most others", evidence{alreadyFailing: true, failedWithMost: true, visibleTrouble: true}, verdict{action: wait}},
		{already, evidence{alreadyFailing: true, failedWithMost: true, overdue: true}, verdict{action: report}},
		{already, evidence{alreadyFailing: true, visibleTrouble: true}, verdict{action: report}},
		{already, evidence{alreadyFailing: true, overdue: true, comparable: true}, verdict{action: report}},
		{young, evidence{alreadyFailing: true}, verdict{action: wait}},
		{young, evidence{visibleTrouble: true, wasAvailable: true, comparable: true, haltsRollout: true}, verdict{action: wait}},
		{young, evidence{outage: true, candidateMends: true}, verdict{action: wait}},
		{"old pods are failing too, and the candidate has mended a node", evidence{overdue: true, outage: true, candidateMends: true, comparable: true, haltsRollout: true}, verdict{action: report}},
		{failed, evidence{overdue: true, candidateMends: true, comparable: true}, verdict{action: experiment}},
		{"old pods are failing too", evidence{overdue: true, outage: true, comparable: true, haltsRollout: true}, verdict{action: wait}},
		{"no pod has reached the node", evidence{overdue: true, noPod: true, comparable: true}, verdict{action: report}},
		{"no pod has reached the node", evidence{overdue: true, noRoom: true, comparable: true}, verdict{action: report}},
		{noCompare, evidence{overdue: true, wasAvailable: true, haltsRollout: true}, verdict{action: report}},
		{"the registry does not answer", evidence{overdue: true, comparable: true, registryUnreachable: true, haltsRollout: true}, verdict{action: experiment}},
		{"onFailure is pause, and this failure would be one too many", evidence{overdue: true, comparable: true, haltsRollout: true, wasAvailable: true}, verdict{action: halt}},
		{"the pod was once available", evidence{overdue: true, comparable: true, wasAvailable: true}, verdict{action: recreate}},
		{failed, evidence{overdue: true, comparable: true, wasAvailable: true, recreated: true}, verdict{action: experiment}},
		{failed, evidence{overdue: true, comparable: true}, verdict{action: experiment}},
	}
	checkEachRuleHasACase(t, newPodRules, cases)
	checkRules(t, newPodRules, cases)
}

func TestOnlyAPreviousRevisionThatWorksConfirmsAFailure(t *testing.T) {
	const failsToo = "the previous revision fails there too"
	cases := []ruleCase{
		{"old pods are failing everywhere, and the candidate has mended a node", evidence{outage: true, candidateMends: true, overdue: true}, verdict{action: report}},
		{"old pods are failing everywhere", evidence{outage: true, candidateMends: true}, verdict{action: wait}},
		{"old pods are failing everywhere", evidence{outage: true, overdue: true}, verdict{action: wait}},
		{failsToo, evidence{overdue: true, registryUnreachable: true}, verdict{conclude, nodeFault}},
		{failsToo, evidence{noRoom: true}, verdict{conclude, nodeFault}},
		{"the previous revision is not available yet", evidence{registryUnreachable: true}, verdict{action: wait}},
		{"the new pod had lacked only its registry", evidence{steady: true, registryUnreachable: true}, verdict{conclude, nobodysFault}},
		{"the previous revision had trouble at first", evidence{steady: true, stumbled: true}, verdict{conclude, likelyReleaseFault}},
		{"the new pod had been through an outage", evidence{steady: true, afterOutage: true}, verdict{conclude, likelyReleaseFault}},
		{"the previous revision works where the new one did not", evidence{steady: true, afterOutage: true, repeated: true}, verdict{conclude, releaseFault}},
		{"the previous revision works where the new one did not", evidence{steady: true, stumbled: true, repeated: true}, verdict{conclude, releaseFault}},
		{"the other failing pods may be recovering", evidence{steady: true, stumbled: true, controls: controlsUndecided}, verdict{action: wait}},
		{"the other failing pods recovered with it", evidence{steady: true, stumbled: true, controls: controlsRecovered}, verdict{conclude, nobodysFault}},
		{"the previous revision works where the new one did not", evidence{steady: true, controls: controlsStillFail}, verdict{conclude, releaseFault}},
	}
	checkEachRuleHasACase(t, experimentRules, cases)
	checkRules(t, experimentRules, cases)
}

func TestOnlyARefusalThatThePreviousRevisionDoesNotShareCounts(t *testing.T) {
	cases := []ruleCase{
		{"the refusal is younger than the deadline", evidence{comparable: true, refusedAlone: true}, verdict{action: wait}},
		{"there is no previous revision to ask about", evidence{overdue: true, refusedAlone: true}, verdict{action: wait}},
		{"admission has not taken the previous revision", evidence{overdue: true, comparable: true}, verdict{action: probe}},
		{"admission refuses only the new revision", evidence{overdue: true, comparable: true, refusedAlone: true}, verdict{conclude, releaseFault}},
	}
	checkEachRuleHasACase(t, refusalRules, cases)
	checkRules(t, refusalRules, cases)
}
