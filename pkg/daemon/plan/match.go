package plan

import (
	"maps"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	extensions "k8s.io/api/extensions/v1beta1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// match is how near a pod is to a revision.
type match int

const (
	differs match = iota
	// patchable pods lack only tolerations, the one thing that can be added to a running pod.
	patchable
	same
)

// compare overlooks a toleration of the gate that the target lacks: our pods have one anyway.
func (p *planner) compare(r, target *Revision) match {
	switch {
	case r == nil:
		return differs
	case r.ID == target.ID || r.Equal(target):
		return same
	case r.shape != target.shape:
		return differs
	}
	for _, has := range r.Template.Spec.Tolerations {
		equal := func(t corev1.Toleration) bool { return equality.Semantic.DeepEqual(t, has) }
		if has.Key != p.Gate.Taint.Key && !slices.ContainsFunc(target.Template.Spec.Tolerations, equal) {
			return differs
		}
	}
	return patchable
}

// revisionOf returns the revision that a pod was made from, or nil if nothing says.
func (p *planner) revisionOf(pod *view.Pod) *Revision {
	if r := p.known[RevisionID(pod.Labels[names.Revision])]; r != nil {
		return r
	}
	// The generation starts again at 1 when somebody else recreates a DaemonSet.
	generation, labelled := pod.Labels[extensions.DaemonSetTemplateGenerationKey]
	if labelled && p.Stored.Proven && generation == p.Stored.Generation && !pod.CreationTimestamp.Time.Before(p.Stored.Created) {
		return p.Record.Proven
	}
	return p.History[pod.Labels[appsv1.ControllerRevisionHashLabelKey]]
}

// runs reports whether a pod needs no restart to be of the revision.
func (p *planner) runs(pod *view.Pod, revision *Revision) bool {
	return pod != nil && p.compare(p.revisionOf(pod), revision) != differs
}

// labelsOf are the labels by which we, and kubectl, know a pod of the revision.
func (p *planner) labelsOf(revision *Revision) map[string]string {
	labels := map[string]string{names.Revision: string(revision.ID)}
	switch {
	case revision.ID == p.Record.Proven.ID && p.Stored.Proven:
		labels[extensions.DaemonSetTemplateGenerationKey] = p.Stored.Generation
		if p.Stored.Hash != "" {
			labels[appsv1.ControllerRevisionHashLabelKey] = p.Stored.Hash
		}
	// The hash on a restored pod keeps its ControllerRevision from being pruned.
	case revision.ID != p.target.ID:
		for _, hash := range slices.Sorted(maps.Keys(p.History)) {
			if p.History[hash].Equal(revision) {
				labels[appsv1.ControllerRevisionHashLabelKey] = hash
			}
		}
	}
	return labels
}
