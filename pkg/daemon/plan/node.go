package plan

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// nodeState is a site with its pods sorted out.
type nodeState struct {
	*Site
	memo    Memo // as this plan leaves it
	planned bool // this plan has a job for it

	gated  bool
	evicts bool // the gate has the effect NoExecute, which the stored template does not tolerate

	pod     *view.Pod   // the best running pod that is not held
	held    *view.Pod   // the best running held pod
	extra   []*view.Pod // other running pods, of either kind
	ended   []*view.Pod
	leaving []*view.Pod // deleted, and perhaps still running
	// unclaimed are orphans that match the selector, pods of ours that no longer do,
	// and pods of an earlier DaemonSet of this name. Nothing else is done on the node
	// until they have their right owner. Those that match are among the running pods too.
	unclaimed []*view.Pod
	// prePulls only pull images, and are in none of the other lists. They may be stopping.
	prePulls []*view.Pod

	// origin is that of pod. If pod has none, or there is no pod, it is that of
	// the last one that we put on the node. It may be nil.
	origin *view.Origin

	assessment
}

func (p *planner) readNode(site *Site, n *nodeState) {
	n.Site, n.memo = site, site.Memo
	if site.Node != nil {
		for i, taint := range site.Node.Spec.Taints {
			if p.Gate.Is(taint) {
				n.gated = true
				n.evicts = n.evicts || taint.Effect == corev1.TaintEffectNoExecute && !p.Stored.Constraints.Tolerates(&site.Node.Spec.Taints[i])
			}
		}
	}
	for _, pod := range site.Pods {
		p.sortPod(n, pod)
	}
	p.updateMemo(n)
}

// owns reports whether the stored DaemonSet is the pod's controller.
func (p *planner) owns(pod *view.Pod) bool { return pod.Controller.UID == p.Stored.UID }

func (p *planner) sortPod(n *nodeState, pod *view.Pod) {
	if pod.PrePull != nil {
		if pod.PullsFor(p.Stored.Name) {
			n.prePulls = append(n.prePulls, pod)
		}
		return
	}
	held := pod.Held(p.Stored.Name)
	owned := p.owns(pod)
	namesake := pod.Controller.Kind == "DaemonSet" && pod.Controller.Name == p.Stored.Name
	orphan := pod.Controller.UID == ""
	if !held && !namesake && !orphan {
		return
	}
	selected := p.Stored.Selector.Matches(labels.Set(pod.Labels))
	switch {
	case orphan && !selected:
	case pod.Terminating():
		// A deleted pod cannot be bound any more, so one that is not bound will never run.
		if pod.Bound && !pod.Terminal() {
			n.leaving = append(n.leaving, pod)
		}
	case !held && (!owned || !selected):
		n.unclaimed = append(n.unclaimed, pod)
		if selected && !pod.Terminal() {
			n.keepBest(&n.pod, pod)
		}
	case pod.Terminal():
		n.ended = append(n.ended, pod)
	case held:
		n.keepBest(&n.held, pod)
	default:
		n.keepBest(&n.pod, pod)
	}
}

func (n *nodeState) keepBest(best **view.Pod, pod *view.Pod) {
	if *best == nil || better(pod, *best) {
		*best, pod = pod, *best
	}
	if pod != nil {
		n.extra = append(n.extra, pod)
	}
}

// better prefers a Ready pod, where upstream would keep the older one regardless.
func better(a, b *view.Pod) bool {
	switch {
	case a.Ready != b.Ready:
		return a.Ready
	case a.Bound != b.Bound:
		return a.Bound
	case !a.CreationTimestamp.Equal(&b.CreationTimestamp):
		return a.CreationTimestamp.Before(&b.CreationTimestamp)
	default:
		return a.UID < b.UID
	}
}

// running lists the pods that are neither deleted nor ended.
func (n *nodeState) running() []*view.Pod {
	return slices.DeleteFunc(append([]*view.Pod{n.pod, n.held}, n.extra...), func(pod *view.Pod) bool { return pod == nil })
}

func (n *nodeState) isGated() bool { return n.gated }

// surging reports whether a held pod runs, or is about to run, beside the node's own.
func (n *nodeState) surging() bool {
	return n.held != nil && !n.held.Waits || n.memo.owed != nil && !n.memo.owed.Waits
}

// awaitsStop reports whether a pod, or the lack of one, depends on an old pod that is still stopping. A surge pod does not.
func (n *nodeState) awaitsStop(pod *view.Pod) bool {
	return len(n.leaving) > 0 && (pod == nil || pod != n.held || pod.Waits)
}

func ready(pod *view.Pod) bool { return pod != nil && pod.Ready }

// thisAttempt reports whether a pod was created by the attempt that is under way.
func (p *planner) thisAttempt(origin *view.Origin) bool {
	return origin != nil && origin.Attempt.Equal(p.Record.Since)
}

// recentAttempt is also true for the unfinished attempts that led up to this one.
func (p *planner) recentAttempt(origin *view.Origin) bool {
	return origin != nil && !origin.Attempt.Before(p.Record.Began)
}

// restored reports whether a pod is one with which this attempt took its node back.
func (p *planner) restored(origin *view.Origin) bool {
	return p.thisAttempt(origin) && origin.Why == view.Restore
}

// recreated reports whether this attempt has replaced the node's failing pod with another of the same revision.
func (p *planner) recreated(n *nodeState) bool {
	return p.thisAttempt(n.origin) && n.origin.Why == view.Recreate
}

// found returns the finding of a kind on the node, or nil. A confirmed failure counts only if it is the target's.
func (p *planner) found(n *nodeState, kind FindingKind) *Finding {
	findings := p.findings[n.Node.UID]
	for i := range findings {
		if f := &findings[i]; f.Kind == kind && (kind != Confirmed || f.Revision == p.target.ID) {
			return f
		}
	}
	return nil
}

func (p *planner) knownBad(n *nodeState) bool { return p.found(n, BadNode) != nil }

func (p *planner) finding(n *nodeState, kind FindingKind, message string) Finding {
	return Finding{Kind: kind, Node: n.Name, NodeUID: n.Node.UID, Revision: p.target.ID, Message: message}
}

func count(nodes []*nodeState, matches func(*nodeState) bool) int {
	total := 0
	for _, n := range nodes {
		if matches(n) {
			total++
		}
	}
	return total
}

func filter(nodes []*nodeState, matches func(*nodeState) bool) []*nodeState {
	var found []*nodeState
	for _, n := range nodes {
		if matches(n) {
			found = append(found, n)
		}
	}
	return found
}

// newest is the pod that the rollout has put on the node last, or nil.
func (n *nodeState) newest() *view.Pod { return cmp.Or(n.held, n.pod) }
