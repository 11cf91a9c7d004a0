package plan

import (
	"cmp"
	"slices"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// queued reports whether the node's pod is to be replaced, now or after a back-off.
func (n *nodeState) queued() bool { return n.progress == outdated || !n.retryAt.IsZero() }

// queue lists the nodes with an old pod, in the order in which to replace them.
// Whatever limits a rollout to a part of the fleet does so by cutting this list.
func (p *planner) queue(f *fleet) []*nodeState {
	queue := filter(f.nodes, (*nodeState).queued)
	for _, n := range queue {
		n.rank = p.rankOf(n)
	}
	slices.SortStableFunc(queue, func(a, b *nodeState) int { return cmp.Compare(a.rank, b.rank) })
	return queue
}

// rank puts first the nodes that have least to lose, and last those where a new pod is least likely to tell us anything.
type rank int

const (
	// alreadyHarmed nodes have lost a pod to this rollout or to the last one.
	// Several broken releases in a row then cost one node in all.
	alreadyHarmed rank = iota
	// refusedBefore nodes are tried before others, so that a refusal's deadline runs on one node.
	refusedBefore
	// prePulled nodes have the new images, or are getting them.
	prePulled
	// onAbandoned nodes have a revision that was given up, and that may be doing harm.
	onAbandoned
	healthy
	stillGated
	notReady
	failedBefore
)

func (p *planner) rankOf(n *nodeState) rank {
	switch {
	case n.progress == setAside || p.knownBad(n) || p.keptBefore(n):
		return failedBefore
	case n.cost != free && p.owesPod(n), p.lostItsUpdate(n):
		return alreadyHarmed
	case n.memo.Replace.notAdmitted():
		return refusedBefore
	case n.prePullBegun():
		return prePulled
	case !n.pod.Ready:
		return notReady
	case p.candidate != nil && p.abandoned(n):
		return onAbandoned
	case n.gated:
		return stillGated
	default:
		return healthy
	}
}

// lostItsUpdate reports whether this attempt has updated the node, which has an old pod again for no known fault.
func (p *planner) lostItsUpdate(n *nodeState) bool {
	return n.progress == outdated && p.thisAttempt(n.origin) && n.origin.Was != view.WasFailing && !p.knownBad(n)
}
