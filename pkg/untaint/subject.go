package untaint

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/view"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/scheduling"
)

// subject is one required DaemonSet on one node.
type subject struct {
	Required
	snapshot *Snapshot
	node     *view.Node
	need     need
	// fit leaves out the gate, and the taints that Kubernetes takes off a node that works.
	fit scheduling.Fit
	// pods are the DaemonSet's on the node. Pod is the one that is nearest to serving, or nil.
	pods []*view.Pod
	pod  *view.Pod
}

func newSubject(snapshot *Snapshot, required Required, need need) *subject {
	s := &subject{Required: required, snapshot: snapshot, node: snapshot.Node, need: need}
	s.fit = required.Constraints.Tolerating(append(passingTolerations(), snapshot.Gate.Toleration())...).Check(&s.node.Node)
	for _, pod := range required.Pods {
		if !required.has(pod) {
			continue
		}
		if s.pods = append(s.pods, pod); s.pod == nil || s.prefers(pod, s.pod) {
			s.pod = pod
		}
	}
	return s
}

// prefers picks the pod that is nearer to serving, and then the younger, whose clock runs out last.
func (s *subject) prefers(a, b *view.Pod) bool {
	return cmp.Or(s.nearness(a)-s.nearness(b), a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.UID, b.UID)) > 0
}

func (s *subject) nearness(pod *view.Pod) int {
	switch {
	case s.stale(pod):
		return 0
	case pod.Terminating():
		return 1
	case pod.Terminal():
		return 2
	case pod.Waits:
		return 3
	case !pod.Bound:
		return 4
	case !pod.Ready:
		return 5
	case s.snapshot.fromEarlierBoot(pod):
		return 6
	default:
		return 7
	}
}

// stale reports whether a pod's status is that of an earlier machine of the node's name.
// We replace such a pod of ours. Nobody replaces another team's, so the new kubelet runs it.
func (s *subject) stale(pod *view.Pod) bool {
	takenOver := s.Foreign && (pod.Reported.After(s.node.CreationTimestamp.Time) || s.snapshot.kubeletCaughtUp())
	return pod.Predates(s.node) && !takenOver
}

func (s *subject) placed() bool { return s.pod != nil && s.pod.Bound && !s.stale(s.pod) }

// served needs no other check: a pod that runs there has passed them all.
func (s *subject) served() bool {
	return s.Known && s.placed() && s.pod.Serving() && !s.snapshot.fromEarlierBoot(s.pod)
}

func (s *subject) skipped() bool {
	return s.Known && s.UID != "" && !s.fit.Selected() && s.need == ifSelected
}

// meant reports whether the DaemonSet should have a pod on the node.
func (s *subject) meant() bool {
	return s.Known && s.UID != "" && s.fit.Selected() && (s.fit.Start || s.placed())
}

// untolerated returns the first of the node's taints that is picked and keeps a new pod off, or nil.
func (s *subject) untolerated(picks func(corev1.Taint) bool) *corev1.Taint {
	for _, taint := range s.node.Spec.Taints {
		if picks(taint) && taint.Effect != corev1.TaintEffectPreferNoSchedule && !s.Constraints.Tolerates(&taint) {
			return &taint
		}
	}
	return nil
}

// hasReplacement reports whether we created one of the node's pods in place of another.
func (s *subject) hasReplacement() bool {
	return slices.ContainsFunc(s.pods, func(pod *view.Pod) bool { return pod.Origin != nil && !s.stale(pod) })
}

// beingReplaced reports whether the node is between an old pod that we delete and its replacement.
func (s *subject) beingReplaced() bool {
	stopping := slices.ContainsFunc(s.pods, func(pod *view.Pod) bool { return pod.Terminating() && pod.Bound && !s.stale(pod) })
	switch {
	case s.pod == nil || s.placed() && !s.pod.Terminating():
		return false
	case s.pod.Waits:
		return true
	// Under a full quota, a rollout deletes the old pod before it creates the new one.
	default:
		return stopping && (s.pod.Origin != nil && !s.pod.Terminating() || !s.RollingSince.IsZero())
	}
}
