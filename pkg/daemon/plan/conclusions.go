package plan

// This file turns verdicts into findings, which are stored.

import (
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

var findingKinds = map[fault]FindingKind{
	releaseFault: Confirmed, nodeFault: BadNode, nobodysFault: Inconclusive, likelyReleaseFault: Inconclusive,
}

// recordFindings returns the record with what this plan has found out, or nil if that is nothing.
func (p *planner) recordFindings(f *fleet) *Record {
	r, changed := p.Record, false
	for _, n := range f.nodes {
		if n.verdict.action != conclude || len(r.confirmedFailures()) > p.failureLimit(f) {
			continue
		}
		finding := p.conclusion(n, f)
		switch {
		// A refusal or a pre-pull is no experiment.
		case finding.Experiment.IsZero():
		case n.verdict.fault == releaseFault:
			r.NoAnswers = NoAnswers{}
		case n.verdict.fault != likelyReleaseFault:
			r.NoAnswers = NoAnswers{Count: r.NoAnswers.Count + 1, Last: finding.Experiment}
		}
		r, changed = r.withFinding(finding), true
	}
	if changed {
		return &r
	}
	// A new pod that has started to work since shows that the experiments' nodes were at fault, or that the cause is gone.
	answers := func(n *nodeState) bool {
		return n.memo.pod.workingSince.After(r.NoAnswers.Last) && n.memo.pod.crashes == 0
	}
	if r.NoAnswers.Count > 0 && slices.ContainsFunc(f.by[updated], answers) {
		r.NoAnswers = NoAnswers{}
		return &r
	}
	return nil
}

// conclusion is the finding for a node whose verdict names a fault.
func (p *planner) conclusion(n *nodeState, f *fleet) Finding {
	finding := p.finding(n, findingKinds[n.verdict.fault], "")
	if finding.Kind == Confirmed {
		finding.Nodes = f.desired
	}
	origin, _ := p.experimentOn(n)
	switch {
	case origin == nil && n.memo.pull.stage == missing:
		finding.Message = "its image cannot be pulled: " + n.memo.pull.message
		return finding
	case origin == nil:
		finding.Message = "admission refuses its pod: " + p.refusal(n).Message
		return finding
	}
	finding.Experiment, finding.Lasted, finding.Message = origin.At, origin.Lasted, origin.Message
	if finding.Kind != Confirmed {
		finding.Message = n.rule + ", after: " + origin.Message
	}
	return finding
}

// recordRecoveries returns the record after bad nodes have shown that they can
// start a pod, or have left the cluster. It returns nil if none has.
func (p *planner) recordRecoveries(f *fleet) *Record {
	if len(p.findings) == 0 {
		return nil
	}
	gone := sets.KeySet(p.findings)
	for _, n := range f.nodes {
		gone.Delete(n.Node.UID)
	}
	r := p.Record.withoutNodes(gone)
	changed := len(r.Findings) < len(p.Record.Findings)
	for _, n := range f.nodes {
		bad := p.found(n, BadNode)
		if bad != nil && p.hasRecovered(n, bad) {
			r, changed = r.recovered(*bad), true
		}
	}
	if !changed {
		return nil
	}
	return &r
}

// hasRecovered reports whether a bad node has started a pod since its experiment, and that pod has proved to work.
func (p *planner) hasRecovered(n *nodeState, bad *Finding) bool {
	h := &n.memo.pod
	if !p.available(n, n.pod) || h.crashes > 0 || !view.EndOfSecond(n.pod.CreationTimestamp.Time).After(bad.Experiment) {
		return false
	}
	return p.timers.lasted(h.workingSince, brokenAfter) && p.outlasted(h, bad.Lasted)
}
