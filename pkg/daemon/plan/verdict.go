package plan

// This file says when a release is rolled back.
//
// A release brings a new revision of the pod template to the nodes. That revision is a
// candidate until it has worked on a few of them, the canaries, and has passed its steps.
// It is then promoted to be the proven revision, and goes to the rest. After that it is watched for a while.
// Throughout, the previous revision is the one that was proven when the release began.
//
// A failing pod does not show whether its node or the release is at fault. So we run
// an experiment: we give the node the previous revision. The failure is confirmed if
// that works there for 30 seconds on end, and lasts twice as long as the new pod
// ever did. So is a refusal by admission that lasts for the deadline, and that the
// previous revision does not share. So is such a refusal by the registry: see prepull.go.
//
// One confirmed failure of a canary rolls a release back. After that, and until the watch
// ends, more than maxFailed do. So does a check that fails a candidate. Nothing else does, but a
// person: by `rollout abort` or `undo`, or by putting the previous template back in the ConfigMap.
//
// Under onFailure: pause, the release is halted instead. That happens before the
// experiment that would reject it, so that the failing pod is kept.
//
// Only the newest release is judged, and none during a pause or under OnDelete. After
// three experiments in a row that confirm nothing, only gated nodes get another.
//
// Each table below is read from the top, and the first rule that applies decides.
// The facts that the rules go by are the fields of [evidence].

import (
	"fmt"
	"slices"

	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// fault says who is to blame for a pod in trouble.
type fault int

const (
	// releaseFault is a confirmed failure. The node keeps the previous revision.
	releaseFault fault = iota + 1
	// nodeFault makes a bad node, and says nothing about the release. The node
	// gets the proven revision, and is no canary until it recovers.
	nodeFault
	// nobodysFault is a result that may be a coincidence. The node is tried again.
	nobodysFault
	// likelyReleaseFault is a result that a second experiment on the node has to confirm.
	likelyReleaseFault
)

// action is what to do about a pod in trouble.
type action int

const (
	wait action = iota
	// report names the node, and stops waiting for it. It keeps its slot in the budget if we took its working pod.
	report
	// recreate replaces the pod with another of the same revision.
	recreate
	// experiment gives the node the previous revision, to see whether that works there.
	experiment
	// restore gives the node its old revision back, and draws no conclusion.
	restore
	// probe asks admission about the previous revision, by a dry run.
	probe
	// halt stops the rollout, and keeps the pod for a person to look at.
	halt
	// conclude stores the fault as a finding.
	conclude
)

type verdict struct {
	action action
	fault  fault // set if the action is conclude
}

type rule struct {
	name    string
	applies func(evidence) bool
	verdict verdict
}

func always(evidence) bool { return true }

// nodeRules come before each of the other tables. While one applies, no pod on the node says anything about the release.
var nodeRules = []rule{
	{"a person has skipped the node", func(e evidence) bool { return e.skipped }, verdict{action: report}},
	// The release may have killed it, so it keeps its budget. But nodes also die by themselves.
	{"the node is down", func(e evidence) bool { return e.nodeDown }, verdict{action: report}},
	{"the old pod does not stop", func(e evidence) bool { return e.oldPodStuck }, verdict{action: report}},
	{"the old pod is still stopping", func(e evidence) bool { return e.oldPodStopping }, verdict{action: wait}},
}

// newPodRules are for a node that should have an available pod of the target, and does not.
var newPodRules = []rule{
	// The built-in controller replaces an evicted pod from the stored template, whatever we had restored.
	{"the new revision has come back to a restored node", func(e evidence) bool { return e.cameBack && e.comparable }, verdict{action: restore}},
	// Room says nothing about the release, and waiting for a deadline would only prolong the gap.
	{"there is no room for the pod", func(e evidence) bool { return e.noRoom && e.restorable }, verdict{action: restore}},
	{"the node is known to be bad", func(e evidence) bool { return e.knownBad && (e.overdue || !e.surging) }, verdict{action: report}},
	// If that was an outage and it ends in time, the node is judged like any other.
	{"the node's pod was failing along with most others", func(e evidence) bool { return e.failedWithMost && !e.overdue }, verdict{action: wait}},
	{"the node's pod was already failing", func(e evidence) bool { return e.alreadyFailing && (e.overdue || e.visibleTrouble) }, verdict{action: report}},
	// The pod may only be starting, or have crashed once.
	{"the deadline has not passed", func(e evidence) bool { return !e.overdue }, verdict{action: wait}},
	// The candidate may be the fix of a broken revision, and must not wait for that to recover. The node is judged after the promotion.
	{"old pods are failing too, and the candidate has mended a node", func(e evidence) bool { return e.outage && e.candidateMends }, verdict{action: report}},
	{"old pods are failing too", func(e evidence) bool { return e.outage }, verdict{action: wait}},
	// A pod that no kubelet has tried says nothing about the release. Had it only lacked
	// room, and were there a revision to go back to, an earlier rule would have applied.
	{"no pod has reached the node", func(e evidence) bool { return e.noPod || e.noRoom }, verdict{action: report}},
	// That is so in a rollback, in a first install, after the watch, and on a node that only the new revision is meant for.
	{"there is no previous revision to compare with", func(e evidence) bool { return !e.comparable }, verdict{action: report}},
	// The node gets a working pod back. See experimentRules for why that proves nothing.
	{"the registry does not answer", func(e evidence) bool { return e.registryUnreachable }, verdict{action: experiment}},
	{"onFailure is pause, and this failure would be one too many", func(e evidence) bool { return e.haltsRollout }, verdict{action: halt}},
	// Any fresh pod might cure it, and the previous revision would get the credit.
	{"the pod was once available", func(e evidence) bool { return e.wasAvailable && !e.recreated }, verdict{action: recreate}},
	{"the pod has failed", always, verdict{action: experiment}},
}

// experimentRules are for a node that has been given the previous revision by an experiment.
var experimentRules = []rule{
	// As in newPodRules, the node must not keep a fix from the others.
	{"old pods are failing everywhere, and the candidate has mended a node", func(e evidence) bool { return e.outage && e.candidateMends && e.overdue }, verdict{action: report}},
	{"old pods are failing everywhere", func(e evidence) bool { return e.outage }, verdict{action: wait}},
	// That includes a node with no room for it.
	{"the previous revision fails there too", func(e evidence) bool { return e.overdue || e.noRoom }, verdict{conclude, nodeFault}},
	{"the previous revision is not available yet", func(e evidence) bool { return !e.steady }, verdict{action: wait}},
	// The node has the previous image already, so that pod needed no registry.
	{"the new pod had lacked only its registry", func(e evidence) bool { return e.registryUnreachable }, verdict{conclude, nobodysFault}},
	{"the other failing pods may be recovering", func(e evidence) bool { return e.controls == controlsUndecided }, verdict{action: wait}},
	// Whatever was wrong has ended, and the new pod would have recovered as well.
	{"the other failing pods recovered with it", func(e evidence) bool { return e.controls == controlsRecovered }, verdict{conclude, nobodysFault}},
	// A fault of the node, or of something that pods need to start, may have ended just then.
	{"the previous revision had trouble at first", func(e evidence) bool { return e.stumbled && !e.repeated }, verdict{conclude, likelyReleaseFault}},
	// The outage may have left the pod stuck, or hidden that it worked at first. Only a fresh one can tell.
	{"the new pod had been through an outage", func(e evidence) bool { return e.afterOutage && !e.repeated }, verdict{conclude, likelyReleaseFault}},
	{"the previous revision works where the new one did not", always, verdict{conclude, releaseFault}},
}

// refusalRules are for a node whose new pod admission refuses. The node keeps its old pod meanwhile.
var refusalRules = []rule{
	{"the refusal is younger than the deadline", func(e evidence) bool { return !e.overdue }, verdict{action: wait}},
	{"there is no previous revision to ask about", func(e evidence) bool { return !e.comparable }, verdict{action: wait}},
	// If admission refuses that too, the deadline starts again.
	{"admission has not taken the previous revision", func(e evidence) bool { return !e.refusedAlone }, verdict{action: probe}},
	{"admission refuses only the new revision", always, verdict{conclude, releaseFault}},
}

// firstRule returns the first of nodeRules that applies, or else of the table, whose last rule always does.
func firstRule(table []rule, e evidence) rule {
	applies := func(r rule) bool { return r.applies(e) }
	if i := slices.IndexFunc(nodeRules, applies); i >= 0 {
		return nodeRules[i]
	}
	return table[slices.IndexFunc(table, applies)]
}

// failureLimit is how many confirmed failures the release survives.
func (p *planner) failureLimit(f *fleet) int {
	if p.inCanary() {
		return 0
	}
	// Nodes that leave afterwards do not make a failure one too many.
	nodes := f.desired
	for _, failure := range f.confirmed {
		nodes = max(nodes, failure.Nodes)
	}
	return scale(&p.Rollout.MaxFailed, nodes, false)
}

// rollBackOrHalt returns the record of a release that has failed, or nil if it has not.
func (p *planner) rollBackOrHalt(f *fleet) *Record {
	if failures := f.confirmed; len(failures) > p.failureLimit(f) && p.previous != nil {
		last := failures[len(failures)-1]
		why := fmt.Sprintf("revision %s failed on node %s, and the previous revision did not: %s", p.target.ID, last.Node, last.Message)
		if len(failures) > 1 {
			why = fmt.Sprintf("%s (%d nodes in all; maxFailed is %s)", why, len(failures), p.Rollout.MaxFailed.String())
		}
		return p.fail(why)
	}
	if why := p.checkFailure(f); why != "" {
		return p.fail(why)
	}
	for _, n := range f.nodes {
		if n.verdict.action == halt {
			return new(p.Record.halt(fmt.Sprintf("revision %s failed on node %s: %s", p.target.ID, n.Name, p.failureMessage(n)), p.Now))
		}
	}
	return nil
}

func (p *planner) fail(why string) *Record {
	if p.Rollout.OnFailure == config.FailurePause {
		return new(p.Record.halt(why, p.Now))
	}
	return new(p.Record.rollBack(why, p.Now))
}
