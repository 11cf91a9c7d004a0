package plan

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// mostLostCanaries is how many nodes may lose their pod to canaries that give no answer.
const mostLostCanaries = 3

// canary is where a candidate's first trial stands.
type canary struct {
	trial
	lost   []*nodeState // that lost their pod to it, and gave no answer
	groups sets.Set[group]
	passed int
}

func (p *planner) noCanary() bool { return scale(&p.Rollout.CanaryNodes, 100, true) == 0 }

func (p *planner) assessCanary(f *fleet) *canary {
	c := &canary{trial: trial{name: CanaryStep}}
	if p.noCanary() {
		return c
	}
	for _, n := range f.nodes {
		switch {
		case p.onTrial(n):
			c.nodes = append(c.nodes, n)
		case p.thisAttempt(n.origin) && n.progress != notMeant && !p.lostItsUpdate(n):
			c.lost = append(c.lost, n)
		}
	}
	c.passed = count(c.nodes, func(n *nodeState) bool { return n.isUpdated() && p.timers.passed(p.soakedAt(n)) })
	selected := func(n *nodeState) bool { return p.staging.CanarySelector.Matches(n.Node.Labels) }
	eligible := filter(p.queue(f), func(n *nodeState) bool { return selected(n) && p.mayTry(n) })
	soon := filter(f.nodes, func(n *nodeState) bool { return selected(n) && p.soonOutdated(n) })

	c.choices = filter(eligible, func(n *nodeState) bool { return len(c.lost) < mostLostCanaries || p.thisAttempt(n.origin) })
	// A node whose pod is failing can pass a candidate, but can never reject one. It is a canary only where there is no other.
	if slices.ContainsFunc(c.choices, p.usableAsCanary) || c.passed > 0 {
		c.choices = filter(c.choices, p.usableAsCanary)
	}
	possible := len(c.nodes) + count(c.choices, (*nodeState).isOutdated) + len(soon)
	if len(c.lost) >= mostLostCanaries {
		possible = f.desired
	}
	c.wanted = max(1, min(scale(&p.Rollout.CanaryNodes, f.desired, true), possible))
	c.more, c.choices = c.wanted-len(c.nodes), p.preferFirstStep(f, c.choices)
	p.spreadOverGroups(c, append(soon, filter(eligible, func(n *nodeState) bool { return n.isOutdated() && p.usableAsCanary(n) })...))
	c.soakEnd = p.canarySoakEnd(c)
	return c
}

// usableAsCanary reports whether a failure of the node's new pod could count against the candidate.
func (p *planner) usableAsCanary(n *nodeState) bool {
	was := p.stateOf(n)
	// A pod that has just stopped being Ready soon shows whether it is failing. One that flaps for ever must not block the canary.
	return was == view.WasReady || was == view.WasUnready && (p.owesPod(n) || p.timers.lasted(p.Record.Since, brokenAfter))
}

// soakedAt is when the node's pod will be available, and will have worked with no restart for
// canarySoak. Time from before this attempt does not count: the pod may be left from an earlier one.
func (p *planner) soakedAt(n *nodeState) time.Time {
	h := &n.memo.pod
	return view.Latest(view.Latest(h.workingSince, p.Record.Since).Add(p.Rollout.CanarySoak.Duration), p.availableAt(n, n.pod, h))
}

// canarySoakEnd is when enough canaries will have soaked, with one in each group. It is zero while too few are available.
func (p *planner) canarySoakEnd(c *canary) time.Time {
	available := filter(c.nodes, (*nodeState).isUpdated)
	slices.SortStableFunc(available, func(a, b *nodeState) int { return p.soakedAt(a).Compare(p.soakedAt(b)) })
	soaked := sets.New[group]()
	for i, n := range available {
		if soaked.Insert(p.groupOf(n)); i+1 >= c.wanted && soaked.Len() == c.groups.Len() {
			return p.soakedAt(n)
		}
	}
	return time.Time{}
}

func (p *planner) endCanary(f *fleet) *Record {
	switch c := f.canary; {
	// Nodes that join would get a revision that no node has run.
	case p.noCanary() && len(p.staging.Steps) == 0 && !p.inWindow:
		return nil
	case p.noCanary():
		return p.goOn(f, p.Record, "canaryNodes is 0")
	case p.soakIsOver(&c.trial) && p.checksPass(f):
		return p.goOn(f, p.Record, "its canary passed")
	default:
		return nil
	}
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

// needsNoTrial says why the candidate is promoted with no canary and no steps, if it is.
func (p *planner) needsNoTrial(f *fleet) string {
	// A canary that has not started must not pass for the lack of pods that it caused itself.
	hasOrHadPod := func(n *nodeState) bool {
		return n.pod != nil && n.pod.Phase == corev1.PodRunning || len(n.leaving) > 0 || n.held != nil || p.onTrial(n) || p.recentAttempt(n.origin)
	}
	switch {
	case p.Record.reverts(p.candidate):
		return "it is the previous revision"
	case p.previous == nil:
		return "it only adds tolerations"
	case p.inCanary() && !slices.ContainsFunc(f.nodes, hasOrHadPod):
		return "no pod is running"
	default:
		return ""
	}
}

// promotionNeeded says why no canary can decide on the candidate, if none can.
func (p *planner) promotionNeeded(f *fleet, r *Report) string {
	if why := p.shrinkage(f); why != "" {
		return why
	}
	c := f.canary
	switch {
	case c == nil || p.noCanary() || !c.soakEnd.IsZero():
		return ""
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
	case slices.ContainsFunc(c.choices, (*nodeState).isOutdated):
		return ""
	// These nodes will have a pod soon, or will be reported.
	case slices.ContainsFunc(f.by[joining], func(n *nodeState) bool { return !n.Node.Dead && !p.joined(n) }):
		return ""
	case !p.staging.CanarySelector.IsZero():
		return fmt.Sprintf("no node that matches the canarySelector %s can take a canary of it%s", p.staging.CanarySelector, skippedMessage(r))
	default:
		return "no node with a pod can take a canary of it" + skippedMessage(r)
	}
}
