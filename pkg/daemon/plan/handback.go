package plan

import (
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	extensions "k8s.io/api/extensions/v1beta1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// Release plans the jobs after which the built-in controller can take the pods
// as they are, and counts those that it would take for outdated. It reads only
// the pods of the snapshot's sites, and not their nodes.
func Release(snapshot Snapshot) (jobs []Job, outdated int) {
	p := newPlanner(&snapshot)
	for _, n := range p.readNodes() {
		var steps []Step
		kept := n.pod
		switch {
		case n.pod == nil && n.held != nil:
			kept, steps = n.held, []Step{handOver(n.held)}
		case n.onlyHeldServes():
			kept, steps = n.held, []Step{rehearse(handOver(n.held)), removeFailing(n.pod), handOver(n.held)}
		}
		// Nobody would be left to remove its scheduling gate.
		if kept != nil && kept.Waits {
			kept, steps = nil, nil
		}
		for _, pod := range slices.Concat(n.running(), n.ended, n.prePulls) {
			switch {
			case pod == kept:
			case pod.Waits || pod.PrePull != nil:
				steps = append(steps, remove(pod))
			case pod.Held(p.Stored.Name):
				steps = append(steps, removeUnlessNeeded(pod, kept)...)
			}
		}
		switch {
		case kept == nil, p.builtinKnows(kept.Labels):
		case p.Stored.Proven && p.compare(p.revisionOf(kept), p.target) == same:
			steps = append(steps, Step{Op: Patch, Pod: kept, Labels: p.labelsOf(p.target)})
		default:
			outdated++
		}
		if steps != nil {
			p.start(n, Upkeep, "handing back", steps...)
		}
	}
	return p.jobs, outdated
}

// removeUnlessNeeded deletes a held pod. The steps fail if, since the snapshot, it may have become its node's only Ready pod.
func removeUnlessNeeded(held, kept *view.Pod) []Step {
	if held.Ready && kept != nil {
		return []Step{{Op: Verify, Pod: kept}, remove(held)}
	}
	return []Step{removeFailing(held)}
}

// builtinKnows reports whether the built-in controller takes a pod with these labels for up to date.
func (p *planner) builtinKnows(labels map[string]string) bool {
	return p.Stored.Hash != "" && labels[appsv1.ControllerRevisionHashLabelKey] == p.Stored.Hash ||
		p.Stored.Generation != "" && labels[extensions.DaemonSetTemplateGenerationKey] == p.Stored.Generation
}
