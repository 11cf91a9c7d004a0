package plan

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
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
	demand      scheduling.Demand
}

// NewRevision makes a revision of a defaulted template.
func NewRevision(template *corev1.PodTemplateSpec) *Revision {
	r := &Revision{Template: *template.DeepCopy(), content: hash(template)}
	r.ID, r.shape = RevisionID(r.content), r.content
	if bare := *template; len(bare.Spec.Tolerations) > 0 {
		bare.Spec.Tolerations = nil
		r.shape = hash(&bare)
	}
	r.constraints, r.demand = scheduling.For(&r.Template.Spec), scheduling.DemandOf(&r.Template.Spec)
	return r
}

func hash(template *corev1.PodTemplateSpec) string {
	sum := sha256.Sum256(patch.JSON(template))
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

// Image is an image, and when the kubelet pulls it.
type Image struct {
	Name   string
	Policy corev1.PullPolicy
}

// Pulls lists the images of the template's init containers and containers, each once.
func (r *Revision) Pulls() []Image {
	var images []Image
	for _, containers := range [][]corev1.Container{r.Template.Spec.InitContainers, r.Template.Spec.Containers} {
		for i := range containers {
			if image := (Image{containers[i].Image, containers[i].ImagePullPolicy}); !slices.Contains(images, image) {
				images = append(images, image)
			}
		}
	}
	return images
}
