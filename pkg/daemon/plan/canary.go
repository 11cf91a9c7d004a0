package plan

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// mostLostCanaries is how many nodes may lose their pod to canaries that give no answer.
const mostLostCanaries = 3

// canary is where a candidate's trial stands.
type canary struct {
	nodes   []*nodeState // that have the candidate, are getting it, or are under its experiment
	choices []*nodeState // that could get it, best first
	lost    []*nodeState // that lost their pod to it, and gave no answer
	wanted  int
	passed  int
}

func (p *planner) canary(f *fleet) canary {
	var c canary
	for _, n := range f.nodes {
		switch {
		case p.isCanary(n):
			c.nodes = append(c.nodes, n)
		case p.thisAttempt(n.origin) && n.progress != notMeant && !p.lostItsUpdate(n):
			c.lost = append(c.lost, n)
		}
	}
	c.passed = count(c.nodes, p.soaked)
	c.choices = filter(p.queue(f), func(n *nodeState) bool {
		return p.provenOpen.Check(&n.Node.Node).Start && !p.knownBad(n) && (len(c.lost) < mostLostCanaries || p.thisAttempt(n.origin))
	})
	// A node whose pod is failing can pass a candidate, but can never reject one. It is a canary only where there is no other.
	if slices.ContainsFunc(c.choices, p.usableAsCanary) || c.passed > 0 {
		c.choices = filter(c.choices, p.usableAsCanary)
	}
	// Nodes whose held pod is being removed, as after a rollback, will be choices soon.
	possible := len(c.nodes) + count(c.choices, func(n *nodeState) bool { return n.progress == outdated }) +
		count(f.by[restoring], func(n *nodeState) bool { return !p.isCanary(n) })
	if len(c.lost) >= mostLostCanaries {
		possible = f.desired
	}
	c.wanted = max(1, min(scale(&p.Rollout.CanaryNodes, f.desired, true), possible))
	return c
}

func (p *planner) isCanary(n *nodeState) bool {
	switch n.progress {
	case updated:
		return true
	case updating, joining:
		return n.Busy.Rolls() || p.runs(n.newest(), p.target) || p.thisAttempt(n.origin)
	case restoring:
		origin, _ := p.experimentOn(n)
		return origin != nil || n.Busy == Restore || p.thisAttempt(n.origin)
	default:
		return false
	}
}

// usableAsCanary reports whether a failure of the node's new pod could count against the candidate.
func (p *planner) usableAsCanary(n *nodeState) bool {
	was := p.stateOf(n)
	// A pod that has just stopped being Ready soon shows whether it is failing. One that flaps for ever must not block the canary.
	return was == view.WasReady || was == view.WasUnready && (p.owesPod(n) || p.timers.lasted(p.Record.Since, brokenAfter))
}

// soaked reports whether the node's pod has taken over, and has worked with no restart for canarySoak.
func (p *planner) soaked(n *nodeState) bool {
	return n.progress == updated && p.timers.lasted(n.memo.pod.workingSince, p.Rollout.CanarySoak.Duration)
}

// shrinkage says why the candidate drops too many of today's nodes, if it does.
func (p *planner) shrinkage(f *fleet) string {
	today := count(f.nodes, func(n *nodeState) bool { return n.pod != nil })
	dropped := count(f.nodes, (*nodeState).dropped)
	if dropped <= scale(&p.Rollout.MaxShrink, today, false) {
		return ""
	}
	return fmt.Sprintf("it would take the pod from %d of %d nodes, and maxShrink is %s", dropped, today, p.Rollout.MaxShrink.String())
}

// dropped reports whether the node has a pod, and will have none under the target.
func (n *nodeState) dropped() bool { return n.progress == dropping || n.pod != nil && !n.fit.Stay }

// promotion says why the candidate is to be promoted now, if it is.
func (p *planner) promotion(f *fleet) string {
	// A canary that has not started must not pass for the lack of pods that it caused itself.
	hasOrHadPod := func(n *nodeState) bool {
		return n.pod != nil && n.pod.Phase == corev1.PodRunning || len(n.leaving) > 0 || n.held != nil || p.isCanary(n) || p.recentAttempt(n.origin)
	}
	switch {
	case p.Record.reverts(p.candidate):
		return "it is the previous revision"
	case p.previous == nil:
		return "it only adds tolerations"
	case !slices.ContainsFunc(f.nodes, hasOrHadPod):
		return "no pod is running"
	case p.shrinkage(f) != "":
		return ""
	case p.onDelete():
		return "its manifest says OnDelete"
	case scale(&p.Rollout.CanaryNodes, 100, true) == 0:
		return "canaryNodes is 0"
	}
	if c := p.canary(f); c.passed >= c.wanted {
		return "its canary passed"
	}
	return ""
}

// promotionNeeded says why no canary can decide on the candidate, if none can.
func (p *planner) promotionNeeded(f *fleet, r *Report) string {
	if why := p.shrinkage(f); why != "" {
		return why
	}
	c := p.canary(f)
	switch {
	case len(c.nodes) > c.passed || len(f.by[restoring]) > 0:
		return ""
	case len(c.lost) >= mostLostCanaries:
		var notes []Note
		for _, n := range c.lost {
			notes = append(notes, p.noteOf(n))
		}
		return "its canary gave no answer on " + Summarize(notes)
	// Only the proven revision can come to such nodes, and they have had their time.
	case count(f.by[outdated], func(n *nodeState) bool { return n.cost != free && p.broken(n) && !p.takes(n, p.previous) }) >= f.budget.limit:
		return "the budget is spent on nodes that have no Ready pod and can take no canary"
	case slices.ContainsFunc(c.choices, func(n *nodeState) bool { return n.progress == outdated }):
		return ""
	// These nodes will have a pod soon, or will be reported.
	case slices.ContainsFunc(f.by[joining], func(n *nodeState) bool { return !n.Node.Dead && !p.joined(n) }):
		return ""
	default:
		return "no node with a pod can take a canary of it" + skippedMessage(r)
	}
}
