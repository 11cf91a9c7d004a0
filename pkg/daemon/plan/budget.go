package plan

import (
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

// cost is what budget a node uses.
type cost int

const (
	free cost = iota
	// doubled nodes use a slot for a second pod, and have lost nothing.
	doubled
	// down nodes use a slot because they lack an available pod.
	down
)

// costOf is read from the top: the first case that applies decides.
func (p *planner) costOf(n *nodeState) cost {
	switch {
	// The old pod is being deleted, though the cache may not show it yet.
	case n.Busy == Replace:
		return down
	// After a late hand-over the built-in controller deletes one of two pods, and that may be the one that is Ready.
	case len(n.extra) > 0 && p.owesPod(n) && !n.Node.Dead:
		return down
	case p.surgeLingers(n) && p.available(n, n.pod):
		return doubled
	case n.progress == notMeant, n.progress == dropping, n.progress == updated, p.found(n, Skipped) != nil:
		return free
	// The node has been tainted or relabelled, so no pod of ours can come.
	case n.progress == setAside && !n.fit.Start && n.held == nil:
		return free
	// An earlier attempt left this pod, and no kubelet is there to remove it.
	case n.Node.Dead && n.held != nil && !p.thisAttempt(n.held.Origin):
		return free
	case n.Busy == Surge || n.surging():
		if p.owesPod(n) && !p.available(n, n.pod) && !n.Node.Dead {
			return down
		}
		return doubled
	// The new pod waits for the old one to go.
	case n.held != nil && (n.held.Origin == nil || tookPod(n.held.Origin)):
		return down
	case p.owesPod(n) && !p.available(n, n.pod):
		return down
	// Until an experiment has been read, the release must not go on to another node.
	case p.owesPod(n) && n.progress == restoring:
		return down
	case p.briefOutage(n):
		return down
	default:
		return free
	}
}

// tookPod reports whether the pod that was replaced was of use to its node.
func tookPod(origin *view.Origin) bool {
	return origin.Was == view.WasReady || origin.Was == view.WasUnready
}

// owesPod reports whether we took a pod from the node, so that it uses budget whenever it has no available one.
func (p *planner) owesPod(n *nodeState) bool {
	switch {
	case !p.recentAttempt(n.origin) || !tookPod(n.origin):
		return false
	// A node that falls sick long after a rollout must not block those that catch up.
	case p.Record.Settled && !n.memo.pod.firstAvailable.IsZero():
		return false
	// We can do no more for such a node. It keeps its slot if we took a working pod,
	// but only for this attempt, or neither a fix nor a rollback could start.
	case n.verdict.action == report || n.Node.Dead || p.knownBad(n):
		return p.thisAttempt(n.origin) && n.origin.Was == view.WasReady
	default:
		return true
	}
}

// briefOutage reports whether a node that we have not touched, as far as we know,
// lacks a pod for a time that has a limit. It counts, as it does upstream.
func (p *planner) briefOutage(n *nodeState) bool {
	if n.Node.Dead || n.gated || p.thisAttempt(n.origin) {
		return false
	}
	switch n.progress {
	// Its pod may be one of ours that lost its origin, by being evicted while we restarted.
	case updating:
		return !p.Record.Settled && (p.previous == nil || p.takes(n, p.previous))
	case outdated:
		return !n.pod.Ready && n.memo.pod.wasReady && !p.broken(n)
	case joining:
		return !p.joined(n) && !p.broken(n)
	default:
		return false
	}
}

// budget keeps the Budget promise: a rollout leaves at most maxUnavailable nodes
// without an available pod, and at most maxSurge with two.
type budget struct {
	limit  int
	surges bool
	// used counts the nodes that have a slot. It can exceed limit, as pods also fail by themselves.
	used int
	// Of those nodes, begun counts the ones whose pod we have replaced, and down the ones that lack an available pod.
	begun, down int
}

func (p *planner) newBudget(f *fleet) budget {
	b := budget{limit: 1, surges: p.surges()}
	switch rolling := p.Strategy.RollingUpdate; {
	case b.surges:
		b.limit = max(1, scale(rolling.MaxSurge, f.desired, true))
	case rolling != nil && rolling.MaxUnavailable != nil:
		b.limit = max(1, scale(rolling.MaxUnavailable, f.desired, true))
	}
	b.used = count(f.nodes, func(n *nodeState) bool { return n.cost != free })
	b.begun = count(f.nodes, func(n *nodeState) bool { return n.cost != free && !n.queued() })
	b.down = count(f.nodes, func(n *nodeState) bool { return n.cost == down })
	return b
}

// take reports whether the node's pod may be replaced now, and if so gives the node a slot.
func (b *budget) take(n *nodeState, purpose Purpose) bool {
	hasSlot := n.cost != free
	if hasSlot && !b.mayUseOwnSlot(n, purpose) || !hasSlot && !b.hasFreeSlot(purpose) {
		return false
	}
	b.begun++
	if !hasSlot {
		b.used++
	}
	if !hasSlot && purpose == Replace {
		b.down++
	}
	return true
}

func (b *budget) hasFreeSlot(purpose Purpose) bool {
	if b.fallsBack(purpose) && b.down > 0 {
		return false
	}
	return b.used < b.limit
}

// mayUseOwnSlot is for a node that uses a slot already, as its pod is not available.
func (b *budget) mayUseOwnSlot(n *nodeState, purpose Purpose) bool {
	switch {
	// It has to wait its turn, or a short loss of readiness would restart the whole fleet.
	case b.begun >= b.limit:
		return false
	// A pod that waits only for minReadySeconds does its work, so deleting it adds an outage.
	case n.memo.pod.working() && b.used > b.limit:
		return false
	// The node is itself among those that are down.
	case b.fallsBack(purpose) && n.pod.Ready && b.down > 1:
		return false
	default:
		return true
	}
}

// fallsBack reports whether a job goes without surge in a surge rollout. Under
// surgeFallback: replace, one node at a time may do that.
func (b *budget) fallsBack(purpose Purpose) bool { return b.surges && purpose == Replace }

func (p *planner) surges() bool { return config.Surges(p.Strategy) }

// scale turns a number or a percentage into nodes. Input has been validated.
func scale(amount *intstr.IntOrString, of int, roundUp bool) int {
	n, _ := intstr.GetScaledValueFromIntOrPercent(amount, of, roundUp)
	return n
}
