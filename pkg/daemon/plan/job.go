package plan

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
)

// Job is the writes for one node. They are made in order, up to the first that fails.
type Job struct {
	Node    string
	NodeUID types.UID // empty if the node is gone
	Purpose Purpose
	Why     string
	Steps   []Step
}

// Purpose says what a job does to the budget while it is under way.
type Purpose string

// The purposes.
const (
	Idle    Purpose = ""
	Fill    Purpose = "fill"    // gives an empty node the proven revision
	Upkeep  Purpose = "upkeep"  // finishes or tidies what is there
	Surge   Purpose = "surge"   // starts the new pod beside the old
	Replace Purpose = "replace" // stops a pod for the sake of the new one
	Mend    Purpose = "mend"    // replaces a pod that has long been failing
	Drop    Purpose = "drop"    // stops a pod that gets no successor
	Restore Purpose = "restore" // replaces a failing new pod: with another, or with the previous revision
	Probe   Purpose = "probe"   // asks whether admission takes the previous revision, and then the target
	PrePull Purpose = "prepull" // starts a pod that only pulls images
)

// Rolls reports whether the job needs a whole snapshot to be planned.
func (p Purpose) Rolls() bool { return p != Idle && p != Fill && p != Upkeep }

// Op is one kind of request. All but Verify are writes.
type Op string

// The requests.
const (
	Create   Op = "create"
	DryRun   Op = "dry-run" // asks whether admission would take the pod
	Delete   Op = "delete"
	Sweep    Op = "sweep"     // deletes at once, after making sure that the node is gone
	HandOver Op = "hand over" // makes the DaemonSet the controller of a held pod
	Adopt    Op = "adopt"     // the same for an orphan
	Disown   Op = "disown"
	Offer    Op = "offer"  // disowns a waiting pod, for the built-in controller to adopt
	Ungate   Op = "ungate" // removes our scheduling gate
	Patch    Op = "patch"  // adds labels and tolerations
	Verify   Op = "verify" // writes nothing, and fails if the pod has changed since it was judged
)

// Step is one request.
type Step struct {
	Op Op
	// Pod is nil for Create and DryRun, and where the step means the pod that the job created.
	Pod *view.Pod
	// Exact makes a delete fail if the pod has changed since it was judged.
	Exact bool
	// Rehearsal makes a patch a dry run.
	Rehearsal bool
	// Pause is how long to wait before the write.
	Pause time.Duration

	// Revision and the three flags describe a new pod.
	Revision *Revision
	Held     bool
	Waits    bool // behind our scheduling gate
	Bound    bool // past the scheduler
	// Origin is set for a pod that takes the place of another.
	Origin *view.Origin
	// Deferrable lets the job go on without the pod if a quota has no room for it.
	// The old pod is then deleted first, and the new one is owed to the node.
	Deferrable bool
	// AwaitsQuota makes a create try again for a moment while a quota has no room.
	AwaitsQuota bool

	// PrePull makes the new pod one that only pulls the revision's images. It has the Requests.
	PrePull  bool
	Requests corev1.ResourceList
	// WithoutPrePull is set on the delete of a pre-pull pod that could not do its work, and says why.
	WithoutPrePull string

	Labels      map[string]string   // to add
	Tolerations []corev1.Toleration // to add
}

func (s Step) String() string {
	words := []string{string(s.Op)}
	switch {
	case s.Revision != nil:
		words = append(words, string(s.Revision.ID))
	case s.Pod != nil:
		words = append(words, s.Pod.Name)
	}
	if s.Rehearsal {
		words = append(words, "as a dry run")
	}
	if s.Held {
		words = append(words, "held")
	}
	if s.Waits {
		words = append(words, "waiting")
	}
	if s.Bound {
		words = append(words, "bound")
	}
	return strings.Join(words, " ")
}

func (j Job) String() string {
	steps := make([]string, len(j.Steps))
	for i, step := range j.Steps {
		steps[i] = step.String()
	}
	return fmt.Sprintf("%s: %s: %s (%s)", j.Node, j.Purpose, strings.Join(steps, ", "), j.Why)
}

func remove(pod *view.Pod) Step { return Step{Op: Delete, Pod: pod} }

// handOver is for a held pod, or with nil for the pod that the job has created.
func handOver(pod *view.Pod) Step { return Step{Op: HandOver, Pod: pod} }

func rehearse(step Step) Step {
	step.Rehearsal = true
	return step
}

// removeFailing does not delete a pod that has recovered since the snapshot.
func removeFailing(pod *view.Pod) Step { return Step{Op: Delete, Pod: pod, Exact: true} }

// newPod is a Create or DryRun of a pod that passes the gate.
func (p *planner) newPod(op Op, revision *Revision) Step {
	return Step{Op: op, Revision: revision, Labels: p.labelsOf(revision), Tolerations: []corev1.Toleration{p.Gate.Toleration()}}
}
