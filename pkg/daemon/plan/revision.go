package plan

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	extensions "k8s.io/api/extensions/v1beta1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// RevisionID names a revision. It starts as a hash of the template, and is kept
// when a newer apiserver adds defaults to that template.
type RevisionID string

// Revision is a pod template with the apiserver's defaults. It never changes.
type Revision struct {
	ID       RevisionID             `json:"id"`
	Template corev1.PodTemplateSpec `json:"template"`

	content     string // hash of the template
	shape       string // hash of all but the tolerations
	constraints scheduling.Constraints
}

// NewRevision makes a revision of a defaulted template.
func NewRevision(template *corev1.PodTemplateSpec) *Revision {
	bare := *template
	bare.Spec.Tolerations = nil
	r := &Revision{Template: *template.DeepCopy(), content: hash(template), shape: hash(&bare)}
	r.ID, r.constraints = RevisionID(r.content), scheduling.For(&r.Template.Spec)
	return r
}

func hash(template *corev1.PodTemplateSpec) string {
	text, err := json.Marshal(template)
	if err != nil {
		panic(fmt.Sprintf("a pod template cannot be encoded: %v", err))
	}
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:5])
}

// UnmarshalJSON restores a stored revision.
func (r *Revision) UnmarshalJSON(data []byte) error {
	type plain Revision
	var stored plain
	if err := json.Unmarshal(data, &stored); err != nil {
		return err
	}
	*r = *NewRevision(&stored.Template).Named(stored.ID)
	return nil
}

// Named returns the same template under another ID.
func (r *Revision) Named(id RevisionID) *Revision {
	named := *r
	named.ID = id
	return &named
}

// Equal reports whether two revisions have the same template.
func (r *Revision) Equal(other *Revision) bool { return r.content == other.content }

// Images lists the images of the template's containers, each once.
func (r *Revision) Images() []string {
	var images []string
	for _, c := range r.Template.Spec.Containers {
		if !slices.Contains(images, c.Image) {
			images = append(images, c.Image)
		}
	}
	return images
}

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
		if has.Key != p.Gate.Taint.Key && !slices.ContainsFunc(target.Template.Spec.Tolerations, func(t corev1.Toleration) bool { return equality.Semantic.DeepEqual(t, has) }) {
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
	// The generation starts again at 1 when a DaemonSet is recreated.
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
	if revision.ID == p.Record.Proven.ID && p.Stored.Proven {
		labels[extensions.DaemonSetTemplateGenerationKey] = p.Stored.Generation
		if p.Stored.Hash != "" {
			labels[appsv1.ControllerRevisionHashLabelKey] = p.Stored.Hash
		}
	}
	return labels
}
